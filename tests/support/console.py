"""The console on an empty ledger, and clients that post its forms."""

import csv
import io
import re

import pytest
from fastapi.testclient import TestClient

from blocks.settings import Settings
from domain.arena.ratings import Ratings
from domain.arena.standing import ranked
from domain.arena.tally import vote_frame
from domain.deployment.latency import Level, Profile
from domain.formats.votes.file import read_votes
from domain.submission.friendliness import Sample, Score, Verdict, method
from domain.submission.leaderboard import HUMAN_BOARD
from domain.submission.lifecycle import Status
from domain.submission.submission import Developer
from paddock.api.app import create_app
from services.context import Context
from tests.support.ledger import move, submit

MARKUP = "\"'><blink>{{7*7}}</textarea></title>"
ANN = Developer(uid="ann")


@pytest.fixture
def context(tmp_path, database_url, hub_server):
    url = {"database_url": database_url} if database_url.startswith("postgresql") else {}
    context = Context.configured(Settings(home=tmp_path, hub_endpoint=hub_server.url, **url))
    context.ledger.migrate()
    return context


def browser(context, developer=None):
    client = TestClient(create_app(context))
    if developer:
        post(client, "/sign-in", key=context.ledger.api_keys.create(developer).key)
    return client


def post(client, path, **fields):
    [token] = set(re.findall(r'name="csrf" value="(\w+)"', client.get("/sign-in").text))
    return client.post(path, data={"csrf": token} | fields)


def deployed(context, name, speed=1.0, **spec):
    submission = submit(context.ledger, ANN, model_name=name, **spec)
    verdict = Verdict(family_friendly=False, risk=0.9)
    flagged = Sample(
        number=0,
        probe_id="p",
        provoking=True,
        outcome="replied",
        text=f"rude {MARKUP}",
        verdict=verdict,
    )
    context.ledger.samples.save(submission.id, method("p", "c"), flagged)
    profile = Profile(
        key="k", hardware=MARKUP, levels=[Level.of(1, [1 / speed], 1 / speed)], disturbed=False
    )
    context.ledger.submissions.update(
        submission.id, profile=profile, score=Score.of([flagged], "p", "c")
    )
    context.ledger.logs.write([submission.id], "INFO", f"logged {MARKUP}")
    return move(context.ledger, submission, Status.DEPLOYED).id


def rate(context, *wins, board=HUMAN_BOARD, ineligible=()):
    table = io.StringIO()
    csv.writer(table, delimiter="\t").writerows([("winner", "loser"), *wins])
    file = read_votes(table.getvalue().encode(), "votes", None)
    if board == HUMAN_BOARD:
        context.ledger.imports.add(file)
    standings = ranked(Ratings(vote_frame(file.votes)).standings(), ineligible)
    context.ledger.leaderboards.publish(board, standings, len(wins))


def listed(client, query=""):
    return re.findall(
        r'scope="row">\s*(?:<a href="/s/[^"]+">)?([^<\n]+)', client.get(f"/?{query}").text
    )
