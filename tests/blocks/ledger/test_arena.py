from datetime import timedelta

import pytest

from blocks.ledger.sql.database import now
from domain.arena.battle import Preference
from domain.chat.formatter import Formatter
from domain.errors import Conflict, NotFound
from domain.formats.votes.file import read_votes
from domain.submission.leaderboard import HUMAN_BOARD, Filters
from domain.submission.submission import Developer
from tests.support.ledger import fight, submit
from tests.support.votes import rate, series


def test_a_battle_takes_one_vote_from_whoever_opened_it(ledger):
    fight(ledger, "1")
    with pytest.raises(NotFound):
        ledger.arena.vote("1", "eve", "a")
    assert ledger.arena.vote("1", "ann", "b") == ledger.arena.vote("1", "ann", "b")
    with pytest.raises(Conflict, match="already has the vote 'b'"):
        ledger.arena.vote("1", "ann", "a")
    assert ledger.arena.votes() == [("x", "y", "b", "c", "v", 4, 4, "ann")]


def test_a_conversation_continues_from_the_chosen_reply_after_the_vote(ledger):
    with pytest.raises(Conflict, match="Vote first"):
        fight(ledger, "1").continued("Why?")
    history = fight(ledger, "2", "b").continued("Why?").chat_history
    assert [(turn.sender, turn.message) for turn in history] == [("Bot", "Nay."), ("user", "Why?")]


def test_only_a_choice_between_different_replies_is_a_preference(ledger, monkeypatch):
    monkeypatch.setattr("blocks.ledger.arena.battles._PAGE", 1)
    for name, label in enumerate(["b", "tie", "both_bad", None]):
        fight(ledger, str(name), label)
    fight(ledger, "same", "a", reply_b="Aye.")
    fight(ledger, "others", "a", a="z")
    assert [battle.id for battle in ledger.arena.won()] == ["0", "others"]
    [row] = (Preference.of(battle, Formatter()) for battle in ledger.arena.won("x"))
    assert (row.prompt[-4:], row.chosen, row.rejected) == ("Bot:", " Nay.", " Aye.")
    assert (row.chosen_submission, row.rejected_submission) == ("y", "x")


def test_importing_a_file_again_adds_only_its_new_votes(ledger):
    def add(rows):
        content = "\n".join(["left,right,winner,voter,prompt", *rows]).encode()
        return ledger.imports.add(read_votes(content, "votes"))

    week = [f"x,y,{'ab'[n % 2]},ann@example.org,{n}" for n in range(100)]
    assert [add(week), add(week), add(week[::-1])] == [100, 0, 0]
    assert add([*week, "x,y,a,,", "x,y,a,,"]) == 2
    assert add([row + "0" for row in week]) == 100
    bare = ["x,y,a,,", "x,y,b,,"] * 100
    assert [add(bare), add(bare[::-1]), add(bare)] == [200, 200, 0]
    assert "ann@" not in str(ledger.arena.votes())


def test_history_grows_only_for_models_with_new_battles(ledger):
    votes = series("x", "y", 6, 4) + series("y", "z", 5, 5)
    runs = (votes, votes, votes + series("x", "y", 1))
    changed = [
        ledger.leaderboards.publish(HUMAN_BOARD, list(rate(run).values()), len(run)) for run in runs
    ]
    assert changed == [True, False, True]
    assert [past.battles for past in ledger.leaderboards.history("x")] == [10, 11]
    assert [past.battles for past in ledger.leaderboards.history("z")] == [10]
    assert ledger.leaderboards.standings(["z"]) == {"z": rate(runs[-1])["z"]}


def test_the_ranking_is_best_first_unrated_last_and_only_has_submissions(ledger):
    weak, strong, new = (submit(ledger, Developer(uid=uid)).id for uid in ("ann", "bob", "ann"))
    votes = series(weak, strong, 1, 9) + series(weak, "GPT", 1, 1)
    ledger.leaderboards.publish(HUMAN_BOARD, list(rate(votes).values()), len(votes))

    def ranking(**filters):
        return ledger.leaderboards.ranking(Filters(**filters))

    assert ranking() == ranking(end_date=now()) == [strong, weak, new]
    assert (ranking(developer_uid="ann"), ranking(limit=1, offset=1)) == ([weak, new], [weak])
    assert ranking(start_date=now() + timedelta(seconds=1)) == ranking(size="1B") == []
    assert [each.name for each in ledger.leaderboards.outside()] == ["GPT"]
