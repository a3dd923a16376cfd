"""Errors and intervals for predictions: by the delta method, or from a bootstrap's refits.

The delta method works on a scale with no bounds: the log-odds for a probability, and the log of
the cumulative hazard for a curve.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from scipy.linalg import block_diag
from scipy.special import expit, logit, ndtri, stdtrit

from _modelkit.design.model import needed
from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.resampling import percentile_limits, t_multiplier
from _modelkit.results.intervals import Prediction
from curetree.centres.fitting import described
from curetree.centres.latency import Centred
from curetree.fitting.problem import Problem
from curetree.inference.clusters import Sandwich, excess_variance, expand_smoothly
from curetree.inference.fitted import FittedCure
from curetree.inference.prediction import PROBABILITIES, Ingredients, Query, Request, curve, read
from curetree.inference.sensitivity import Sensitivity, reach
from curetree.latency.extrapolation import baseline_of, extrapolate
from curetree.likelihood.information import expand
from curetree.likelihood.parts import CureFit, Parts, Profiled
from curetree.likelihood.uncertainty import Spread, invert_information

_STEP = 1e-4  # of central differences: in standard errors, or as a share of a hazard
_LEANING = 1e-4  # a prediction with this slope along a flat direction has no error
_FAR = 12.0  # on the unbounded scale, where a resample's certainty stops counting
_BLOCK = 4_000_000  # resampled predictions held at once


class Errors(NamedTuple):
    """Standard errors shaped like a query's answer, and its two limits for any alpha."""

    se: Floats
    limits: Callable[[float], Floats]
    excess: Floats | float = 0.0  # what clusters add to the variance, on the unbounded scale


def get_prediction(fitted: FittedCure, request: Request) -> Prediction:
    """The errors of the fit or of its resamples, with limits that allow for every doubt."""
    own, query = fitted.estimates, read(fitted.spec, fitted.rows, request)
    fit = own.parts
    if not own.refits:
        errors = by_delta_method(query, fitted.rows, fit, own.spread, own.sandwich)
    elif fitted.spec.centres is None:
        errors = from_resamples(query, own.refits)
    else:
        errors = from_resampled_centres(fitted, query)
    if own.variation is not None:
        errors = with_larger_variances(fitted, query, errors, own.variation.lines)
    if own.sensitivity is not None and own.has_errors:
        errors = with_others(fitted, query, errors, own.sensitivity)
    if not fitted.spec.incidence.is_regression and query.z is not None:
        errors = (_as_in_format_1 if own.widened else reaching_certainty)(fitted, query, errors)
    errors = past_zero_tail(fitted, query, before_first_event(fitted, query, errors))
    # A prediction that rests on a parameter with no finite estimate has no error or limits.
    predicted = query.put_to(fit)
    blank = np.zeros(predicted.shape)
    for step in own.spread.flat.T:
        blank[np.abs(_slope_along(step, query, fit)) > _LEANING] = np.nan
    se, label = errors.se + blank, query.label
    return Prediction(predicted, se, lambda a: errors.limits(a) + blank, label, own.cov_type)


def by_delta_method(
    query: Query,
    problem: Problem | None,
    fit: CureFit | Parts,
    spread: Spread,
    sandwich: Sandwich | None = None,
) -> Errors:
    """The variance is that of the parameters, with the baseline following, plus the baseline's."""
    centre = _unbounded(query, query.ingredients(fit))
    error, df, excess = np.full(centre.shape, np.nan), np.array(np.inf), np.zeros(())
    if spread.has_errors and sandwich is not None:
        error, df, excess = _by_cluster(query, problem, fit, sandwich)
    elif spread.has_errors:
        error = np.sqrt(_variance(query, problem, fit, spread))
    slope = _difference(_bounded(query, centre + _STEP), _bounded(query, centre - _STEP))
    limits = functools.partial(_student_limits, query, centre, error, df)
    return Errors(np.abs(slope) * error, limits, excess)


def from_resamples(query: Query, refits: Sequence[Parts]) -> Errors:
    """The standard deviation and the percentiles of the refits' predictions."""
    se = _over_refits(query, refits, lambda draws: draws.std(axis=0, ddof=1))

    def limits(alpha: float) -> Floats:
        return _over_refits(query, refits, lambda draws: percentile_limits(draws, alpha))

    return Errors(se, limits)


def from_resampled_centres(fitted: FittedCure, query: Query) -> Errors:
    """Percentiles of a few centres fall short, so Student's limits count too.

    A resample says nothing of one known centre, whose rows keep the delta method.
    """
    own = fitted.estimates
    drawn, centre = (
        from_resamples(query, own.refits),
        _unbounded(query, query.ingredients(own.parts)),
    )
    bounds = _bounded(query, np.array([-_FAR, _FAR if query.which in PROBABILITIES else 3.0]))

    def spread(draws: Floats) -> Floats:
        return _scale(query, draws.clip(bounds.min(), bounds.max())).std(axis=0, ddof=1)

    error, df = _over_refits(query, own.refits, spread), np.array(own.resample_df)
    known = query.known(own.parts)[:, None]
    delta = by_delta_method(query, fitted.rows, own.parts, own.spread) if known.any() else drawn

    def limits(alpha: float) -> Floats:
        ends = _spanning(drawn.limits(alpha), _student_limits(query, centre, error, df, alpha))
        return np.where(known, delta.limits(alpha), ends)

    return Errors(np.where(known, delta.se, drawn.se), limits)


def with_larger_variances(
    fitted: FittedCure, query: Query, own: Errors, lines: list[Sensitivity]
) -> Errors:
    """The limits reach as far as those of the fits in which the centres differ more."""
    estimates = fitted.estimates
    needs_rows = query.x is not None and baseline_of(estimates.parts.latency) is not None
    if not lines or (needs_rows and fitted.rows is None):
        return own

    def account(fit: CureFit | Parts, spread: Spread) -> tuple[Floats, Floats]:
        error = np.sqrt(_variance(query, fitted.rows, fit, spread))
        return _unbounded(query, query.ingredients(fit)), error

    first = account(estimates.parts, estimates.spread)
    pairs = [np.stack([first, account(line.typical, line.spread)], 1) for line in lines]

    def limits(alpha: float) -> Floats:
        ends = [
            reach(line.z[:2], pair[0], pair[1], alpha)
            for line, pair in zip(lines, pairs, strict=True)
        ]
        ends = [np.where(np.isfinite(first[0]), end, first[0]) for end in ends]
        return _spanning(own.limits(alpha), _bounded(query, np.concatenate(ends)))

    return own._replace(limits=limits)


def with_others(fitted: FittedCure, query: Query, own: Errors, others: Sensitivity) -> Errors:
    """The limits reach as far as those of any other account of the data."""
    fit, resampled = fitted.estimates.parts, bool(fitted.estimates.refits)
    centres = np.array([_unbounded(query, query.ingredients(one)) for one in others.parts])
    error = np.zeros(centres.shape[1:])
    # The resamples show how a baseline varies, and need no rows to do so.
    if query.x is None or not resampled or baseline_of(fit.latency) is None:
        error = np.sqrt(_variance(query, fitted.rows, others.typical, others.spread) + own.excess)
    predicted = query.put_to(fit)

    def limits(alpha: float) -> Floats:
        ends = _bounded(query, others.limits(centres, np.broadcast_to(error, centres.shape), alpha))
        return _spanning([predicted] if others.alone and not resampled else own.limits(alpha), ends)

    return Errors(own.se, limits)


def reaching_certainty(fitted: FittedCure, query: Query, own: Errors) -> Errors:
    """For a flexible incidence, the limits for π are also taken on its own scale.

    A leaf's estimate is kept off 0 and 1, which no limits on the log-odds then reach. These do,
    wherever too few patients speak against them. The larger of π's two errors counts.
    """
    estimates = fitted.estimates
    plain = query._replace(which="uncured", x=None, given=None, times=None)
    error = by_delta_method(plain, None, estimates.parts, estimates.spread, estimates.sandwich).se
    if estimates.refits:
        error = np.fmax(error, from_resamples(plain, estimates.refits).se)
    ingredients = query.ingredients(estimates.parts).settled()
    uncured = expit(ingredients.log_odds)

    def limits(alpha: float) -> Floats:
        ends = logit((uncured + np.multiply.outer([1, -1], ndtri(alpha / 2) * error)).clip(0, 1))
        with np.errstate(invalid="ignore"):  # a patient who is surely uncured, past a zero tail
            answers = [query.answer(ingredients._replace(log_odds=end)) for end in ends]
        return _spanning(own.limits(alpha), np.array(answers))

    return own._replace(limits=limits)


def before_first_event(fitted: FittedCure, query: Query, own: Errors) -> Errors:
    """A baseline has no hazard yet, and no error: its limit is Poisson's for a count of none."""
    fit = fitted.estimates.parts
    if (baseline := baseline_of(fit.latency)) is None or query.x is None:
        return own
    ingredients = query.ingredients(fit)
    name, when = ("survived", query.given) if query.times is None else ("reached", query.times)
    early = (getattr(ingredients, name) == 0) & (cast(Floats, when) > 0)
    if not early.any():
        return own
    first = baseline.first_hazard(query.x)

    def limits(alpha: float) -> Floats:
        change: dict[str, Any] = {name: -math.log(alpha / 2) * first}
        most = query.answer(ingredients._replace(**change))
        ends = own.limits(alpha)
        return np.where(early, _spanning(ends, most[None]), ends)

    return own._replace(limits=limits)


def past_zero_tail(fitted: FittedCure, query: Query, own: Errors) -> Errors:
    """Where a zero tail makes the answer certain, the limits are those of a hazard that goes on.

    If there are none, or they are as certain, there are no limits: it is an assumption. A stratum
    whose events end before the last of all is given the same benefit until then.
    """
    ingredients, last = query.ingredients(fitted.estimates.parts), fitted.spec.event_times[-1]
    assumed = np.isinf(ingredients.survived) & (query.which != "latency")
    doubted = assumed
    if query.times is not None:
        later = query.times > (-np.inf if query.given is None else query.given)
        assumed = later & (assumed | (np.isinf(ingredients.reached) & (query.which == "latency")))
        doubted = assumed | (later & np.isinf(ingredients.reached) & (query.times <= last))
    if not doubted.any():
        return own
    other = _under_power_tail(fitted, query)

    def limits(alpha: float) -> Floats:
        ends = own.limits(alpha)
        if other is not None:
            ends = np.where(doubted, _spanning(ends, other.limits(alpha)), ends)
        return np.where(assumed & ~(ends[0] < ends[1]), np.nan, ends)

    return Errors(np.where(assumed, np.nan, own.se), limits)


def _under_power_tail(fitted: FittedCure, query: Query) -> Errors | None:
    """The errors of the same fit with its hazard going on, if it has any and may do that."""
    if fitted.rows is None or fitted.spec.tail != "auto" or not fitted.estimates.spread.has_errors:
        return None
    estimate = extrapolate(fitted.rows.rows, fitted.on_rows)
    fit = described(fitted.rows.rows, estimate.fit)[0]
    return by_delta_method(query, fitted.rows, fit, invert_information(estimate))


def _as_in_format_1(fitted: FittedCure, query: Query, own: Errors) -> Errors:
    """After a bootstrap, the limits of such a file go at least as far as normal ones."""
    estimates = fitted.estimates
    if not estimates.refits:
        return own
    predicted = query.put_to(estimates.parts)

    def limits(alpha: float) -> Floats:
        margin = t_multiplier(len(estimates.refits), alpha) * own.se
        margin += ndtri(alpha / 2) ** 2 / estimates.nobs * (own.se > 0)
        ends = np.sort([*own.limits(alpha), predicted - margin, predicted + margin], axis=0)
        return ends[[0, -1]].clip(0.0, np.inf if query.which == "cumhaz" else 1.0)

    return own._replace(limits=limits)


def _spanning(own: Sequence[Floats] | Floats, others: Floats) -> Floats:
    """NaN only where `own` is."""
    lowest, highest = np.fmin.reduce(others), np.fmax.reduce(others)
    return np.array([np.fmin(own[0], lowest), np.fmax(own[-1], highest)]) + 0 * np.sign(own[0])


def _unbounded(query: Query, ingredients: Ingredients) -> Floats:
    log_odds, cumhaz = query.conditioned(ingredients)
    if query.which in PROBABILITIES:
        return log_odds
    if query.which != "latency":
        cumhaz = curve("cumhaz", log_odds, cumhaz)
    with np.errstate(divide="ignore"):
        return np.log(np.maximum(cumhaz, 0.0))


def _bounded(query: Query, values: Floats) -> Floats:
    if query.which in PROBABILITIES:
        return expit(values if query.which == "uncured" else -values)
    with np.errstate(over="ignore"):
        return np.exp(values) if query.which == "cumhaz" else np.exp(-np.exp(values))


def _scale(query: Query, values: Floats) -> Floats:
    """The inverse of `_bounded`."""
    if query.which in PROBABILITIES:
        return logit(values)
    return np.log(values if query.which == "cumhaz" else -np.log(values))


def _difference(above: Floats, below: Floats) -> Floats:
    """A central difference. An infinite value, such as that of a survival of 1, is certain."""
    finite = np.isfinite(above) & np.isfinite(below)
    return np.subtract(above, below, out=np.zeros(finite.shape), where=finite) / (2 * _STEP)


def _student_limits(
    query: Query, centre: Floats, error: Floats, df: Floats, alpha: float
) -> Floats:
    margin = (ndtri(alpha / 2) if np.isinf(df).all() else stdtrit(df, alpha / 2)) * error
    return np.sort([_bounded(query, centre - margin), _bounded(query, centre + margin)], axis=0)


def _variance(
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
        variance += _slope_along(step, query, fit, profiled) ** 2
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
        return _unbounded(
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
    for block in _blocks(query, steps.shape[1]):
        rest = _baseline_variance(block, block.ingredients(fit), profiled)
        slopes = np.stack([_slope_along(step, block, fit, profiled) for step in steps.T], axis=2)
        robust, plain = (np.sum(own**2, axis=2) + rest for own in (slopes @ sandwich.meat, slopes))
        df = sandwich.df_along(slopes)
        found.append([np.sqrt(robust), df, excess_variance(robust, df, plain)])
    error, df, excess = np.concatenate(found, axis=1)
    return error, df, excess


def _slope_along(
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
        return _unbounded(query, query.ingredients(Parts(incidence, latency)))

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
                _unbounded(query, ingredients._replace(**{name: hazard * (1 + step)}))
                for step in (_STEP, -_STEP)
            )
            slopes.append((_difference(above, below) / np.where(hazard > 0, hazard, 1.0), when))
    for one, s in slopes:
        for other, t in slopes:
            variance += one * other * covariance(query.x, np.minimum(s, t), np.maximum(s, t))
    return np.maximum(variance, 0.0)


def _over_refits(
    query: Query, refits: Sequence[Parts], summarise: Callable[[Floats], Floats]
) -> Floats:
    """Summarise the refits' answers over their first axis, a block of rows at a time."""
    blocks = _blocks(query, len(refits))
    summaries = [summarise(np.array(list(map(block.put_to, refits)))) for block in blocks]
    return np.concatenate(summaries, axis=-2)


def _blocks(query: Query, copies: int) -> list[Query]:
    """Of so few rows that this many answers to each can be held."""
    width = 1 if query.times is None else max(len(query.times), 1)
    size = max(_BLOCK // (width * copies), 1)
    return [query.take(slice(i, i + size)) for i in range(0, max(query.n_rows, 1), size)]
