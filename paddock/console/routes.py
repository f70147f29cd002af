"""All of the console's routes."""

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from paddock.console import arena, boards, playground, reference, sign_in, submission, submit


def add_console(app: FastAPI) -> None:
    for pages in (boards, submission, playground, submit, arena, sign_in, reference):
        app.include_router(pages.router, include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[("paddock.console", "static")]))
