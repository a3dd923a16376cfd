"""The order in which random effects are eliminated, and where the factor of H is not zero."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from _modelkit.mixed.sparse.data import Levels
from _modelkit.numerics.compiled import Ints, ints, lean_kernel

# Once a column fills this share of what remains, LAPACK is quicker on all the rest.
_DENSE = 0.1

# Unsigned, so that kernels need not check each use for counting from the end.
Places = NDArray[np.uint32]


class Numbering(NamedTuple):
    """The place of every random effect among the unknowns."""

    places: Ints  # the levels of all factors by the columns of Z: -1 outside a factor's own
    firsts: Ints  # for each column of Z, the row of `places` at which its factor begins
    owners: Ints
    size: int
    leading: int  # the effects of the first factor, which are never treated as dense

    def unknowns(self, codes: Ints) -> Ints:
        """The unknowns that each row involves: rows by columns of Z."""
        return ints(self.places[codes[self.owners].T + self.firsts, np.arange(len(self.owners))])

    def tables(self) -> list[tuple[Ints, Ints]]:
        """For each factor, in order of elimination: its columns, and its unknowns by level."""
        found = []
        for f in set(self.owners.tolist()):
            columns = np.flatnonzero(self.owners == f)
            places = self.places[:, columns]
            found.append((columns, np.sort(places[places >= 0]).reshape(-1, len(columns))))
        return sorted(found, key=lambda table: table[1][0, 0])


def number_effects(levels: Levels) -> Numbering:
    """Factors with more levels come first, so nested ones cause no fill; so do rarer levels."""
    places, spans = np.full((sum(levels.counts), len(levels.owners)), -1), levels.spans
    ends = [0]
    for f in sorted(set(levels.owners.tolist()), key=lambda f: -levels.counts[f]):
        columns, count = np.flatnonzero(levels.owners == f), levels.counts[f]
        rarest = np.argsort(np.bincount(levels.codes[f], minlength=count), kind="stable")
        ends.append(ends[-1] + count * len(columns))
        places[spans[f]][rarest[:, None], columns] = np.arange(*ends[-2:]).reshape(count, -1)
    firsts = ints([spans[f].start for f in levels.owners])
    return Numbering(places, firsts, levels.owners, ends[-1], ends[:2][-1])


class Pattern(NamedTuple):
    """A lower triangle, stored by columns: sparse ones first, then a dense square.

    A sparse column j holds `rows[starts[j]:starts[j + 1]]`, ascending from its diagonal. Entry
    (r, j) of a dense column lies at `starts[j] + r - j`.
    """

    starts: Places
    rows: Places
    n_sparse: int
    unknowns: Places  # of each row of data
    slots: Places  # where each pair of them lies, in the order of `np.tril_indices`


def find_pattern(numbering: Numbering, index: Ints) -> Pattern:
    """The nonzeros of the Cholesky factor of I + UᵀWU, where row i of U fills `index[i]`."""
    size, (n, q) = numbering.size, index.shape
    order = index.ravel().astype(np.min_scalar_type(size)).argsort(kind="stable")
    lowest = ints(index.T.copy().min(axis=0, initial=size)[order // max(q, 1)])
    bounds = ints(np.append(0, np.bincount(index.ravel(), minlength=size).cumsum()))

    def trace(cursors: Ints, rows: Ints, n_sparse: int) -> None:
        _trace_rows(bounds, lowest, np.full(size, -1), np.full(size, -1), cursors, rows, n_sparse)

    counts = np.zeros(size, dtype=np.int64)
    trace(counts, np.zeros(0, dtype=np.int64), 0)
    columns = np.arange(size)
    dense = (counts >= _DENSE * (size - columns)) & (columns >= numbering.leading)
    n_sparse = int(np.append(dense, True).argmax())
    counts[n_sparse:] = size - n_sparse + 1
    starts = ints(np.append(0, counts.cumsum()))
    if starts[-1] >= 2**32:
        raise MemoryError(
            f"The grouping factors are crossed so widely that {size - n_sparse:,} random effects "
            "all depend on each other. Leave out a factor, or use fewer levels."
        )
    rows = np.zeros(starts[n_sparse], dtype=np.int64)
    trace(starts.copy(), rows, n_sparse)

    slots = np.zeros((n, q * (q + 1) // 2), dtype=np.uint32)
    _find_slots(ints(index), starts, rows, n_sparse, slots)
    return Pattern(_unsigned(starts), _unsigned(rows), n_sparse, _unsigned(index), slots)


def _unsigned(values: Ints) -> Places:
    return values.astype(np.uint32, order="C")


@lean_kernel
def _find_slots(index: Ints, starts: Ints, rows: Ints, n_sparse: int, slots: Places) -> None:
    for i in range(len(index)):
        pair = 0
        for c in range(index.shape[1]):
            for d in range(c + 1):
                j, r = min(index[i, c], index[i, d]), max(index[i, c], index[i, d])
                low = starts[j] + (r - j if j >= n_sparse else 0)
                high = starts[j + 1] - 1 if j < min(n_sparse, r) else low
                while low < high:
                    middle = (low + high) // 2
                    low, high = (middle + 1, high) if rows[middle] < r else (low, middle)
                slots[i, pair] = low
                pair += 1


@lean_kernel
def _trace_rows(
    bounds: Ints, lowest: Ints, parent: Ints, seen: Ints, cursors: Ints, rows: Ints, n_sparse: int
) -> None:
    """Count each column's entries in `cursors`, and list those of the sparse columns.

    Row r of the factor lies on the paths up the elimination tree to r from the lowest unknown
    of each row of data that involves r.
    """
    for r in range(len(parent)):
        for k in range(bounds[r] - 1, bounds[r + 1]):
            j = r if k < bounds[r] else lowest[k]
            while seen[j] != r:
                seen[j] = r
                if j < n_sparse:
                    rows[cursors[j]] = r
                cursors[j] += 1
                if j < r:
                    if parent[j] < 0:
                        parent[j] = r
                    j = parent[j]
