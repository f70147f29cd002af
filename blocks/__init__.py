"""Access to the outside world: settings, Hub, artifact store, runtime and ledger."""
