"""The errors of predictions by the delta method.

It works on a scale with no bounds: the log-odds for a probability, and the log of the cumulative
hazard for a curve.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
from scipy.linalg import block_diag
from scipy.special import expit, logit, ndtri, stdtrit

from _modelkit.design.model import needed
from _modelkit.numerics.compiled import Floats
from curetree.centres.latency import Centred
from curetree.fitting.problem import Problem
from curetree.inference.clusters import Sandwich, excess_variance, expand_smoothly
from curetree.inference.prediction import PROBABILITIES, Ingredients, Query, curve
from curetree.latency.extrapolation import baseline_of
from curetree.likelihood.information import expand
from curetree.likelihood.parts import CureFit, Parts, Profiled
from curetree.likelihood.uncertainty import Spread

_STEP = 1e-4  # of central differences: in standard errors, or as a share of a hazard
_BLOCK = 4_000_000  # predictions held at once


class Errors(NamedTuple):
    """Standard errors shaped like a query's answer, and its two limits for any alpha."""

    se: Floats
    limits: Callable[[float], Floats]
    excess: Floats | float = 0.0  # what clusters add to the variance, on the unbounded scale


def by_delta_method(
    query: Query,
    problem: Problem | None,
    fit: CureFit | Parts,
    spread: Spread,
    sandwich: Sandwich | None = None,
) -> Errors:
    """The variance is that of the parameters, with the baseline following, plus the baseline's."""
    centre = unbounded(query, query.ingredients(fit))
    error, df, excess = np.full(centre.shape, np.nan), np.array(np.inf), np.zeros(())
    if spread.has_errors and sandwich is not None:
        error, df, excess = _by_cluster(query, problem, fit, sandwich)
    elif spread.has_errors:
        error = np.sqrt(variance_of(query, problem, fit, spread))
    slope = _difference(bounded(query, centre + _STEP), bounded(query, centre - _STEP))
    limits = functools.partial(student_limits, query, centre, error, df)
    return Errors(np.abs(slope) * error, limits, excess)


def unbounded(query: Query, ingredients: Ingredients) -> Floats:
    log_odds, cumhaz = query.conditioned(ingredients)
    if query.which in PROBABILITIES:
        return log_odds
    if query.which != "latency":
        cumhaz = curve("cumhaz", log_odds, cumhaz)
    with np.errstate(divide="ignore"):
        return np.log(np.maximum(cumhaz, 0.0))


def bounded(query: Query, values: Floats) -> Floats:
    if query.which in PROBABILITIES:
        return expit(values if query.which == "uncured" else -values)
    with np.errstate(over="ignore"):
        return np.exp(values) if query.which == "cumhaz" else np.exp(-np.exp(values))


def unbound(query: Query, values: Floats) -> Floats:
    """The inverse of `bounded`."""
    if query.which in PROBABILITIES:
        return logit(values)
    return np.log(values if query.which == "cumhaz" else -np.log(values))


def _difference(above: Floats, below: Floats) -> Floats:
    """A central difference. An infinite value, such as that of a survival of 1, is certain."""
    finite = np.isfinite(above) & np.isfinite(below)
    return np.subtract(above, below, out=np.zeros(finite.shape), where=finite) / (2 * _STEP)


def student_limits(query: Query, centre: Floats, error: Floats, df: Floats, alpha: float) -> Floats:
    margin = (ndtri(alpha / 2) if np.isinf(df).all() else stdtrit(df, alpha / 2)) * error
    return np.sort([bounded(query, centre - margin), bounded(query, centre + margin)], axis=0)


def variance_of(
    query: Query, problem: Problem | None, fit: CureFit | Parts, spread: Spread
) -> Floats:
    profiled = None
    if query.x is not None and baseline_of(fit.latency) is not None:
        # Only a baseline needs the rows, to tell how it follows the parameters.
        profiled = expand(needed(problem).rows, cast(CureFit, fit))
        if profiled is None:
            return np.full(query.ingredients(fit).reached.shape, np.nan)
    variance = _baseline_variance(query, query.ingredients(fit), profiled)
    for step in block_diag(spread.root, np.eye(profiled.n_changes if profiled else 0)).T:
        variance += slope_along(step, query, fit, profiled) ** 2
    return variance + _centre_variance(query, fit, with_baseline=profiled is None)


def _centre_variance(query: Query, fit: CureFit | Parts, with_baseline: bool) -> Floats | float:
    """From a known centre's own effects, given the parameters."""
    known, latency = query.known(fit), fit.latency
    if not (known.any() and isinstance(latency, Centred)) or latency.effects.roots is None:
        return 0.0
    ingredients, roots = query.ingredients(fit), latency.effects.roots
    shifts = ingredients.shifts
    assert query.Z is not None and query.centre is not None and shifts is not None
    roots = roots if with_baseline else roots[..., : len(latency.gamma)]
    spread = latency.loadings(query.Z) @ roots[query.centre] * known[:, None, None]

    def moved(step: Floats) -> Floats:
        return unbounded(
            query, ingredients._replace(shifts=shifts._replace(mean=shifts.mean + step))
        )

    slopes = np.stack([_difference(moved(step), moved(-step)) for step in _STEP * np.eye(2)], 2)
    return ((slopes @ (spread @ spread.mT)) * slopes).sum(axis=2)


def _by_cluster(
    query: Query, problem: Problem | None, fit: CureFit | Parts, sandwich: Sandwich
) -> tuple[Floats, Floats, Floats]:
    """The error, its degrees of freedom, and the excess over the variance without clusters."""
    profiled, steps = None, sandwich.axes[: len(fit.incidence.params) + len(fit.latency.params)]
    if query.x is not None and baseline_of(fit.latency) is not None:
        profiled, steps = expand_smoothly(needed(problem).rows, cast(CureFit, fit)), sandwich.axes
    found = []
    for block in blocks_of(query, steps.shape[1]):
        rest = _baseline_variance(block, block.ingredients(fit), profiled)
        slopes = np.stack([slope_along(step, block, fit, profiled) for step in steps.T], axis=2)
        robust, plain = (np.sum(own**2, axis=2) + rest for own in (slopes @ sandwich.meat, slopes))
        df = sandwich.df_along(slopes)
        found.append([np.sqrt(robust), df, excess_variance(robust, df, plain)])
    error, df, excess = np.concatenate(found, axis=1)
    return error, df, excess


def slope_along(
    step: Floats, query: Query, fit: CureFit | Parts, profiled: Profiled | None = None
) -> Floats:
    """How the unbounded prediction moves with the parameters. A `profiled` baseline follows."""
    params = fit.incidence.params

    def moved(step: Floats) -> Floats:
        incidence = fit.incidence.at(params + _STEP * step[: len(params)])
        latency = fit.latency
        if profiled is not None:
            latency = profiled.move(step, _STEP)
        elif isinstance(latency, Centred):
            latency = latency.along(_STEP * step)
        elif query.x is not None:
            latency = latency.at(latency.params + _STEP * step[len(params) :])
        return unbounded(query, query.ingredients(Parts(incidence, latency)))

    return _difference(moved(step), moved(-step))


def _baseline_variance(query: Query, ingredients: Ingredients, profiled: Profiled | None) -> Floats:
    """With the parameters held, the baseline acts through the hazards at `given` and `times`."""
    variance = np.zeros(ingredients.reached.shape)
    if profiled is None or not (covariance := profiled.baseline_covariance) or query.x is None:
        return variance
    slopes = []
    for name, when in (("survived", query.given), ("reached", query.times)):
        if when is not None:
            hazard = getattr(ingredients, name)
            above, below = (
                unbounded(query, ingredients._replace(**{name: hazard * (1 + step)}))
                for step in (_STEP, -_STEP)
            )
            slopes.append((_difference(above, below) / np.where(hazard > 0, hazard, 1.0), when))
    for one, s in slopes:
        for other, t in slopes:
            variance += one * other * covariance(query.x, np.minimum(s, t), np.maximum(s, t))
    return np.maximum(variance, 0.0)


def blocks_of(query: Query, copies: int) -> list[Query]:
    """Of so few rows that this many answers to each can be held."""
    width = 1 if query.times is None else max(len(query.times), 1)
    size = max(_BLOCK // (width * copies), 1)
    return [query.take(slice(i, i + size)) for i in range(0, max(query.n_rows, 1), size)]
