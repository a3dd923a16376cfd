"""Each row's subject and visit, and what a residual covariance does to the rows."""

from typing import NamedTuple

import numpy as np

from _modelkit.mixed.linear.structure import Structure
from _modelkit.numerics.compiled import Bools, Floats, Ints

_CELLS_AT_ONCE = 2_000_000


class Visits(NamedTuple):
    """No subject has a cell twice, among the rows that have weight."""

    structure: Structure
    subject: Ints
    cell: Ints

    def take(self, rows: Ints | Bools) -> "Visits":
        return Visits(self.structure, self.subject[rows], self.cell[rows])

    def table(self, values: Floats | float) -> Floats:
        """The rows' values as subjects by cells, with 0 for a missed visit."""
        table = np.zeros((self.subject.max() + 1, self.structure.n_cells))
        table[self.subject, self.cell] = values
        return table

    def draw(self, covariance: Floats, rng: np.random.Generator) -> Floats:
        """A residual for each row, at unit weight."""
        draws = rng.standard_normal((self.subject.max() + 1, len(covariance)))
        return (draws @ np.linalg.cholesky(covariance).T)[self.subject, self.cell]

    def decorrelated(self, covariance: Floats, weights: Floats, columns: Floats) -> Floats:
        """Each row less what the subject's earlier visits predict, over the spread of that.

        A row without weight gets zeros.
        """
        rows = np.flatnonzero(weights > 0)
        rows = rows[np.lexsort((self.cell[rows], self.subject[rows]))]
        sizes = np.bincount(self.subject[rows])[self.subject[rows]]
        scaled, found = np.sqrt(weights)[:, None] * columns, np.zeros(columns.shape)
        for size in np.unique(sizes):
            members = rows[sizes == size].reshape(-1, size)
            for some in np.array_split(members, 1 + members.size * size // _CELLS_AT_ONCE):
                cells = self.cell[some]
                first, pattern = distinct_rows(cells)
                own = covariance[cells[first, :, None], cells[first, None, :]]
                found[some] = np.linalg.inv(np.linalg.cholesky(own))[pattern] @ scaled[some]
        return found


def distinct_rows(table: np.ndarray) -> tuple[Ints, Ints]:
    """The first of each kind of row, and each row's kind."""
    keys = np.ascontiguousarray(table).view(f"V{table.itemsize * table.shape[1]}")[:, 0]
    _, first, kinds = np.unique(keys, return_index=True, return_inverse=True)
    return first, kinds
