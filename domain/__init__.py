"""The rules, as pure functions and frozen models. No I/O."""
