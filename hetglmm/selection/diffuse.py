"""Whether a signal lies in a few variables or in many: the Bayes factor between two priors.

docs/selection-method.md derives it. Evidence is −2 log of a likelihood with the effects integrated
out, so lower is better.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from scipy import linalg

from _modelkit.numerics.compiled import Floats, floats
from hetglmm.selection.baseline import WorkingModel, row_information
from hetglmm.selection.doubts import dispersion
from hetglmm.selection.luck import LEVEL
from hetglmm.selection.moves import candidates
from hetglmm.selection.objective import LaplaceFit, evaluate
from hetglmm.selection.points import PathPoint, SelectionPath, Verdict
from hetglmm.selection.problem import Problem
from hetglmm.selection.ridge import ridge_path

# Kass and Raftery (1995) count a smaller difference as no evidence worth mentioning.
_NEGLIGIBLE = 2.0
_SHORT = 10
# The variances tried for the normal prior, over the inverse of an effect's mean information.
_RATIOS = np.geomspace(1e-4, 1e2, 61)


def decide(sparse: SelectionPath, ridge_problem: Callable[[], Problem]) -> SelectionPath:
    """The `sparse` path or the ridge fit, with the verdict between them."""
    problem, chosen = sparse.problem, sparse.best("ebic")
    fit = evaluate(problem, chosen.state, chosen.modes)
    weights = fit.weights(problem)
    kept = _count(problem, chosen)
    # A long list, of over √p variables, may hold lucky ones that hide what it leaves.
    is_short = kept <= max(_SHORT, math.sqrt(problem.n_candidates))
    if is_short and _signal_left(problem, fit, weights, sparse.dispersion) <= _NEGLIGIBLE:
        return dataclasses.replace(sparse, verdict=Verdict(False, {}, sparse))
    ridge = ridge_path(ridge_problem(), None, shared=True)
    (rival,) = ridge.points
    scale = dispersion(ridge.problem, ridge.eta, rival.modes, rival.n_params)

    # A ridge can take up counts' overdispersion, which the sparse side has for one parameter more.
    excess, n = max(sparse.dispersion / scale, 1.0), problem.data.nobs
    credit = _stand_ins(problem, fit) + 0.5 * max(
        n * (excess - 1 - math.log(excess)) - math.log(n), 0
    )

    def log_factor(point: PathPoint, evidence: float) -> float:
        overstated = (rival.loglik - point.loglik) * (1.0 - 1.0 / scale)
        return 0.5 * (evidence - ridge.evidence) - overstated - credit

    points = [point for point in sparse.points if point.converged] or sparse.points
    information = row_information(weights, fit.baseline)
    lead = min(log_factor(p, _sparse_evidence(problem, p, information)) for p in points)
    # A ridge that is chosen in error keeps every variable, and under a sparse truth a Bayes factor
    # passes b with chance 1 / b at most. So this holds their mean number to `LEVEL`.
    needed = math.log(problem.n_candidates / LEVEL)
    if lead > needed and rival.sds[problem.penalized_random].any():
        # Slopes that all vary a little are no reason to keep all their means.
        few = ridge_path(ridge.problem, None, shared=True, fixed=chosen.state.fixed)
        lead = min(lead, log_factor(few.points[0], few.evidence + _choice(problem, kept)))
    is_diffuse = rival.converged and lead > needed
    path = dataclasses.replace(ridge, dispersion=scale) if is_diffuse else sparse
    return dataclasses.replace(
        path, verdict=Verdict(is_diffuse, {"log_bayes_factor": lead}, sparse)
    )


def _count(problem: Problem, point: PathPoint) -> int:
    return int(np.count_nonzero(problem.penalized[point.state.fixed]))


def _choice(problem: Problem, k: int) -> float:
    """−2 log of the prior probability that there are `k` variables, and that they are these."""
    return 2.0 * math.log(math.comb(k + 2, 2) * math.comb(problem.n_candidates, k))


def _sparse_evidence(problem: Problem, point: PathPoint, information: float) -> float:
    state, k = point.state, _count(problem, point)
    effects = state.coefficients[problem.penalized[state.fixed]]
    sizes = k * (1.0 + math.log1p(information * (effects @ effects) / max(k, 1)))
    slopes = min(int(np.count_nonzero(problem.penalized_random[state.random])), k)
    variances = point.n_random * math.log(problem.n_groups) + 2.0 * math.log(math.comb(k, slopes))
    return -2.0 * point.loglik + sizes + _choice(problem, k) + variances


def _stand_ins(problem: Problem, fit: LaplaceFit) -> float:
    """By what log factor the models with another variable in the place of one add to `fit`'s."""
    fixed, random, _, _ = state = fit.state
    found = candidates(problem, fit, state.columns(problem))[0]
    others = (found.curvature > 0.0) & problem.penalized
    others[fixed] = False
    swapped = problem.penalized[fixed] & ~np.isin(fixed, problem.random_columns[random])
    effects, own = found.free[fixed][swapped], found.curvature[fixed][swapped]
    # Each other variable's score and information, once the one that it replaces has left.
    overlap = found.knock_on[others, : fixed.size][:, swapped]
    scores = (found.curvature * found.free)[others, None] - overlap * effects * own
    gains = scores**2 / (found.curvature[others, None] + overlap**2 * own) - effects**2 * own
    return float(np.logaddexp.reduce(0.5 * gains, axis=0, initial=0.0).sum())


def _signal_left(problem: Problem, fit: LaplaceFit, weights: Floats, scale: float) -> float:
    """How far a normal prior on the variables left out would lower the evidence of `fit`.

    It is found in the working linear model, at a small part of the cost of a ridge fit.
    """
    data, state = problem.data, fit.state
    is_left = (problem.usable & problem.penalized)[: len(data.Xt)]
    is_left[state.fixed] = False
    thresholds = fit.working_thresholds(problem, weights)
    columns, k = data.Xt[is_left], state.linear_places.size
    if len(columns) > len(data.y):
        # Effects with one variance count only through the rows' inner products.
        gram = columns.T @ columns
        gram.flat[:: len(gram) + 1] += 1e-9 * gram.diagonal().mean()
        columns = linalg.cholesky(gram, overwrite_a=True)
    design = floats(np.vstack([thresholds.after(data.Xt[state.fixed]), columns]))
    model = WorkingModel(data, state.columns(problem), weights, fit.baseline)
    information = model.information(design, model.held(design))
    thresholds.completed(information[:k, :k])
    score = design @ fit.residual
    score[state.fixed.size : k] = 0.0  # The thresholds are at their best.
    across = information[k:, :k] @ np.linalg.pinv(information[:k, :k], hermitian=True)
    values, vectors = np.linalg.eigh(information[k:, k:] - across @ information[:k, k:])
    squares = ((score[k:] - across @ score[:k]) @ vectors) ** 2
    variances = _RATIOS[:, None] / weights.sum()
    growth = 1.0 + variances * values.clip(min=0.0)
    if problem.risk_sets:  # Events have no scale, and a few early ones would pass for a large one.
        return float((variances * squares / growth - np.log(growth)).sum(axis=1).max())
    # The scale is free: with more variables than rows, their signal takes the place of noise.
    left = 1.0 - (variances * squares / growth).sum(axis=1) / (scale * data.nobs)
    return -float((data.nobs * np.log(left.clip(min=1e-12)) + np.log(growth).sum(axis=1)).min())
