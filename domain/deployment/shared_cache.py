"""Where a pod mounts the cluster's cache of models and compiled kernels."""

import logging
import os
from pathlib import Path

FOLDER = "/var/cache/paddock"


def skip_cache_if_read_only(folder: str = FOLDER) -> None:
    """Call before a library reads its variables. Shared volumes often ignore a pod's fsGroup."""
    if not Path(folder).is_dir() or os.access(folder, os.W_OK):
        return
    for name, value in list(os.environ.items()):
        if Path(value).is_relative_to(folder):
            del os.environ[name]
    logging.getLogger(__name__).warning(
        "Running without the cache: user %d cannot write to the volume of cache_claim.", os.getuid()
    )
