"""All that imports torch: quantizer, engine, rankers, classifier and the replica server."""
