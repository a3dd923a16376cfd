"""Covariates on a common scale, so that no tolerance in the solver depends on their units."""

from typing import NamedTuple, Self

import numpy as np

from _modelkit.numerics.compiled import Floats


class Scaling(NamedTuple):
    """The solver sees (column − centre) / spread."""

    centre: Floats
    spread: Floats
    intercept: bool  # whether the first column is one, and so takes up the centres

    @classmethod
    def learn(cls, matrix: Floats, *, intercept: bool, centred: bool) -> Self:
        """Medians and mean distances from them: a rare indicator stays 0 or 1."""
        centre = np.median(matrix, axis=0) if centred else np.zeros(matrix.shape[1])
        centre[:intercept] = 0.0
        distance = np.abs(matrix - centre)
        return cls(centre, distance.sum(axis=0) / np.count_nonzero(distance, axis=0), intercept)

    def apply(self, matrix: Floats) -> Floats:
        return (matrix - self.centre) / self.spread

    @property
    def to_data_units(self) -> Floats:
        """The matrix that takes the solver's coefficients to those of the original columns."""
        transform = np.diag(1 / self.spread)
        transform[: self.intercept] -= self.centre / self.spread
        return transform
