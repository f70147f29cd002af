"""Serves the application on a socket."""

import gc
import socket

import uvicorn

from flows.world import World
from paddock.api.app import create_app


def serve(world: World, listener: socket.socket) -> None:
    config = uvicorn.Config(
        create_app(world),
        log_level="warning",
        timeout_keep_alive=30,
        # Another pod takes new requests meanwhile. On one machine, somebody waits for Ctrl-C.
        timeout_graceful_shutdown=20 if world.on_cluster else 1,
    )
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 10)  # `domain` raised it, for short-lived runs.
    uvicorn.Server(config).run([listener])
