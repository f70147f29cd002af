"""The leaderboard's search and order, on SQLite and PostgreSQL."""

from importlib import import_module

from alembic.migration import MigrationContext
from alembic.operations import Operations

from blocks.ledger.sql.database import connect
from blocks.ledger.sql.schema.submissions import listings
from domain.arena.standing import Standing
from domain.submission.leaderboard import HUMAN_BOARD, LENGTH_BOARD, Filters
from domain.submission.submission import Developer
from tests.support.ledger import submit

ALICE = Developer(uid="alice")


def publish(ledger, board, ratings):
    rest = {"doubt": 5, "battles": 10, "wins": 5, "group": 1}
    standings = [
        Standing(name=name, rating=rating, low=rating - 5, high=rating + 5, **rest)
        for name, rating in ratings.items()
    ]
    ledger.leaderboards.publish(board, standings, 10)


def found(ledger, **fields):
    filters = Filters(**fields)
    names = ledger.leaderboards.ranking(filters, with_outside=True)
    if filters.limit is None:
        assert ledger.leaderboards.count(filters, with_outside=True) == len(names)
    return names


def test_the_search_ignores_case_accents_and_word_order(ledger):
    smol = submit(ledger, ALICE, model_repo="TB/SmolLM2-135M", model_name="Éclair").id
    other = submit(ledger, model_name="Straße Søren 100%").id
    publish(ledger, HUMAN_BOARD, {"Crème GPT-4": 1100})
    expected = {
        "Alice": [smol],
        "eclair": [smol],
        "E\N{COMBINING ACUTE ACCENT}CLAIR": [smol],
        "smollm2 135m": [smol],
        "135M  alice smol": [smol],
        "smollm2 360m": [],
        "soren STRASSE": [other],
        "%": [other],
        "gpt-4 CREME": ["Crème GPT-4"],
        "gpt alice": [],
    }
    assert {query: found(ledger, search=query) for query in expected} == expected
    assert [each.name for each in ledger.leaderboards.outside(Filters(search="creme"))] == [
        "Crème GPT-4"
    ]
    assert ledger.leaderboards.outside(Filters(search="alice")) == []


def test_the_migration_makes_older_listings_searchable(ledger, database_url):
    name = submit(ledger, ALICE, model_name="Éclair").id
    migration = import_module("blocks.ledger.migrations.versions.0019_search_words")
    with connect(database_url).write("test") as db:
        db.execute(listings.update().values(words=f"{name} éclair o/m"))
    assert found(ledger, search="Alice eclair") == []
    with (
        connect(database_url).write("test") as db,
        Operations.context(MigrationContext.configure(db)),
    ):
        migration.upgrade()
    assert found(ledger, search="Alice eclair") == [name]


def test_outside_models_are_sorted_and_paged_with_the_submissions(ledger):
    a, b, new = (submit(ledger, ALICE).id for _ in range(3))
    publish(ledger, HUMAN_BOARD, {"GPT": 1200, a: 1100, "Tiny": 1000, b: 900})
    publish(ledger, LENGTH_BOARD, {"GPT": 950, a: 1000, b: 1050})
    assert found(ledger) == ["GPT", a, "Tiny", b, new]
    assert found(ledger, reverse=True) == [b, "Tiny", a, "GPT", new]
    assert found(ledger, limit=2, offset=1) == [a, "Tiny"]
    assert found(ledger, sort="length_controlled") == [b, a, "GPT", new, "Tiny"]
    assert found(ledger, sort="date") == [new, b, a, "GPT", "Tiny"]
    assert found(ledger, sort="friendly") == [new, b, a, "GPT", "Tiny"]
    assert found(ledger, developer_uid="alice") == [a, b, new]
    assert ledger.leaderboards.ranking(Filters()) == [a, b, new]


def test_a_developer_is_found_in_any_case_but_the_exact_name_wins(ledger):
    for uid in ("alice", "Bob", "bob"):
        submit(ledger, Developer(uid=uid))
    typed = ("Alice", "Bob", "bob", "eve")
    assert list(map(ledger.leaderboards.developer, typed)) == ["alice", "Bob", "bob", "eve"]


def test_a_version_is_compared_with_its_developers_previous_one_or_else_the_next(ledger):
    first, foreign, second, third = (
        submit(ledger, who).id for who in (ALICE, Developer(uid="bob"), ALICE, ALICE)
    )
    nearest = map(ledger.leaderboards.nearest_version, (first, second, third, foreign))
    assert list(nearest) == [second, first, second, None]
