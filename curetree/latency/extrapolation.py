"""A fit's tail, fits under the power tail, and the test that prefers them to the zero tail."""

import math
from functools import partial

import numpy as np
from scipy import special

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp
from _modelkit.survival.tail import ZERO, Tail, power_tail
from curetree.latency.aft import Aft
from curetree.latency.cox import Cox
from curetree.likelihood.em import MAX_ITERATIONS, TOLERANCE, Estimate, evaluate, maximize
from curetree.likelihood.parts import CureFit, Integrated, Latency, Parts, like, plain

# Strict, since real data never fit exactly, and a low hazard can then pass for a better model.
# Keeping the plateau by mistake costs little: the intervals allow for the other tail.
LEVEL = 0.001
_ROUNDS = 25

Semiparametric = Cox | Aft  # the latencies that need a rule for their tail


def baseline_of(latency: Latency) -> Cox | None:
    """The nonparametric part of a latency, which is what has a rule for its tail."""
    latency = plain(latency)
    latency = latency.errors if isinstance(latency, Aft) else latency
    return latency if isinstance(latency, Cox) else None


def with_tail(latency: Latency, tail: Tail) -> Latency:
    """A latency that has a baseline, under another tail."""
    inner = plain(latency)
    assert isinstance(inner, Semiparametric)
    return like(latency, inner.with_tail(tail))


def tail_of(fit: CureFit | Parts) -> Tail:
    """The tail that `fit` was made under. A parametric latency ignores it."""
    baseline = baseline_of(fit.latency)
    return ZERO if baseline is None else baseline.data.tail


def tail_name(fit: CureFit | Parts) -> str:
    if baseline_of(fit.latency) is None:
        return "parametric"
    tail = tail_of(fit)
    return "zero" if math.isinf(tail.added) else "power" if any(tail) else "flat"


def extrapolate(
    rows: FollowUp,
    fit: CureFit,
    tolerance: float = TOLERANCE,
    max_iterations: int = MAX_ITERATIONS,
    root: Floats | None = None,
) -> Estimate:
    """Climb from `fit` until the tail has the power that the fit's own baseline gives it.

    A parametric latency extrapolates by itself, and only climbs.
    """
    climb = partial(maximize, tolerance=tolerance, max_iterations=max_iterations, root=root)
    if (baseline := baseline_of(fit.latency)) is None:
        return climb(rows, fit)
    # The log of the power has a standard error of about 1 / √events.
    close = math.sqrt(max(tolerance, 1e-6) / baseline.data.events.sum())
    power, earlier = _log_power(baseline), None
    objectives: list[float] = []
    for _ in range(_ROUNDS):
        start = evaluate(rows, fit.incidence, with_tail(fit.latency, Tail(math.exp(power))))
        estimate = climb(rows, start)
        fit, objectives = estimate.fit, objectives + estimate.objectives[bool(objectives) :]
        gap = _log_power(baseline_of(fit.latency)) - power
        if abs(gap) < close or len(estimate.objectives) == 1:
            return estimate._replace(objectives=objectives)
        speed = 1.0 if earlier is None else (power - earlier[0]) / (earlier[1] - gap or gap)
        power, earlier = power + gap * (min(speed, 5.0) if speed > 0 else 1.0), (power, gap)
    return estimate._replace(converged=False, objectives=objectives)


def count_strata(fit: CureFit) -> int:
    """Those with events, and so with a tail."""
    baseline = baseline_of(fit.latency)
    return 1 if baseline is None else int(baseline.data.has_events().sum())


def is_decisive(plateau: CureFit, other: CureFit, fades: float = 0.0) -> bool:
    """Whether `other` gains more log-likelihood than sufficient follow-up explains.

    The gain is about the number of uncured patients whom the zero tail calls cured. With sufficient
    follow-up, each stratum's is at most a standard exponential, as its last event is the latest.
    A baseline that `fades` is charged for that.
    """
    gain = other.objective - plateau.objective - fades**2 / 2
    return bool(gain > special.gammainccinv(count_strata(plateau), LEVEL))


def fading(rows: FollowUp, fit: CureFit) -> float:
    """The z statistic, if positive, for a hazard that falls faster than 1 / t in the later half.

    No Weibull, gamma, log-normal or log-logistic law has one. A baseline that fades so fast is
    itself modelling a plateau, and the patients whom it leaves uncured are cured in all but name.
    """
    if (baseline := baseline_of(fit.latency)) is None:
        return 0.0
    with np.errstate(divide="ignore"):
        exits = fit.latency.residuals if isinstance(fit.latency, Aft) else np.log(rows.time)
        entries = None if rows.entry is None else np.log(rows.entry)
    events, steps = rows.weight * rows.event, baseline.data.steps
    middle = steps.time[steps.mass.cumsum().searchsorted(events.sum() / 2)]
    if not baseline.data.logged:
        middle = math.log(middle) if middle > 0 else math.inf
    if not (count := events @ (exits > middle)):
        return 0.0
    # At a steady rate in log time, the events would be spread as the uncured's time at risk is.
    risk, powers = rows.weight * fit.posterior.uncured, np.c_[1:4]
    risk = (
        fit.latency.exposure if isinstance(fit.latency, Integrated) else risk
    ) * baseline.relative_risk
    exits = (exits - middle).clip(min=0.0)
    moments = np.array([exits, exits * exits, exits * exits * exits]) @ risk
    if entries is not None:
        moments -= (entries - middle).clip(min=0.0) ** powers @ risk
    mean, square = moments[1:] / [2, 3] / moments[0]
    return max((mean - events @ exits / count) * math.sqrt(count / (square - mean**2)), 0.0)


def _log_power(baseline: Cox | None) -> float:
    assert baseline is not None
    return math.log(power_tail(baseline.data.steps, baseline.jumps, baseline.data.logged).power)
