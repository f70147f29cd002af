"""Names: readable ids for submissions, content keys for what they share."""

import hashlib
import json
import re
from pathlib import PurePosixPath

MAX_ID_LENGTH = 32


def slug(repo: str) -> str:
    # A folder goes by its own name: a whole path would start the id with a dash.
    name = PurePosixPath(repo).name if repo.startswith("/") else repo
    return re.sub("[^a-z0-9]", "-", name.lower()).lstrip("-") or "model"


def submission_id(repo: str, version: int) -> str:
    whole = f"{slug(repo)}_v{version}"
    if len(whole) <= MAX_ID_LENGTH:
        return whole
    digest = int(hashlib.sha256(repo.encode()).hexdigest(), 16) % 100_000
    suffix = f"_{digest}_v{version}"
    return slug(repo)[: MAX_ID_LENGTH - len(suffix)] + suffix


def content_key(kind: str, *parts: object) -> str:
    """A key that equal parts share. Valid as a file, S3 or Kubernetes name."""
    digest = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
    return f"{kind}-{digest[:24]}"
