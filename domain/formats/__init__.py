"""Parsers for the files that users upload."""
