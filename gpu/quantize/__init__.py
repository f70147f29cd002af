"""Writing a quantized model, and measuring its fidelity."""
