"""Gompertz's distribution, whose hazard is exp(η + shape · t).

The solver's shape is per typical time, so that no tolerance depends on the unit.
"""

import math
from functools import partial

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy import special

from _modelkit.numerics.compiled import Floats
from curetree.latency.distribution import (
    LARGEST_EXPONENT,
    Distribution,
    Hazards,
    Predictors,
    RowDerivatives,
)
from curetree.latency.location_scale import bounded_exp

_SMALL = 0.05  # a rise of the log hazard under which the closed forms lose digits


def gompertz(knots: tuple[float, ...]) -> Distribution:
    """The one knot is a typical log time."""
    (typical,) = knots
    return Distribution(
        "gompertz",
        "Gompertz",
        ("shape",),
        True,
        _start,
        partial(_hazards, typical),
        knots=knots,
        reporting=np.diag([1.0, math.exp(-typical)]),
    )


def _start(mean: float, spread: float) -> tuple[float, float]:
    return -mean, 0.0


def _hazards(typical: float, log_time: Floats, predictors: Predictors) -> Hazards:
    linear, shape = predictors
    time = bounded_exp(log_time - typical)
    rise = np.minimum(shape * time, LARGEST_EXPONENT)
    cumhaz = bounded_exp(linear + log_time) * special.exprel(rise)
    return Hazards(cumhaz, linear + log_time + rise, partial(_derivatives, cumhaz, time, rise))


def _derivatives(
    cumhaz: Floats, time: Floats, rise: Floats, events: Floats, exposure: Floats
) -> RowDerivatives:
    """H's slopes in the shape are the moments of the share of `time` at which hazard accrues."""
    is_small = np.abs(rise) < _SMALL
    large = np.where(is_small, 1.0, rise)
    edge = -1 / np.expm1(-large.clip(min=-LARGEST_EXPONENT))
    mean = np.where(
        is_small, 0.5 + rise * polyval(rise**2, [1 / 12, -1 / 720, 1 / 30240]), edge - 1 / large
    )
    variance = np.where(
        is_small, polyval(rise**2, [1 / 12, -1 / 240, 1 / 6048]), large**-2 - edge * (edge - 1)
    )
    slope, bend = cumhaz * time * mean, cumhaz * time**2 * (variance + mean**2)
    second = [[-exposure * cumhaz], [-exposure * slope, -exposure * bend]]
    return RowDerivatives([cumhaz, slope], [1.0, time], second)
