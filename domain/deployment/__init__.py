"""Model files, artifacts, replicas, GPUs and latency."""
