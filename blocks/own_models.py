"""Fetches the built-in models into the machine's Hub cache, by file name and checksum."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from huggingface_hub import HfApi, hf_hub_url, try_to_load_from_cache

from blocks.downloads import Report, download
from blocks.host.files import sha256
from blocks.hub_errors import translate_errors
from domain.deployment.own_models import OwnModel
from domain.deployment.source import Access
from domain.errors import PaddockError, Unavailable, UnusableModel

T = TypeVar("T")

REMEDY = (
    "The submission is not at fault. The operator can run `paddock fetch-models` on a machine that "
    "can download it, or set hub_endpoint to a mirror that has it."
)


def cached(model: OwnModel, verify: bool = True) -> Path | None:
    """The model's folder, if every file is cached. Needs no network."""
    for revision in model.revisions:
        found = try_to_load_from_cache(model.repo, next(iter(model.sha256)), revision=revision)
        if isinstance(found, str) and _is_complete(Path(found).parent, model, verify):
            return Path(found).parent
    return None


def fetch(model: OwnModel, endpoint: str | None, report: Report) -> Path:
    def fetch_file(api: HfApi, revision: str, name: str) -> Path:
        path = download(api, model.repo, name, report, revision=revision)
        if sha256(path) == model.sha256[name]:
            return path
        # The cached copy may be corrupt, so bypass the cache.
        path = download(api, model.repo, name, report, revision=revision, force_download=True)
        if sha256(path) != model.sha256[name]:
            raise UnusableModel(f"Its {name} does not have the expected SHA-256.")
        return path

    def fetch_at(api: HfApi, revision: str) -> Path:
        paths = [fetch_file(api, revision, name) for name in model.sha256]
        return paths[-1].parent

    return cached(model) or _at_any_revision(model, endpoint, fetch_at)


def check_available(model: OwnModel, endpoint: str | None) -> None:
    """Raise unless the Hub has every file. Downloads nothing."""

    def check_at(api: HfApi, revision: str) -> None:
        for name in model.sha256:
            url = hf_hub_url(model.repo, name, revision=revision, endpoint=api.endpoint)
            api.get_hf_file_metadata(url=url)

    _at_any_revision(model, endpoint, check_at)


def _is_complete(folder: Path, model: OwnModel, verify: bool) -> bool:
    if not all((folder / name).is_file() for name in model.sha256):
        return False
    return not verify or all(sha256(folder / name) == each for name, each in model.sha256.items())


def _at_any_revision(model: OwnModel, endpoint: str | None, action: Callable[[HfApi, str], T]) -> T:
    for revision in model.revisions:
        try:
            with translate_errors(model.repo, None, Access(admin=True)):
                return action(HfApi(endpoint), revision)
        except (UnusableModel, Unavailable) as error:
            failure: PaddockError = error
            if isinstance(error, Unavailable):
                break
    cause = f"Paddock cannot get its own model {model.repo}, for {model.purpose}. {failure.cause}"
    if isinstance(failure, Unavailable):
        raise Unavailable(cause, REMEDY)
    raise PaddockError(cause, REMEDY)
