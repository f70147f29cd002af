"""Which votes count, and for how much."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from domain.arena.votes import SCORES, Vote


def vote_frame(votes: Iterable[Sequence[Any]], extra: Sequence[str] = ()) -> pd.DataFrame:
    """Votes as `Ratings` takes them. One without a conversation is a conversation of its own."""
    frame = pd.DataFrame(votes, columns=[*Vote._fields, *extra])
    conversation = pd.Series(pd.factorize(frame["conversation"])[0])
    alone = pd.Series(-1 - frame.index)
    return frame.assign(
        score=frame["label"].map(SCORES), conversation=conversation.where(conversation >= 0, alone)
    )


def without_own(votes: pd.DataFrame, owners: Mapping[str, str]) -> pd.DataFrame:
    """Drop the votes that came through the key of either submission's developer."""
    developer = votes["developer_uid"]
    own = (votes["a"].map(owners) == developer) | (votes["b"].map(owners) == developer)
    return votes[~(own & developer.notna())]


def capped(votes: pd.DataFrame, cap: float) -> pd.DataFrame:
    """Together, one voter's votes weigh no more than `cap` votes. Unnamed voters are not one."""
    cast = votes.groupby("voter")["voter"].transform("size")
    return votes.assign(weight=(cap / cast).clip(upper=1).where(votes["voter"] != "", 1.0))
