"""Reading a model: config, tokenizer, weights and adapters."""
