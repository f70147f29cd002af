"""Profiles, safety scores, judges and reward models."""
