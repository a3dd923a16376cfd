"""The Meta-Lasso of Li, Wang, Huang, Yu and Shao (2014), for a binomial response.

Study k has its own intercept and effects β_kj = g_j ζ_kj, with a lasso on both g and ζ. Given β,
the best g leaves the penalty 2λ Σ_j √(Σ_k |β_kj|), which is minimised by reweighted lassos.
"""

import math

import numpy as np

from _modelkit.mixed.terms import row_terms
from _modelkit.numerics.compiled import Floats, floats, kernel
from hetglmm.selection.problem import Problem, original_coefficients

_LADDER = 0.8 ** np.arange(25)
_ROUNDS, _TOLERANCE = 300, 1e-4
# Keeps an unpenalized effect finite in a study that it separates.
_RIDGE = 1e-3
# The ladder ends once BIC is this many times log N past its best.
_PATIENCE = 6.0


def meta_lasso(problem: Problem) -> tuple[Floats, bool]:
    """Each study's effects on the data's scale at the λ with the lowest BIC, and convergence."""
    data, columns = problem.data, np.arange(len(problem.data.Xt))
    null = fit_meta_lasso(problem, math.inf)
    best, lowest = null, _bic(problem, null[0])
    # No standardised score exceeds this, so the ladder starts from the empty model.
    largest = 0.5 * float(np.add.reduceat(data.weights, data.starts[:-1]).max())
    for lam in largest * _LADDER:
        fit = fit_meta_lasso(problem, lam)
        value = _bic(problem, fit[0])
        if value < lowest:
            best, lowest = fit, value
        elif value > lowest + _PATIENCE * math.log(data.nobs):
            break
    return original_coefficients(problem, columns, best[0]), best[1]


def fit_meta_lasso(problem: Problem, lam: float) -> tuple[Floats, bool]:
    """Standardised effects, studies by columns, starting from a plain lasso in each study."""
    data, p = problem.data, len(problem.data.Xt)
    beta, sizes = np.zeros((data.starts.size - 1, p)), np.ones(p)
    eta = data.offset.copy()
    for _ in range(_ROUNDS):
        slopes = np.divide(lam, np.sqrt(sizes), np.full(p, np.inf), where=sizes > 0.0)
        slopes = np.where(problem.usable[:p], np.where(problem.penalized[:p], slopes, 0.0), np.inf)
        before = beta.copy()
        for k, row in enumerate(beta):
            first, last = data.starts[k], data.starts[k + 1]
            _lasso(data.Xt, data.y, data.weights, first, last, floats(slopes), row, eta)
        if np.abs(beta - before).max() < _TOLERANCE:
            return beta, True
        sizes = np.abs(beta).sum(axis=0)
    return beta, False


def _bic(problem: Problem, beta: Floats) -> float:
    data = problem.data
    eta = data.offset + np.einsum("ji,ij->i", data.Xt, beta[problem.groups])
    charges = np.log(np.add.reduceat(data.weights, data.starts[:-1]))
    return float(-2.0 * row_terms(data, eta)[0] + charges @ np.count_nonzero(beta, axis=1))


@kernel
def _lasso(
    Xt: Floats,
    y: Floats,
    weights: Floats,
    first: int,
    last: int,
    slopes: Floats,
    beta: Floats,
    eta: Floats,
) -> None:
    """Coordinate descent on one study's weighted logistic lasso, updating `beta` and `eta`."""
    residual, curvature = np.empty(y.size), np.empty(y.size)
    for _ in range(200):
        for i in range(first, last):
            mean = 1.0 / (1.0 + math.exp(-max(eta[i], -700.0)))
            residual[i] = weights[i] * (y[i] - mean)
            # The floor keeps steps short where the fit is nearly certain.
            curvature[i] = weights[i] * max(mean * (1.0 - mean), 0.02)
        largest = 0.0
        for j in range(beta.size):
            if slopes[j] == math.inf and beta[j] == 0.0:
                continue
            score, information = 0.0, 0.0
            for i in range(first, last):
                score += Xt[j, i] * residual[i]
                information += Xt[j, i] * Xt[j, i] * curvature[i]
            pull = score + information * beta[j]
            size = max(abs(pull) - slopes[j], 0.0) / (information + _RIDGE)
            step = math.copysign(size, pull) - beta[j]
            if step != 0.0:
                beta[j] += step
                for i in range(first, last):
                    eta[i] += step * Xt[j, i]
                    residual[i] -= step * Xt[j, i] * curvature[i]
                largest = max(largest, abs(step))
        if largest < 0.1 * _TOLERANCE:
            return
