"""The rules, free of I/O."""

import atexit
import gc

# Every Paddock process passes here early. Torch and Prefect make millions of objects that last,
# and walking them all, at each full collection and again at exit, is a third of a flow's start.
gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)
