"""Rigging through the console, and what the `leaderboard` flow and an admin do about it."""

import re

import httpx
import pytest

from blocks.ledger.sql.schema.arena import battles
from tests.support.chats import Tab
from tests.support.platform import until


@pytest.fixture(scope="module")
def arena(in_process):
    with in_process(PADDOCK_SCREEN_VOTERS="true") as running:
        yield running


def vote_with_a_fresh_cookie(arena, browser, favourite):
    browser.cookies.clear()
    tab = Tab(browser, "/arena/with/maren").send("Hello!")
    [battle_id] = until(lambda: re.findall(r"/arena/battles/(\w+)/vote", tab.reload().html))
    with arena.ledger._database.read() as db:
        first = db.execute(battles.select().filter_by(id=battle_id)).one().a
    tab.vote("a" if first == favourite else "b")


def refit(arena):
    """Return the leader, and the votes that count and that do not."""
    assert arena.start_by_hand("leaderboard")["type"] == "COMPLETED"
    board = arena.json("leaderboard")
    return board["leaderboard_rows"][0]["submission_id"], board["votes"], board["left_out"]


def test_forty_votes_from_one_address_are_flagged_and_admins_have_the_last_word(arena, tiny):
    params = {"best_of": 1, "max_output_tokens": 2}
    spec = {"params": params, "quantization": "none", "evaluations": []}
    better, worse = arena.submit(tiny, **spec), arena.submit(tiny, **spec)
    assert [arena.settled(name)["status"] for name in (better, worse)] == ["deployed"] * 2
    rows = [
        f"{better},{worse},{'a' if n < 20 else 'b'},voter {n},{100 + n % 7},100" for n in range(30)
    ]
    file = "\n".join(["a,b,winner,voter,length_a,length_b", *rows]) + " words"
    imported = " ".join(arena.cli("import-votes", "-", stdin=file).stderr.split())
    assert re.search("1 vote with unreadable lengths.* line 31", imported)
    with httpx.Client(base_url=arena.url) as browser:
        for _ in range(40):
            vote_with_a_fresh_cookie(arena, browser, worse)

    assert refit(arena) == (better, 30, 40)
    assert arena.info(better)["length_controlled_rating"] > 1000
    assert "40 more are left out" in arena.cli("leaderboard").stderr
    [flag] = arena.json("voters")["flagged"]
    assert (flag["kind"], flag["voters"], flag["contestant"]) == ("address", 40, worse)
    assert "won 40 of 40" in " ".join(arena.cli("voters", COLUMNS="300").stdout.split())
    assert "127.0.0.1" not in arena.cli("voters", "--json").stdout
    assert arena.cli("export", worse).stdout == ""

    source = f"address:{flag['name']}"
    arena.json("voters", "clear", source)
    assert refit(arena) == (worse, 70, 0)
    arena.json("voters", "void", source)
    assert refit(arena) == (better, 30, 40)

    arena.json("voters", "reset", source)
    [entry] = arena.json("imports")
    arena.json("imports", "undo", entry["id"])
    assert refit(arena) == (worse, 40, 30)  # No other votes are left to compare them with.
    assert "counts" in arena.cli("imports", "restore", entry["id"]).stdout
    assert refit(arena) == (better, 30, 40)

    unknown = arena.cli("voters", "void", "voter:nobody")
    assert (unknown.returncode, "No vote came from" in unknown.stderr) == (1, True)
