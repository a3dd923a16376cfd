"""Satterthwaite's degrees of freedom for the fixed effects of a linear mixed model."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from _modelkit.mixed.conditional import Conditional
from _modelkit.numerics.compiled import Floats, floats


class FixedCovariance(NamedTuple):
    """A linear model's covariance of β: all that its intervals for new groups need of the rows."""

    value: Floats
    slopes: Floats  # in each parameter that follows β


class Satterthwaite(NamedTuple):
    """How well the covariance of β is known. Variances on the boundary count as known."""

    basis: Floats  # takes a contrast of β to the scale of the rest
    cov_fixed: Floats
    cov_variances: Floats
    slopes: Floats  # of `cov_fixed`, in each of those variances

    def each_df(self, contrasts: Floats) -> Floats:
        """For the t test of each row."""
        return self._each(contrasts @ self.basis)

    def df(self, contrast: ArrayLike) -> float:
        """For the t test of a vector, or the denominator of the F test of a matrix's rows.

        Several rows are turned into independent contrasts and pooled as Fai and Cornelius do.
        """
        rows = np.atleast_2d(np.asarray(contrast, dtype=float)) @ self.basis
        rows = rows[rows.any(axis=1)]
        if not len(rows):
            return np.nan
        if len(rows) > 1:
            root = np.linalg.cholesky(self.cov_fixed)
            rank = np.linalg.matrix_rank(rows / np.linalg.norm(rows, axis=1, keepdims=True))
            rows = np.linalg.svd(rows @ root, full_matrices=False)[0][:, :rank].T @ rows
        each = self._each(rows)
        if each.min() <= 2.0:
            return float(min(each.max(), 2.0))
        return float(2.0 + len(each) / (1.0 / (each - 2.0)).sum())

    def _each(self, rows: Floats) -> Floats:
        variances = ((rows @ self.cov_fixed) * rows).sum(axis=1)
        slopes = np.array([((rows @ own) * rows).sum(axis=1) for own in self.slopes]) / variances
        return 2.0 / ((self.cov_variances @ slopes) * slopes).sum(axis=0)


def fixed_uncertainty(
    conditional: Conditional, jacobian: Floats, covariance: Floats
) -> tuple[Satterthwaite, FixedCovariance]:
    """From an estimate's `conditioned`: on the fit's own axes, where no origin costs digits."""
    p = conditional.n_fixed
    basis, free = jacobian[:p, :p], p + np.flatnonzero(covariance.diagonal()[p:])
    information, slopes = conditional.fixed_information(basis)
    inverse = floats(np.linalg.inv(information))
    slopes = -inverse @ slopes @ inverse
    own_slopes = np.tensordot(jacobian[p:, free].T, slopes, 1)
    return (
        Satterthwaite(basis, inverse, covariance[np.ix_(free, free)], own_slopes),
        FixedCovariance(basis @ inverse @ basis.T, basis @ slopes @ basis.T),
    )
