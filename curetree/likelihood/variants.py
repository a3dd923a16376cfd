"""The likelihood of a row with background mortality, or in the non-mixture model.

With R the survival from the disease, G the log of its hazard, and h* the hazard of other causes,

    ℓ = δ log(h* + exp G) + log R(exit) − log R(entry).

A death was the disease's with the chance q = exp G / (h* + exp G). So a row is q of an ordinary
event, and not knowing the cause costs q (1 − q) ∇G² of the information.

The non-mixture model has R = exp(−θ (1 − exp(−H))), where exp(−θ) = 1 − π.
"""

import numpy as np

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp
from curetree.likelihood import row
from curetree.likelihood.row import Cause, EStep, Exposure, RowSlopes

_SURELY = 1e12  # the odds on the disease beyond which a death is an ordinary event
_LEAST = 1e-300


def with_background(
    rows: FollowUp, log_odds: Floats, entry_cumhaz: Floats, cumhaz: Floats, log_hazard: Floats
) -> EStep:
    """The E-step of a mixture, with the arguments of `row.posterior`."""
    assert rows.background is not None
    none, weight = np.zeros(len(cumhaz)), rows.weight
    alive = row.posterior(rows._replace(event=none), log_odds, entry_cumhaz, cumhaz, log_hazard)
    gap = log_odds - cumhaz
    cured = 1 - alive.uncured
    log_excess = log_hazard + np.minimum(gap, 0.0) + np.log(np.maximum(alive.uncured, cured))
    loglik, share = _deaths(rows, log_excess)
    events, spared = weight * share, weight - weight * share
    uncured = alive.uncured + share * cured
    cause = Cause(events * (1 - share), cured, cured)
    at_exit = Exposure(weight * uncured, spared * alive.uncured * cured, None, events, cause)
    at_entry = Exposure.of(weight, alive.entered)
    slopes = RowSlopes(
        at_exit,
        None if rows.entry is None else at_entry,
        uncured - alive.entered,
        at_entry.variance if rows.entry is None else none,
    )
    # With the latency held, a death is a censored row whose F is less by the density over h*.
    ratio = np.exp(np.minimum(log_hazard - cumhaz, 300.0)) / np.maximum(rows.background, 1e-100)
    failed = alive.failed - rows.event * np.minimum(ratio, _SURELY)
    loglik += alive.loglik
    return alive._replace(uncured=uncured, failed=failed, loglik=loglik, slopes=slopes)


def non_mixture(
    rows: FollowUp, log_odds: Floats, entry_cumhaz: Floats, cumhaz: Floats, log_hazard: Floats
) -> EStep:
    """The same for the non-mixture model, with or without background mortality."""
    weight, is_delayed = rows.weight, rows.entry is not None
    mean = np.maximum(log_odds, 0.0) + np.log1p(np.exp(-np.abs(log_odds))) + _LEAST  # θ
    prior = -np.expm1(-mean)
    before = np.exp(-entry_cumhaz) if is_delayed else np.ones(len(mean))
    lasted = np.exp(-cumhaz)
    failed = before * -np.expm1((entry_cumhaz if is_delayed else 0.0) - cumhaz)
    loglik, share = _deaths(rows, np.log(mean) - cumhaz + log_hazard)
    events, tilt = weight * share, prior / mean
    left, entered = weight * mean * lasted, weight * mean * before
    cause = None if rows.background is None else Cause(events * (1 - share), tilt, 1.0)
    curvature = events * tilt * (tilt - 1 + prior) + weight * prior * (1 - prior) * failed
    slopes = RowSlopes(
        Exposure(events + left, left, tilt, events, cause),
        Exposure(entered, entered, tilt) if is_delayed else None,
        share * tilt - prior * failed,
        curvature + (left - entered * is_delayed) * tilt**2,
    )
    uncured = 1 - (1 - share) * np.exp(-mean * lasted)
    loglik -= float(weight @ (mean * failed))
    return EStep(uncured, prior, -np.expm1(-mean * before), 1 - lasted, 1 - before, loglik, slopes)


def as_mixture(log_odds: Floats, cumhaz: Floats) -> Floats:
    """The cumulative hazard of the uncured in a non-mixture model whose F has this one."""
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = np.logaddexp(0.0, log_odds) + _LEAST
        spent, left = mean * -np.expm1(-cumhaz), mean * np.exp(-cumhaz)
        failed = np.expm1(-spent) / np.expm1(-mean)
        log_left = np.where(left > 1e-100, np.log(-np.expm1(-left)), np.log(mean) - cumhaz)
        late = spent - log_left + np.log(-np.expm1(-mean))
        return np.where(failed < 0.5, -np.log1p(-failed), late)


def _deaths(rows: FollowUp, log_excess: Floats) -> tuple[float, Floats]:
    """What they add to the log-likelihood, and each row's q."""
    events = rows.weight * rows.event
    if rows.background is None:
        return float(events @ log_excess), rows.event
    excess = np.exp(log_excess.clip(-650.0, 650.0))
    total = rows.background + excess
    return float(events @ np.log(total)), rows.event * excess / total
