"""The models that Paddock itself uses. Their files are pinned, so no Hub listing is needed."""

import tomllib
from importlib.resources import files

from domain.values import Value


class OwnModel(Value):
    repo: str
    purpose: str
    revision: str
    sha256: dict[str, str]  # by file name

    @property
    def revisions(self) -> tuple[str, str]:
        """Some mirrors have only `main`. The checksums verify that its files are the same."""
        return self.revision, "main"


_LISTED = tomllib.loads((files("domain") / "data" / "own-models.toml").read_text("utf-8"))
OWN_MODELS = {repo: OwnModel(repo=repo, **fields) for repo, fields in _LISTED.items()}
