"""The replica server, speaking the KServe V1 protocol: `python -m gpu.server`."""

import argparse
import asyncio
import hashlib
import hmac
import json
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from pathlib import Path
from typing import get_args

import psutil
import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import Field

from domain.chat.conversation import ReplicaHealth, ReplicaRequest, Reply
from domain.chat.params import GenerationParams
from domain.chat.streaming import ReplicaEvent
from domain.deployment.artifact import MANIFEST, Manifest
from domain.deployment.resources import CANNOT_LOAD, EngineName
from domain.errors import (
    Cancelled,
    InvalidInput,
    NotFound,
    PaddockError,
    StorageError,
    Unauthenticated,
    explain,
)
from domain.keys import digest
from domain.values import Input, Value, invalid
from gpu.device import device
from gpu.engine.builtin import Engine
from gpu.engine.generation import GenerationRequest
from gpu.engine.vllm import start_vllm
from gpu.replica import Ranker, Replica, load_ranker

log = logging.getLogger("replica")


class Instances(Input):
    instances: list[ReplicaRequest] = Field(min_length=1, max_length=64)


class Predictions(Value):
    predictions: list[Reply]


def create_app(name: str, replica: Replica | Ranker, key_digest: str | None = None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    started = finished = 0

    def check_name(model: str) -> None:
        if model != name:
            raise NotFound(f"This replica serves {name}, not {model}.")

    async def authenticate(request: Request) -> None:
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if key_digest and not hmac.compare_digest(digest(key), key_digest):
            raise Unauthenticated(
                "A replica only accepts requests from its platform.", "Chat through the API."
            )

    @app.get("/v1/models/{model}")
    async def health(model: str) -> ReplicaHealth:
        check_name(model)
        return ReplicaHealth(
            name=name,
            ready=True,
            on_gpu=device().type == "cuda",
            requests=started,
            in_flight=started - finished,
            step_seconds=await replica.step_seconds(),
        )

    @app.post("/v1/models/{model}:predict", dependencies=[Depends(authenticate)])
    async def predict(model: str, body: Instances, request: Request) -> Predictions:
        nonlocal started, finished
        check_name(model)
        started += 1
        answers = [asyncio.create_task(replica.answer(each)) for each in body.instances]
        work = asyncio.gather(*answers)
        # The body has been read, so the next message can only be a disconnect.
        disconnect = asyncio.ensure_future(request.receive())
        disconnect.add_done_callback(lambda _: work.cancel())
        try:
            return Predictions(predictions=await work)
        except asyncio.CancelledError:
            raise Cancelled("The client disconnected.") from None
        finally:
            finished += 1
            for task in (disconnect, *answers):
                task.cancel()

    @app.post("/v1/models/{model}:stream", dependencies=[Depends(authenticate)])
    async def stream(model: str, body: ReplicaRequest) -> StreamingResponse:
        check_name(model)

        async def lines() -> AsyncIterator[str]:
            nonlocal started, finished
            started += 1
            try:
                async with aclosing(_events(replica, body)) as events:
                    async for event in events:
                        # In ASCII, because httpx also ends a line at Unicode's line separators.
                        yield json.dumps(event.model_dump(mode="json")) + "\n"
            finally:
                finished += 1

        return StreamingResponse(lines(), media_type="application/jsonl")

    async def error_response(request: Request, raised: Exception) -> JSONResponse:
        if isinstance(raised, RequestValidationError):
            raised = invalid(raised.errors())
        error = explain(raised)
        return JSONResponse({"error": str(error)}, error.http_status)

    for kind in (PaddockError, RequestValidationError, Exception):
        app.add_exception_handler(kind, error_response)
    return app


async def _events(
    replica: Replica | Ranker, request: ReplicaRequest
) -> AsyncGenerator[ReplicaEvent]:
    """Closing or cancelling this cancels the work."""
    loop = asyncio.get_running_loop()
    pieces: asyncio.Queue[str | None] = asyncio.Queue()

    def on_text(text: str) -> None:  # runs in the engine's thread
        loop.call_soon_threadsafe(pieces.put_nowait, text)

    answer = asyncio.create_task(replica.answer(request, on_text))
    answer.add_done_callback(lambda _: pieces.put_nowait(None))
    try:
        while (text := await pieces.get()) is not None:
            yield ReplicaEvent(text=text)
        yield ReplicaEvent(reply=answer.result())
    except Exception as raised:
        error = explain(raised)
        yield ReplicaEvent(error=str(error), status=error.http_status)
    finally:
        answer.cancel()


def _verify_checksums(folder: Path) -> None:
    for name, checksum in Manifest.read((folder / MANIFEST).read_bytes()).sha256.items():
        with (folder / name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != checksum:
                raise StorageError(
                    f"{name} does not match its checksum.", "Tear down and resubmit."
                )


def _load(model: Path | None, ranker: Path | None, engine_name: str) -> Replica | Ranker:
    reward = load_ranker(ranker) if ranker else None
    if model is None:
        if reward is None:
            raise InvalidInput("Pass --model, --ranker, or both.")
        return Ranker(reward)
    engine = start_vllm(model) if engine_name == "vllm" else Engine(model)
    # Warm up, so that no real request waits for the kernels to compile.
    warm_up = GenerationRequest([0], GenerationParams(max_output_tokens=2), full_length=True)
    engine.submit(warm_up).result()
    return Replica(engine, reward)


def _exit_with_parent(parent: int) -> None:
    with suppress(psutil.NoSuchProcess):
        psutil.Process(parent).wait()
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", required=True)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--ranker", type=Path)
    parser.add_argument("--engine", choices=get_args(EngineName), default="builtin")
    parser.add_argument("--key-digest", help="SHA-256 of the key that requests must send")
    parser.add_argument("--verify", action="store_true", help="check the files' checksums first")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--socket", type=int, help="bound socket descriptor, instead of --port")
    parser.add_argument("--parent", type=int, help="exit when the process with this id exits")
    args = parser.parse_args()
    if args.parent:
        threading.Thread(target=_exit_with_parent, args=(args.parent,), daemon=True).start()
    logging.basicConfig(format="%(message)s", force=True)
    log.setLevel(logging.INFO)

    started = time.monotonic()
    log.info("Loading the model with the %s engine, on %s", args.engine, device())
    try:
        for folder in (args.model, args.ranker):
            if folder and args.verify:
                _verify_checksums(folder)
        replica = _load(args.model, args.ranker, args.engine)
    except Exception as error:
        sys.exit(f"{CANNOT_LOAD}{explain(error)}")
    log.info("Loaded in %.1f s", time.monotonic() - started)
    config = uvicorn.Config(
        create_app(args.name, replica, args.key_digest),
        host=args.host,
        port=args.port,
        log_level="warning",
        timeout_keep_alive=30,
        timeout_graceful_shutdown=2,
    )
    sockets = [socket.socket(fileno=args.socket)] if args.socket else None
    uvicorn.Server(config).run(sockets)


if __name__ == "__main__":
    main()
