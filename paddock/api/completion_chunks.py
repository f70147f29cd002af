"""Turns the choices of a completion into stream chunks while they are generated."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any

from blocks.concurrency import gather
from domain.chat.conversation import Reply
from domain.chat.streaming import OnText
from paddock.api.schemas.completions import Completion

Generate = Callable[[OnText], Awaitable[Reply]]  # makes one choice
Finish = Callable[[Sequence[Reply]], Awaitable[Completion]]  # makes the whole response


async def chunks(
    completion: Completion,
    choices: Sequence[Generate],
    with_usage: bool,
    finish: Finish | None = None,
) -> AsyncGenerator[dict[str, Any]]:
    """Yield nothing until there is text, so that an error before then can keep its status."""
    # Generation never waits for the client, so a slow reader does not keep a replica awake.
    pieces: asyncio.Queue[tuple[int, str] | None] = asyncio.Queue()
    sent = Counter[int]()  # characters, by choice

    def receive(index: int, text: str) -> None:
        pieces.put_nowait((index, text))

    generations = (generate(partial(receive, index)) for index, generate in enumerate(choices))
    work = asyncio.create_task(gather(generations))
    work.add_done_callback(lambda _: pieces.put_nowait(None))
    try:
        piece = await pieces.get()
        if piece is None:
            work.result()
        # OpenAI's client needs the choices to begin in order, whichever has text first.
        for index in range(len(choices)):
            yield completion.chunk(index, "", first=True)
        while piece:
            index, text = piece
            sent[index] += len(text)
            yield completion.chunk(index, text)
            piece = await pieces.get()
        replies = work.result()
    finally:
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)

    completion = await finish(replies) if finish else completion.finished(replies)
    for chunk in _endings(completion, replies, sent):
        yield chunk
    if with_usage:
        yield completion.usage_chunk()


def _endings(
    completion: Completion, replies: Sequence[Reply], sent: Counter[int]
) -> Iterator[dict[str, Any]]:
    """The rest of each choice. The last chunk has the warnings."""
    report = completion.model_dump(mode="json", include={"truncated", "warnings"})
    for index, reply in enumerate(replies):
        # A reply that was chosen among several has not been streamed, and goes word by word.
        for word in re.findall(r"\s*\S+|\s+", reply.model_output[sent[index] :]):
            yield completion.chunk(index, word)
        final = completion.chunk(index, "", finish=reply.chosen.finish)
        yield final | report if index == len(replies) - 1 else final
