"""The web console: server-rendered pages, with one small script for live updates."""
