"""The Prefect flows, one a file, and what they share."""
