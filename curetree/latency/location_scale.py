"""The Weibull, log-normal and log-logistic distributions.

Each has the cumulative hazard g(u), where u is linear in log time:

    proportional hazards:  u = shape · log t + η
    accelerated time:      u = (log t − η) / scale
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from _modelkit.numerics.compiled import Floats
from curetree.latency.distribution import Distribution, RowDerivatives

# No maximum has an event at such a hazard, and a censored row there is cured to every digit.
_LARGEST_EXPONENT = 150.0

# g(u), and log g′(u) with its two derivatives.
Standard = tuple[Floats, Floats, Floats | float, Floats | float]


def extreme_value(u: Floats) -> Standard:
    bounded = np.minimum(u, _LARGEST_EXPONENT)
    return np.exp(bounded), bounded, 1.0, 0.0


def normal(u: Floats) -> Standard:
    cumhaz = -special.log_ndtr(-u)
    log_hazard = cumhaz - 0.5 * (u**2 + np.log(2 * np.pi))
    hazard = np.exp(np.minimum(log_hazard, _LARGEST_EXPONENT))
    return cumhaz, log_hazard, hazard - u, hazard * (hazard - u) - 1


def logistic(u: Floats) -> Standard:
    hazard = special.expit(u)
    return np.logaddexp(0.0, u), special.log_expit(u), 1 - hazard, hazard * (hazard - 1)


class LocationScale(NamedTuple):
    standard: Callable[[Floats], Standard]
    proportional: bool

    def named(self, name: str, title: str) -> Distribution:
        ancillary, curve = ("log_shape", _curve) if self.proportional else ("log_scale", None)
        functions = self.start, self.hazards, self.derivatives, curve
        return Distribution(name, title, (ancillary,), self.proportional, *functions)

    def start(self, mean: float, spread: float) -> tuple[float, float]:
        return (-mean / spread, -np.log(spread)) if self.proportional else (mean, np.log(spread))

    def _line(self, log_time: Floats, linear: Floats, ancillary: Floats) -> tuple[Floats, float]:
        """u, and its slope in log time."""
        slope = _bounded_exp(ancillary[0] if self.proportional else -ancillary[0])
        return slope * log_time + (linear if self.proportional else -slope * linear), slope

    def hazards(self, log_time: Floats, linear: Floats, ancillary: Floats) -> tuple[Floats, Floats]:
        u, slope = self._line(log_time, linear, ancillary)
        cumhaz, log_hazard, _, _ = self.standard(u)
        log_hazard += np.log(slope)
        return cumhaz, log_hazard

    def derivatives(
        self, log_time: Floats, linear: Floats, ancillary: Floats, events: Floats, exposure: Floats
    ) -> RowDerivatives:
        u, slope = self._line(log_time, linear, ancillary)
        _, log_hazard, rise, curvature = self.standard(u)
        hazard = np.exp(log_hazard)
        first = events * rise - exposure * hazard
        second = events * curvature - exposure * hazard * rise
        if self.proportional:
            du = slope * log_time  # in the log shape
            cross = second * du
            hessian = [[second, cross], [cross, (cross + first) * du]]
            return [hazard, hazard * du], [first, first * du + events], hessian
        cross = second * u + first
        hessian = [[second * slope**2, cross * slope], [cross * slope, cross * u]]
        return [hazard * -slope, -hazard * u], [first * -slope, -first * u - events], hessian


def _curve(centre: float, ancillary: Floats, step: Floats) -> tuple[float, float]:
    """Straight in u at the typical time."""
    level = centre * _bounded_exp(ancillary[0])
    return level * (_bounded_exp(step[0]) - 1 - step[0]), level


def _bounded_exp(value: float) -> float:
    return math.exp(min(value, _LARGEST_EXPONENT))


WEIBULL = LocationScale(extreme_value, True).named("weibull", "Weibull")
LOGNORMAL = LocationScale(normal, False).named("lognormal", "log-normal")
LOGLOGISTIC = LocationScale(logistic, False).named("loglogistic", "log-logistic")
