"""Satterthwaite's degrees of freedom for the fixed effects of a linear mixed model."""

import numpy as np
from numpy.typing import ArrayLike

from _modelkit.mixed.conditional import Conditional
from _modelkit.mixed.estimate import GLMMEstimate
from _modelkit.numerics.compiled import Floats


class Satterthwaite:
    """How well the covariance of β is known. Variances on the boundary count as known."""

    def __init__(self, conditional: Conditional, estimate: GLMMEstimate) -> None:
        # On the fit's own axes, where no origin of a column costs digits.
        assert estimate.conditioned is not None
        (jacobian, covariance), p = estimate.conditioned, len(estimate.beta)
        free = p + np.flatnonzero(covariance.diagonal()[p:])
        self._fixed_map, self._cov_variances = jacobian[:p, :p], covariance[np.ix_(free, free)]
        information, slopes = conditional.fixed_information(self._fixed_map)
        self._cov_beta = np.linalg.inv(information)
        self._reported_slopes = -self._cov_beta @ slopes @ self._cov_beta
        self._slopes = np.tensordot(jacobian[p:, free].T, self._reported_slopes, 1)

    def covariances(self, moves: Floats) -> list[Floats]:
        """Of β: at the estimates, then after each of some small moves of all parameters."""
        changes = np.tensordot(moves[:, len(self._cov_beta) :], self._reported_slopes, 1)
        return [
            self._fixed_map @ (self._cov_beta + own) @ self._fixed_map.T for own in (0, *changes)
        ]

    def each_df(self, contrasts: Floats) -> Floats:
        """For the t test of each row."""
        return self._each(contrasts @ self._fixed_map)

    def df(self, contrast: ArrayLike) -> float:
        """For the t test of a vector, or the denominator of the F test of a matrix's rows.

        Several rows are turned into independent contrasts and pooled as Fai and Cornelius do.
        """
        rows = np.atleast_2d(np.asarray(contrast, dtype=float)) @ self._fixed_map
        rows = rows[rows.any(axis=1)]
        if not len(rows):
            return np.nan
        if len(rows) > 1:
            root = np.linalg.cholesky(self._cov_beta)
            rank = np.linalg.matrix_rank(rows / np.linalg.norm(rows, axis=1, keepdims=True))
            rows = np.linalg.svd(rows @ root, full_matrices=False)[0][:, :rank].T @ rows
        each = self._each(rows)
        if each.min() <= 2.0:
            return float(min(each.max(), 2.0))
        return float(2.0 + len(each) / (1.0 / (each - 2.0)).sum())

    def _each(self, rows: Floats) -> Floats:
        variances = ((rows @ self._cov_beta) * rows).sum(axis=1)
        slopes = np.array([((rows @ own) * rows).sum(axis=1) for own in self._slopes]) / variances
        return 2.0 / ((self._cov_variances @ slopes) * slopes).sum(axis=0)
