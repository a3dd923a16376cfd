"""Positive measurements, whose coefficient of variation is σ over the root of the weight."""

import math
from typing import Any, ClassVar

import numpy as np
from scipy import special

from _modelkit.families.extras import SIGMA
from _modelkit.families.family import Extras, Family, Terms
from _modelkit.families.gammas import reduced_gamma
from _modelkit.families.links import floored_log
from _modelkit.families.scaling import Scaling, scaled_dispersion
from _modelkit.families.stirling import stirling_remainder
from _modelkit.numerics.compiled import Bools, Floats, inlined, lean_kernel


@inlined
@lean_kernel
def _inverse(y: float, eta: float, sides: Floats) -> Terms:
    if eta <= 0.0:
        return -math.inf, 0.0, 0.0, 0.0, 0.0
    mean, ratio = 1.0 / eta, y * eta
    w = mean * mean
    return math.log(ratio) + (1.0 - ratio), mean - y, w, -2.0 * w * mean, 6.0 * w * w


@inlined
@lean_kernel
def _log(y: float, eta: float, sides: Floats) -> Terms:
    ratio = y / math.exp(eta)
    return math.log(ratio) + (1.0 - ratio), ratio - 1.0, ratio, -ratio, ratio


@lean_kernel
def _by_log_shape(log_shape: float, weight: float) -> Scaling:
    shape = math.exp(log_shape)
    g = reduced_gamma(shape * weight)
    return shape, 1.0, -g[0] - 0.5 * math.log(weight / (2.0 * math.pi)), -g[1], -g[2]


class Gamma(Family):
    name = "gamma"
    terms: ClassVar = {"inverse": _inverse, "log": _log}  # the default is R's and statsmodels'
    extras = (SIGMA,)
    dispersion = scaled_dispersion("shape", terms, _by_log_shape, -0.5)
    mean_range = 0.0, math.inf
    refusal = (
        "A gamma response must be positive, but {name} has {values} in rows {rows}. Model zeros "
        "apart, or use family='gaussian', link='log'."
    )

    def variance(self, mean: Floats, extras: Extras) -> Floats:
        return self.scale(extras) * mean**2

    def deviance(self, y: Floats, mean: Floats, extras: Extras) -> Floats:
        return 2.0 * special.kl_div(1.0, y / mean)

    def constants(self, y: Floats, trials: Floats) -> Floats:
        return 0.5 * np.log(trials / (2.0 * np.pi)) - np.log(y)

    def starting_eta(self, y: Floats, weights: Floats) -> Floats:
        if self.link == "log":
            return floored_log(y)
        # A line through the reciprocals could cross zero.
        return np.full_like(y, weights.sum() / (weights @ y))

    def draw(
        self, mean: Floats, trials: Floats, extras: Extras, rng: np.random.Generator
    ) -> Floats:
        spread = self.scale(extras) / np.where(trials > 0.0, trials, 1.0)
        return np.maximum(rng.gamma(1.0 / spread, spread * mean), np.finfo(float).tiny)

    def distribution(self, mean: Floats, trials: Floats, extras: Extras) -> Any:
        from scipy import stats

        spread = self.scale(extras) / trials
        return stats.gamma(1.0 / spread, scale=spread * mean)

    def impossible(self, y: Floats) -> Bools:
        return y <= 0.0

    def tallied(self, y: Floats, trials: Floats, repeats: Floats) -> tuple[Floats, Floats]:
        return trials, repeats

    def normalizer(self, tally: Floats, last: float) -> tuple[float, float, float]:
        u = np.exp(2.0 * last) / tally[0]
        r, r1, r2 = stirling_remainder(u)
        return tuple(np.dot([-r, -2.0 * u * r1, -4.0 * u * (r1 + u * r2)], tally[1]).tolist())
