"""The exponential, Weibull, log-normal and log-logistic distributions.

Each has the cumulative hazard g(u), where u is linear in log time:

    proportional hazards:  u = shape · log t + η
    accelerated time:      u = (log t − η) / scale
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from _modelkit.numerics.compiled import Floats
from curetree.latency.distribution import (
    LARGEST_EXPONENT,
    Distribution,
    Hazards,
    Predictors,
    RowDerivatives,
)

# g(u), and log g′(u) with its two derivatives.
Standard = tuple[Floats, Floats, Floats | float, Floats | float]


def extreme_value(u: Floats) -> Standard:
    bounded = np.minimum(u, LARGEST_EXPONENT)
    return np.exp(bounded), bounded, 1.0, 0.0


def normal(u: Floats) -> Standard:
    cumhaz = -special.log_ndtr(-u)
    log_hazard = cumhaz - 0.5 * (u**2 + np.log(2 * np.pi))
    hazard = bounded_exp(log_hazard)
    return cumhaz, log_hazard, hazard - u, hazard * (hazard - u) - 1


def logistic(u: Floats) -> Standard:
    hazard = special.expit(u)
    return np.logaddexp(0.0, u), special.log_expit(u), 1 - hazard, hazard * (hazard - 1)


def bounded_exp(value: Any) -> Any:
    return np.exp(np.minimum(value, LARGEST_EXPONENT))


class LocationScale(NamedTuple):
    standard: Callable[[Floats], Standard]
    proportional: bool

    def named(self, name: str, title: str) -> Distribution:
        ancillary, curve = ("log_shape", _curve) if self.proportional else ("log_scale", None)
        functions = self.start, self.hazards, curve
        return Distribution(name, title, (ancillary,), self.proportional, *functions)

    def start(self, mean: float, spread: float) -> tuple[float, float]:
        return (-mean / spread, -np.log(spread)) if self.proportional else (mean, np.log(spread))

    def hazards(self, log_time: Floats, predictors: Predictors) -> Hazards:
        linear, ancillary = predictors
        slope = bounded_exp(ancillary if self.proportional else -ancillary)
        rise = slope * (log_time if self.proportional else log_time - linear)
        cumhaz, *rate = self.standard(rise + linear if self.proportional else rise)
        derivatives = partial(self._derivatives, rise, slope, rate)
        return Hazards(cumhaz, rate[0] + np.log(slope), derivatives)

    def _derivatives(
        self, du: Floats, slope: Any, rate: Predictors, events: Floats, exposure: Floats
    ) -> RowDerivatives:
        """`du` is u's slope in the log shape, or minus that in the log scale."""
        log_hazard, rise, curvature = rate
        hazard = np.exp(log_hazard)
        first = events * rise - exposure * hazard
        second = events * curvature - exposure * hazard * rise
        cross = second * du
        if self.proportional:
            hessian = [[second], [cross, (cross + first) * du]]
            return RowDerivatives([hazard, hazard * du], [rise, rise * du + 1], hessian)
        cross += first
        hessian = [[second * slope**2], [cross * slope, cross * du]]
        return RowDerivatives(
            [hazard * -slope, -hazard * du], [rise * -slope, -1 - rise * du], hessian
        )


def _curve(centre: float, ancillary: Floats, step: Floats) -> tuple[float, float]:
    """Straight in u at the typical time."""
    level = centre * bounded_exp(ancillary[0])
    return level * (bounded_exp(step[0]) - 1 - step[0]), level


def _exponential_start(mean: float, spread: float) -> tuple[float]:
    return (-mean,)


def _exponential_hazards(log_time: Floats, predictors: Predictors) -> Hazards:
    cumhaz, log_rate, _, _ = extreme_value(log_time + predictors[0])
    return Hazards(cumhaz, log_rate, partial(_exponential_derivatives, cumhaz))


def _exponential_derivatives(cumhaz: Floats, events: Floats, exposure: Floats) -> RowDerivatives:
    return RowDerivatives([cumhaz], [1.0], [[-exposure * cumhaz]])


EXPONENTIAL = Distribution(
    "exponential", "exponential", (), True, _exponential_start, _exponential_hazards
)
WEIBULL = LocationScale(extreme_value, True).named("weibull", "Weibull")
LOGNORMAL = LocationScale(normal, False).named("lognormal", "log-normal")
LOGLOGISTIC = LocationScale(logistic, False).named("loglogistic", "log-logistic")
