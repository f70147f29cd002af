"""What people touch: the CLI, the HTTP API and the one-machine launcher."""
