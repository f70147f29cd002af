"""Serves the application on a socket."""

import gc
import socket

import uvicorn

from paddock.api.app import create_app
from services.context import Context


def serve(context: Context, listener: socket.socket) -> None:
    config = uvicorn.Config(
        create_app(context),
        log_level="warning",
        timeout_keep_alive=30,
        # Another pod takes new requests meanwhile. On one machine, somebody waits for Ctrl-C.
        timeout_graceful_shutdown=20 if context.on_cluster else 1,
    )
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 10)  # `domain` raised it, for short-lived runs.
    uvicorn.Server(config).run([listener])
