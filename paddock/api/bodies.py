"""Refuses a body that is too large or too deep, while it arrives."""

import json

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from starlette.types import Message, Receive

from domain.nesting import TOO_DEEP, too_deep

MEGABYTE = 1_000_000


def bounded(request: Request, megabytes: float, setting: str, is_json: bool) -> Receive:
    """It raises `HTTPException`, since FastAPI turns all else from a body's reader into 400."""
    most, stated = megabytes * MEGABYTE, request.headers.get("Content-Length", "")
    size, chunks = 0, []

    def require_fit(count: float) -> None:
        if count > most:
            cause = f"The body is larger than {megabytes:g} MB."
            raise HTTPException(413, f"{cause} Send less, or raise the setting {setting}.")

    async def receive() -> Message:
        nonlocal size
        require_fit(float(stated) if stated.isdecimal() else 0)
        message = await request.receive()
        chunk = message.get("body", b"")
        require_fit(size := size + len(chunk))
        if is_json:
            chunks.append(chunk)
            if not message.get("more_body"):
                body = b"".join(chunks)
                chunks.clear()
                small = len(body) < 50_000  # Not worth a thread.
                if _too_deep(body) if small else await run_in_threadpool(_too_deep, body):
                    raise HTTPException(422, f"The body is {TOO_DEEP}. Send a flatter one.")
        return message

    return receive


def _too_deep(body: bytes) -> bool:
    return too_deep(body.decode(json.detect_encoding(body), "replace"))
