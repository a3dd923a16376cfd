"""Which λ to try, and where to stop. All λ here are for the standardised response."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.optimize import brentq

from _modelkit.numerics.penalties import penalized_minimum, penalty_terms
from hetglmm.selection.descent import Descent, is_outgrown
from hetglmm.selection.moves import promising_moves
from hetglmm.selection.objective import LaplaceFit, Objective
from hetglmm.selection.problem import Problem

_RATIO = 0.9
# The fixed λ falls until it would admit a coefficient this many standard errors from zero.
_WEAKEST_EFFECT = 0.1
# The random λ is set by the log-likelihood that it asks of a slope. These bracket what the criteria
# ask, from ½ log K with two groups to ½ log N with millions of rows.
_HIGHEST_TOLL, _LOWEST_TOLL, _TOLL_RATIO = 8.0, 0.45, 0.5
# A row ends once the most lenient criterion is this many times log N past its best.
_PATIENCE = 4.0
_EVENTS_PER_VARIABLE = 10


def largest_lambdas(descent: Descent, null: LaplaceFit) -> tuple[float, float]:
    """λ just large enough to keep every penalized effect out of the fit `null`."""
    problem, profiled = descent.problem, descent.profile(null)

    def attracts(lam: tuple[float, float], slopes: bool) -> bool:
        moves = promising_moves(Objective(problem, lam), null, profiled)
        return any((move.effect >= 0) == slopes for move in moves)

    fixed = random = 0.0
    if problem.n_candidates:
        candidates = problem.usable & problem.penalized
        steepest = np.abs(profiled.fixed.score[candidates]).max() / null.strength
        fixed = max(steepest, 1e-8) / (problem.shape.l1_ratio or 1.0) * (1.0 + 1e-9)
        while fixed < 1e6 and attracts((fixed, 1e50), slopes=False):
            fixed /= _RATIO
    if (problem.penalized_random & problem.usable[problem.random_columns]).any():
        random = _lambda_for_toll(descent, null, 2.0 * _HIGHEST_TOLL)
        while random < 1e6 and attracts((fixed, random), slopes=True):
            random *= 1.5
    return float(fixed), random


def first_of_row(descent: Descent, start: LaplaceFit, largest: float, random: float) -> float:
    """A rung at or above `largest` at which no variable enters without a random slope.

    A slope takes noise out of the response, which can let in a variable that `largest` kept out.
    """
    problem = descent.problem
    while 0.0 < largest < 1e6:
        fit = descent.minimise(Objective(problem, (largest, random)), start).fit
        fixed, slopes = fit.state.fixed, fit.state.random
        if set(fixed[problem.penalized[fixed]]) <= set(problem.random_columns[slopes]):
            break
        largest /= _RATIO**4
    return largest


def fixed_lambdas(largest: float) -> Iterator[float]:
    """A geometric ladder down from `largest`."""
    return (largest * _RATIO**rung for rung in range(200 if largest else 1))


def next_random_lambda(descent: Descent, best: LaplaceFit, previous: float) -> float | None:
    """The λ after `previous`, judged at the best fit so far. None when the grid is complete."""
    toll = min(_TOLL_RATIO * slope_toll(descent, best, previous), _HIGHEST_TOLL)
    return _lambda_for_toll(descent, best, toll) if toll >= _LOWEST_TOLL else None


def slope_toll(descent: Descent, fit: LaplaceFit, lam: float) -> float:
    """The penalty on a slope whose SD is twice the error of a group's own estimate."""
    problem = descent.problem
    sd = 2.0 * math.sqrt(problem.n_groups / descent.profile(fit).fixed.row_information)
    return fit.strength * penalty_terms(problem.shape.at(lam, problem.curvature), sd)[0]


def _lambda_for_toll(descent: Descent, fit: LaplaceFit, toll: float) -> float:
    return math.exp(brentq(lambda x: slope_toll(descent, fit, math.exp(x)) - toll, -60.0, 60.0))


def is_exhausted(descent: Descent, objective: Objective, fit: LaplaceFit) -> bool:
    """Whether the fixed penalty has become too light to matter, or the fit leaves nothing over."""
    is_gaussian = descent.problem.data.family.is_linear
    exact = fit.state.fits_exactly if is_gaussian else fit.loglik > -0.1
    return exact or _admits(descent, objective, fit, _WEAKEST_EFFECT)


def is_past_best(descent: Descent, objective: Objective, fit: LaplaceFit, excess: float) -> bool:
    """Whether a row can end, given the `excess` of the most lenient criterion over its best."""
    log_n = math.log(descent.problem.sample_size)
    if excess > _PATIENCE * log_n:
        return True
    # With little shrinkage to undo, variables that bring half of what BIC asks can only add to it.
    return (
        not objective.convex
        and excess > 0.5 * log_n
        and _admits(descent, objective, fit, math.sqrt(0.5 * log_n))
    )


def _admits(descent: Descent, objective: Objective, fit: LaplaceFit, z: float) -> bool:
    """Whether a typical coefficient, `z` standard errors from zero, would enter."""
    information = descent.profile(fit).fixed.row_information
    linear = z * math.sqrt(information) / fit.strength
    return penalized_minimum(objective.fixed, linear, information / fit.strength)[0] > 0.0


def most_fixed_effects(problem: Problem) -> float:
    """The size of model beyond which the path does not go.

    Nearing N parameters, any response is fitted well and the criteria fall without limit.
    """
    p, n = len(problem.data.Xt), problem.sample_size
    n_free = np.count_nonzero((problem.usable & ~problem.penalized)[:p])
    if problem.data.family.is_binomial:
        n = float(problem.data.weights.sum())
    n -= n_free + problem.data.family.n_coefficients
    return n_free + (n / 2.0 if problem.n_candidates < n else n / math.log(max(n, 3.0)))


def is_saturated(problem: Problem, fit: LaplaceFit, separated: bool) -> bool:
    """Whether the fit is perfect only because it has so many variables."""
    data = problem.data
    if is_outgrown(problem, fit.state, most_fixed_effects(problem)):
        return True
    if not separated or not (data.family.is_binomial or problem.absorbs_intercept):
        return False
    events = data.weights @ data.y
    if data.family.is_binomial:
        events = min(events, data.weights @ (1.0 - data.y))
    elif data.family.is_ordinal:  # A variable may separate the levels at any one threshold.
        counts = np.bincount(data.y.astype(np.int64), data.weights)
        events = min(counts[0], counts[-1])
    n_selected = np.count_nonzero(problem.penalized[fit.state.fixed])
    return int(n_selected) > max(1.0, float(events) / _EVENTS_PER_VARIABLE)
