"""A clear error when the optional packages for S3, PostgreSQL or Kubernetes are missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from domain.errors import PaddockError


@contextmanager
def requires_cluster_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise PaddockError(
            f"This needs the package {error.name}.",
            "Install Paddock with its extra: `pip install '.[cluster]'` in the checkout.",
        ) from None
