"""The files that users bring, parsed from bytes."""
