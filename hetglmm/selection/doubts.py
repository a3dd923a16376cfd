"""Two ways in which a likelihood overstates the evidence for a variable, and what to charge.

Counts may vary more than their family allows, and a few groups' means may be fitted by chance.
"""

import dataclasses
import math

import numpy as np

from _modelkit.mixed.terms import row_terms
from _modelkit.numerics.compiled import Floats
from hetglmm.selection.objective import LaplaceFit, Submodel, evaluate
from hetglmm.selection.points import SelectionPath
from hetglmm.selection.problem import Problem


def with_doubts(path: SelectionPath) -> SelectionPath:
    """`path` with a charge for each point, and with the dispersion of its best."""
    problem, points = path.problem, path.points
    # No information is needed, and an empty guess at it spares its cost.
    states = {id(point.state): point for point in points}
    fits = {key: evaluate(problem, p.state, p.modes, np.empty(0)) for key, p in states.items()}
    between = {key: _between_groups(problem, fit) for key, fit in fits.items()}
    gained = np.array([between[id(points[0].state)] - between[id(p.state)] for p in points])
    # Bartlett's correction for a regression of K means on these columns.
    sizes = np.array([p.state.fixed.size for p in points]) + problem.absorbs_intercept
    shares = np.minimum((sizes + 0.5) / problem.n_groups, 1.0)
    by_chance = shares * gained.clip(min=0.0)
    # Nor does a point gain by leaving no variance between the groups to pay for.
    varies = np.array([_intercept_variance(problem, p.state) > 0.0 for p in points])
    spared = math.log(problem.n_groups) * (varies[0] & ~varies)
    gains = 2.0 * (np.array([p.loglik for p in points]) - points[0].loglik)
    # Lucky variables hide some dispersion, so it is measured again once they are gone.
    for _ in range(3):
        best = path.best("ebic")
        scale = dispersion(problem, fits[id(best.state)].eta, best.modes, best.n_fixed)
        doubts = gains - (gains - by_chance) / scale + spared
        path = dataclasses.replace(path, doubts=doubts, dispersion=scale)
    return path


def dispersion(problem: Problem, eta: Floats, modes: Floats, n_params: float) -> float:
    """Pearson's, if over 1. A Gaussian response has its own, and a class has none but 1."""
    data = problem.data
    is_binary = data.family.is_binomial and data.weights.sum() <= data.nobs
    if data.family.is_linear or is_binary or problem.absorbs_intercept:
        return 1.0
    mean = data.family.mean(eta)
    variance = data.family.variance(mean, data.family.neutral).clip(min=1e-10)
    pearson = data.weights @ ((data.y - mean) ** 2 / variance)
    return max(float(pearson + np.sum(modes**2)) / max(data.nobs - n_params, 1.0), 1.0)


def _intercept_variance(problem: Problem, state: Submodel) -> float:
    return float(np.sum(state.sds[state.random == problem.random_intercept] ** 2))


def _between_groups(problem: Problem, fit: LaplaceFit) -> float:
    """The part of the deviance that a free intercept for each group would remove."""
    data, spread = problem.data.at(fit.state.params), _intercept_variance(problem, fit.state)
    if problem.random_intercept < 0:
        return 0.0
    starts = data.starts[:-1][np.diff(data.starts) > 0]
    residual, weights = row_terms(data, fit.eta, 1.0 / fit.state.dispersion)[1][:2]
    information = np.add.reduceat(weights, starts).clip(min=1e-10)
    squares = np.add.reduceat(residual, starts) ** 2 * (spread + 1.0 / information)
    return float(np.sum(np.log1p(spread * information) + squares))
