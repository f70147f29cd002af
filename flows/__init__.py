"""The Prefect flows, one per file. `prefect.yaml` deploys them."""

from domain.deployment.shared_cache import skip_cache_if_read_only
from domain.gc_tuning import skip_full_collections

# Prefect starts a run by importing its flow, so there is no earlier place for these.
skip_full_collections()
skip_cache_if_read_only()
