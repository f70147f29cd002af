"""Fits keep rates: kept = stratum + model + noise, by least squares. docs/kept.md has the method.

A stratum is a position and a pool of contestants. Both are fixed before the draw, so within one,
the models' replies go to the same mix of users, patient or not.

Replies are a data frame with `submission_id`, `pool`, `position`, `conversation_id` and `kept`.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import linalg, sparse, special
from scipy.sparse.csgraph import connected_components

from domain.arena.keeps.board import MAX_POSITION, KeepRate, KeepRates, PositionRate

Floats = NDArray[np.float64]

_MAX_VARIANCE = 0.25  # of a share


def keep_rates(replies: pd.DataFrame) -> KeepRates:
    if replies.empty:
        return KeepRates()
    replies = replies.assign(position=replies["position"].clip(upper=MAX_POSITION))
    counts = replies.groupby("position")["kept"].agg(["sum", "size"])
    positions = (
        PositionRate(position=position, kept=kept, discarded=total - kept)
        for position, kept, total in counts.itertuples()
    )
    rows = [row for number, group in enumerate(_groups(replies), 1) for row in _fit(group, number)]
    return KeepRates(rows=tuple(rows), positions=tuple(positions))


def _groups(replies: pd.DataFrame) -> list[pd.DataFrame]:
    """Split the replies into sets of models that a chain of strata connects, largest first."""
    models = _one_hot(replies, "submission_id")
    shared = _one_hot(replies, "pool", "position").T @ models
    _, label = connected_components(shared.T @ shared, directed=False)
    groups = [group for _, group in replies.groupby(models @ label)]
    return sorted(groups, key=len, reverse=True)


def _fit(replies: pd.DataFrame, group: int) -> list[KeepRate]:
    kept = replies["kept"].to_numpy(float)
    models = _one_hot(replies, "submission_id")
    strata = _one_hot(replies, "pool", "position")
    conversations = _one_hot(replies, "conversation_id")
    offered = models.sum(axis=0)
    means = sparse.diags_array(1 / strata.sum(axis=0)) @ strata.T  # of a column, in each stratum
    shares = means @ models

    def within_strata(values: Floats) -> Floats:
        centred: Floats = values - strata @ (means @ values)
        return centred

    # Effects are relative to the average reply, so the mean outcome is the intercept.
    information = np.diag(offered) - (models.T @ strata @ shares).toarray()
    centring = np.eye(len(offered)) - offered / len(kept)
    solver = centring @ linalg.pinvh(information, atol=1e-6)
    effects = solver @ (models.T @ within_strata(kept))
    rates = (kept.mean() + effects).clip(0, 1)

    # Each conversation's influence on the estimates, for the sandwich estimator.
    adjusted = kept - models @ effects
    residuals = conversations.T @ sparse.diags_array(within_strata(adjusted))
    gradients = residuals @ models - residuals @ strata @ shares
    on_mean = conversations.T @ (adjusted - kept.mean()) / len(kept)
    effect_variance = np.diag(solver @ (gradients.T @ gradients).toarray() @ solver.T)
    mean_variance = on_mean @ on_mean + 2 * solver @ (gradients.T @ on_mean)

    # Few conversations underestimate a variance: three kept out of three show none at all. So one
    # worst-case pseudo-observation is added, and the quantile is Student's.
    by_conversation = conversations.T @ models
    clusters = offered**2 / by_conversation.power(2).sum(axis=0)  # Kish's effective number
    effect_variance = effect_variance + _MAX_VARIANCE * np.diag(solver @ centring.T) / clusters
    mean_variance += _MAX_VARIANCE * np.square(conversations.sum(axis=0) / len(kept)).sum() ** 2
    quantile = special.stdtrit(clusters, 0.975)
    margins = quantile * np.sqrt(effect_variance + mean_variance)
    # The mean's uncertainty is common to all models, so it has no part in ranks.
    effect_margins = quantile * np.sqrt(effect_variance.clip(0))
    better = effects - effect_margins > (effects + effect_margins)[:, None]

    names = replies.groupby("submission_id").size().index
    kept_counts = models.T @ kept
    conversation_counts = by_conversation.count_nonzero(axis=0)
    return [
        KeepRate(
            submission_id=names[i],
            keep_rate=rates[i],
            interval=(max(0, rates[i] - margins[i]), min(1, rates[i] + margins[i])),
            rank=1 + better[i].sum(),
            group=group,
            kept=kept_counts[i],
            discarded=offered[i] - kept_counts[i],
            conversations=conversation_counts[i],
        )
        for i in np.argsort(-effects, kind="stable")
    ]


def _one_hot(replies: pd.DataFrame, *columns: str) -> sparse.csr_array:
    """A row for each reply, and a column for each value of `columns`, in sorted order."""
    codes = replies.groupby(list(columns)).ngroup().to_numpy()
    return sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))
