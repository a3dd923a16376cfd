"""The scales on which a centre's effects add, and averages over effects that are not known."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from _modelkit.numerics.compiled import Floats, floats
from curetree.latency import location_scale
from curetree.likelihood import shifted

_FARTHEST = 500.0  # A predictor beyond this stands for a hazard of 0, or an infinite one.
_REACH = 6.5  # of a grid, in standard deviations


class Law(NamedTuple):
    """A standard law, through its cumulative hazard g. For the incidence, that is −log(1 − π)."""

    code: int
    standard: Callable[[Floats], location_scale.Standard]
    inverse: Callable[[Floats], Floats]

    def predictor(self, cumhaz: Floats) -> Floats:
        with np.errstate(divide="ignore"):
            return self.inverse(cumhaz).clip(-_FARTHEST, _FARTHEST)

    def of_log_odds(self, log_odds: Floats) -> Floats:
        if self.code == shifted.LOGISTIC:
            return log_odds.clip(-_FARTHEST, _FARTHEST)
        return self.predictor(np.logaddexp(0.0, log_odds))

    def cumhaz(self, predictor: Floats) -> Floats:
        with np.errstate(invalid="ignore"):  # a row with no estimate
            return self.standard(predictor)[0]

    def chances(self, predictor: Floats) -> tuple[Floats, Floats]:
        """F and 1 − F."""
        if self.code == shifted.LOGISTIC:
            return special.expit(predictor), special.expit(-predictor)
        cumhaz = self.cumhaz(predictor)
        return -np.expm1(-cumhaz), np.exp(-cumhaz)

    def tail(self, predictor: Floats) -> tuple[Floats, Floats]:
        """1 − F, and the density."""
        if self.code == shifted.LOGISTIC:
            rest = special.expit(-predictor)
            return rest, rest * (1 - rest)
        cumhaz, log_rate, _, _ = self.standard(predictor)
        return np.exp(-cumhaz), np.exp(log_rate - cumhaz)

    def stretch(self, predictor: Floats) -> tuple[Floats, Floats]:
        """With ζ the log-odds of F: 1 / ζ′, which is F / g′, and ζ″ / ζ′."""
        if self.code == shifted.LOGISTIC:
            return np.ones(len(predictor)), np.zeros(len(predictor))
        cumhaz, log_rate, rise, _ = self.standard(predictor)
        stretch = -np.expm1(-cumhaz) * np.exp(-log_rate.clip(min=-700.0))
        return stretch, rise - np.exp(-cumhaz) / stretch.clip(min=1e-300)


_LOGISTIC = Law(shifted.LOGISTIC, location_scale.logistic, lambda h: h + np.log(-np.expm1(-h)))
_NORMAL = Law(shifted.NORMAL, location_scale.normal, lambda h: -special.ndtri_exp(-h))
_EXTREME_VALUE = Law(shifted.EXTREME_VALUE, location_scale.extreme_value, np.log)

# By the kind of incidence, and of latency. No other kind takes random effects.
LINK_LAWS = {"logit": _LOGISTIC, "probit": _NORMAL, "cloglog": _EXTREME_VALUE, "tree": _LOGISTIC}
TIME_LAWS = {
    "cox": _EXTREME_VALUE,
    "exponential": _EXTREME_VALUE,
    "weibull": _EXTREME_VALUE,
    "gompertz": _EXTREME_VALUE,
    "flexible": _EXTREME_VALUE,
    "lognormal": _NORMAL,
    "loglogistic": _LOGISTIC,
}


def normal_grid(sd: Floats) -> tuple[Floats, Floats]:
    """Standard normal nodes and weights, fine enough for any law shifted by `sd` times them.

    Equal steps beat Gauss's nodes on a curve that rises within a small part of their range.
    """
    if not (largest := float(np.nan_to_num(sd).max(initial=0.0))):
        return np.zeros(1), np.ones(1)
    step = min(0.75, 0.6 / min(largest, 30.0))
    half = math.ceil(_REACH / step)
    nodes = floats(step * np.arange(-half, half + 1))
    return nodes, special.softmax(-0.5 * nodes**2)


class Shifts(NamedTuple):
    """What its centre adds to each row's two predictors: normal, or known if the variance is 0."""

    link: Law
    law: Law
    mean: Floats  # rows by the two parts
    covariance: Floats  # rows by two by two

    def averaged(self, log_odds: Floats, *cumhazes: Floats) -> list[Floats]:
        """The log-odds of being uncured, and cumulative hazards of the uncured, over the shifts.

        All have a row for each patient. Centres count in the hazards by their uncured.
        """
        is_known = ~self.covariance.any(axis=(1, 2))
        found = [np.empty(array.shape) for array in (log_odds, *cumhazes)]
        for rows in filter(np.any, (is_known, ~is_known)):
            some = self._replace(mean=self.mean[rows], covariance=self.covariance[rows])
            averages = some._averaged(log_odds[rows], [cumhaz[rows] for cumhaz in cumhazes])
            for array, average in zip(found, averages, strict=True):
                array[rows] = average
        return found

    def _averaged(self, log_odds: Floats, cumhazes: list[Floats]) -> list[Floats]:
        """The outer sum is over the latency's shift, and the inner over the rest of the other."""
        covariance, needs_times = self.covariance[..., None], any(h.any() for h in cumhazes)
        sd = np.sqrt(covariance[:, 1, 1]) * needs_times
        along = covariance[:, 0, 1] * needs_times / np.where(sd > 0, sd, 1.0)
        rest = np.sqrt((covariance[:, 0, 0] - along**2).clip(min=0.0))
        (outer, weights), (inner, shares) = normal_grid(np.hypot(sd, along)), normal_grid(rest)
        a, masses, cured = self.link.of_log_odds(log_odds) + self.mean[:, :1], [], 0.0
        for node, weight in zip(outer, weights, strict=True):
            yes, no = self.link.chances(a + along * node + rest * inner)
            masses.append(weight * (yes @ shares)[:, None] + 1e-300)
            cured += weight * (no @ shares)[:, None] + 1e-300
        uncured = sum(masses)
        found = [np.log(uncured) - np.log(cured)]
        for cumhaz in cumhazes:
            u = self.law.predictor(cumhaz) + self.mean[:, 1:]
            average = self.law.cumhaz(u)
            if len(outer) > 1 and cumhaz.any():
                failed, lasted = np.zeros((2, *u.shape))
                for node, mass in zip(outer, masses, strict=True):
                    yes, no = self.law.chances(u + sd * node)
                    failed, lasted = failed + mass / uncured * yes, lasted + mass / uncured * no
                average = np.log1p(failed / (lasted + 1e-300))
            found.append(np.where((cumhaz == 0) | np.isinf(cumhaz), cumhaz, average))
        return found
