"""Aliases: names, such as `production`, that stand for a submission and can be moved."""

import re

from pydantic import Field

from domain.errors import Forbidden, InvalidInput
from domain.submission.submission import Developer
from domain.values import Timestamp, Value

MAX_ALIASES = 16  # of one submission
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")
_ID_ENDING = re.compile(r"_v\d+$")
# Words that stand where an id does: in `compare`, in /v1, and in the routes under /models/.
_RESERVED = re.compile(r"logged|arena|submit(_.*)?")


class Alias(Value):
    name: str
    submission_id: str
    developer_uid: str = Field(description="Who set it. They and admins may move or remove it.")
    admin: bool = Field(description="An admin's alias protects its submission from retirement.")
    timestamp: Timestamp
    previous_id: str | None = Field(default=None, description="What it named before it was moved.")

    def require_owner(self, developer: Developer) -> None:
        is_owner = developer.uid == self.developer_uid and not self.admin
        if not (developer.admin or is_owner):
            owner = "an admin" if self.admin else "another developer"
            raise Forbidden(
                f"The alias {self.name} was set by {owner}.",
                "Choose another name, or ask an admin to change it.",
            )


def check_name(name: str) -> None:
    """No alias can ever be taken for an id, even one that is made later."""
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{name[:100]!r} is not a valid alias.",
            "Use up to 64 of a-z, 0-9, '.', '_' and '-', and start with a letter or a digit.",
        )
    if _ID_ENDING.search(name):
        raise InvalidInput(
            f"{name!r} ends like a submission id, so it cannot be an alias.",
            "The order is `paddock alias NAME ID`. For a version, write -v2 instead of _v2.",
        )
    if _RESERVED.fullmatch(name):
        raise InvalidInput(f"{name!r} is a reserved word.", "Choose another alias.")
