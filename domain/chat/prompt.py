"""Renders a conversation as a prompt that fits a token budget."""

from collections.abc import Callable, Iterator
from functools import partial

from domain.chat.conversation import Conversation, Message
from domain.chat.formatter import Formatter, fill
from domain.errors import InvalidInput

CUT_TOKENS = 128  # Cutting a text changes at most this many tokens near the cut.


def render(formatter: Formatter, conversation: Conversation) -> str:
    parts = _Parts(formatter, conversation)
    history = "".join(parts.turn(message) for message in conversation.chat_history)
    return parts.memory() + parts.prompt() + history + parts.response()


def fit(
    formatter: Formatter, conversation: Conversation, budget: int, count: Callable[[str], int]
) -> str:
    """Render the prompt, truncated to `budget` tokens as measured by `count`.

    Text is dropped in this order: the oldest history, memory beyond half of the budget, the end of
    the scene prompt, the rest of memory, the start of the newest message. Only user-supplied text
    is cut, never a template. Tokens are counted on the joined text, as they can merge across parts.
    """
    count = partial(_count_up_to, budget, count)
    whole = render(formatter, conversation)
    if count(whole) <= budget:
        return whole

    parts = _Parts(formatter, conversation)
    response = parts.response()

    def fits(text: str) -> bool:
        return count(text + response) <= budget

    if not fits(""):
        raise InvalidInput(
            f"The response template alone is longer than max_input_tokens ({budget}).",
            "Shorten the template or the names in it.",
        )

    older = list(conversation.chat_history)
    newest = ""
    if older:
        last = older.pop()
        newest = _longest(len(last.message), lambda n: parts.turn(last, n), fits)
    memory = _longest(
        len(conversation.memory),
        parts.memory,
        lambda text: count(text) <= budget // 2 and fits(text + newest),
    )
    head = memory + _longest(
        len(conversation.prompt), parts.prompt, lambda text: fits(memory + text + newest)
    )

    turns = [parts.turn(message) for message in older]
    kept = _largest(len(turns), lambda n: fits(head + "".join(turns[len(turns) - n :]) + newest))
    history = "".join(turns[len(turns) - kept :]) + newest
    if kept < len(turns) and not formatter.truncate_by_message:
        cut = older[-kept - 1]
        start = _longest(
            len(cut.message), lambda n: parts.turn(cut, n), lambda text: fits(head + text + history)
        )
        if start != parts.turn(cut, 0):  # Do not render a turn with no text.
            history = start + history
    return head + history + response


def last_tokens(text: str, count: int, encode: Callable[[str], list[int]]) -> list[int]:
    """`encode(text)[-count:]`, without tokenizing the start of a long text."""
    for size in _growing_lengths(count, len(text)):
        if len(tokens := encode(text[-size:])) > count + CUT_TOKENS:
            return tokens[-count:]
    return encode(text)[-count:]


def _count_up_to(limit: int, count: Callable[[str], int], text: str) -> int:
    """Count exactly up to `limit`. For longer text, stop once the limit is clearly exceeded."""
    for size in _growing_lengths(limit, len(text)):
        if (tokens := count(text[:size])) > limit + CUT_TOKENS:
            return tokens
    return count(text)


def _growing_lengths(tokens: int, characters: int) -> Iterator[int]:
    """Yield doubling lengths, starting with one that usually has more than `tokens` tokens."""
    size = 6 * (tokens + CUT_TOKENS)
    while size < characters:
        yield size
        size *= 2


class _Parts:
    """Renders each part of a prompt with at most `size` characters of the user's text."""

    def __init__(self, formatter: Formatter, conversation: Conversation) -> None:
        self._formatter = formatter
        self._chat = conversation

    def memory(self, size: int | None = None) -> str:
        return self._fill(self._formatter.memory_template, memory=self._chat.memory[:size])

    def prompt(self, size: int | None = None) -> str:
        return self._fill(self._formatter.prompt_template, prompt=self._chat.prompt[:size])

    def turn(self, message: Message, size: int | None = None) -> str:
        from_user = self._chat.is_users(message)
        template = self._formatter.user_template if from_user else self._formatter.bot_template
        text = message.message
        return self._fill(template, message=text if size is None else text[len(text) - size :])

    def response(self) -> str:
        return self._fill(self._formatter.response_template)

    def _fill(self, template: str, **content: str) -> str:
        return fill(template, self._chat.names | content)


def _longest(size: int, part: Callable[[int], str], fits: Callable[[str], bool]) -> str:
    """Render the part with as much text as fits, or return "" if even its template does not."""
    text = part(_largest(size, lambda n: fits(part(n))))
    return text if fits(text) else ""


def _largest(maximum: int, fits: Callable[[int], bool]) -> int:
    """Binary-search for the largest n up to `maximum` that fits, or 0."""
    if fits(maximum):
        return maximum
    low, high = 0, maximum
    while high - low > 1:
        middle = (low + high) // 2
        if fits(middle):
            low = middle
        else:
            high = middle
    return low
