"""All that imports torch: quantizer, engine, rankers, classifier and the replica server."""

import os

# By default, OpenMP's idle threads spin. Beside other work they use up the time that the thread
# they wait for needs. The library reads this once, when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
