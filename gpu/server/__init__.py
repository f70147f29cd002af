"""The replica server: `python -m gpu.server`."""

from gpu.server.app import create_app
from gpu.server.command import main

__all__ = ["create_app", "main"]
