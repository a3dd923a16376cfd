"""Jumps that Newton's method cannot make: a variable or a random slope enters or leaves.

Each is the global optimum over one variable in the working Gaussian model at the current fit.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from _modelkit.numerics.compiled import Floats, Ints, floats
from hetglmm.selection.baseline import WorkingModel, row_information
from hetglmm.selection.kernels import best_coefficients, heterogeneity_profile, working_model
from hetglmm.selection.objective import SMALLEST_GAIN, LaplaceFit, Objective, Submodel
from hetglmm.selection.problem import Problem

# The standard deviations tried for a random effect, relative to the spread of its group estimates.
_SD_GRID = np.geomspace(0.02, 2.0, 20)
# A column is a combination of those in the model if they leave it this share of its information.
_COLLINEAR = 1e-9


class Candidates(NamedTuple):
    """The working likelihood of each row of the design, with the other fixed effects refitted."""

    score: Floats
    present: Floats  # its coefficient, or 0
    free: Floats  # the coefficient that maximises the likelihood
    curvature: Floats  # about that maximum; 0 for a column that cannot enter
    knock_on: (
        Floats  # how the coefficients in the model, then any thresholds, respond to a unit change
    )
    row_information: float  # the sum of the working weights, less any baseline's share


class Profile(NamedTuple):
    """What the moves from one fit need, whatever the λ.

    The arrays have a row for each random effect, whose first entry is for its present SD.
    """

    fixed: Candidates  # each in the model in which it has no random slope
    sds: Floats
    gains: Floats
    means: Floats  # the coefficient that goes with each standard deviation


class Move(NamedTuple):
    """New values for one variable. `effect` is its place in Z, or -1 to leave Γ alone."""

    column: int
    coefficient: float
    effect: int
    sd: float
    cost: float  # counted against the move, beyond the change in the objective


def candidates(
    problem: Problem, fit: LaplaceFit, effects: Floats
) -> tuple[Candidates, Floats, Floats]:
    """With (ZΓ)ᵀ held at `effects`. Also the score and information of each column of Z by group."""
    data, design, state = problem.data, problem.design, fit.state
    weights = fit.weights(problem)
    precise, scores, informations = working_model(
        design, effects, weights, fit.residual, data.starts
    )
    score, alone = scores.sum(axis=1), informations.sum(axis=1)
    model = WorkingModel(data, effects, weights, fit.baseline)
    lost = model.absorbed(precise)
    cross = precise @ design[state.fixed].T - lost @ lost[state.fixed].T
    gram = cross[state.fixed]
    if state.is_ordinal:
        thresholds = fit.working_thresholds(problem, weights)
        cross = np.hstack([cross, precise @ thresholds.columns.T])
        own = model.held(thresholds.columns) @ thresholds.after(design[state.fixed]).T
        gram = thresholds.completed(np.vstack([cross[state.fixed], own]))
    left = alone - np.einsum("jk,jk->j", lost, lost)
    curvature, knock_on = _refit_others(cross, gram, left, state.fixed)
    curvature *= problem.usable & (curvature > _COLLINEAR * alone)
    curvature[len(data.Xt) :] = 0.0
    present = np.zeros(len(design))
    present[state.fixed] = state.coefficients
    step = np.divide(score, curvature, np.zeros(len(design)), where=curvature > 0.0)
    information = row_information(weights, fit.baseline)
    found = Candidates(score, present, present + step, curvature, knock_on, information)
    return found, scores[problem.random_columns], informations[problem.random_columns]


def profile(problem: Problem, fit: LaplaceFit) -> Profile:
    """Profile every variable at `fit`, whose effects are independent."""
    state, columns = fit.state, problem.random_columns
    found, scores, informations = candidates(problem, fit, state.columns(problem))
    alone, enters = informations.sum(axis=1), found.curvature[columns] > 0.0
    # Take each effect in the model out of its own V.
    left = np.maximum(1.0 - state.sds[:, None] ** 2 * informations[state.random], 1e-12)
    scores[state.random] /= left
    informations[state.random] /= left
    sds = trial_sds(problem, state, scores, informations)
    # Thresholds are the random intercept's mean.
    has_mean = enters | (state.is_ordinal & ~problem.penalized_random)
    gains, shifts = heterogeneity_profile(scores, informations, floats(has_mean), sds)
    for_slopes = state.random[enters[state.random]]
    sloped, pooled = columns[for_slopes], informations[for_slopes].sum(axis=1)
    found.free[sloped] = found.present[sloped] + scores[for_slopes].sum(axis=1) / pooled
    found.curvature[sloped] *= pooled / alone[for_slopes]
    return Profile(found, sds, gains, found.present[columns, None] + shifts)


def _refit_others(cross: Floats, gram: Floats, alone: Floats, fixed: Ints) -> tuple[Floats, Floats]:
    """Each column's information given the others in the model, and its effect on them."""
    if gram.size == 0:
        return alone.copy(), cross
    gram.flat[:: len(gram) + 1] += 1e-12 * gram.diagonal() + 1e-100
    inverse = lapack.dgesv(gram, np.eye(len(gram)))[2]
    knock_on = -cross @ inverse
    curvature = alone + np.einsum("ja,ja->j", knock_on, cross)
    variances = inverse.diagonal()[: fixed.size]
    curvature[fixed], knock_on[fixed] = 1.0 / variances, inverse[: fixed.size] / variances[:, None]
    return curvature, knock_on


def trial_sds(problem: Problem, state: Submodel, scores: Floats, informations: Floats) -> Floats:
    """For each random effect: its present standard deviation, then others to try."""
    sds = np.zeros((len(scores), 1 + _SD_GRID.size))
    sds[state.random, 0] = state.sds
    spread = np.sqrt((scores**2).sum(axis=1) / (informations**2).sum(axis=1))
    sds[:, 1:] = np.minimum(spread, problem.bounds[problem.random_columns])[:, None] * _SD_GRID
    return sds


def promising_moves(objective: Objective, fit: LaplaceFit, profiled: Profile) -> Iterator[Move]:
    """The moves that the working model expects to lower the objective, best first."""
    problem, state, fixed = objective.problem, fit.state, profiled.fixed
    columns, size = problem.random_columns, len(problem.design)
    # Costs are in units of loss, over that of a free coefficient with no random slope.
    curvature = np.maximum(fixed.curvature / fit.strength, 1e-100)
    at_zero = 0.5 * curvature * fixed.free**2
    best, lowest = best_coefficients(objective.fixed, curvature * fixed.free, curvature)
    best = np.where(problem.penalized, best, fixed.free)
    without_slope = (lowest + at_zero) * problem.penalized
    now = 0.5 * curvature * (fixed.present - fixed.free) ** 2
    now += objective.fixed_penalties(fixed.present)
    now *= problem.penalized

    # The lasso has no ceiling to charge, so there a slope is judged on its heterogeneity alone.
    ridge = objective.fixed.ridge
    ridge_cost = at_zero * ridge / (curvature + ridge) * problem.penalized
    charge = without_slope - ridge_cost if objective.convex else objective.fixed.ceiling
    release = (charge * problem.penalized)[columns]
    with_slope = objective.random_penalties(profiled.sds) * problem.penalized_random[:, None]
    with_slope += (SMALLEST_GAIN - profiled.gains) / fit.strength
    with_slope += (release + ridge_cost[columns])[:, None]

    changes = np.concatenate([without_slope - now, with_slope[:, 1:].min(axis=1) - now[columns]])
    changes[size + state.random] = (
        without_slope[columns[state.random]] - with_slope[state.random, 0]
    )
    changes[columns[state.random]] = 0.0
    changes[:size] *= (fixed.curvature > 0.0) & (not objective.convex)
    changes[size:] *= problem.usable[columns]
    found = np.flatnonzero(changes < -0.1 * SMALLEST_GAIN / fit.strength)
    for j in found[np.argsort(changes[found])].tolist():
        if j < size:
            yield Move(j, best[j], -1, 0.0, 0.0)
            continue
        t = j - size
        cost = SMALLEST_GAIN / fit.strength + objective.convex * release[t]
        if profiled.sds[t, 0] > 0.0:
            yield Move(columns[t], best[columns[t]], t, 0.0, -cost)
        else:
            g = 1 + with_slope[t, 1:].argmin()
            yield Move(columns[t], profiled.means[t, g], t, profiled.sds[t, g], cost)


def after_move(
    problem: Problem, fit: LaplaceFit, profiled: Profile, move: Move
) -> tuple[Submodel, Floats]:
    """The state that `move` leads to, and a start for its modes."""
    state, p = fit.state, len(problem.data.Xt)
    beta, sds = np.zeros(p), np.zeros(problem.random_columns.size)
    beta[state.fixed], sds[state.random] = state.coefficients, state.sds
    if move.effect >= 0:
        sds[move.effect] = move.sd
    kept, extras = np.zeros(p, dtype=bool), state.extras
    kept[state.fixed] = True
    if move.column < p:
        if move.effect < 0:
            changes = (move.coefficient - beta[move.column]) * profiled.fixed.knock_on[move.column]
            beta[state.fixed] += changes[: state.fixed.size]
            if state.is_ordinal:
                extras = np.sort(extras + changes[state.fixed.size :])
        beta[move.column] = move.coefficient
        kept[move.column] = bool(move.coefficient or move.sd or not problem.penalized[move.column])
    fixed, random = np.flatnonzero(kept), np.flatnonzero(sds)
    modes = np.zeros((len(fit.modes), random.size))
    modes[:, random != move.effect] = fit.modes[:, state.random != move.effect]
    params = np.concatenate([beta[fixed], sds[random], extras])
    return Submodel(fixed, random, params, state.is_ordinal), modes


def information_after(
    fit: LaplaceFit, profiled: Profile, move: Move, state: Submodel
) -> Floats | None:
    """A guess at the information of the `state` after `move`, unless that adds a random effect."""
    if move.sd:
        return None
    (fixed, random, params, _), information = fit.state, fit.information
    if state.fixed.size > fixed.size:
        # The entrant is a combination of the columns in the model, and a part that is its own.
        weights, place = -profiled.fixed.knock_on[move.column], np.searchsorted(fixed, move.column)
        linear = fit.state.linear_places
        row = weights @ information[linear]
        own = profiled.fixed.curvature[move.column] + row[linear] @ weights
        order = np.r_[:place, params.size, place : params.size]
        information = np.vstack([np.column_stack([information, row]), np.append(row, own)])
    else:
        kept = np.ones(params.size, dtype=bool)
        if state.fixed.size < fixed.size:
            kept[: fixed.size] = fixed != move.column
        kept[fixed.size : fixed.size + random.size] = random != move.effect
        order = np.flatnonzero(kept)
    return information[np.ix_(order, order)]
