import pandas as pd
import pytest

from domain.arena.screening import screen, without_flagged
from domain.arena.sources import Source
from domain.arena.tally import vote_frame
from domain.errors import InvalidInput
from tests.support.votes import series


def cast(votes, voter, **columns):
    """`voter` may hold `{}`, for the vote's number."""
    frame = vote_frame(votes).assign(voter=[voter.format(n) for n in range(len(votes))])
    return frame.assign(**{"address": None, "developer_uid": None} | columns)


def together(*frames):
    votes = pd.concat(frames, ignore_index=True)
    return votes.assign(
        conversation=votes["conversation"].where(votes["conversation"] >= 0, -1 - votes.index)
    )


def flagged(*frames, cleared=()):
    return [str(each.source) for each in screen(together(*frames), cleared)]


CROWD = cast(series("good", "bad", 60, 40), "honest {}")
RIGGED = series("bad", "good", 38, 2)


def test_a_finding_says_who_and_why():
    votes = together(CROWD, cast(RIGGED, "eve", address="home"))
    [finding] = screen(votes)
    assert (finding.source, finding.group) == (("voter", "eve"), "address:home")
    assert finding.reason == "won 38 of 40 for bad, where others' votes predict 16"
    assert len(without_flagged(votes, [finding])) == len(CROWD)


@pytest.mark.parametrize(
    ("columns", "source"),
    [({"address": "home"}, "address:home"), ({"developer_uid": "eve"}, "developer:eve")],
)
def test_fresh_identities_are_flagged_as_their_group(columns, source):
    [finding] = screen(together(CROWD, cast(RIGGED, "cookie {}", **columns)))
    assert (str(finding.source), finding.size) == (source, "40 votes from 40 voters")


def test_burying_a_contestant_is_flagged():
    rivals = ["r1", "r2", "r3", "r4"]
    crowd = cast([vote for rival in rivals for vote in series("x", rival, 30, 30)], "honest {}")
    hater = cast([vote for rival in rivals for vote in series("x", rival, 0, 7)], "eve")
    [finding] = screen(together(crowd, hater))
    assert finding.reason == "won only 0 of 28 for x, where others' votes predict 14"


def test_a_rigger_who_casts_most_votes_does_not_frame_the_honest():
    colleagues = [cast(series("good", "bad", 70, 30), name) for name in ("ann", "bob", "cy")]
    rigger = cast(series("bad", "good", 2000), "cookie {}", address="home")
    assert flagged(*colleagues, rigger) == ["address:home"]


def test_one_rigger_in_an_office_does_not_take_the_office_along():
    office = cast(series("good", "bad", 12, 8), "clerk {}", address="office")
    rigger = cast(series("bad", "good", 200), "eve", address="office")
    assert flagged(CROWD, office, rigger) == ["voter:eve"]


def test_a_moderate_liking_is_never_flagged_however_many_votes_show_it():
    assert flagged(CROWD, cast(series("bad", "good", 6000, 4000), "fan")) == []


def test_few_other_votes_predict_little():
    fan = cast(series("new", "old", 20), "fan")
    assert flagged(fan) == flagged(fan, cast(series("new", "old", 1, 1), "honest {}")) == []
    assert flagged(fan, cast(series("new", "old", 50, 50), "honest {}")) == ["voter:fan"]


def test_one_conversation_is_weaker_evidence_but_no_hiding_place():
    def in_one_conversation(wins):
        return flagged(CROWD, cast(series("bad", "good", wins, conversation="c"), "eve"))

    assert flagged(CROWD, cast(series("bad", "good", 10), "eve")) == ["voter:eve"]
    assert (in_one_conversation(10), in_one_conversation(40)) == ([], ["voter:eve"])


def test_weak_evidence_flags_only_the_votes_on_that_contestant():
    def kept(wins):
        others = cast(series("good", "third", 5, 5), "eve")
        votes = together(CROWD, others, cast(series("bad", "good", wins), "eve"))
        return len(without_flagged(votes, screen(votes))) - len(CROWD)

    assert (kept(6), kept(11), kept(40)) == (16, 10, 0)


def test_weak_evidence_on_two_contestants_flags_all_votes():
    rivals = ["r1", "r2", "r3", "r4"]
    crowd = cast([v for x in "xy" for r in rivals for v in series(x, r, 50, 50)], "honest {}")

    def lifting(names):
        eve = cast([vote for x in names for r in rivals for vote in series(x, r, 3)], "eve")
        return [each.all_votes for each in screen(together(crowd, eve))]

    assert (lifting("x"), lifting("xy")) == ([False], [True])


def test_a_cleared_source_is_not_flagged_but_a_cleared_groups_voters_can_be():
    eve = cast(RIGGED, "eve", developer_uid="app")
    users = cast(RIGGED, "user {}", developer_uid="app")
    assert flagged(CROWD, eve, cleared=[Source("voter", "eve")]) == []
    assert flagged(CROWD, users, cleared=[Source("developer", "app")]) == []
    assert flagged(CROWD, eve, cleared=[Source("developer", "app")]) == ["voter:eve"]


def test_votes_of_unknown_voters_are_no_group_and_a_file_needs_no_group_columns():
    assert flagged(CROWD, cast(RIGGED, "")) == screen(vote_frame([])) == []
    file = vote_frame(series("good", "bad", 60, 40) + series("bad", "good", 40, voter="eve"))
    assert [each.name for each in screen(file)] == ["eve"]


@pytest.mark.parametrize("text", ["eve", "voter:", "key:eve"])
def test_a_source_needs_a_kind_and_a_name(text):
    with pytest.raises(InvalidInput, match="Write voter:ID"):
        Source.parse(text)
