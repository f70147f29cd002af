"""Garbage collector settings for processes that import torch or Prefect."""

import atexit
import gc


def skip_full_collections() -> None:
    """Call it before those imports, which create millions of long-lived objects.

    Walking them at each full collection, and again at exit, takes a third of a flow's start-up.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)
