"""Which votes count: flags, admins' decisions, and undone imports."""

import pytest

from domain.arena.sources import Finding, Source
from domain.arena.votes import fingerprints
from domain.errors import Conflict, NotFound
from domain.formats.votes.file import read_votes
from tests.blocks.ledger.test_ledger import old_ledger
from tests.support.ledger import fight, open_ledger


def finding(source, contestant="x", all_votes=True):
    figures = dict.fromkeys(("voters", "votes", "battles", "wins", "expected_wins", "evidence"), 1)
    return Finding(
        **source._asdict(), **figures, group=None, contestant=contestant, all_votes=all_votes
    )


def counted(ledger):
    """The number of votes, as each of their readers sees it."""
    arena = ledger.arena
    [seen] = {
        len(arena.votes()),
        len(list(arena.won())),
        sum(each.wins + each.losses for each in arena.head_to_head("y", 9)),
        ledger.counts.snapshot().votes,
        3 - ledger.voters.left_out(),
    }
    return seen


@pytest.fixture
def sources(ledger):
    """Three votes. The voter and the address have two, of which one is on x."""
    fight(ledger, "1", "a", voter="other")
    for name, model in (("2", "x"), ("3", "z")):
        fight(ledger, name, a=model)
        ledger.arena.vote(name, "ann", "b", "192.0.2.7")
    address = ledger.voters.votes_to_screen()[-1].address
    assert address == ledger.arena.pseudonym("address", "192.0.2.7")
    return Source("voter", "v"), Source("address", address)


def test_a_voided_source_counts_nowhere_until_that_is_taken_back(ledger, sources):
    for source, rest in zip((*sources, Source("developer", "ann")), (1, 1, 0), strict=True):
        revision = ledger.arena.revision()
        assert ledger.voters.decide(source, "voided", "root").votes == 3 - rest
        assert (counted(ledger), len(ledger.voters.votes_to_screen())) == (rest, rest)
        assert [each.source for each in ledger.voters.report(False).decided] == [source]
        assert ledger.arena.revision() != revision
        ledger.voters.decide(source, "screened", "root")
        assert (counted(ledger), ledger.voters.report(False).decided) == (3, ())
    with pytest.raises(NotFound, match="No vote came from voter:nobody"):
        ledger.voters.decide(Source("voter", "nobody"), "voided", "root")


def test_flagged_votes_count_unless_they_are_left_out_and_again_once_cleared(ledger, sources):
    for source in sources:
        assert ledger.voters.flag([finding(source)], left_out=False) == [finding(source)]
        assert counted(ledger) == 3
        assert ledger.voters.flag([finding(source)], left_out=True) == []
        assert (counted(ledger), len(ledger.voters.votes_to_screen())) == (1, 3)
        ledger.voters.flag([finding(source, all_votes=False)], left_out=True)
        assert counted(ledger) == 2
        ledger.voters.decide(source, "cleared", "root")
        assert (counted(ledger), ledger.voters.report(True).flagged) == (3, ())
    assert ledger.voters.cleared() == set(sources)


def week(rows):
    return read_votes(b"a,b,winner,prompt\n" + b"p,q,a,1\n" * rows, "votes", "prompt")


def test_an_import_can_be_undone_and_restored_in_the_order_of_its_files_rows(ledger):
    imports = ledger.imports
    assert [imports.add(week(rows), "votes.csv") for rows in (3, 5, 5)] == [3, 2, 0]
    second, first = (each.id for each in imports.all())
    with pytest.raises(Conflict, match=f"{second} added later rows"):
        imports.undo(first)
    revision = ledger.arena.revision()
    assert imports.undo(second) == imports.undo(second)
    assert (ledger.arena.vote_count(), ledger.arena.revision() != revision) == (3, True)
    imports.undo(first)
    assert (ledger.arena.vote_count(), ledger.voters.left_out()) == (0, 5)
    with pytest.raises(Conflict, match=f"earlier rows are in {first}"):
        imports.restore(second)
    assert [imports.restore(each).state for each in (first, second)] == ["counts", "counts"]
    assert (ledger.arena.vote_count(), imports.add(week(5))) == (5, 0)
    with pytest.raises(NotFound):
        imports.undo("nothing")


def test_importing_an_undone_file_again_replaces_that_import(ledger):
    imports = ledger.imports
    imports.add(week(3))
    imports.add(week(5))
    undone = imports.undo(imports.all()[0].id)
    assert [imports.add(week(rows)) for rows in (3, 6, 6)] == [0, 3, 0]
    assert (ledger.arena.vote_count(), ledger.voters.left_out()) == (6, 0)
    assert len({vote.conversation for vote in ledger.arena.votes()}) == 1
    with pytest.raises(Conflict, match=f"imported again as {imports.all()[0].id}"):
        imports.restore(undone.id)


def test_a_file_is_refused_if_its_undone_rows_cannot_be_told_from_those_that_count(ledger):
    def file(prompts):
        rows = ["a,b,winner,prompt", *(f"p,q,a,{number}" for number in prompts)]
        return read_votes("\n".join(rows).encode(), "f")

    ledger.imports.add(file(range(30)))
    ledger.imports.add(file(range(50)))
    undone = ledger.imports.undo(ledger.imports.all()[0].id)
    with pytest.raises(Conflict, match=f"imports restore {undone.id}"):
        ledger.imports.add(file(reversed(range(50))))
    assert (ledger.imports.add(file(range(50))), ledger.arena.vote_count()) == (20, 50)


def test_a_voter_can_be_named_as_in_a_file_or_an_app(ledger):
    ledger.imports.add(read_votes(b"a,b,winner,voter\np,q,a,Eve\np,q,a,Eve\np,q,a,Bo", "f"))
    fight(ledger, "1", "a", voter=ledger.arena.pseudonym("ann", "u/7"))
    for name, votes in (("file:Eve", 2), ("user:ann/u/7", 1)):
        assert ledger.voters.decide(ledger.voters.find(name), "voided", "root").votes == votes
    assert ledger.arena.vote_count() == 1


def test_older_formats_get_lengths_and_imports_that_can_be_undone(database_url):
    def at(day, second=0):
        return f"'2025-01-0{day} 00:00:0{second}.000000'"

    [fingerprint] = fingerprints(week(2).rows)
    with old_ledger(database_url, "0015") as connection:
        run = connection.exec_driver_sql
        run(
            "INSERT INTO battles (id, timestamp, developer_uid, voter, conversation_id, a, b, "
            f"reply_a, reply_b, conversation) VALUES ('1', {at(1)}, 'ann', 'v', 'c', 'x', 'y', "
            "'Café', '', '{}')"
        )
        imported = [(1, "NULL"), (1, "NULL"), (2, "NULL"), (3, "'old'"), (4, "'more'"), (5, "'u'")]
        for day, import_id, battle in [(1, "NULL", "'1'"), *((*row, "NULL") for row in imported)]:
            run(
                "INSERT INTO votes (timestamp, a, b, label, voter, import_id, battle_id) "
                f"VALUES ({at(day)}, 'x', 'y', 'a', '', {import_id}, {battle})"
            )
        run("INSERT INTO unfinished_imports (id) VALUES ('u')")
        run(
            "INSERT INTO imports (fingerprint, timestamp, cluster_prefix) VALUES "
            f"('{fingerprint}', {at(1)}, ''), ('2', {at(2)}, ''), "
            f"('3', {at(3, 1)}, 'old/'), ('4', {at(4, 1)}, 'old/')"
        )
    ledger = open_ledger(database_url)
    lengths = [(vote.length_a, vote.length_b) for vote in ledger.arena.votes()]
    assert lengths == [(4, 0)] + [(None, None)] * 5
    found = ledger.imports.all()
    assert [(each.votes, each.extends) for each in found] == [
        (1, "old"),
        (1, None),
        (1, None),
        (2, None),
    ]
    assert ledger.imports.add(week(2)) == 0
    ledger.imports.undo(found[-1].id)
    assert (ledger.arena.vote_count(), ledger.imports.add(week(2))) == (4, 2)
