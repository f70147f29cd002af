"""Request and response bodies whose formats are defined by OpenAI and Chaiverse clients."""
