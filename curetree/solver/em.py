"""The EM loop, accelerated by Newton steps on the observed-data likelihood.

A Newton step is taken where it raises the objective, and an EM step where it does not, so the
objective never falls. The loop stops on the score.
"""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.compiled import Floats, kernel
from curetree.solver.entry import given_entry
from curetree.solver.followup import FollowUp
from curetree.solver.newton import FLAT, ascent_direction, expand, latency_proposals
from curetree.solver.parts import Fit, Incidence, Latency, Posterior, Profiled
from curetree.solver.sparsity import Path

# On scoreᵀ information⁻¹ score: every estimate is within 1e-5 standard errors of the optimum.
TOLERANCE = 1e-10
MAX_ITERATIONS = 500

_FRACTIONS = (1.0, 0.5, 0.25, 0.1, 0.03, 0.01)
_LARGEST_MOVE = 5.0  # of any row's log-odds in one step, unless it is that extreme already


class Estimate(NamedTuple):
    """Where the loop ended. Parameters run over the incidence's, then the latency's."""

    fit: Fit
    converged: bool
    score: Floats
    information: Floats  # observed, of the penalized likelihood, with the baseline profiled out
    objectives: list[float]  # at the start and after each iteration
    path: Path | None = None  # of a penalized fit

    @property
    def params(self) -> Floats:
        return self.fit.params

    @classmethod
    def abandoned(cls, fit: Fit, objectives: list[float]) -> "Estimate":
        """Where a loop gave up, with no derivatives to report."""
        unknown = np.full(len(fit.params), np.nan)
        return cls(fit, False, unknown, np.outer(unknown, unknown), objectives)


@kernel
def _expect(log_odds: Floats, cumhaz: Floats, event: Floats, weight: Floats, out: Floats) -> float:
    """Write w, π and F to the rows of `out`. Return the log-likelihood less the log hazards."""
    loglik = 0.0
    for i in range(len(event)):
        odds = math.exp(min(max(log_odds[i], -300.0), 300.0))
        cured = 1.0 / (1.0 + odds)
        prior = min(odds * cured, 1.0)
        if event[i] > 0.0:
            out[0, i], out[1, i], out[2, i] = 1.0, prior, 1.0
            loglik += weight[i] * (math.log(prior) - cumhaz[i])
        else:
            survival = math.exp(-cumhaz[i])
            event_free = cured + prior * survival
            out[0, i] = min(prior * survival / event_free, 1.0)
            out[1, i], out[2, i] = prior, 1.0 - survival
            loglik += weight[i] * math.log(event_free)
    return loglik


def expectation(rows: FollowUp, log_odds: Floats, latency: Latency) -> Posterior:
    """The E-step."""
    out = np.empty((3, len(log_odds)))
    loglik = _expect(log_odds, latency.cumhaz, rows.event, rows.weight, out)
    posterior = Posterior(out[0], out[1], out[2], loglik + latency.log_hazard)
    return given_entry(rows, log_odds, latency, posterior)


def evaluate(rows: FollowUp, incidence: Incidence, latency: Latency) -> Fit:
    """Join two parts by their E-step."""
    return Fit(incidence, latency, expectation(rows, incidence.log_odds, latency))


def latency_step(rows: FollowUp, fit: Fit) -> Fit:
    """An EM step with the incidence held."""
    if rows.entry is not None:
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):  # a wild step loses
            trials = (evaluate(rows, fit.incidence, new) for new in latency_proposals(rows, fit))
            return next((new for new in trials if fit.objective <= new.objective < np.inf), fit)
    return evaluate(rows, fit.incidence, fit.latency.update(rows, fit.posterior.uncured))


def em_step(rows: FollowUp, fit: Fit) -> Fit:
    """Update each part in turn. The E-step between lets the incidence use either likelihood."""
    fit = latency_step(rows, fit)
    return evaluate(rows, fit.incidence.update(rows, fit.posterior), fit.latency)


def maximize(
    rows: FollowUp,
    fit: Fit,
    *,
    max_iterations: int = MAX_ITERATIONS,
    tolerance: float = TOLERANCE,
    baseline_only: bool = False,
) -> Estimate:
    """Climb from `fit` until the score vanishes and no direction curves upwards.

    With `baseline_only`, all parameters are held, which gives the profile likelihood.
    """
    objectives = [fit.objective]
    size = len(fit.params)
    # A wild trial step may overflow. Its objective is then not a number, and it is rejected.
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        while (quadratic := expand(rows, fit)) is not None:
            profiled = quadratic.profiled
            step, definite = np.zeros(size), True
            if not baseline_only:
                step, definite = ascent_direction(profiled.information, profiled.score)
            flat = profiled.score @ step + profiled.baseline_decrement < tolerance
            if flat or len(objectives) > max_iterations:
                summit = definite or np.linalg.eigvalsh(profiled.information)[0] > -FLAT
                converged = bool(flat and summit and quadratic.exact)
                return Estimate(fit, converged, profiled.score, profiled.information, objectives)
            better = _newton_step(rows, fit, profiled, step)
            if better is None and baseline_only:
                break
            fit = better or em_step(rows, fit)
            objectives.append(fit.objective)
    return Estimate.abandoned(fit, objectives)


def _newton_step(rows: FollowUp, fit: Fit, profiled: Profiled, step: Floats) -> Fit | None:
    """The longest of a few fractions of `step` that does not lower the objective."""
    floor = fit.objective - 1e-13 * abs(fit.objective)  # allows for rounding in a long sum
    for fraction in _FRACTIONS:
        trial = try_step(rows, fit, profiled, step, fraction)
        if trial is not None and floor <= trial.objective < np.inf:
            return trial
    return None


def try_step(
    rows: FollowUp, fit: Fit, profiled: Profiled, step: Floats, fraction: float
) -> Fit | None:
    """The fit after a `fraction` of `step`. None if that moves some row's log-odds too far."""
    params, log_odds = fit.incidence.params, fit.incidence.log_odds
    incidence = fit.incidence.at(params + fraction * step[: len(params)])
    # A leap onto the plateau at π = 0 or 1 can gain, and yet leave no gradient to return by.
    if (np.abs(incidence.log_odds - log_odds) - np.abs(log_odds)).max() <= _LARGEST_MOVE:
        return evaluate(rows, incidence, profiled.move(step, fraction))
    return None
