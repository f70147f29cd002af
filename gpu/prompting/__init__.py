"""Builds a model's prompt with its tokenizer and its chat template."""
