"""Conversations, prompts, sampling parameters and replies."""
