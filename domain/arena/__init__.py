"""Battles, votes and ratings."""
