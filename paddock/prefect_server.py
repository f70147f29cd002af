"""Prefect's server and UI, on a socket that the launcher has bound."""

import socket
import sys

import uvicorn
from prefect.server.api.server import create_app

if __name__ == "__main__":
    config = uvicorn.Config(create_app(final=True), log_level="warning", timeout_keep_alive=30)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
