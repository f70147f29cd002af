"""Runs the platform on Kubernetes: installation, Prefect workers and health checks."""
