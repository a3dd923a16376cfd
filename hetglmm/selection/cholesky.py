"""Correlated random effects as parameters: the nonzero entries of their Cholesky factor."""

from typing import NamedTuple

import numpy as np

from _modelkit.mixed.data import Layout
from _modelkit.numerics.compiled import Floats, Ints, ints


class Entries(NamedTuple):
    """Places in the lower triangle, each row and column numbered as a column of Z."""

    rows: Ints
    cols: Ints

    def layout(self, fixed: Ints) -> Layout:
        """These entries for the engine, which need not see the columns that are empty."""
        used, cols = np.unique(self.cols, return_inverse=True)
        return Layout(ints(fixed), ints(self.rows), ints(cols), used.size)


def cholesky_factor(loadings: Floats) -> Floats:
    """The square lower-triangular Γ of the same covariance. Rows of zeros have columns of zeros."""
    rows = np.flatnonzero(loadings.any(axis=1))
    factor = np.linalg.qr(loadings[rows].T)[1].T
    gamma = np.zeros((len(loadings), len(loadings)))
    gamma[np.ix_(rows, rows[: factor.shape[1]])] = factor * np.copysign(1.0, factor.diagonal())
    return gamma + 0.0


def nonzero_entries(loadings: Floats) -> tuple[Entries, Floats]:
    """Where the Cholesky factor is not zero, row by row, and its values there."""
    gamma = cholesky_factor(loadings)
    entries = Entries(*np.nonzero(gamma))
    return entries, gamma[entries]
