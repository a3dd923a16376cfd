"""Covariates on a common scale, so that no tolerance in the solver depends on their units."""

from typing import NamedTuple, Self

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints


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


class Units(NamedTuple):
    """The linear map from the solver's parameters to the reported ones.

    It is diagonal but for the rows of the intercepts and ancillary parameters, and is not stored
    as a square, which thousands of columns would make too large.
    """

    scale: Floats
    intercepts: Ints
    shifts: Floats  # what each intercept takes up of every parameter

    @property
    def lengths(self) -> Floats:
        """Of the map's rows."""
        squares = self.scale**2
        squares[self.intercepts] += (self.shifts**2).sum(axis=1)
        return np.sqrt(squares)

    def of_params(self, params: Floats) -> Floats:
        """The parameters run along the first axis. Any of a covariance come last, and are cut."""
        params = params[: len(self.scale)]
        reported = (params.T * self.scale).T
        reported[self.intercepts] += self.shifts @ params
        return reported

    def of_score(self, score: Floats) -> Floats:
        """A gradient in the solver's parameters, as one in the reported ones."""
        score, own = score[: len(self.scale)], self.intercepts
        among = np.diag(self.scale[own]) + self.shifts[:, own]
        return (score - score[own] @ np.linalg.inv(among) @ self.shifts) / self.scale
