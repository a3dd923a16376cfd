"""The errors of predictions by the delta method.

It works on a scale with no bounds: the log-odds for a probability or for an area's share of its
horizon, and the log of the hazard or the cumulative hazard for a curve.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
from scipy.linalg import block_diag
from scipy.special import expit, logit, ndtri, stdtrit

from _modelkit.design.model import needed
from _modelkit.numerics.compiled import Floats, Ints
from curetree.centres.latency import Centred
from curetree.fitting.problem import Problem
from curetree.inference.clusters import Sandwich, excess_variance, expand_smoothly
from curetree.inference.prediction import PROBABILITIES, Ingredients, Query, curve
from curetree.latency.extrapolation import baseline_of
from curetree.likelihood.information import expand
from curetree.likelihood.parts import CureFit, Parts, Profiled
from curetree.likelihood.uncertainty import Spread

_STEP = 1e-4  # of central differences: in standard errors, or as a share of a hazard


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
    if query.which in ("hazard", "rmst"):
        return unbound(query, query.answer(ingredients))
    log_odds, cumhaz = query.conditioned(ingredients)
    if query.which in PROBABILITIES:
        return log_odds
    if query.which != "latency":
        cumhaz = curve("cumhaz", log_odds, cumhaz)
    if ingredients.expected is not None:
        cumhaz = cumhaz + ingredients.expected
    with np.errstate(divide="ignore"):
        return np.log(np.maximum(cumhaz, 0.0))


def bounded(query: Query, values: Floats) -> Floats:
    if query.which in PROBABILITIES:
        return expit(values if query.which == "uncured" else -values)
    with np.errstate(over="ignore", divide="ignore"):
        if query.which == "rmst":
            return 1 / (np.exp(-values) + 1 / cast(Floats, query.asked))
        return np.exp(values) if query.which in ("cumhaz", "hazard") else np.exp(-np.exp(values))


def unbound(query: Query, values: Floats) -> Floats:
    """The inverse of `bounded`."""
    if query.which in PROBABILITIES:
        return logit(values) * (1 if query.which == "uncured" else -1)
    with np.errstate(divide="ignore", invalid="ignore"):
        if query.which == "rmst":
            share = np.nan_to_num(values / cast(Floats, query.asked))
            return np.log(values) - np.log1p(-np.where(share > 1 - 1e-12, 1.0, share))
        return np.log(values if query.which in ("cumhaz", "hazard") else -np.log(values))


def _difference(above: Floats, below: Floats) -> Floats:
    """A central difference. An infinite value, such as that of a survival of 1, is certain."""
    finite = np.isfinite(above) & np.isfinite(below)
    return np.subtract(above, below, out=np.zeros(finite.shape), where=finite) / (2 * _STEP)


def student_limits(query: Query, centre: Floats, error: Floats, df: Floats, alpha: float) -> Floats:
    margin = (ndtri(alpha / 2) if np.isinf(df).all() else stdtrit(df, alpha / 2)) * error
    return np.sort([bounded(query, centre - margin), bounded(query, centre + margin)], axis=0)


def needs_rows(query: Query, fit: CureFit | Parts) -> bool:
    """Only a baseline does, to tell how it follows the parameters."""
    return query.x is not None and baseline_of(fit.latency) is not None


def variance_of(
    query: Query, problem: Problem | None, fit: CureFit | Parts, spread: Spread
) -> Floats:
    profiled = None
    if needs_rows(query, fit):
        profiled = expand(needed(problem).rows, cast(CureFit, fit))
        if profiled is None:
            return np.full(query.shape, np.nan)
    variance = _baseline_variance(query, fit, profiled)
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
    if needs_rows(query, fit):
        profiled, steps = expand_smoothly(needed(problem).rows, cast(CureFit, fit)), sandwich.axes
    found = []
    for block in query.blocks(steps.shape[1]):
        rest = _baseline_variance(block, fit, profiled)
        slopes = np.stack([slope_along(step, block, fit, profiled) for step in steps.T], axis=2)
        robust, plain = (np.sum(own**2, axis=2) + rest for own in (slopes @ sandwich.meat, slopes))
        df = sandwich.df_along(slopes)
        found.append([np.sqrt(robust), df, excess_variance(robust, df, plain)])
    error, df, excess = np.concatenate(found, axis=1)
    return error, df, excess


def slope_along(
    step: Floats,
    query: Query,
    fit: CureFit | Parts,
    profiled: Profiled | None = None,
    measure: Callable[[Query, Ingredients], Floats] = unbounded,
) -> Floats:
    """How a `measure` moves with the parameters. A `profiled` baseline follows."""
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
        return measure(query, query.ingredients(Parts(incidence, latency)))

    return _difference(moved(step), moved(-step))


def slope_in_hazard(
    measure: Callable[[Ingredients], Floats], ingredients: Ingredients, name: str, columns: slice
) -> Floats:
    """How a `measure` moves with some columns of the cumulative hazards in `name`.

    Each of its own columns must read only one of them.
    """
    hazard = getattr(ingredients, name)
    change = np.zeros(hazard.shape[1])
    change[columns] = _STEP
    above, below = (
        measure(ingredients._replace(**{name: hazard * (1 + step)})) for step in (change, -change)
    )
    return _difference(above, below) / np.where(hazard[:, columns] > 0, hazard[:, columns], 1.0)


def columns_read(query: Query) -> list[slice]:
    """Sets of `times`, of each of which an answer reads one."""
    return [slice(0, None, 2), slice(1, None, 2)] if query.which == "hazard" else [slice(None)]


def baseline_square(profiled: Profiled, x: Floats, times: Floats) -> Floats:
    """The covariance of one row's cumulative hazards at `times`, with the parameters held."""
    assert profiled.baseline_covariance is not None
    early, late = (f.outer(times, times).reshape(1, -1) for f in (np.minimum, np.maximum))
    return profiled.baseline_covariance(x[None], early, late).reshape(len(times), len(times))


def strata_of(query: Query, fit: CureFit | Parts) -> list[tuple[Ints, Floats]]:
    """The rows of each stratum, with their relative risks over the largest."""
    baseline = baseline_of(fit.latency)
    assert baseline is not None and query.x is not None
    risk, stratum = baseline.read(query.x)
    stratum = np.broadcast_to(stratum, risk.shape)[:, 0]
    groups = [np.flatnonzero(stratum == code) for code in np.unique(stratum[~np.isnan(risk[:, 0])])]
    return [(rows, risk[rows] / np.nanmax(risk[rows])) for rows in groups]


@np.errstate(over="ignore", invalid="ignore")  # where a hazard ratio is infinite
def _baseline_variance(query: Query, fit: CureFit | Parts, profiled: Profiled | None) -> Floats:
    """With the parameters held, the baseline acts through the hazards at `given` and `times`."""
    variance = np.zeros(query.shape)
    if profiled is None or not (covariance := profiled.baseline_covariance) or query.x is None:
        return variance
    ingredients, pointwise = query.ingredients(fit), query
    measure: Callable[[Ingredients], Floats] = functools.partial(unbounded, query)
    if query.rule is not None:
        measure = (pointwise := query._replace(which="survival", rule=None)).answer
    slopes = []
    if query.given is not None:
        slope = slope_in_hazard(measure, ingredients, "survived", slice(None))
        slopes.append((slope, query.given))
    for columns in columns_read(pointwise) if query.times is not None else ():
        slope = slope_in_hazard(measure, ingredients, "reached", columns)
        slopes.append((slope, cast(Floats, query.times)[columns]))
    if query.rule is not None:
        centre = unbounded(query, ingredients)
        slope = _difference(bounded(query, centre + _STEP), bounded(query, centre - _STEP))
        variance = _area_variance(query, fit, profiled, [own for own, _ in slopes])
        return np.divide(variance, slope**2, out=0 * variance, where=slope**2 > 0)
    for one, s in slopes:
        for other, t in slopes:
            variance += one * other * covariance(query.x, np.minimum(s, t), np.maximum(s, t))
    return np.maximum(variance, 0.0)


def _area_variance(
    query: Query, fit: CureFit | Parts, profiled: Profiled, slopes: list[Floats]
) -> Floats:
    """`slopes` are the curves', in the hazard at any `given` and then in each time's own."""
    x, times, rule, covariance = query.x, query.times, query.rule, profiled.baseline_covariance
    assert x is not None and times is not None and rule is not None and covariance is not None
    variance = np.zeros(query.shape)
    for rows, risk in strata_of(query, fit):
        square = baseline_square(profiled, x[rows[np.nanargmax(risk)]], times)
        for column, weights in enumerate(rule.T):
            own = slopes[-1][rows] * risk * weights
            variance[rows, column] = np.sum((own @ square) * own, axis=1)
    if (given := query.given) is not None:
        shared, before = slopes[0] @ rule, covariance(x, given, given)
        across = covariance(x, np.minimum(given, times), np.maximum(given, times))
        variance += shared * (shared * before + 2 * (slopes[1] * across) @ rule)
    return np.maximum(variance, 0.0)
