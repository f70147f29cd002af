"""Turns a submission's settings into the files that transformers reads beside its weights."""
