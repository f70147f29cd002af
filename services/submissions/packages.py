"""Offers a submission's stored files for download, so that a client can package them."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from blocks.host import machine
from domain.deployment.artifact import Manifest
from domain.errors import Conflict, NotFound, StorageError
from domain.packaging.package import ServedModel
from domain.submission.lifecycle import Status
from domain.submission.submission import Submission
from services.context import Context


class StoredFile(NamedTuple):
    size: int
    sha256: str
    chunks: Iterator[bytes]


def served_model(context: Context, submission: Submission) -> ServedModel:
    manifest = _manifest(context, submission)
    on_gpu = context.on_cluster or machine.gpus()
    return ServedModel(
        record=context.records.get(submission.id),
        formatter=submission.single.plan.formatter,
        generation_params=submission.single.params,
        dtype="bfloat16" if on_gpu else "float32",
        files=manifest.files,
    )


def stored_file(context: Context, submission: Submission, name: str) -> StoredFile:
    manifest = _manifest(context, submission)
    if name not in manifest.files:
        raise NotFound(f"{submission.id} has no file {name!r}.")
    key = submission.single.plan.model.artifact
    checksum = manifest.sha256.get(name) or _sha256(context.store.read(key, name))
    return StoredFile(manifest.files[name], checksum, context.store.read(key, name))


def _manifest(context: Context, submission: Submission) -> Manifest:
    if submission.is_blend:
        raise Conflict(
            f"{submission.id} is a blend, which is not one model.", "Package its members instead."
        )
    if submission.is_endpoint:
        raise Conflict(f"{submission.id} is an endpoint, so Paddock does not have its weights.")
    if submission.status is not Status.INACTIVE:  # An inactive submission still has its artifact.
        submission.require_deployed()
    manifest = context.store.manifest(submission.single.plan.model.artifact)
    if manifest is None:
        raise StorageError(f"The weights of {submission.id} are not in the store.", "Resubmit it.")
    return manifest


def _sha256(chunks: Iterator[bytes]) -> str:
    """A folder store keeps no checksums. The files are small enough to hash on request."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()
