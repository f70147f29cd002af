"""Where a reply starts and ends in a model's output, and where its thinking does."""

import re
from collections.abc import Callable
from typing import NamedTuple

from domain.chat.adaptations import ChatMessage
from domain.chat.formatter import Formatter, around
from domain.chat.repo_template import RepoTemplate

# A control token by its spelling alone, since a fine-tune's tokenizer may not know it as one.
_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_OPEN_THOUGHT = re.compile(r"<([\w:]*(?:think|thought|reason)\w*)>\s*\Z")
_QUESTION, _THOUGHT, _ANSWER, _FOLLOW_UP = (f"PADDOCK{number}TURN" for number in range(4))


class Thinking(NamedTuple):
    """The text before a thought, and the text between it and the reply."""

    opening: str
    closing: str

    @property
    def start(self) -> str:
        return _first_marker(self.opening)

    @property
    def end(self) -> str:
        return _first_marker(self.closing)

    def leading(self, text: str) -> re.Match[str] | None:
        """A whole thought at the start of a text, as its opening, its content and its closing."""
        opening, closing = (re.escape(part.strip()) for part in self)
        return re.match(rf"(\s*{opening})(.*?)({closing})", text, re.DOTALL)


THINK_TAGS = Thinking("<think>\n", "\n</think>\n\n")
# For formatters, and for chat templates that do not show how they write a thought.
THINKING_FORMATS = (
    THINK_TAGS,
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<seed:think>", "</seed:think>"),
    Thinking("<|START_THINKING|>", "<|END_THINKING|>"),
    Thinking("<|inner_prefix|>", "<|inner_suffix|>"),
    Thinking("<|channel>thought\n", "\n<channel|>"),
    Thinking(
        "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
    ),
)


class Markers(NamedTuple):
    """What follows the prompt, by the rules of its format."""

    reply_opening: str  # between the prompt and a reply without a thought
    turn_ends: tuple[str, ...]
    thinking: Thinking
    thought_opening: str  # between the prompt and a thought

    @classmethod
    def of_formatter(cls, formatter: Formatter, thinking: Thinking) -> "Markers":
        _, closing = around(formatter.bot_template, "message")
        end = _MARKER.match(closing.lstrip())
        return cls._after(formatter.response_template, (end[0],) if end else (), thinking)

    @classmethod
    def of_template(cls, template: RepoTemplate, known: Thinking) -> "Markers":
        """Read the markers off sample chats."""
        question = ChatMessage("user", _QUESTION)
        exchange = [question, ChatMessage("assistant", _ANSWER)]
        follow_up = ChatMessage("user", _FOLLOW_UP)
        header = template.render([question], "reply").rpartition(_QUESTION)[2]
        before, after = _split(template.render(exchange, "closed"), _QUESTION, _ANSWER)
        between, _ = _split(template.render([*exchange, follow_up], "reply"), _ANSWER, _FOLLOW_UP)
        # Without control tokens, the turn ends where the user's header starts.
        ends = _MARKER.findall(between + after) or between.strip().splitlines()[:1]
        markers = cls._after(header, tuple(dict.fromkeys(ends)), known)

        rest = before.removeprefix(header).rstrip(" ") if before.startswith(header) else ""
        # A template that gives only past replies an empty thought leaves the choice to the model.
        if rest and not known.leading(rest):
            markers = markers._replace(reply_opening=rest)
        reasoned = template.render_with_thought(_QUESTION, _THOUGHT, _ANSWER)
        opening, _ = _split(reasoned, _QUESTION, _THOUGHT)
        closing, _ = _split(reasoned, _THOUGHT, _ANSWER)
        if template.thinking and _THOUGHT in reasoned and opening.startswith(header):
            markers = markers._replace(
                thinking=markers.thinking._replace(closing=closing),
                thought_opening=opening.removeprefix(header),
            )
        return markers

    @classmethod
    def _after(cls, header: str, turn_ends: tuple[str, ...], thinking: Thinking) -> "Markers":
        """A header that opens a thought needs it closed before a reply, and not opened again."""
        if (tag := _OPEN_THOUGHT.search(header)) and f"<{tag[1]}>" != thinking.start:
            thinking = Thinking(tag[0], f"\n</{tag[1]}>\n\n")
        if header.rstrip().endswith(thinking.opening.rstrip()):
            return cls(thinking.closing, turn_ends, thinking, thought_opening="")
        return cls("", turn_ends, thinking, thought_opening=thinking.opening)


def thinking_format(is_token: Callable[[str], bool]) -> Thinking:
    """The format that the vocabulary has tokens for. Without any, models spell out `<think>`."""
    return next((each for each in THINKING_FORMATS if is_token(each.start)), THINK_TAGS)


def _first_marker(text: str) -> str:
    marker = _MARKER.search(text)
    return marker[0] if marker else text.strip()


def _split(text: str, first: str, second: str) -> tuple[str, str]:
    """The text between two words, and the text after the second."""
    between, _, after = text.rpartition(first)[2].partition(second)
    return between, after
