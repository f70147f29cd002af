"""The user-facing layer: the CLI, the HTTP API, the web console and the launchers."""
