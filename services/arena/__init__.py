"""Battles, votes and retirement."""
