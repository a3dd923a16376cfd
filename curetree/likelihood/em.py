"""The EM loop, accelerated by Newton steps on the observed-data likelihood.

A Newton step is taken where it raises the objective, and an EM step where it does not, so the
objective never falls. The loop stops on the score.
"""

import math
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.newton import HALVINGS, ascent_direction, backtrack, less_rounding
from _modelkit.survival.followup import FollowUp
from curetree.likelihood import row, variants
from curetree.likelihood.information import FLAT, expand, expand_latency
from curetree.likelihood.parts import (
    CureFit,
    Incidence,
    Integrated,
    Latency,
    Profiled,
    is_mixture,
    plain,
)
from curetree.likelihood.sparsity import PenaltyPath

# On scoreᵀ information⁻¹ score: every estimate is within 1e-5 standard errors of the optimum.
TOLERANCE = 1e-10
MAX_ITERATIONS = 500

FRACTIONS = (1.0, 0.5, 0.25, 0.1, 0.03, 0.01)
_LARGEST_MOVE = 5.0  # of any row's log-odds in one step, unless it is that extreme already
_SATURATED = 150.0  # log-odds beyond this may move freely, as long as the likelihood gains
# Quadrature gives the score and the objective by two rules, which may differ by this many standard
# errors. So a step may seem to lose in proportion to its length, and the last digits cost more.
_QUADRATURE_SLACK, _QUADRATURE_TOLERANCE = 0.15, 1e-8
NOBODY = 9.0  # the log-odds at which nobody is cured, to four decimals
_DRIFT, _DRIFT_STEPS = 0.01, 5  # a gain that a summary would not show, over so many steps
_objective = attrgetter("objective")


class Estimate(NamedTuple):
    """Where the loop ended. Parameters run over the incidence's, then the latency's."""

    fit: CureFit
    converged: bool
    score: Floats
    information: Floats  # observed, of the penalized likelihood, with the baseline profiled out
    objectives: list[float]  # at the start and after each iteration
    path: PenaltyPath | None = None  # of a penalized fit
    rival: CureFit | None = None  # a lower maximum, if another start led to one

    @property
    def params(self) -> Floats:
        return self.fit.params

    @classmethod
    def abandoned(cls, fit: CureFit, objectives: list[float]) -> "Estimate":
        """Where a loop gave up, with no derivatives to report."""
        unknown = np.full(len(fit.params), np.nan)
        return cls(fit, False, unknown, np.outer(unknown, unknown), objectives)


def expectation(rows: FollowUp, log_odds: Floats, latency: Latency) -> row.EStep:
    """The E-step."""
    before = np.empty(0) if rows.entry is None else latency.entry_cumhaz
    posterior = row.posterior if rows.background is None else variants.with_background
    posterior = posterior if is_mixture(latency) else variants.non_mixture
    return posterior(rows, log_odds, before, latency.cumhaz, latency.log_hazard)


def evaluate(rows: FollowUp, incidence: Incidence, latency: Latency) -> CureFit:
    """Join two parts by their E-step."""
    if isinstance(latency, Integrated):
        return latency.joined(rows, incidence)
    return CureFit(incidence, latency, expectation(rows, incidence.log_odds, latency))


def latency_step(rows: FollowUp, fit: CureFit) -> CureFit:
    """An EM step with the incidence held, or Newton's where there is no plain M-step."""
    is_plain = rows.entry is None and fit.posterior.slopes is None
    if is_plain and not isinstance(fit.latency, Integrated):
        return evaluate(rows, fit.incidence, fit.latency.update(rows, fit.posterior.uncured))
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        profiled = expand_latency(rows, fit, np.empty((len(rows.time), 0)))
        if profiled is None or not np.isfinite(profiled.information).all():
            return fit
        step, _ = ascent_direction(profiled.information, profiled.score)

    def move(fraction: float) -> CureFit:
        return evaluate(rows, fit.incidence, profiled.move(step, fraction))

    return backtrack(move, _objective, fit.objective) or fit


def em_step(rows: FollowUp, fit: CureFit) -> CureFit:
    """Update each part in turn. The E-step between lets the incidence use either likelihood."""
    fit = latency_step(rows, fit)
    return evaluate(rows, fit.incidence.update(rows, fit.posterior), fit.latency)


def maximize(
    rows: FollowUp,
    fit: CureFit,
    *,
    max_iterations: int = MAX_ITERATIONS,
    tolerance: float = TOLERANCE,
    baseline_only: bool = False,
    root: Floats | None = None,
) -> Estimate:
    """Climb from `fit` until the score vanishes and no direction curves upwards.

    With `baseline_only`, all parameters are held, which gives the profile likelihood. `root` is
    that of `ascent_direction`.
    """
    objectives = [fit.objective]
    size, slack = len(fit.params), 0.0
    has_em = is_mixture(fit.latency)  # if not, Newton's step is shortened until it gains
    if isinstance(fit.latency, Integrated):
        slack, tolerance = _QUADRATURE_SLACK, max(tolerance, _QUADRATURE_TOLERANCE)
    # A wild trial step may overflow. Its objective is then not a number, and it is rejected.
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        while (profiled := expand(rows, fit)) is not None:
            step, definite = np.zeros(size), True
            if not baseline_only:
                step, definite = ascent_direction(profiled.information, profiled.score, root)
            decrement = profiled.score @ step + profiled.baseline_decrement
            flat = decrement < tolerance
            if flat or len(objectives) > max_iterations or _drifts(fit, objectives):
                is_maximum = definite or np.linalg.eigvalsh(profiled.information)[0] > -FLAT
                converged = bool(flat and is_maximum and profiled.exact)
                return Estimate(fit, converged, profiled.score, profiled.information, objectives)
            move = partial(try_step, rows, fit, profiled, step)
            floor = less_rounding(fit.objective) - slack * min(1.0, math.sqrt(abs(decrement)))
            better = backtrack(move, _objective, floor, FRACTIONS if has_em else HALVINGS)
            if better is None and (baseline_only or slack or not has_em):
                break
            fit = better or em_step(rows, fit)
            objectives.append(fit.objective)
    return Estimate.abandoned(fit, objectives)


def cures_nobody(fit: CureFit) -> bool:
    return bool(fit.log_odds.min() > NOBODY)


def _drifts(fit: CureFit, objectives: list[float]) -> bool:
    """A non-mixture model has no plateau at zero cure, but a curved ridge that may never end."""
    is_slow = (
        len(objectives) > _DRIFT_STEPS and objectives[-1] - objectives[-1 - _DRIFT_STEPS] < _DRIFT
    )
    return is_slow and not is_mixture(fit.latency) and cures_nobody(fit)


def are_apart(first: Estimate, second: Estimate) -> bool:
    """Whether two climbs ended more than a standard error apart, as both measure it."""
    # The factor of a covariance is no part of that: its signs are arbitrary.
    own = slice(len(first.fit.incidence.params) + len(plain(first.fit.latency).params))
    gap = (first.params - second.params)[own]
    distances = [gap @ one.information[own, own] @ gap for one in (first, second)]
    return not (first.converged and min(distances) < 1.0) and math.isfinite(distances[1])


def try_step(
    rows: FollowUp, fit: CureFit, profiled: Profiled, step: Floats, fraction: float
) -> CureFit | None:
    """The fit after a `fraction` of `step`. None if that moves some row's log-odds too far."""
    params = fit.incidence.params
    incidence = fit.incidence.at(params + fraction * step[: len(params)])
    old, new = (one.log_odds.clip(-_SATURATED, _SATURATED) for one in (fit.incidence, incidence))
    # A leap onto the plateau at π = 0 or 1 can gain, and yet leave no gradient to return by.
    if (np.abs(new - old) - np.abs(old)).max() <= _LARGEST_MOVE:
        return evaluate(rows, incidence, profiled.move(step, fraction))
    return None
