"""The thresholds of an ordinal response, as free columns of the working Gaussian model.

A row depends on η and on the two thresholds around its level. To second order it is a working
response of η − Bθ, where B shares the row between those two, and a term in their gap alone.
"""

from typing import NamedTuple

import numpy as np

from _modelkit.mixed.data import GroupedData
from _modelkit.mixed.terms import side_terms
from _modelkit.numerics.compiled import Floats


class Thresholds(NamedTuple):
    """Empty for any other response."""

    columns: Floats  # −Bᵀ
    gaps: Floats  # the information that those columns do not show

    @classmethod
    def of(cls, data: GroupedData, eta: Floats, weights: Floats) -> "Thresholds":
        """`data` is `at` the thresholds, and `weights` are its working weights."""
        count = data.family.n_coefficients
        columns, gaps = np.zeros((count, len(eta))), np.zeros(max(count - 1, 0))
        if not count:
            return cls(columns, np.zeros((0, 0)))
        columns[0], columns[-1, data.y == count] = -1.0 * (data.y == 0), -1.0
        for k in range(1, count):
            rows = np.flatnonzero(data.y == k)
            terms, w = side_terms(data, eta, 1.0, k, k)[:, rows], weights[rows]
            upper = (terms[1] / w.clip(min=1e-100)).clip(0.0, 1.0)
            columns[k - 1, rows], columns[k, rows] = upper - 1.0, -upper
            gaps[k - 1] = max(-terms[4].sum() - w @ upper**2, 0.0)
        differences = np.diff(np.eye(count), axis=0)
        return cls(columns, differences.T * gaps @ differences)

    def after(self, columns: Floats) -> Floats:
        """`columns`, and then its own."""
        return np.vstack([columns, self.columns]) if len(self.columns) else columns

    def completed(self, information: Floats) -> Floats:
        """Add the gaps' share, in place, to an information that ends with its columns."""
        first = len(information) - len(self.gaps)
        information[first:, first:] += self.gaps
        return information


def starting_thresholds(data: GroupedData) -> list[float]:
    """Those of the model with no effects, or nothing if the response is not ordinal."""
    family = data.family
    return family.starting_sides(data.y, data.offset, data.weights) if family.is_ordinal else []
