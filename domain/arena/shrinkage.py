"""Hierarchical Bayesian shrinkage of rating estimates whose errors are correlated."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse, special

from domain.arena.bradley_terry import Floats

# Of the Student t distribution that the true ratings follow. With its heavy tails, one broken
# model does not pass for evidence that all the others are far apart.
DEGREES_OF_FREEDOM = 4
_SCALES = np.geomspace(1, 1000, 100)  # its possible scales, in rating points
_REWEIGHTINGS = 3


class Estimate(NamedTuple):
    """A multivariate normal distribution of ratings. Only their differences have a meaning."""

    mean: Floats
    covariance: Floats

    def relative_to(self, centre: Floats) -> tuple[Floats, Floats]:
        """Return the mean and variance of each rating minus `centre @ ratings`."""
        with_centre = self.covariance @ centre
        variance = self.covariance.diagonal() - 2 * with_centre + centre @ with_centre
        return self.mean - centre @ self.mean, variance.clip(0)


class _Update(NamedTuple):
    """What a prior on the units takes off the mean and covariance of anything related to them."""

    shift: Floats
    reduction: Floats
    squared_scale: float  # the prior's, as expected after the votes

    def apply(self, estimate: Estimate, with_units: Floats) -> Estimate:
        """`with_units` is the covariance of the units (rows) with the estimate's ratings."""
        return Estimate(
            estimate.mean - self.shift @ with_units,
            estimate.covariance - with_units.T @ self.reduction @ with_units,
        )


def shrink(estimate: Estimate, units: sparse.csr_array) -> Estimate:
    """Return the posterior, given that `units @ ratings` are draws from one t distribution.

    Its location and scale are unknown, with uniform priors. It is fitted as usual, by iteratively
    reweighting a normal distribution, so that outliers get little weight.
    """
    weight = np.ones(units.shape[0])
    if len(weight) < 2:
        return estimate
    with_units = units @ estimate.covariance
    observed = Estimate(units @ estimate.mean, units @ with_units.T)
    for _ in range(_REWEIGHTINGS):
        update = _normal_update(observed, weight)
        posterior = update.apply(observed, observed.covariance)
        distance, variance = posterior.relative_to(weight / weight.sum())
        squared_distance = (distance**2 + variance) / update.squared_scale
        weight = (DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM + squared_distance)
    return _normal_update(observed, weight).apply(estimate, with_units)


def _normal_update(observed: Estimate, weight: Floats) -> _Update:
    """For a normal prior in which each unit has the variance scale² / weight."""
    # These contrasts are free of the location, have the prior variance scale², and are independent
    # both in the prior and in their errors. So every scale is cheap to try.
    contrasts = linalg.null_space(np.sqrt(weight)[None]).T * np.sqrt(weight)
    error_variance, rotation = np.linalg.eigh(contrasts @ observed.covariance @ contrasts.T)
    contrasts = rotation.T @ contrasts
    value = contrasts @ observed.mean

    variance = _SCALES[:, None] ** 2 + error_variance
    log_likelihood = -0.5 * (np.log(variance) + value**2 / variance).sum(axis=1)
    probability = special.softmax(log_likelihood + np.log(_SCALES))  # The grid is geometric.

    shifts = (value / variance) @ contrasts
    shift = probability @ shifts
    within_scales = (contrasts.T * (probability @ (1 / variance))) @ contrasts
    between_scales = ((shifts - shift).T * probability) @ (shifts - shift)
    return _Update(shift, within_scales - between_scales, float(probability @ _SCALES**2))
