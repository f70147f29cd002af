"""Makes a copy of an artifact reproduce a submission in transformers. It reads no weights."""
