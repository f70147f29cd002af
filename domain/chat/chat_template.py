"""Derives a formatter from a repo's own chat template, by watching it render marked turns."""

import re
from collections.abc import Callable
from itertools import takewhile

from pydantic import ValidationError

from domain.chat.formatter import Formatter

# Renders (role, content) turns, with or without the opening of the next reply.
# Gives None where the template refuses the turns.
Render = Callable[[list[tuple[str, str]], bool], str | None]

_LONGEST = 100_000  # characters, for a few turns
_MARK = "PADDOCKTURN"
_PERSONA = "{bot_name}'s Persona: {memory}\n"


def derive_formatter(render: Render) -> Formatter | None:
    """The formatter that lays turns out as the template does, if it is regular enough."""

    def around(*roles: str, opening: bool = False) -> list[str] | None:
        text = render([(role, _MARK) for role in roles], opening)
        if not text or len(text) > _LONGEST:
            return None
        parts = re.sub("([{}])", r"\1\1", text).split(_MARK)
        return parts if len(parts) == len(roles) + 1 else None

    asked = around("user")
    opened = around("user", opening=True)
    exchange = around("user", "assistant", "user", "assistant", "user")
    answered = around("user", "assistant")
    if not (asked and opened and exchange and answered):
        return None

    # Between two contents stand the end of one turn and the start of the next.
    user_end = _common_start(asked[1], exchange[3])
    bot_end = _common_start(answered[2], exchange[4])
    bot_start, user_start = exchange[3][len(user_end) :], exchange[4][len(bot_end) :]

    with_system = around("system", "user")
    if with_system and with_system[1].endswith(user_start):
        start, end = with_system[0], with_system[1].removesuffix(user_start)
    else:  # No system role: the persona becomes the first user turn.
        start, end = asked[0], user_end

    try:
        return Formatter(
            memory_template=start + _PERSONA,
            prompt_template="{prompt}" + end,
            bot_template=bot_start + "{message}" + bot_end,
            user_template=user_start + "{message}" + user_end,
            response_template=opened[1].removeprefix(user_end) or bot_start.rstrip(" "),
            truncate_by_message=True,
        )
    except ValidationError:
        return None


def _common_start(one: str, other: str) -> str:
    alike = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return one[: len(list(alike))]
