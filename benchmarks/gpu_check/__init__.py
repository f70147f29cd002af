"""The code of `scripts/gpu-check`. docs/speed.md has the method."""
