"""Newton's method for a likelihood less a penalty that has a corner at zero.

Each step replaces the penalty by its tangent, which lies above it, and so solves a lasso on the
quadratic expansion that the EM loop uses. Only steps that raise the objective are taken.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dposv

from _modelkit.numerics.compiled import Floats, floats, lean_kernel
from _modelkit.numerics.newton import backtrack, less_rounding
from _modelkit.numerics.penalties import Penalty, penalty_terms
from _modelkit.survival.followup import FollowUp
from curetree.likelihood.em import FRACTIONS, TOLERANCE, Estimate, try_step
from curetree.likelihood.information import FLAT, expand
from curetree.likelihood.parts import CureFit, Profiled

_MAX_ITERATIONS = 100
_MAX_SWEEPS = 500
_FRACTIONS = (*FRACTIONS, 0.001)

# A score must pass its threshold by this factor, so that rounding never selects a covariate.
MARGIN = 1 + 1e-7


class Cost(NamedTuple):
    """patients · Σ P(spread · |coefficient|), with one P for each part."""

    penalties: tuple[Penalty, Penalty]
    spread: Floats  # the standard deviation of each parameter's column; 0 if it is not penalized
    split: int  # where the latency's parameters start
    patients: float

    def terms(self, params: Floats) -> tuple[float, Floats, Floats]:
        """The value, and the first and second derivatives in each |coefficient|."""
        sizes, out = self.spread * np.abs(params), np.empty((3, len(params)))
        value, first, second = _terms(*self.penalties, self.split, sizes, out)
        scale = self.patients * self.spread
        return self.patients * value.sum(), scale * first, scale * self.spread * second


@lean_kernel
def _terms(incidence: Penalty, latency: Penalty, split: int, sizes: Floats, out: Floats) -> Floats:
    for j in range(len(sizes)):
        penalty = incidence if j < split else latency
        out[0, j], out[1, j], out[2, j] = penalty_terms(penalty, sizes[j])
    return out


@lean_kernel
def _lasso(information: Floats, score: Floats, threshold: Floats, params: Floats) -> None:
    """Coordinate ascent on the quadratic. `params` and `score` move in place."""
    for _ in range(_MAX_SWEEPS):
        largest = 0.0
        for j in range(len(params)):
            curvature = information[j, j]
            pull = score[j] + curvature * params[j]
            target = 0.0
            if abs(pull) > threshold[j] * (MARGIN if params[j] == 0.0 else 1.0):
                target = (pull - threshold[j] if pull > 0.0 else pull + threshold[j]) / curvature
            change = target - params[j]
            params[j] = target
            largest = max(largest, curvature * change * change)
            for m in range(len(params)):
                score[m] -= information[j, m] * change
        if largest < 1e-18:
            break


def maximize_penalized(rows: FollowUp, fit: CureFit, cost: Cost) -> Estimate:
    """Climb until the optimality conditions hold. The score is that of the smooth part alone."""

    def net(fit: CureFit) -> float:
        return fit.objective - cost.terms(fit.params)[0]

    objectives = [net(fit)]
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        while len(objectives) <= _MAX_ITERATIONS and (profiled := expand(rows, fit)) is not None:
            params = fit.params
            _, threshold, bend = cost.terms(params)
            information = _definite(profiled.information)
            target = params.copy()
            _lasso(information, profiled.score.copy(), threshold, target)
            step, kept = target - params, (target != 0) | (threshold == 0)
            same = np.array_equal(kept, (params != 0) | (threshold == 0))
            if same and step @ information @ step + profiled.baseline_decrement < TOLERANCE:
                curved = (profiled.information + np.diag(bend))[np.ix_(kept, kept)]
                is_maximum = bool((np.linalg.eigvalsh(curved) > -FLAT).all() and profiled.exact)
                return Estimate(fit, is_maximum, profiled.score, profiled.information, objectives)
            exact = _exact_step(profiled, params, target, threshold, bend)
            move, floor = partial(try_step, rows, fit, profiled), less_rounding(objectives[-1])
            leap = None if exact is None else backtrack(partial(move, exact), net, floor, [1.0])
            if (better := leap or backtrack(partial(move, step), net, floor, _FRACTIONS)) is None:
                break
            fit = better
            objectives.append(net(fit))
    return Estimate.abandoned(fit, objectives)


def _definite(information: Floats) -> Floats:
    """With each eigenvalue counted by its size, so that steps lead uphill."""
    values, vectors = np.linalg.eigh(information)
    return floats((vectors * np.maximum(np.abs(values), 1e-12)) @ vectors.T)


def _exact_step(
    profiled: Profiled, params: Floats, target: Floats, threshold: Floats, bend: Floats
) -> Floats | None:
    """Newton's step with the penalty's own curvature, if it keeps the signs of `target`."""
    kept = (target != 0) | (threshold == 0)
    if not kept.any():
        return None
    step = np.where(kept, 0.0, -params)
    pull = profiled.score - profiled.information @ step - threshold * np.sign(target)
    curved = (profiled.information + np.diag(bend))[np.ix_(kept, kept)]
    _, step[kept], failed = dposv(curved, pull[kept])
    crossed = (np.sign(params + step) != np.sign(target)) & (threshold > 0)
    return None if failed or crossed.any() else step
