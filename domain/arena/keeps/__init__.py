"""The model `arena`: which replies people keep in ordinary chat. See docs/kept.md."""
