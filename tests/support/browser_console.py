"""One server on a seeded ledger, for all the browser tests of a file."""

from types import SimpleNamespace
from uuid import uuid4

import pytest

from blocks.settings import Settings
from domain.arena.ratings import Ratings
from domain.arena.standing import LengthEffect, ranked
from domain.arena.tally import vote_frame
from domain.formats.votes.file import read_votes
from domain.submission.leaderboard import HUMAN_BOARD, LENGTH_BOARD
from domain.submission.lifecycle import Status
from domain.submission.submission import Developer
from paddock.api.app import create_app
from services.context import Context
from services.runs.subjects import JudgingSubject, SubmissionSubject
from tests.support.browser import served
from tests.support.console import deployed
from tests.support.ledger import move, submit

REFUSALS = (401, 403, 409, 413, 422, 503)
SMOL = "HuggingFaceTB/SmolLM2-135M"


def seed(context):
    """Two versions of Ann's model, Alice's (which is returned), and an outside model that leads."""
    first, second = (
        deployed(context, "Smol", speed, generation_params={"temperature": temperature})
        for speed, temperature in ((1, 0.7), (2, 1.2))
    )
    eclair = submit(context.ledger, Developer(uid="alice"), model_repo=SMOL, model_name="Éclair")
    move(context.ledger, eclair, Status.DEPLOYED)
    results = [  # with the wins, ties and losses of the first
        ("GPT-4", first, 90, 5, 5),
        ("GPT-4", eclair.id, 90, 5, 5),
        (first, second, 60, 30, 10),
        (second, eclair.id, 40, 20, 40),
    ]
    rows = ["a,b,winner"]
    for a, b, *counts in results:
        for label, count in zip(("a", "tie", "b"), counts, strict=True):
            rows += [f"{a},{b},{label}"] * count
    file = read_votes("\n".join(rows).encode(), "votes", None)
    context.ledger.imports.add(file)
    standings = ranked(Ratings(vote_frame(file.votes)).standings())
    boards = context.ledger.leaderboards
    boards.publish(HUMAN_BOARD, standings, len(file.votes), left_out=40)
    mirrored = [
        each.model_copy(
            update={"rating": 2000 - each.rating, "low": 2000 - each.high, "high": 2000 - each.low}
        )
        for each in standings
    ]
    effect = LengthEffect(coefficient=150, low=90, high=210, votes=388, votes_without_lengths=12)
    boards.publish(LENGTH_BOARD, mirrored, 388, length_effect=effect)
    return eclair.id


@pytest.fixture(scope="module")
def console(tmp_path_factory, hub_server):
    home = tmp_path_factory.mktemp("console")
    settings = Settings(
        home=home,
        hub_endpoint=hub_server.url,
        max_live_submissions=2,
        max_upload_mb=1,
        arena_model=True,
        screen_voters=True,
    )
    context = Context.configured(settings)
    context.ledger.migrate()
    eclair = seed(context)
    with pytest.MonkeyPatch.context() as patch, served(create_app(context)) as url:
        for subject in (SubmissionSubject, JudgingSubject):
            patch.setattr(subject, "call_prefect", lambda *_, **__: None)
        yield SimpleNamespace(url=url, context=context, ledger=context.ledger, eclair=eclair)


@pytest.fixture
def visit(console, open_page):
    """Opens a path as a developer, by default a new one."""

    def visit_(path, developer=None, expected=REFUSALS, **options):
        page = open_page(expected, base_url=console.url, **options)
        page.key = sign_in(console, page, developer or Developer(uid=uuid4().hex[:8]))
        page.goto(path)
        return page

    return visit_


def sign_in(console, page, developer):
    key = console.ledger.api_keys.create(developer)
    headers = {"Authorization": f"Bearer {key.key}"}
    page.request.get(page.request.post("/sign-in-links", headers=headers).json()["path"])
    return key
