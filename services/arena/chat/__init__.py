"""The model `arena`: contestants reply in ordinary chat, and the ledger notes who is kept."""
