"""One pass over all pairs, tile by tile, that keeps only the most promising."""

from collections.abc import Iterator
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from _modelkit.numerics.compiled import Bools, Floats, Ints
from _modelkit.numerics.parallel import parallel_map
from hetglmm.pairs.bounds import table_bounds, xlogx_table
from hetglmm.pairs.counts import Narrow, StudyCells, count_above, gather
from hetglmm.pairs.hazard_bounds import hazard_bounds
from hetglmm.pairs.scores import DECIMALS, fit_pairs

# A key is −value + i (first × 2²⁶ + second). NumPy orders complex numbers by real part, then by
# imaginary part, so keys sort best first with ties broken by position.
Keys = NDArray[np.complex128]
NO_CUTOFF = np.complex128(complex(np.inf, np.inf))
_GENE_RANGE = 2**26

_TILE_GENES = 512
_COUNTS_AT_ONCE = 2**18


def refine(keys: Keys, counts: Narrow, cells: StudyCells) -> Keys:
    """The keys with scores in place of bounds. A value never rises."""
    scores = fit_pairs(counts, cells.totals, cells.is_survival).loglik.round(DECIMALS)
    return np.maximum(keys.real, -scores) + 1j * keys.imag


def keys_of(first: Ints, second: Ints, values: Floats | float) -> Keys:
    """The keys of the columns `first` > `second`."""
    return np.asarray(1j * (first * _GENE_RANGE + second) - values, np.complex128)


def genes_of(keys: Keys) -> tuple[Ints, Ints]:
    """The first and the second gene of each pair."""
    return np.divmod(keys.imag.astype(np.int64), _GENE_RANGE)


class Shortlist:
    """The best `capacity` of the pairs offered. No pair within `cutoff` has been turned away."""

    def __init__(self, capacity: int, cutoff: np.complex128) -> None:
        self.capacity, self.cutoff = capacity, cutoff
        self._keys: list[Keys] = []
        self._counts: list[Narrow] = []
        self._size = 0

    def offer(self, keys: Keys, counts: Narrow) -> None:
        within = keys <= self.cutoff
        self._keys.append(keys[within])
        self._counts.append(counts[within])
        self._size += len(self._keys[-1])
        if self._size >= 2 * self.capacity:
            self.contents()

    def contents(self) -> tuple[Keys, Narrow]:
        """Trim to capacity, and return the keys with their counts, in no particular order."""
        keys, counts = np.concatenate(self._keys), np.concatenate(self._counts)
        if len(keys) >= self.capacity:
            kept = np.argpartition(keys, self.capacity - 1)[: self.capacity]
            keys, counts = keys[kept], counts[kept]
            self.cutoff = keys[-1]
        self._keys, self._counts, self._size = [keys], [counts], len(keys)
        return keys, counts


class _Block(NamedTuple):
    genes: Ints
    ranks: Narrow


class Scan(NamedTuple):
    """What stays the same from one pass to the next."""

    ranks: Narrow
    tied: bool  # whether any sample has tied genes
    cells: StudyCells
    capacity: int
    n_jobs: int | None
    progress: bool | None


def shortlist_pairs(scan: Scan, genes: Ints, fitted: bool, cutoff: np.complex128) -> Shortlist:
    """The best pairs of `genes` within `cutoff`, by score if `fitted`, or else by bound."""
    blocks = [
        _Block(part, gather(scan.ranks, scan.cells, part))
        for part in np.split(genes, range(_TILE_GENES, len(genes), _TILE_GENES))
    ]
    cells, tied, capacity = scan.cells, scan.tied, scan.capacity
    best = Shortlist(capacity, cutoff)
    # Tiles read the cutoff as it rises. A stale one costs time but changes nothing.
    latest = [cutoff]

    def scan_tile(tile: tuple[int, int, list[np.complex128]]) -> tuple[Keys, Narrow]:
        i, j, cutoffs = tile
        shortlist = Shortlist(capacity, cutoffs[0])
        return _scan_tile(blocks[i], blocks[j], cells, tied, fitted, shortlist)

    # On a cluster the ranks travel once, with `scan_tile`, and the cutoff with each tile.
    tiles = [(i, j, latest) for i, j in combinations_with_replacement(range(len(blocks)), 2)]
    for keys, counts in parallel_map(
        scan_tile, tiles, label="Screening pairs", n_jobs=scan.n_jobs, progress=scan.progress
    ):
        best.offer(keys, counts)
        latest[0] = best.cutoff
    return best


def _scan_tile(
    left: _Block, right: _Block, cells: StudyCells, tied: bool, fitted: bool, best: Shortlist
) -> tuple[Keys, Narrow]:
    table = np.empty(0) if cells.is_survival else xlogx_table(cells.totals)
    for first, second, counts, wanted in _columns(left, right, cells, tied):
        if cells.is_survival:
            bounds = hazard_bounds(counts, cells.totals, -best.cutoff.real - 10.0**-DECIMALS)
        else:
            bounds = table_bounds(counts, cells.totals, table)
        bounds = bounds.round(DECIMALS)
        hopeful = (bounds >= -best.cutoff.real) & wanted
        i, j = np.divmod(np.flatnonzero(hopeful), hopeful.shape[1])
        keys, counts = keys_of(first[i, j], second[i, j], bounds[i, j]), counts[i, :, j]
        above = counts.sum(axis=1)
        varies = (above > 0) & (above < cells.totals.sum())
        keys, counts = keys[varies], counts[varies]
        best.offer(refine(keys, counts, cells) if fitted else keys, counts)
    return best.contents()


def _columns(
    left: _Block, right: _Block, cells: StudyCells, tied: bool
) -> Iterator[tuple[Ints, Ints, Narrow, Bools]]:
    """Grids of first genes, of second genes, of their counts, and of which are candidates.

    The earlier gene comes first. The reverse is a candidate too if it splits the samples otherwise.
    """
    stride = max(1, _COUNTS_AT_ONCE // (len(cells.totals) * len(right.genes)))
    totals = cells.totals.astype(cells.weights.dtype)[:, None]
    negated = -right.ranks
    for start in range(0, len(left.genes), stride):
        ranks = left.ranks[:, start : start + stride].copy()
        first, second = np.broadcast_arrays(left.genes[start : start + stride, None], right.genes)
        counts, wanted = count_above(ranks, right.ranks, cells), first < second
        yield first, second, counts, wanted
        if tied:
            below = count_above(-ranks, negated, cells)
            i, j = np.nonzero(wanted & (counts + below < totals).any(axis=1))
            below = np.ascontiguousarray(below[i, :, j].T[None])
            yield second[None, i, j], first[None, i, j], below, np.ones((1, len(i)), bool)
