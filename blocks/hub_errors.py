"""Translates Hub errors into messages for the submitter, and marks the transient ones."""

from collections.abc import Iterator
from contextlib import contextmanager

from httpx2 import HTTPError
from huggingface_hub import errors

from domain.deployment.source import Access
from domain.errors import InvalidInput, Outage, PaddockError, Unavailable, UnusableModel, first_line


@contextmanager
def translate_errors(repo: str, revision: str | None, access: Access) -> Iterator[None]:
    try:
        yield
    except errors.HfHubHTTPError as error:
        raise _from_http_error(error, repo, revision, access) from None
    except errors.SafetensorsParsingError:
        raise UnusableModel(
            f"A safetensors file of {repo} is damaged.", "Upload it again."
        ) from None
    except errors.HFValidationError as error:
        raise UnusableModel(first_line(error), "Check the spelling.") from None
    except errors.OfflineModeIsEnabled:
        raise UnusableModel(f"{repo} cannot be read offline.", "Unset HF_HUB_OFFLINE.") from None
    except (HTTPError, errors.LocalEntryNotFoundError, errors.XetDownloadError) as error:
        raise Unavailable(
            f"The Hub cannot be reached for {repo}: {first_line(error)}",
            "Check the network, and resubmit.",
        ) from None


@contextmanager
def blame_setting(name: str | None) -> Iterator[None]:
    """Report a bad repo in the setting `name` as the operator's problem, not the submitter's."""
    try:
        yield
    except (UnusableModel, InvalidInput) as error:
        if name is None:
            raise
        raise PaddockError(
            f"The model in the platform's setting {name} cannot be used: {error.cause}",
            "The submission is not at fault. Ask the operator to correct that setting.",
        ) from None


def _from_http_error(
    error: errors.HfHubHTTPError, repo: str, revision: str | None, access: Access
) -> PaddockError:
    status = error.response.status_code
    token_hint = (
        "Check that hf_auth_token may read it." if access.token else "Give an hf_auth_token."
    )
    if isinstance(error, errors.GatedRepoError):
        return UnusableModel(f"{repo} is gated.", f"Accept its terms on the Hub. {token_hint}")
    if isinstance(error, errors.DisabledRepoError):
        return UnusableModel(f"The Hub has disabled {repo}.", "Submit another repo.")
    if isinstance(error, errors.RevisionNotFoundError):
        return UnusableModel(
            f"{repo} has no revision {revision!r}.", "Name a branch, tag or commit."
        )
    if status == 429:  # Rate limit windows last five minutes, longer than a stage's retries.
        return Outage(f"The Hub answered 429 for {repo}: too many requests.")
    if status == 408 or status >= 500:
        return Unavailable(f"The Hub answered {status} for {repo}.", "Resubmit later.")
    if status == 401 and not isinstance(error, errors.RepositoryNotFoundError):
        return UnusableModel("The Hub does not accept the token.", "Give a valid hf_auth_token.")
    # Without access, a private repo looks the same as one that does not exist.
    repo_name = f"{repo} at {revision!r}" if revision else repo
    return UnusableModel(
        f"{repo_name} does not exist, or is private (the Hub answered {status}).",
        f"Check the spelling. If it is private: {token_hint[0].lower()}{token_hint[1:]}",
    )
