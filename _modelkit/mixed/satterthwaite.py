"""Satterthwaite's degrees of freedom for the fixed effects of a linear mixed model."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from _modelkit.mixed.conditioning import Conditioned, condition, from_data_scale
from _modelkit.mixed.covariance import gamma_entries
from _modelkit.mixed.estimate import GLMMEstimate, invert_information
from _modelkit.mixed.fit import is_sparse
from _modelkit.mixed.optimizer import SparseOptimizer
from _modelkit.mixed.optimum import LAPLACE, residual_sd
from _modelkit.mixed.sparse.condensing import condensed
from _modelkit.mixed.sparse.curvature import difference_steps, differenced_hessian
from _modelkit.mixed.sparse.data import MixedData
from _modelkit.numerics.compiled import Bools, Floats, floats

_DIFFERENCE = 1e-4


class _Curvatures(NamedTuple):
    fixed_information: Floats
    covariance: Floats  # of the parameters; only the free variances are read
    steps: Floats  # in each of those
    moved: Floats  # the fixed information after each step up, then after each step down


class Satterthwaite(NamedTuple):
    """How well the covariance of β is known. Variances on the boundary count as known."""

    basis: Floats  # takes a contrast of β to the scale of the rest
    cov_fixed: Floats
    cov_variances: Floats
    slopes: Floats  # of `cov_fixed`, in each of those variances

    @classmethod
    def of(cls, data: MixedData, estimate: GLMMEstimate, reml: bool = False) -> Self:
        data = condensed(data)
        frame = condition(data.rows, data.blocks)
        layout, p = frame.layout, len(estimate.beta)
        gamma = estimate.gamma[np.ix_(frame.kept, frame.kept)]
        params = np.r_[estimate.beta, gamma[layout.rows, layout.cols], estimate.params[-1]]
        frame, params, sds = from_data_scale(frame, params)
        free = np.arange(len(params)) >= p
        free[gamma_entries(layout)] = sds[layout.cols] > 1e-10
        # The solver that made the fit, since the other would have to be compiled.
        if is_sparse(data, reml):
            found = _sparse_curvatures(SparseOptimizer(data.levels, reml, frame), params, free)
        else:
            found = _grouped_curvatures(frame, params, free)
        above, below = np.split(np.linalg.inv(found.moved), 2)
        return cls(
            frame.fixed_map,
            floats(np.linalg.inv(found.fixed_information)),
            found.covariance[np.ix_(free, free)],
            (above - below) / (2.0 * found.steps[:, None, None]),
        )

    def df(self, contrast: ArrayLike) -> float:
        """For the t test of a vector, or the denominator of the F test of a matrix's rows.

        Several rows are turned into independent contrasts and pooled as Fai and Cornelius do.
        """
        rows = np.atleast_2d(np.asarray(contrast, dtype=float)) @ self.basis
        rows = rows[rows.any(axis=1)]
        if not len(rows):
            return np.nan
        root = np.linalg.cholesky(self.cov_fixed)
        rank = np.linalg.matrix_rank(rows / np.linalg.norm(rows, axis=1, keepdims=True))
        rows = np.linalg.svd(rows @ root, full_matrices=False)[0][:, :rank].T @ rows
        variances = ((rows @ root) ** 2).sum(axis=1)
        slopes = np.einsum("ki,jil,kl->kj", rows, self.slopes, rows) / variances[:, None]
        each = 2.0 / ((slopes @ self.cov_variances) * slopes).sum(axis=1)
        if each.min() <= 2.0:
            return float(min(each.max(), 2.0))
        return float(2.0 + len(each) / (1.0 / (each - 2.0)).sum())


def _sparse_curvatures(optimizer: SparseOptimizer, params: Floats, free: Bools) -> _Curvatures:
    gradient, current = optimizer.slope(params)[1], optimizer.point.state.fixed_information
    at, steps, moved = current.copy(), free * difference_steps(optimizer.point), []

    def slope(point: Floats) -> tuple[float, Floats]:
        found = optimizer.slope(point)
        moved.append(current.copy())
        return found

    hessians = [differenced_hessian(slope, params, gradient, side * steps) for side in (1, -1)]
    covariance = invert_information(-0.5 * (hessians[0] + hessians[1]), free)
    return _Curvatures(at, covariance, steps[free], np.array(moved))


def _grouped_curvatures(frame: Conditioned, params: Floats, free: Bools) -> _Curvatures:
    work, p = LAPLACE.workspace(frame), len(frame.origin)

    def information(point: Floats) -> Floats:
        LAPLACE.height(frame, work, point)
        return -work.hessian

    at, sizes = information(params), np.abs(params) + residual_sd(frame, params)
    sizes[-1] = 1.0  # It is log σ.
    steps = _DIFFERENCE * sizes
    moved = [
        information(params + s * move)[:p, :p] for s in (1, -1) for move in np.diag(steps)[free]
    ]
    covariance = invert_information(at, free | (np.arange(len(params)) < p))
    return _Curvatures(at[:p, :p], covariance, steps[free], np.array(moved))
