"""The API's routes, one module per subject. `ROUTERS` in `paddock.api.app` lists them."""
