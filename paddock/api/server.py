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
        # On a cluster, another pod takes new requests. On one machine, Ctrl-C should be quick.
        timeout_graceful_shutdown=20 if context.on_cluster else 1,
    )
    gc.freeze()
    # A server runs for long, so undo `skip_full_collections`.
    gc.set_threshold(*gc.get_threshold()[:2], 10)
    uvicorn.Server(config).run([listener])
