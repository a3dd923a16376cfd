"""Counts whose variance is their mean."""

import math
from typing import Any, ClassVar

import numpy as np
from scipy import special

from _modelkit.families.family import Extras, Family, Terms
from _modelkit.numerics.compiled import Bools, Floats, inlined, lean_kernel

# Larger counts are measured from their own saturated fit, or rounding would swamp their density.
_LARGE_COUNT = 1000.0
# NumPy draws from none much larger, and such a count is its mean to nine digits.
_LARGEST_MEAN = 1e18


@inlined
@lean_kernel
def _log(y: float, eta: float, sides: Floats) -> Terms:
    mean = math.exp(eta)
    if y > _LARGE_COUNT:
        excess = eta - math.log(y)
        return y * (excess - math.expm1(excess)), y - mean, mean, mean, mean
    return y * eta - mean, y - mean, mean, mean, mean


class Poisson(Family):
    name = "poisson"
    terms: ClassVar = {"log": _log}
    refusal = (
        "{name} must hold counts (whole numbers from 0 up), but rows {rows} have {values}. For "
        "rates, model the count with offset(log(exposure)); for proportions, write "
        "cbind(successes, failures)."
    )
    mean_range = 0.0, math.inf
    is_discrete = True

    def variance(self, mean: Floats, extras: Extras) -> Floats:
        return mean

    def deviance(self, y: Floats, mean: Floats, extras: Extras) -> Floats:
        return 2.0 * special.kl_div(y, mean)

    def constants(self, y: Floats, trials: Floats) -> Floats:
        saturated = np.where(y > _LARGE_COUNT, special.xlogy(y, y) - y, 0.0)
        return trials * (saturated - special.gammaln(y + 1.0))

    def starting_eta(self, y: Floats, weights: Floats) -> Floats:
        return np.log(y + 0.5 * min(1.0, y.mean() or 1.0))

    def draw(
        self, mean: Floats, trials: Floats, extras: Extras, rng: np.random.Generator
    ) -> Floats:
        return np.where(mean > _LARGEST_MEAN, mean, rng.poisson(np.minimum(mean, _LARGEST_MEAN)))

    def distribution(self, mean: Floats, trials: Floats, extras: Extras) -> Any:
        from scipy import stats

        return stats.poisson(mean)

    def impossible(self, y: Floats) -> Bools:
        # A count recovered as proportion times trials is whole only up to rounding.
        return (y < -1e-8) | (np.abs(y - np.round(y)) > 1e-8)

    def runaway(self, y: Floats, weights: Floats, eta: Floats) -> tuple[Floats, Floats] | None:
        return -1.0 * (y == 0.0), eta
