"""The outside context: settings, Hub, artifact store, runtime and ledger."""
