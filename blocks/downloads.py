"""Downloads one file from the Hub, with progress reports and cancellation."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from tqdm import tqdm

from domain.deployment.source import check_size
from domain.errors import StorageError, Unavailable, explain, first_line

Report = Callable[[str], None]


def download(api: HfApi, repo: str, name: str, report: Report, **options: Any) -> Path:
    """`report` may raise to cancel. Xet swallows that error, so it is re-raised at the end."""
    interruptions: list[Exception] = []

    class Progress(tqdm):  # type: ignore[type-arg]
        def __init__(self, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, initial=initial, disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            size = f" of {self.total / 1e6:,.0f}" if self.total else ""
            try:
                check_size(repo, name, max(self.n, self.total or 0))  # Some mirrors list no sizes.
                report(f"downloading {name}: {self.n / 1e6:,.0f}{size} MB")
            except Exception as error:
                interruptions.append(error)
                raise

    try:
        path = Path(api.hf_hub_download(repo, name, tqdm_class=Progress, **options))
    except (RuntimeError, ConnectionError, TimeoutError) as error:  # Xet raises these.
        if isinstance(explain(error), StorageError):
            raise
        reason = re.sub(r"\?\S+", "", first_line(error))  # The query of a signed URL is a secret.
        raise Unavailable(
            f"The download of {name} from {repo} failed: {reason}",
            "Check the network, and resubmit.",
        ) from None
    if interruptions:
        raise interruptions[0]
    return path
