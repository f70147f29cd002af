"""The templates that turn a conversation into a prompt."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator

from domain.values import STORABLE, Input, omitted, suggest

# Together, these limit how much longer a prompt can be than its conversation.
Template = Annotated[str, Field(max_length=10_000), STORABLE]
MAX_PLACEHOLDERS = 100
MAX_COPIES = 4  # of the message, memory or prompt

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([A-Za-z_][\w.\[\]!:]*)\}")
_CONTENT = {
    "memory_template": "memory",
    "prompt_template": "prompt",
    "bot_template": "message",
    "user_template": "message",
    "response_template": None,
}
# A placeholder's name beside a brace, however it is spaced or capitalized, or a card's macro.
_NAME = r"(?:memory|prompt|message|(?:bot|user)[ _-]?name)"
_NEAR_PLACEHOLDER = re.compile(
    rf"\{{+\s*{_NAME}\b\s*\}}*|\b{_NAME}\s*\}}+|\{{\{{(?:char|user)\}}\}}", re.IGNORECASE
)


def fill(template: str, values: Mapping[str, str]) -> str:
    """Fill placeholders in one pass, so that braces in the values stay text."""

    def replace(match: re.Match[str]) -> str:
        if name := match[1]:
            return values.get(name, match[0])
        return match[0][0]  # An escaped brace.

    return _PLACEHOLDER.sub(replace, template)


def around(template: str, name: str) -> tuple[str, str]:
    """The parts of a template before and after a placeholder."""
    spans = (match.span() for match in _PLACEHOLDER.finditer(template) if match[1] == name)
    start, end = next(spans, (0, 0))
    return template[:start], template[end:]


class Formatter(Input):
    """Renders memory, prompt, messages (oldest first) and response. Skips empty templates."""

    memory_template: Template = "{bot_name}'s Persona: {memory}\n####\n"
    prompt_template: Template = "{prompt}\n<START>\n"
    bot_template: Template = "{bot_name}: {message}\n"
    user_template: Template = "{user_name}: {message}\n"
    response_template: Template = "{bot_name}:"
    truncate_by_message: bool = False
    use_chat_template: bool = omitted(
        False, description="The repo's chat template renders the prompt. These only approximate it."
    )

    @field_validator(*_CONTENT)
    @classmethod
    def _check_placeholders(cls, template: str, info: ValidationInfo) -> str:
        content = _CONTENT[str(info.field_name)]
        valid = [name for name in (content, "bot_name", "user_name") if name]
        used = [name for name in _PLACEHOLDER.findall(template) if name]
        if len(used) > MAX_PLACEHOLDERS:
            raise ValueError(f"may contain at most {MAX_PLACEHOLDERS} placeholders")
        if used.count(content) > MAX_COPIES:
            raise ValueError(f"may contain {{{content}}} at most {MAX_COPIES} times")
        for name in used:
            if name not in valid:
                raise ValueError(f"unknown placeholder {{{name}}} ({suggest(name, valid)})")
        if template and content == "message" and content not in used:
            raise ValueError("must contain {message} or be empty")
        return template

    @property
    def templates(self) -> dict[str, str]:
        return self.model_dump(include=set(_CONTENT))

    @property
    def has_system_turn(self) -> bool:
        """Whether `prompt_template` is a whole turn of its own, as in ChatML."""
        opening, closing = around(self.prompt_template, "prompt")
        return (
            bool(opening and closing.strip())
            and closing == around(self.user_template, "message")[1]
        )

    def map(self, change: Callable[[str], str]) -> "Formatter":
        return self.model_copy(update={name: change(text) for name, text in self.templates.items()})

    def broken_placeholders(self) -> dict[str, str]:
        """What is wrong with each template that has a mistyped placeholder, such as `{memory`."""
        problems = {}
        for field, template in self.templates.items():
            literal = _PLACEHOLDER.sub(lambda match: " " if match[1] else match[0], template)
            if match := _NEAR_PLACEHOLDER.search(literal):
                name = re.sub(r"[\W_]|name", "", match[0].lower())
                meant = {"bot": "bot_name", "char": "bot_name", "user": "user_name"}.get(name, name)
                problems[field] = (
                    f"{match[0].strip()!r} is not a placeholder, so it reaches the model as text. "
                    f"Did you mean {{{meant}}}?"
                )
        return problems


Preset = Literal["default", "chatml", "llama3", "chat_template"]


def uses_chat_template(choice: Formatter | Preset) -> bool:
    return choice.use_chat_template if isinstance(choice, Formatter) else choice == "chat_template"


def _with_roles(header: str, end: str, start: str = "") -> Formatter:
    system, user, bot = (header.format(role) for role in ("system", "user", "assistant"))
    return Formatter(
        memory_template=start + system + "{bot_name}'s Persona: {memory}" + end,
        prompt_template=system + "{prompt}" + end,
        bot_template=bot + "{bot_name}: {message}" + end,
        user_template=user + "{user_name}: {message}" + end,
        response_template=bot + "{bot_name}:",
        truncate_by_message=True,
    )


# `chat_template` is missing here because it comes from the model: see `domain.chat.repo_template`.
PRESETS = {
    "default": Formatter(),
    "chatml": _with_roles("<|im_start|>{}\n", "<|im_end|>\n"),
    "llama3": _with_roles(
        "<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>", start="<|begin_of_text|>"
    ),
}
