"""Replicas: starting, waking and checking them, and sending them chats."""
