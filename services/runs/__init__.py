"""Queues and starts flow runs, and provides `current()` to their stages."""
