"""Text generation: the built-in engine, and vLLM."""
