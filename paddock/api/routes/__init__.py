"""The routes, one subject a file. `paddock.api.app` lists them."""
