"""Simulated voters and chatters for benchmarks/arena.py."""
