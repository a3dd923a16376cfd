"""Measurements with normal errors, of variance σ² over the prior weight."""

import math
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from _modelkit.families.extras import SIGMA
from _modelkit.families.family import EXTREME, Extras, Family, Terms
from _modelkit.families.links import floored_log
from _modelkit.families.scaling import Scaling, scaled_dispersion
from _modelkit.numerics.compiled import Floats, inlined, lean_kernel


@inlined
@lean_kernel
def _identity(y: float, eta: float, sides: Floats) -> Terms:
    return -0.5 * (y - eta) * (y - eta), y - eta, 1.0, 0.0, 0.0


@inlined
@lean_kernel
def _log(y: float, eta: float, sides: Floats) -> Terms:
    mean = math.exp(eta)
    s, square = (y - mean) * mean, mean * mean
    return -0.5 * (y - mean) * (y - mean), s, square - s, 3.0 * square - s, 7.0 * square - s


@lean_kernel
def _by_log_sd(log_sd: float, weight: float) -> Scaling:
    return math.exp(-2.0 * log_sd), -2.0, -log_sd, -1.0, 0.0


class Gaussian(Family):
    name = "gaussian"
    terms: ClassVar = {"identity": _identity, "log": _log}
    extras = (SIGMA,)
    dispersion = scaled_dispersion("sigma", terms, _by_log_sd, 1.0)

    @cached_property
    def is_linear(self) -> bool:
        return self.link == "identity"

    def variance(self, mean: Floats, extras: Extras) -> Floats:
        return self.scale(extras) * np.ones_like(mean)

    def deviance(self, y: Floats, mean: Floats, extras: Extras) -> Floats:
        return (y - mean) ** 2

    def constants(self, y: Floats, trials: Floats) -> Floats:
        return 0.5 * np.log(trials / (2.0 * np.pi))

    def starting_eta(self, y: Floats, weights: Floats) -> Floats:
        return y if self.is_linear else floored_log(y)

    def draw(
        self, mean: Floats, trials: Floats, extras: Extras, rng: np.random.Generator
    ) -> Floats:
        return rng.normal(mean, extras[0] / np.sqrt(np.where(trials > 0.0, trials, 1.0)))

    def distribution(self, mean: Floats, trials: Floats, extras: Extras) -> Any:
        from scipy import stats

        return stats.norm(mean, extras[0] / np.sqrt(trials))

    def runaway(self, y: Floats, weights: Floats, eta: Floats) -> tuple[Floats, Floats] | None:
        if self.is_linear:
            return None
        # Rows that average zero or less run off, and lose the square of their mean by stopping.
        eta = 1.5 * (eta - np.log(np.abs(y).mean()))
        lost = eta < -EXTREME
        return -1.0 * lost * (weights[lost] @ y[lost] <= 0.0), eta
