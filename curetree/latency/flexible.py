"""Royston and Parmar's (2002) model: log H is η plus a natural cubic spline in log time."""

from functools import partial

import numpy as np

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp
from curetree.latency.distribution import Distribution, Hazards, Predictors, RowDerivatives
from curetree.latency.location_scale import extreme_value

_PIECES = 4  # between two knots, on each of which the slope is kept positive
_LEAST_SLOPE = 1e-100  # for a new row whose shape covariates lie beyond those that were fitted


def place_knots(rows: FollowUp, df: int) -> tuple[float, ...]:
    """At the first and last event, and at even quantiles between, interpolated as R does."""
    is_event = rows.event > 0
    log_time, reached = np.log(rows.time[is_event]), rows.patients[is_event].cumsum()
    ranks = np.linspace(0, reached[-1] - 1, df + 1)
    below, above = (log_time[reached.searchsorted(f(ranks), "right")] for f in (np.floor, np.ceil))
    knots = below + ranks % 1 * (above - below)
    if not (np.diff(knots) > 1e-6).all():
        raise ValueError(
            f"The events fall at too few distinct times for df={df}: some of its knots, which are "
            "at their quantiles, coincide. Lower df, or use cox()."
        )
    return tuple(knots.tolist())


def flexible(knots: tuple[float, ...]) -> Distribution:
    """The parameters that are shown are flexsurv's, whose basis is all but collinear.

    The solver's curved terms are orthonormal over the knots, and orthogonal to the line.
    """
    places, df = np.array(knots), len(knots) - 1
    upper = np.linalg.qr(np.transpose([places**0, places, *_cubics(places, places)[0]])).R
    mixing = np.eye(df + 1)
    mixing[:, 2:] = np.linalg.inv(upper)[:, 2:] * np.sign(upper.diagonal()[2:])
    # The slope is quadratic on each piece, and so positive if its Bernstein coefficients are.
    grid = np.interp(np.arange(2 * _PIECES * df + 1) / (2 * _PIECES), np.arange(df + 1), places)
    slopes = np.transpose(_basis(places, mixing, grid)[1])
    slopes[1::2] = 2 * slopes[1::2] - (slopes[:-1:2] + slopes[2::2]) / 2
    return Distribution(
        "flexible",
        f"Royston-Parmar spline on {df} df",
        tuple(f"gamma{j}" for j in range(1, df + 1)),
        True,
        partial(_start, df),
        partial(_hazards, places, mixing),
        knots=knots,
        reporting=mixing,
        positive=slopes,
    )


def _cubics(knots: Floats, x: Floats) -> tuple[Floats, Floats]:
    """Royston and Parmar's term for each inner knot, and its slope."""
    past = np.maximum(x - knots.reshape(-1, *[1] * x.ndim), 0.0)
    share = ((knots[-1] - knots[1:-1]) / (knots[-1] - knots[0])).reshape(-1, *[1] * x.ndim)
    squares = past * past
    values, slopes = (
        own[1:-1] - share * own[0] - (1 - share) * own[-1] for own in (squares * past, 3 * squares)
    )
    return values, slopes


def _basis(knots: Floats, mixing: Floats, x: Floats) -> tuple[Floats, Floats]:
    """The solver's terms but the constant, and their slopes."""
    (values, slopes), ones = _cubics(knots, x), np.ones(x.shape)
    values, slopes = (
        np.tensordot(mixing[:, 1:].T, np.array(terms), 1)
        for terms in ([ones, x, *values], [0 * ones, ones, *slopes])
    )
    return values, slopes


def _start(df: int, mean: float, spread: float) -> list[float]:
    return [-mean / spread, 1 / spread] + [0.0] * (df - 1)


def _hazards(knots: Floats, mixing: Floats, log_time: Floats, predictors: Predictors) -> Hazards:
    values, slopes = _basis(knots, mixing, log_time)
    level, slope = (
        sum(term * gamma for term, gamma in zip(terms, predictors[1:], strict=True))
        for terms in (values, slopes)
    )
    cumhaz, log_cumhaz, _, _ = extreme_value(predictors[0] + level)
    slope = np.maximum(slope, _LEAST_SLOPE)
    derivatives = partial(_derivatives, cumhaz, values, slopes, slope)
    return Hazards(cumhaz, log_cumhaz + np.log(slope), derivatives)


def _derivatives(
    cumhaz: Floats, values: Floats, slopes: Floats, slope: Floats, events: Floats, exposure: Floats
) -> RowDerivatives:
    terms, shares = [1.0, *values], [0.0, *(slopes / slope)]
    of_cumhaz = [cumhaz * term for term in terms]
    second = []
    for j, (rise, share) in enumerate(zip(of_cumhaz, shares, strict=True)):
        pull, bend = -exposure * rise, events * share
        second.append([pull * terms[k] - bend * shares[k] for k in range(j + 1)])
    return RowDerivatives(of_cumhaz, [1.0, *(values + shares[1:])], second)
