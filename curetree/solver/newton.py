"""The score and observed information of a cure model, with its baseline profiled out."""

from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dposv

from _modelkit.compiled import Floats
from curetree.solver.followup import FollowUp
from curetree.solver.parts import Fit, Profiled

# Shares of the missing information to count. The first is Newton's method; the last has the
# complete-data information, as EM does, which is concave in the baseline.
_MISSING_SHARES = (1.0, 0.9, 0.5, 0.0)

# Information below this, on covariates of unit spread, is none: the standard error is over 1,000.
FLAT = 1e-6


class Quadratic(NamedTuple):
    """The objective to second order, in the incidence's parameters and then the latency's."""

    profiled: Profiled
    exact: bool  # False if the information was inflated to make the baseline's part definite


def expand(rows: FollowUp, fit: Fit) -> Quadratic | None:
    """Expand the penalized log-likelihood about `fit`. None if its derivatives overflow."""
    uncured, prior = fit.posterior.uncured, fit.posterior.prior
    residual = rows.weight * (uncured - prior)
    jacobian, penalty_gradient, curvature = fit.incidence.derivatives(residual)
    variance = rows.weight * uncured * (1 - uncured)
    for share in _MISSING_SHARES:
        profiled = fit.latency.profile(rows, uncured, share * variance, jacobian)
        if profiled is not None:
            break
    else:
        return None
    split = jacobian.shape[1]
    profiled.score[:split] += residual @ jacobian - penalty_gradient
    complete = (jacobian.T * (rows.weight * prior * (1 - prior))) @ jacobian
    profiled.information[:split, :split] += complete + curvature
    return Quadratic(profiled, share == 1.0) if np.isfinite(profiled.information).all() else None


def ascent_direction(information: Floats, score: Floats) -> tuple[Floats, bool]:
    """Newton's step, and whether the information is positive definite.

    If it is not, its eigenvalues count by their size, so that the step still leads uphill.
    """
    if not len(score):
        return score, True
    _, step, failed = dposv(information, score)
    if not failed:
        return step, True
    scale = 1 / np.sqrt(np.maximum(np.abs(information.diagonal()), 1e-100))
    values, vectors = np.linalg.eigh(information * scale * scale[:, None])
    return scale * (vectors @ (scale * score @ vectors / np.maximum(np.abs(values), 1e-8))), False
