"""The rows that share their levels of two factors, which expectation propagation must join."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from _modelkit.mixed.sparse.data import Levels
from _modelkit.numerics.compiled import Ints, ints

# Taken apart, two factors move the estimates by up to about a twentieth of a standard error, times
# their overlap, times the root of the number of outer levels. A tenth may stand, as for Laplace.
_HARMLESS = 2.0


class Cells(NamedTuple):
    """The levels of an inner factor, cut where they cross those of an outer one."""

    inner: int
    outer: int
    order: Ints  # of the rows: by outer level, then by inner
    starts: Ints  # of each cell among those rows
    firsts: Ints  # of each outer level among the cells
    is_nested: bool  # No inner level is cut.


def shared_cells(levels: Levels) -> list[Cells]:
    """For each two factors that overlap enough to matter.

    Their overlap is the share of the pairs of rows in an inner level that have one outer level too.
    """
    found = []
    by_size = sorted(range(len(levels.counts)), key=levels.counts.__getitem__)
    for outer, inner in itertools.combinations(by_size, 2):
        keys = levels.codes[outer] * levels.counts[inner] + levels.codes[inner]
        order = np.argsort(keys, kind="stable")
        starts = _starts(keys[order])
        firsts = _starts(levels.codes[outer][order[starts[:-1]]])
        shared, pairs = (n @ (n - 1) for n in (np.diff(starts), np.bincount(levels.codes[inner])))
        if shared * np.sqrt(len(firsts) - 1) > _HARMLESS * pairs:
            found.append(Cells(inner, outer, ints(order), starts, firsts, bool(shared == pairs)))
    return found


def is_whole(cells: Cells, levels: Levels, every: Sequence[Cells]) -> bool:
    """Whether one effect of each factor is all there is to join: no slope, and no third factor."""
    pair, joined = (cells.inner, cells.outer), [{own.inner, own.outer} for own in every]
    has_third = any(all({f, k} in joined for f in pair) for k in range(len(levels.counts)))
    return not has_third and bool(np.isin(levels.owners, pair).sum() <= 2)


def _starts(keys: Ints) -> Ints:
    """Of each run of equal keys, and lastly their end."""
    return ints(np.flatnonzero(np.diff(keys, prepend=-1, append=-1)))
