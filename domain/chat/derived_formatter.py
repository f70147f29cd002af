"""Derives a formatter from a repo's chat template by rendering turns that contain a marker."""

import re
from collections.abc import Callable
from os.path import commonprefix

from pydantic import ValidationError

from domain.chat.formatter import Formatter

# Renders (role, content) turns, with or without the generation prompt.
# Returns None if the template rejects the turns.
Render = Callable[[list[tuple[str, str]], bool], str | None]

_MAX_CHARACTERS = 100_000  # for the few turns that we render
_MARK = "PADDOCKTURN"
_PERSONA = "{bot_name}'s Persona: {memory}\n"


def derive_formatter(render: Render) -> Formatter | None:
    """Return a formatter that matches the template, or None if the template is too irregular."""

    def around(*roles: str, generation_prompt: bool = False) -> list[str] | None:
        """Return the text before, between and after the turns' contents, with braces escaped."""
        text = render([(role, _MARK) for role in roles], generation_prompt)
        if not text or len(text) > _MAX_CHARACTERS:
            return None
        parts = re.sub("([{}])", r"\1\1", text).split(_MARK)
        return parts if len(parts) == len(roles) + 1 else None

    user_only = around("user")
    with_prompt = around("user", generation_prompt=True)
    five_turns = around("user", "assistant", "user", "assistant", "user")
    one_exchange = around("user", "assistant")
    if not (user_only and with_prompt and five_turns and one_exchange):
        return None

    # The text between two contents is the end of one turn plus the start of the next.
    user_end = commonprefix([user_only[1], five_turns[3]])  # noqa: RUF071 (not paths)
    bot_end = commonprefix([one_exchange[2], five_turns[4]])  # noqa: RUF071
    bot_start = five_turns[3][len(user_end) :]
    user_start = five_turns[4][len(bot_end) :]

    with_system = around("system", "user")
    if with_system and with_system[1].endswith(user_start):
        start = with_system[0]
        end = with_system[1].removesuffix(user_start)
    else:  # No system role: the persona becomes the first user turn.
        start = user_only[0]
        end = user_end

    try:
        return Formatter(
            memory_template=start + _PERSONA,
            prompt_template="{prompt}" + end,
            bot_template=bot_start + "{message}" + bot_end,
            user_template=user_start + "{message}" + user_end,
            response_template=with_prompt[1].removeprefix(user_end) or bot_start.rstrip(" "),
            truncate_by_message=True,
        )
    except ValidationError:
        return None
