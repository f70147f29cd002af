"""The replica server, speaking the KServe V1 protocol: `python -m gpu.server`."""

import argparse
import asyncio
import logging
import os
import socket
import sys
import threading
import time
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import Field

from domain.conversation import ReplicaHealth, ReplicaRequest, Reply
from domain.errors import Cancelled, InvalidInput, NotFound, PaddockError, explain
from domain.params import GenerationParams
from domain.values import Input, Value, invalid
from gpu.device import hardware
from gpu.engine import Engine
from gpu.generation import Order
from gpu.replica import Ranker, Replica
from gpu.reward import RewardModel

log = logging.getLogger("replica")


class Instances(Input):
    instances: list[ReplicaRequest] = Field(min_length=1, max_length=64)


class Predictions(Value):
    predictions: list[Reply]


def create_app(name: str, replica: Replica | Ranker) -> FastAPI:
    app = FastAPI(openapi_url=None)
    started = finished = 0

    def check(model: str) -> None:
        if model != name:
            raise NotFound(f"This replica serves {name}, not {model}.")

    @app.get("/v1/models/{model}")
    async def health(model: str) -> ReplicaHealth:
        check(model)
        return ReplicaHealth(name=name, ready=True, requests=started, in_flight=started - finished)

    @app.post("/v1/models/{model}:predict")
    async def predict(model: str, body: Instances, request: Request) -> Predictions:
        nonlocal started, finished
        check(model)
        started += 1
        answers = [asyncio.create_task(replica.answer(each)) for each in body.instances]
        work = asyncio.gather(*answers)
        left = asyncio.ensure_future(request.receive())  # After the body, only a disconnect comes.
        left.add_done_callback(lambda _: work.cancel())
        try:
            return Predictions(predictions=await work)
        except asyncio.CancelledError:
            raise Cancelled("The caller left.") from None
        finally:
            finished += 1
            for task in (left, *answers):
                task.cancel()

    async def refuse(request: Request, raised: Exception) -> JSONResponse:
        if isinstance(raised, RequestValidationError):
            raised = invalid(raised.errors())
        error = explain(raised)
        return JSONResponse({"error": str(error)}, error.http_status)

    for kind in (PaddockError, RequestValidationError, Exception):
        app.add_exception_handler(kind, refuse)
    return app


def _load(model: Path | None, ranker: Path | None) -> Replica | Ranker:
    if model is None:
        if ranker is None:
            raise InvalidInput("Give --model, --ranker, or both.")
        return Ranker(RewardModel(ranker))
    engine = Engine(model)
    # The kernels compile on first use, and no request should pay for that.
    engine.submit(Order([0], GenerationParams(max_output_tokens=2), full_length=True)).result()
    return Replica(engine, RewardModel(ranker) if ranker else None)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", required=True)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--ranker", type=Path)
    parser.add_argument("--socket", type=int, required=True, help="a bound socket's descriptor")
    parser.add_argument("--parent", type=int, help="end when this process does")
    args = parser.parse_args()
    if args.parent:
        threading.Thread(target=_end_with, args=(args.parent,), daemon=True).start()
    logging.basicConfig(level=logging.INFO, format="%(message)s")

    began = time.monotonic()
    log.info("Loading the model on %s", hardware())
    try:
        replica = _load(args.model, args.ranker)
    except Exception as error:
        sys.exit(str(explain(error)))
    log.info("Loaded in %.1f s", time.monotonic() - began)
    config = uvicorn.Config(
        create_app(args.name, replica),
        log_level="warning",
        timeout_keep_alive=30,
        timeout_graceful_shutdown=2,
    )
    uvicorn.Server(config).run([socket.socket(fileno=args.socket)])


if __name__ == "__main__":
    main()
