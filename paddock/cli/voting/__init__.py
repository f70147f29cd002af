"""Commands that collect, import and export votes."""
