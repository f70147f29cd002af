"""Prefect's server and UI, on a socket that the launcher has bound."""

import gc
import socket
import sys

import uvicorn


def main() -> None:
    gc.disable()  # Nearly all that the imports make lasts, and no collection need ever walk it.
    from prefect.server.api.server import create_app

    config = uvicorn.Config(create_app(final=True), log_level="warning", timeout_keep_alive=30)
    gc.freeze()
    gc.enable()
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()
