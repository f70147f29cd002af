"""Fetches Paddock's own models into the machine's Hub cache, by file name and checksum."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from huggingface_hub import HfApi, hf_hub_url, try_to_load_from_cache

from blocks.downloads import Report, download
from blocks.host.files import sha256
from blocks.hub_errors import explaining
from domain.deployment.own_models import OwnModel
from domain.deployment.source import Access
from domain.errors import PaddockError, Unavailable, UnusableModel

T = TypeVar("T")

REMEDY = (
    "This is no fault of a submission. The operator can run `paddock fetch-models` where the Hub "
    "serves it, or set hub_endpoint to a mirror that does."
)


def cached(model: OwnModel, verify: bool = True) -> Path | None:
    """Its folder, if every file is there. It needs no network."""
    for revision in model.revisions:
        found = try_to_load_from_cache(model.repo, next(iter(model.sha256)), revision=revision)
        if isinstance(found, str) and _is_whole(Path(found).parent, model, verify):
            return Path(found).parent
    return None


def fetch(model: OwnModel, endpoint: str | None, report: Report) -> Path:
    def fetch_at(api: HfApi, revision: str) -> Path:
        for name, checksum in model.sha256.items():
            for again in (False, True):  # The cache's copy may be damaged.
                path = download(
                    api, model.repo, name, report, revision=revision, force_download=again
                )
                if sha256(path) == checksum:
                    break
            else:
                raise UnusableModel(f"Its {name} does not have the expected SHA-256.")
        return path.parent

    return cached(model) or _at_any_revision(model, endpoint, fetch_at)


def check_served(model: OwnModel, endpoint: str | None) -> None:
    """Raises unless the Hub has every file. It downloads none."""

    def check_at(api: HfApi, revision: str) -> None:
        for name in model.sha256:
            url = hf_hub_url(model.repo, name, revision=revision, endpoint=api.endpoint)
            api.get_hf_file_metadata(url=url)

    _at_any_revision(model, endpoint, check_at)


def _is_whole(folder: Path, model: OwnModel, verify: bool) -> bool:
    if not all((folder / name).is_file() for name in model.sha256):
        return False
    return not verify or all(sha256(folder / name) == each for name, each in model.sha256.items())


def _at_any_revision(model: OwnModel, endpoint: str | None, ask: Callable[[HfApi, str], T]) -> T:
    for revision in model.revisions:
        try:
            with explaining(model.repo, None, Access(admin=True)):
                return ask(HfApi(endpoint), revision)
        except (UnusableModel, Unavailable) as error:
            failure: PaddockError = error
            if isinstance(error, Unavailable):
                break
    cause = f"Paddock cannot get its own model {model.repo}, for {model.purpose}. {failure.cause}"
    raise (Unavailable if isinstance(failure, Unavailable) else PaddockError)(cause, REMEDY)
