"""Importing vote files, and writes that run concurrently with an import."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from sqlalchemy import func, select

from blocks.ledger.arena import imports
from blocks.ledger.sql import schema
from blocks.ledger.sql.database import SUBMISSIONS, Database
from domain.errors import Conflict, Interrupted, Outage
from domain.formats.votes.file import read_votes
from tests.support.ledger import fight, submit

FILE = read_votes(b"a,b,winner\n" + b"p,q,a\n" * 6, "votes")

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def after_first_page(monkeypatch):
    """Registers a callback to run once, after an import has stored its first two votes."""
    actions = []
    write = Database.write_in_background

    @contextmanager
    def hooked(*arguments):
        with write(*arguments) as db:
            yield db
        while actions:
            actions.pop()()

    monkeypatch.setattr(imports, "_PAGE", 2)
    monkeypatch.setattr(Database, "write_in_background", hooked)
    return actions.append


def rows(ledger):
    with ledger._database.read() as db:
        return db.scalar(select(func.count()).select_from(schema.arena.votes))


def test_voting_works_during_an_import_whose_votes_count_only_at_the_end(ledger, after_first_page):
    seen = []

    def vote_and_look():
        fight(ledger, "1", "a")
        arena = ledger.arena
        snapshot = ledger.counts.snapshot()
        seen.extend([rows(ledger), len(arena.votes()), snapshot.votes, arena.head_to_head("p", 9)])
        assert ledger.imports.abandoned() == []

    after_first_page(vote_and_look)
    assert ledger.imports.add(FILE) == 6
    assert (seen, ledger.arena.vote_count()) == ([3, 1, 1, []], 7)


@pytest.mark.parametrize("killed", [False, True])
def test_an_interrupted_import_adds_nothing(ledger, after_first_page, monkeypatch, killed):
    def fail():
        raise Outage("It is down.")

    after_first_page(fail)
    with monkeypatch.context() as patch, pytest.raises(Outage):
        if killed:
            patch.setattr(imports.Imports, "_discard", lambda *_: None)
        ledger.imports.add(FILE)
    assert ledger.arena.votes() == []
    assert len(ledger.imports.discard_abandoned()) == (1 if killed else 0)
    assert (rows(ledger), ledger.imports.abandoned()) == (0, [])
    assert ledger.imports.add(FILE) == 6


def test_an_import_that_lost_its_lease_and_was_discarded_cannot_finish(ledger, after_first_page):
    def lose_the_lease():
        with ledger._database.write() as db:
            db.execute(schema.resources.tickets.delete())
        ledger.imports.discard_abandoned()

    after_first_page(lose_the_lease)
    with pytest.raises(Interrupted, match="added nothing"):
        ledger.imports.add(FILE)
    assert rows(ledger) == 0


@pytest.mark.cluster
@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_on_postgresql_a_writer_blocks_only_writers_that_need_its_lock(ledger):
    known = submit(ledger)
    ledger.set_write_timeout(1)
    with ThreadPoolExecutor(1) as pool, ledger._database.write(SUBMISSIONS):
        pool.submit(fight, ledger, "1", "a").result()
        pool.submit(ledger.imports.add, FILE).result()
        pool.submit(ledger.logs.write, [known.id], "INFO", "A line.").result()
        with pytest.raises(Outage, match="lock"):
            pool.submit(submit, ledger).result()
    assert ledger.arena.vote_count() == 7


def test_only_one_of_many_concurrent_votes_on_a_battle_counts(ledger):
    fight(ledger, "1")
    with ThreadPoolExecutor(4) as pool:
        cast = [pool.submit(ledger.arena.vote, "1", "ann", label) for label in "abababab"]
    errors = [each.exception() for each in cast]
    assert errors.count(None) == 4
    assert sum(isinstance(error, Conflict) for error in errors) == 4
    assert rows(ledger) == 1
