"""The pages where people chat: the arena and the playground."""
