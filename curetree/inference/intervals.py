"""Errors and intervals for predictions, with limits that allow for every doubt about a fit."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from scipy.special import expit, gammaincinv, logit, ndtri

from _modelkit.numerics.compiled import Bools, Floats
from _modelkit.numerics.resampling import percentile_limits, t_multiplier
from _modelkit.results.intervals import Prediction
from curetree.centres.fitting import described
from curetree.inference.delta import (
    Errors,
    bounded,
    by_delta_method,
    needs_rows,
    student_limits,
    unbound,
    unbounded,
    variance_of,
)
from curetree.inference.fitted import FittedCure
from curetree.inference.prediction import PROBABILITIES, Query
from curetree.inference.quantiles import crossings
from curetree.inference.request import Request, at_times, read
from curetree.inference.sensitivity import Sensitivity, reach
from curetree.inference.unsettled import LEANING, flat_slopes, is_rounded_off, lacks_excess
from curetree.latency.extrapolation import baseline_of, extrapolate
from curetree.likelihood.parts import CureFit, Parts
from curetree.likelihood.uncertainty import Spread, invert_information

_FAR = 12.0  # on the unbounded scale, where a resample's certainty stops counting


def get_prediction(fitted: FittedCure, request: Request) -> Prediction:
    """The errors of the fit or of its resamples, with limits that allow for every doubt."""
    query = read(fitted.spec, fitted.rows, request)
    predicted = fitted.answer(query)
    errors = _errors(fitted, query) if query.rule is None else _of_areas(fitted, query, predicted)
    if query.name == "quantile":
        errors = _of_quantiles(fitted, query, errors, predicted)
    return Prediction(predicted, errors.se, errors.limits, query.label, fitted.estimates.cov_type)


def _of_areas(fitted: FittedCure, query: Query, predicted: Floats) -> Errors:
    """Those of a rougher rule, moved to the estimate."""
    rough = at_times(fitted.spec, query, cast(Floats, query.asked), rough=True)
    errors = _errors(fitted, rough)
    with np.errstate(invalid="ignore"):
        shift = unbound(query, predicted) - unbound(query, fitted.answer(rough))
    shift = np.where(np.isfinite(shift), shift, 0.0)

    def limits(alpha: float) -> Floats:
        return bounded(query, unbound(query, errors.limits(alpha)) + shift)

    return Errors(errors.se, limits)


def _of_quantiles(fitted: FittedCure, query: Query, band: Errors, predicted: Floats) -> Errors:
    """The times at which the band of survival falls so far. The error is Woodruff's."""
    assert query.times is not None and query.asked is not None
    falls = functools.partial(
        crossings, query.times, shares=query.asked, is_smooth=fitted.spec.tail == "parametric"
    )
    survival, se = query.put_to(fitted.estimates.parts), band.se
    with np.errstate(invalid="ignore"):
        error = (falls(survival + se) - falls(survival - se)) / 2

    def limits(alpha: float) -> Floats:
        lower, upper = map(falls, band.limits(alpha))
        return np.array([np.minimum(lower, predicted), np.maximum(upper, predicted)])

    return Errors(np.where(np.isfinite(error), error, np.nan), limits)


def _errors(fitted: FittedCure, query: Query) -> Errors:
    own = fitted.estimates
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
    if query.which == "hazard" and baseline_of(fit.latency) is not None:
        errors = _of_few_events(query.put_to(fit), errors)
    errors = past_zero_tail(fitted, query, before_first_event(fitted, query, errors))
    # A prediction that rests on a parameter with no finite estimate has no error or limits.
    blank = np.full(query.shape, np.nan if fitted.has_faint_excess else 0.0)
    for slope in flat_slopes(fitted, query, unbounded):
        blank[np.abs(slope) > LEANING] = np.nan
    if own.spread.flat.size and query.mortality:
        blank[lacks_excess(fitted, query, Query.answer)] = np.nan
    if own.spread.flat.size:
        blank[is_rounded_off(unbounded(query, query.ingredients(fit)), query.asked)] = np.nan
    if query.which in ("hazard", "rmst") and baseline_of(fit.latency) is not None:
        # Nor has one over a stretch of time in which a step baseline saw no events.
        is_certain = np.isinf(unbounded(query, query.ingredients(fit)))
        blank[is_certain & (cast(Floats, query.asked) > 0)] = np.nan
    return Errors(errors.se + blank, lambda alpha: errors.limits(alpha) + blank)


def from_resamples(query: Query, refits: Sequence[Parts]) -> Errors:
    """The standard deviation and the percentiles of the refits' predictions."""
    se = _over_refits(query, refits, lambda draws: draws.std(axis=0, ddof=1))

    def limits(alpha: float) -> Floats:
        return _over_refits(query, refits, lambda draws: percentile_limits(draws, alpha))

    return Errors(se, limits)


def from_resampled_centres(fitted: FittedCure, query: Query) -> Errors:
    """Percentiles of a few centres fall short, so Student's limits count too.

    A resample says nothing of one known centre, nor of a baseline that so few centres settle
    that some resamples lack it. Such rows keep the delta method.
    """
    own = fitted.estimates
    drawn, centre = (
        from_resamples(query, own.refits),
        unbounded(query, query.ingredients(own.parts)),
    )
    lowest, highest = -_FAR, _FAR if query.which in PROBABILITIES else 3.0
    if query.which in ("hazard", "rmst"):  # whose scales move with the unit of time
        lowest, highest = -3 * _FAR, 3 * _FAR

    def spread(draws: Floats) -> Floats:
        return unbound(query, draws).clip(lowest, highest).std(axis=0, ddof=1)

    error, df = _over_refits(query, own.refits, spread), np.array(own.resample_df)
    known, delta = (query.known(own.parts) | _lacks_baseline(fitted, query))[:, None], drawn
    if known.any():
        delta = by_delta_method(query, fitted.rows, own.parts, own.spread, own.sandwich)

    def limits(alpha: float) -> Floats:
        ends = _spanning(drawn.limits(alpha), student_limits(query, centre, error, df, alpha))
        return np.where(known, delta.limits(alpha), ends)

    return Errors(np.where(known, delta.se, drawn.se), limits)


def _lacks_baseline(fitted: FittedCure, query: Query) -> Bools:
    """Which rows are of a stratum that has events, but none in some resample."""
    if query.x is None or fitted.spec.latency.columns.strata is None:
        return np.zeros(query.n_rows, dtype=bool)
    fits, found = [fitted.estimates.parts, *fitted.estimates.refits], []
    for baseline in filter(None, (baseline_of(fit.latency) for fit in fits)):
        found.append(np.isin(query.x[:, -1], baseline.data.steps.stratum[baseline.jumps > 0]))
    return found[0] & ~np.all(found, axis=0)


def with_larger_variances(
    fitted: FittedCure, query: Query, own: Errors, lines: list[Sensitivity]
) -> Errors:
    """The limits reach as far as those of the fits in which the centres differ more."""
    estimates = fitted.estimates
    if not lines or (needs_rows(query, estimates.parts) and fitted.rows is None):
        return own

    def account(fit: CureFit | Parts, spread: Spread) -> tuple[Floats, Floats]:
        error = np.sqrt(variance_of(query, fitted.rows, fit, spread))
        return unbounded(query, query.ingredients(fit)), error

    first = account(estimates.parts, estimates.spread)
    pairs = [np.stack([first, account(line.typical, line.spread)], 1) for line in lines]

    def limits(alpha: float) -> Floats:
        ends = [
            reach(line.z[:2], pair[0], pair[1], alpha)
            for line, pair in zip(lines, pairs, strict=True)
        ]
        ends = [np.where(np.isfinite(first[0]), end, first[0]) for end in ends]
        return _spanning(own.limits(alpha), bounded(query, np.concatenate(ends)))

    return own._replace(limits=limits)


def with_others(fitted: FittedCure, query: Query, own: Errors, others: Sensitivity) -> Errors:
    """The limits reach as far as those of any other account of the data."""
    fit, resampled = fitted.estimates.parts, bool(fitted.estimates.refits)
    centres = np.array([unbounded(query, query.ingredients(one)) for one in others.parts])
    error = np.zeros(centres.shape[1:])
    # The resamples show how a baseline varies, and need no rows to do so.
    if not (resampled and needs_rows(query, fit)):
        error = np.sqrt(variance_of(query, fitted.rows, others.typical, others.spread) + own.excess)
    predicted = query.put_to(fit)

    def limits(alpha: float) -> Floats:
        ends = bounded(query, others.limits(centres, np.broadcast_to(error, centres.shape), alpha))
        return _spanning([predicted] if others.alone and not resampled else own.limits(alpha), ends)

    return Errors(own.se, limits)


def reaching_certainty(fitted: FittedCure, query: Query, own: Errors) -> Errors:
    """For a flexible incidence, the limits for π are also taken on its own scale.

    A leaf's estimate is kept off 0 and 1, which no limits on the log-odds then reach. These do,
    wherever too few patients speak against them. The larger of π's two errors counts.
    """
    estimates = fitted.estimates
    plain = query._replace(which="uncured", x=None, given=None, times=None, rule=None)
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
    if query.which in ("hazard", "rmst"):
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


def _of_few_events(hazard: Floats, own: Errors) -> Errors:
    """The lower limit is Poisson's exact one, for the count that would give this relative error."""

    @np.errstate(divide="ignore", invalid="ignore")
    def limits(alpha: float) -> Floats:
        (lower, upper), count = own.limits(alpha), (hazard / own.se) ** 2
        exact = hazard * gammaincinv(count, alpha / 2) / count
        return np.array([np.where(exact < lower, exact, lower), upper])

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
        assumed, doubted = query.touching(assumed), query.touching(doubted)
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
        return ends[[0, -1]].clip(0.0, bounded(query, np.array([[-np.inf], [np.inf]])).max(axis=0))

    return own._replace(limits=limits)


def _spanning(own: Sequence[Floats] | Floats, others: Floats) -> Floats:
    """NaN only where `own` is."""
    lowest, highest = np.fmin.reduce(others), np.fmax.reduce(others)
    return np.array([np.fmin(own[0], lowest), np.fmax(own[-1], highest)]) + 0 * np.sign(own[0])


def _over_refits(
    query: Query, refits: Sequence[Parts], summarise: Callable[[Floats], Floats]
) -> Floats:
    """Summarise the refits' answers over their first axis, a block of rows at a time."""
    blocks = query.blocks(len(refits))
    summaries = [summarise(np.array(list(map(block.put_to, refits)))) for block in blocks]
    return np.concatenate(summaries, axis=-2)
