"""Everything that imports torch: quantizer, engine, rankers, classifier and replica server."""

import os

from domain.gc_tuning import skip_full_collections

# Idle OpenMP threads spin by default. On a busy machine that starves the thread they wait for.
# OpenMP reads this variable once, when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
skip_full_collections()
