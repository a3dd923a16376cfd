"""Successes out of trials. The response is their proportion."""

import math
from typing import Any, ClassVar

import numpy as np
from scipy import special

from _modelkit.families.family import Extras, Family, Terms
from _modelkit.numerics.compiled import Floats, inlined, lean_kernel


@inlined
@lean_kernel
def logit_terms(y: float, eta: float, sides: Floats) -> Terms:
    odds = math.exp(-abs(eta))
    larger = 1.0 / (1.0 + odds)
    smaller = odds * larger
    mean, rest = (larger, smaller) if eta > 0.0 else (smaller, larger)
    w = larger * smaller
    log_density = y * eta - (eta if eta > 0.0 else 0.0) + math.log(larger)
    return log_density, y * rest - (1.0 - y) * mean, w, w * (rest - mean), w * (1.0 - 6.0 * w)


@inlined
@lean_kernel
def _probit(y: float, eta: float, sides: Floats) -> Terms:
    success = log_normal_terms(eta) if y > 0.0 else _ABSENT
    return _both(y, success, log_normal_terms(-eta) if y < 1.0 else _ABSENT)


@inlined
@lean_kernel
def _cloglog(y: float, eta: float, sides: Floats) -> Terms:
    hazard = math.exp(eta) if y < 1.0 else 0.0
    success = _log_gumbel_terms(eta) if y > 0.0 else _ABSENT
    return _both(y, success, (-hazard, hazard, hazard, -hazard, hazard))


_ABSENT = (0.0,) * 5  # An outcome that did not occur adds nothing, even if it is impossible.


@lean_kernel
def _both(y: float, success: Terms, failure: Terms) -> Terms:
    """The terms of a failure are in −η."""
    rest = 1.0 - y
    return (
        y * success[0] + rest * failure[0],
        y * success[1] - rest * failure[1],
        y * success[2] + rest * failure[2],
        y * success[3] - rest * failure[3],
        y * success[4] + rest * failure[4],
    )


@lean_kernel
def log_normal_terms(t: float) -> Terms:
    """The terms of log Φ(t). Far to the left, Mills' ratio comes from its continued fraction."""
    log_height = -0.5 * t * t - 0.5 * math.log(2.0 * math.pi)
    if t > -8.0:
        probability = 0.5 * math.erfc(-t * math.sqrt(0.5))
        value, s = math.log(probability), math.exp(log_height) / probability
        gap = s + t
    else:
        gap = 0.0
        for depth in range(20, 0, -1):
            gap = depth / (gap - t)
        s = gap - t
        value = log_height - math.log(s)
    w = s * gap
    w1 = s - w * (gap + s)
    return value, s, w, w1, -w1 * (gap + s) - 2.0 * w * (1.0 - w)


@lean_kernel
def _log_gumbel_terms(t: float) -> Terms:
    """The terms of log(1 − exp(−exp t))."""
    hazard = math.exp(min(t, 7.0))
    if t < -18.0:
        half = 0.5 * hazard
        return t - half, 1.0 - half, half, half, half
    probability = -math.expm1(-hazard)
    s = hazard * math.exp(-hazard) / probability
    gap = hazard + s - 1.0
    w = s * gap
    w1 = s * (hazard - w) - w * gap
    return math.log(probability), s, w, w1, s * (hazard - w1) - w1 * gap - 2.0 * w * (hazard - w)


class Binomial(Family):
    name = "binomial"
    terms: ClassVar = {"logit": logit_terms, "probit": _probit, "cloglog": _cloglog}
    refused_links: ClassVar = {
        "log": "Under a log link, normal random effects give probabilities above 1. For risk "
        "ratios, divide the marginal predictions of a logit model; for a rare outcome, cloglog is "
        "nearly the log."
    }
    mean_range = 0.0, 1.0
    is_discrete = is_binomial = True

    def variance(self, mean: Floats, extras: Extras) -> Floats:
        return mean * (1.0 - mean)

    def deviance(self, y: Floats, mean: Floats, extras: Extras) -> Floats:
        return 2.0 * (special.kl_div(y, mean) + special.kl_div(1.0 - y, 1.0 - mean))

    def constants(self, y: Floats, trials: Floats) -> Floats:
        if np.all(trials == 1.0):
            return np.zeros_like(y)
        return -np.log1p(trials) - special.betaln(trials * y + 1.0, trials * (1.0 - y) + 1.0)

    def starting_eta(self, y: Floats, weights: Floats) -> Floats:
        mean = (weights * y + 0.5) / (weights + 1.0)
        eta = self.linear(mean)
        return eta + (y - mean) / self.mean_slope(eta)

    def draw(
        self, mean: Floats, trials: Floats, extras: Extras, rng: np.random.Generator
    ) -> Floats:
        counts = np.rint(trials).astype(np.int64)
        return rng.binomial(counts, mean) / np.maximum(counts, 1)

    def distribution(self, mean: Floats, trials: Floats, extras: Extras) -> Any:
        from scipy import stats

        return stats.binom(trials.astype(np.int64), mean)

    def runaway(self, y: Floats, weights: Floats, eta: Floats) -> tuple[Floats, Floats]:
        if self.link == "probit":
            eta = special.log_ndtr(eta) - special.log_ndtr(-eta)
        elif self.link == "cloglog":
            eta = eta + np.exp(eta.clip(max=50.0))
        return 1.0 * (y == 1.0) - (y == 0.0), eta
