"""Readable ids for submissions, and content keys for the resources that they share."""

import hashlib
import json
import re
from pathlib import PurePosixPath

MAX_ID_LENGTH = 32


def slug(repo: str) -> str:
    # For a folder, use only its name: the full path would start the id with a dash.
    name = PurePosixPath(repo).name if repo.startswith("/") else repo
    return re.sub("[^a-z0-9]", "-", name.lower()).lstrip("-") or "model"


def submission_id(repo: str, version: int) -> str:
    full_id = f"{slug(repo)}_v{version}"
    if len(full_id) <= MAX_ID_LENGTH:
        return full_id
    digest = int(hashlib.sha256(repo.encode()).hexdigest(), 16) % 100_000
    suffix = f"_{digest}_v{version}"
    return slug(repo)[: MAX_ID_LENGTH - len(suffix)] + suffix


def content_key(kind: str, *parts: object) -> str:
    """Hash `parts` into a key. Valid as a file, S3 or Kubernetes name."""
    digest = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
    return f"{kind}-{digest[:24]}"
