"""All of the console's routes."""

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from paddock.console import arena, boards, playground, reference, sign_in, submission, submit

_PAGES = (boards, submission, playground, submit, arena, sign_in, reference)
CONSOLE_ROUTES = [route for pages in _PAGES for route in pages.router.routes]


def add_console(app: FastAPI) -> None:
    for pages in _PAGES:
        app.include_router(pages.router, include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[("paddock.console", "static")]))
