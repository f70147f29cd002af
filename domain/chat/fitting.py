"""Truncates a prompt to a token budget, and says what was left out."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from domain.chat.draft import Draft, Line, PromptFormat
from domain.chat.truncation import Truncation
from domain.errors import InvalidInput

CUT_TOKENS = 128  # Cutting a text changes at most this many tokens near the cut.
FIRST_WINDOW = 64  # messages

Count = Callable[[str], int]


def fit(form: PromptFormat, whole: Draft, budget: int, count: Count) -> tuple[str, Truncation]:
    """Render the prompt, truncated to `budget` tokens as measured by `count`.

    Text is dropped in this order: the oldest history, persona beyond half of the budget, the end of
    the scene, the rest of the persona, the newest messages. Only user-supplied text is cut, never a
    template. Tokens are counted on the whole prompt, as they can merge across parts.
    """
    count = partial(_count_up_to, budget, count)

    def fits(draft: Draft) -> bool:
        return count(form.render(draft)) <= budget

    def grown(draft: Draft, size: int, grow: Callable[[int], Draft]) -> Draft:
        """`grow(n)` for the largest n that fits, or `draft` if even `grow(0)` does not."""
        largest = grow(_largest(size, lambda n: fits(grow(n))))
        return largest if fits(largest) else draft

    # Some templates take quadratic time, so never render much more history than can fit.
    window = FIRST_WINDOW
    while window < len(whole.lines) and fits(Draft(None, None, whole.lines[-window:])):
        window *= 2
    if window >= len(whole.lines) and count(text := form.render(whole)) <= budget:
        return text, Truncation()
    empty = Draft(None, None, ())
    if not fits(empty):
        raise InvalidInput(
            f"The template alone is longer than max_input_tokens ({budget}).",
            "Raise max_input_tokens, or shorten the template or the names in it.",
        )

    older, newest = _split_off_newest(whole.lines[-window:])
    longest = max((len(line.text) for line in newest), default=0)
    core = grown(empty, longest, lambda n: replace(empty, lines=_shortened(newest, n)))

    persona = whole.persona or ""
    share = _largest(len(persona), lambda n: count(form.persona(persona[:n])) <= budget // 2)
    introduced = core
    if count(form.persona(persona[:share])) <= budget // 2:
        introduced = grown(core, share, lambda n: replace(core, persona=persona[:n]))
    scene = whole.scene or ""
    head = grown(introduced, len(scene), lambda n: replace(introduced, scene=scene[:n]))

    def with_history(lines: tuple[Line, ...]) -> Draft:
        return replace(head, lines=lines + head.lines)

    kept = _largest(len(older), lambda n: fits(with_history(older[len(older) - n :])))
    history = older[len(older) - kept :]
    if kept < len(older) and form.cuts_messages:
        cut = (older[-kept - 1],)
        size = _largest(
            len(cut[0].text), lambda n: fits(with_history(_shortened(cut, n) + history))
        )
        if size:
            history = _shortened(cut, size) + history
    return form.render(with_history(history)), _lost(whole, with_history(history))


def fit_text(text: str, budget: int, count: Count) -> tuple[str, Truncation]:
    """Keep the end of a prompt that has no parts."""

    def fits(size: int) -> bool:
        return _count_up_to(budget, count, text[len(text) - size :]) <= budget

    lost = len(text) - _largest(len(text), fits)
    return text[lost:], Truncation(prompt_characters=lost)


def _split_off_newest(lines: tuple[Line, ...]) -> tuple[tuple[Line, ...], tuple[Line, ...]]:
    """The newest lines are the last one spoken, and the system messages next to it."""
    start = len(lines)
    while start and lines[start - 1].role == "system":
        start -= 1
    start = max(0, start - 1)
    while start and lines[start - 1].role == "system":
        start -= 1
    return lines[:start], lines[start:]


def _shortened(lines: tuple[Line, ...], size: int) -> tuple[Line, ...]:
    """At most `size` characters of each: the start of an instruction, or the end of a message."""

    def cut(line: Line) -> str:
        if line.role == "system":
            return line.text[:size]
        return line.text[max(0, len(line.text) - size) :]

    return tuple(line._replace(text=cut(line)) for line in lines)


def _lost(whole: Draft, kept: Draft) -> Truncation:
    dropped = len(whole.lines) - len(kept.lines)
    pairs = zip(whole.lines[dropped:], kept.lines, strict=True)
    return Truncation(
        messages=dropped,
        message_characters=sum(len(before.text) - len(after.text) for before, after in pairs),
        memory_characters=len(whole.persona or "") - len(kept.persona or ""),
        prompt_characters=len(whole.scene or "") - len(kept.scene or ""),
    )


def last_tokens(text: str, count: int, encode: Callable[[str], list[int]]) -> list[int]:
    """`encode(text)[-count:]`, without tokenizing the start of a long text."""
    for size in _growing_lengths(count, len(text)):
        if len(tokens := encode(text[-size:])) > count + CUT_TOKENS:
            return tokens[-count:]
    return encode(text)[-count:]


def _count_up_to(limit: int, count: Count, text: str) -> int:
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
