"""Commands that work on models without a running platform."""
