"""Whether a signal lies in a few variables or in many: the Bayes factor between two priors.

docs/selection-method.md derives it. Evidence is −2 log of a likelihood with the effects integrated
out, so lower is better.
"""

import math

import numpy as np
from scipy import linalg, special

from _modelkit.compiled import Floats, floats
from hetglmm.engine.responses import inverse_link
from hetglmm.selection.criteria import LEVEL
from hetglmm.selection.kernels import working_model
from hetglmm.selection.moves import working_weights
from hetglmm.selection.objective import Fit, evaluate
from hetglmm.selection.points import PathPoint, SelectionPath
from hetglmm.selection.problem import Problem

# The variances tried for the normal prior, over the inverse of an effect's mean information.
_RATIOS = np.geomspace(1e-4, 1e4, 81)


def diffuse_support(path: SelectionPath) -> float:
    """Twice the log Bayes factor for a normal prior on all effects, against a few of any size.

    Both have the random effects that EBIC chose on the sparse `path`.
    """
    problem, chosen = path.problem, path.best("ebic")
    fit = evaluate(problem, chosen.state, chosen.modes)
    weights = working_weights(problem, fit)
    charges = [_sparse_charge(problem, point, weights.sum()) for point in path.points]
    own = _variance_charge(problem, chosen)
    sparse = min(
        charge + _variance_charge(problem, point) - own - 2.0 * (point.loglik - chosen.loglik)
        for point, charge in zip(path.points, charges, strict=True)
        if point.converged or point is chosen
    )
    return sparse - _diffuse_evidence(problem, fit, weights)


def bar(problem: Problem) -> float:
    return 2.0 * math.log(max(problem.n_candidates, 1) / LEVEL)


def _sparse_charge(problem: Problem, point: PathPoint, information: float) -> float:
    """For the number of variables, for which they are, and for their effects."""
    state, p = point.state, problem.n_candidates
    effects = state.coefficients[problem.penalized[state.fixed]]
    k = effects.size
    sizes = k * (1.0 + math.log1p(information * (effects @ effects) / max(k, 1)))
    return sizes + 2.0 * (_log_choose(p, k) + _log_choose(k + 2, 2))


def _variance_charge(problem: Problem, point: PathPoint) -> float:
    return point.n_random * math.log(problem.n_groups)


def _log_choose(n: int, k: int) -> float:
    return float(-special.betaln(n - k + 1, k + 1) - math.log(n + 1))


def _diffuse_evidence(problem: Problem, fit: Fit, weights: Floats) -> float:
    """Over the deviance of `fit`, in its working linear model with a free scale."""
    data, state = problem.data, fit.state
    shrunk = problem.penalized[state.fixed]
    columns = data.Xt[(problem.usable & problem.penalized)[: len(data.Xt)]]
    if len(columns) > len(data.y):
        # Effects with one variance count only through the rows' inner products.
        gram = columns.T @ columns
        gram.flat[:: len(gram) + 1] += 1e-9 * gram.diagonal().mean()
        columns = linalg.cholesky(gram, overwrite_a=True)
    signal = state.coefficients[shrunk] @ data.Xt[state.fixed[shrunk]]
    design = floats(np.vstack([data.Xt[state.fixed[~shrunk]], signal, columns]))
    effects = data.Zt[state.random] * state.sds[:, None]
    precise = working_model(design, effects, weights, fit.residual, data.starts)[0]
    raw = data.weights * (data.y - inverse_link(data.family, fit.eta)) / state.dispersion
    noise = float(raw @ (raw / weights.clip(min=1e-100)) + np.sum(fit.modes**2))

    # The response is the working one, with the selected effects put back.
    n_free = np.count_nonzero(~shrunk)
    information, score = precise @ design.T, design @ fit.residual
    total = noise + 2.0 * score[n_free] + information[n_free, n_free]
    score = score + information[n_free]
    free, rest = slice(n_free), slice(n_free + 1, None)
    solved = np.linalg.pinv(information[free, free], hermitian=True)
    total -= score[free] @ solved @ score[free]
    across = information[rest, free] @ solved
    values, vectors = np.linalg.eigh(information[rest, rest] - across @ information[free, rest])
    squares = ((score[rest] - across @ score[free]) @ vectors) ** 2
    variances = _RATIOS[:, None] / weights.sum()
    growth = 1.0 + variances * values.clip(min=0.0)
    left = (total - (variances * squares / growth).sum(axis=1)).clip(min=1e-12 * total)
    return float((data.nobs * np.log(left / noise) + np.log(growth).sum(axis=1)).min())
