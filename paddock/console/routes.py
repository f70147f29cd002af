"""Registers the console's pages and static files."""

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from paddock.console import (
    boards,
    comparisons,
    kept,
    reference,
    reviews,
    sign_in,
    submission,
    submit,
    voters,
    voting,
)
from paddock.console.chats import actions, arena, playground

# To add a page, put it in one of these modules, or list a new module's router here.
ROUTERS = (
    boards.router,
    kept.router,
    voters.router,
    submission.router,
    playground.router,
    submit.router,
    arena.router,
    actions.router,
    reviews.router,
    comparisons.router,
    voting.router,
    sign_in.router,
    reference.router,
)
CONSOLE_ROUTES = [route for router in ROUTERS for route in router.routes]


def add_console(app: FastAPI) -> None:
    for router in ROUTERS:
        app.include_router(router, include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[("paddock.console", "static")]))
