"""Filters and weights votes before they are rated."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from domain.arena.votes import SCORES, Vote


def vote_frame(votes: Iterable[Sequence[Any]], extra: Sequence[str] = ()) -> pd.DataFrame:
    """Build the data frame for `Ratings`. A vote without a conversation is its own cluster."""
    frame = pd.DataFrame(votes, columns=[*Vote._fields, *extra])
    conversation = pd.Series(pd.factorize(frame["conversation"])[0])
    unique = pd.Series(-1 - frame.index)
    return frame.assign(
        score=frame["label"].map(SCORES), conversation=conversation.where(conversation >= 0, unique)
    )


def without_own_votes(votes: pd.DataFrame, owners: Mapping[str, str]) -> pd.DataFrame:
    """Drop the votes that came through the key of either submission's developer."""
    developer = votes["developer_uid"]
    own = (votes["a"].map(owners) == developer) | (votes["b"].map(owners) == developer)
    return votes[~(own & developer.notna())]


def capped(votes: pd.DataFrame, cap: float) -> pd.DataFrame:
    """Limit each voter's total weight to `cap` votes. Anonymous votes are not capped."""
    per_voter = votes.groupby("voter")["voter"].transform("size")
    return votes.assign(weight=(cap / per_voter).clip(upper=1).where(votes["voter"] != "", 1.0))
