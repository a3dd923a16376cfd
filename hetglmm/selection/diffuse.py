"""Whether a signal lies in a few variables or in many: the Bayes factor between two priors.

docs/selection-method.md derives it. Evidence is −2 log of a likelihood with the effects integrated
out, so lower is better.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from scipy import linalg

from _modelkit.compiled import Floats, floats
from hetglmm.selection.doubts import dispersion
from hetglmm.selection.kernels import working_model
from hetglmm.selection.luck import LEVEL
from hetglmm.selection.moves import working_weights
from hetglmm.selection.objective import Fit, evaluate
from hetglmm.selection.points import PathPoint, SelectionPath, Verdict
from hetglmm.selection.problem import Problem
from hetglmm.selection.ridge import ridge_path

# Kass and Raftery (1995) count a smaller difference as no evidence worth mentioning.
_NEGLIGIBLE = 2.0
# The variances tried for the normal prior, over the inverse of an effect's mean information.
_RATIOS = np.geomspace(1e-4, 1e2, 61)


def decide(sparse: SelectionPath, ridge_problem: Callable[[], Problem]) -> SelectionPath:
    """The `sparse` path or the ridge fit, with the verdict between them."""
    problem, chosen = sparse.problem, sparse.best("ebic")
    fit = evaluate(problem, chosen.state, chosen.modes)
    weights = working_weights(problem, fit)
    if _signal_left(problem, fit, weights, sparse.dispersion) <= _NEGLIGIBLE:
        return dataclasses.replace(sparse, verdict=Verdict(False, {}, sparse))
    ridge = ridge_path(ridge_problem(), None, shared=True)
    points = [point for point in sparse.points if point.converged] or sparse.points
    (rival,) = ridge.points
    scale = dispersion(ridge.problem, rival.state.eta, rival.modes, rival.n_params)
    evidence = min(
        _sparse_evidence(problem, point, weights.sum())
        - 2.0 * (rival.loglik - point.loglik) * (1.0 - 1.0 / scale)
        for point in points
    )
    lead = evidence - ridge.evidence
    # A ridge that is chosen in error keeps every variable, and under a sparse truth a Bayes factor
    # passes b with chance 1 / b at most. So this holds their mean number to `LEVEL`.
    needed = math.log(problem.n_candidates / LEVEL)
    is_diffuse = rival.converged and 0.5 * lead > needed
    verdict = Verdict(is_diffuse, {"log_bayes_factor": 0.5 * lead}, sparse)
    path = dataclasses.replace(ridge, dispersion=scale) if is_diffuse else sparse
    return dataclasses.replace(path, verdict=verdict)


def _sparse_evidence(problem: Problem, point: PathPoint, information: float) -> float:
    """It charges for how many variables there are, for which they are, and for their effects."""
    state = point.state
    effects = state.coefficients[problem.penalized[state.fixed]]
    k, slopes = effects.size, np.unique(state.random[problem.penalized_random[state.random]]).size
    sizes = k * (1.0 + math.log1p(information * (effects @ effects) / max(k, 1)))
    choices = (
        math.comb(k + 2, 2) * math.comb(problem.n_candidates, k) * math.comb(k, min(slopes, k))
    )
    variances = point.n_random * math.log(problem.n_groups)
    return -2.0 * point.loglik + sizes + 2.0 * math.log(choices) + variances


def _signal_left(problem: Problem, fit: Fit, weights: Floats, scale: float) -> float:
    """How far a normal prior on the variables left out would lower the evidence of `fit`.

    It is found in the working linear model, at a small part of the cost of a ridge fit.
    """
    data, state = problem.data, fit.state
    is_left = (problem.usable & problem.penalized)[: len(data.Xt)]
    is_left[state.fixed] = False
    columns, k = data.Xt[is_left], state.fixed.size
    if len(columns) > len(data.y):
        # Effects with one variance count only through the rows' inner products.
        gram = columns.T @ columns
        gram.flat[:: len(gram) + 1] += 1e-9 * gram.diagonal().mean()
        columns = linalg.cholesky(gram, overwrite_a=True)
    design = floats(np.vstack([data.Xt[state.fixed], columns]))
    effects = data.Zt[state.random] * state.sds[:, None]
    information = working_model(design, effects, weights, fit.residual, data.starts)[0] @ design.T
    score = design @ fit.residual
    across = information[k:, :k] @ np.linalg.pinv(information[:k, :k], hermitian=True)
    values, vectors = np.linalg.eigh(information[k:, k:] - across @ information[:k, k:])
    squares = ((score[k:] - across @ score[:k]) @ vectors) ** 2
    variances = _RATIOS[:, None] / weights.sum()
    growth = 1.0 + variances * values.clip(min=0.0)
    # The scale is free: with more variables than rows, their signal takes the place of noise.
    left = 1.0 - (variances * squares / growth).sum(axis=1) / (scale * data.nobs)
    return -float((data.nobs * np.log(left.clip(min=1e-12)) + np.log(growth).sum(axis=1)).min())
