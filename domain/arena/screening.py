"""Finds the voters, and the groups of voters, whose votes favour or bury one contestant.

Votes are a `vote_frame`. Its columns `address` and `developer_uid`, if it has them, form groups.
"""

import math
from collections import Counter
from collections.abc import Collection

import numpy as np
import pandas as pd

from domain.arena.bradley_terry import encode
from domain.arena.favouritism import Deviation, Mask, deviations
from domain.arena.sources import COLUMNS, Finding, Kind, Source

# Four tests can remove a vote: of its voter and its group, on each of its two contestants. So the
# chance that an honest vote is ever removed is at most 4 / 200, however many its voter casts.
MIN_E_VALUE = 200
# Any of a source's tests can remove all of its votes, so this is multiplied by their number.
MIN_E_VALUE_FOR_ALL = 2000


def screen(votes: pd.DataFrame, cleared: Collection[Source] = ()) -> list[Finding]:
    """Return a finding for each flagged source, the strongest first.

    A `cleared` source is not flagged, and the voters of a cleared group are tested only singly.
    """
    if votes.empty:
        return []
    votes = _with_sources(votes, cleared)
    # A rigger makes honest voters look biased the other way, so suspects do not predict others.
    suspects = _flagged(votes.assign(trusted=True), "group", cleared)
    votes["trusted"] = ~votes["group"].isin([str(each.source) for each in suspects])
    voters = _flagged(votes, "single", cleared)
    groups = []
    if suspects or voters:  # One rigger in an office must not take the office along.
        rest = without_flagged(votes, voters)
        groups = [each for each in _flagged(rest, "group", cleared) if each.voters > 1]
    return sorted([*voters, *groups], key=lambda each: -each.evidence)


def without_flagged(votes: pd.DataFrame, findings: Collection[Finding]) -> pd.DataFrame:
    flagged = _cast_by(votes, [each.source for each in findings if each.all_votes])
    for contestant in {each.contestant for each in findings if not each.all_votes}:
        sources = [each.source for each in findings if each.contestant == contestant]
        battled = ((votes["a"] == contestant) | (votes["b"] == contestant)).to_numpy()
        flagged[battled] |= _cast_by(votes[battled], sources)
    return votes[~flagged]


def _cast_by(votes: pd.DataFrame, sources: Collection[Source]) -> Mask:
    cast = np.zeros(len(votes), bool)
    for kind, column in COLUMNS.items():
        if names := [source.name for source in sources if source.kind == kind]:
            cast |= votes[column].isin(names).to_numpy()
    return cast


def _with_sources(votes: pd.DataFrame, cleared: Collection[Source]) -> pd.DataFrame:
    """Name each vote's source as a `single` voter, and as a `group`. Unknown voters have none."""
    votes = votes.reindex(columns=["a", "b", "score", "conversation", *COLUMNS.values()])

    def named(kind: Kind) -> "pd.Series[str]":
        names = votes[COLUMNS[kind]]
        return (f"{kind}:" + names.astype(str)).where(names.notna())

    single = named("voter").where(votes["voter"] != "")
    origin = named("address").fillna(named("developer"))
    group = origin.mask(_cast_by(votes, cleared)).fillna(single)
    return votes.assign(single=single, origin=origin, group=group)


def _flagged(votes: pd.DataFrame, level: str, cleared: Collection[Source]) -> list[Finding]:
    """Test the sources in the column `level`. Each finding is its source's strongest deviation."""
    if votes.empty:
        return []
    models, encoded = encode(votes, None)
    number, names = pd.factorize(votes[level])
    # A vote of an unknown voter is a source of its own.
    number = np.where(number >= 0, number, len(names) + np.arange(len(votes)))
    found = deviations(encoded, number, votes["trusted"].to_numpy())
    significant = [each for each in found if each.log_e_value >= math.log(MIN_E_VALUE)]
    contestants = Counter(each.source for each in significant)
    strongest = {each.source: each for each in sorted(significant, key=_strength)}
    theirs = np.isin(number, list(strongest))
    by_source = votes[theirs].groupby(number[theirs])
    sizes = by_source["voter"].agg(["nunique", "size"])
    origins = by_source["origin"].last().dropna() if level == "single" else pd.Series()
    findings = (
        Finding(
            **Source.parse(names[source])._asdict(),
            voters=sizes["nunique"][source],
            votes=sizes["size"][source],
            group=origins.get(source),
            contestant=models[deviation.contestant],
            battles=deviation.battles,
            wins=deviation.wins,
            expected_wins=deviation.expected_wins,
            evidence=deviation.log_e_value / math.log(10),
            all_votes=contestants[source] > 1
            or deviation.log_e_value >= math.log(MIN_E_VALUE_FOR_ALL * deviation.tests),
        )
        for source, deviation in strongest.items()
    )
    return [each for each in findings if each.source not in cleared]


def _strength(deviation: Deviation) -> tuple[float, bool]:
    """Of two models, to favour one is to bury the other. Then the favoured one is reported."""
    return round(deviation.log_e_value, 6), deviation.wins > deviation.expected_wins
