"""The best pairs, as brute force would find them, from as few fits as the bounds allow."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from _modelkit.numerics.compiled import Bools, Ints
from _modelkit.numerics.interrupts import plain_interrupts
from _modelkit.survival.hazard import Times
from hetglmm.pairs.counts import Narrow, StudyCells, count_pairs, has_ties, sort_into_cells
from hetglmm.pairs.effects import pair_effects
from hetglmm.pairs.ordering import order_genes
from hetglmm.pairs.shortlist import NO_CUTOFF, Keys, Scan, genes_of, refine, shortlist_pairs

_MOST_PAIRS_HELD = 2**20
_MOST_COUNTS_HELD = 2**24
_FITS_AT_ONCE = 1024
# A guessed cutoff leaves room for this many pairs too many, lest it prove a little too high.
_SPARE = 3


@plain_interrupts()
def best_pairs(
    ranks: Narrow,
    successes: ArrayLike,
    trials: ArrayLike,
    group_codes: ArrayLike,
    top: int = 50,
    disjoint: bool = True,
    n_jobs: int | None = None,
    progress: bool | None = None,
    times: Times | None = None,
) -> tuple[Ints, Ints]:
    """The first and second genes of the `top` pairs, by the score of `fit_pairs`, best first.

    A pair that is constant is never returned, and if `disjoint` nor is one that shares a gene with
    a better. Two genes that are tied in some sample give two columns, of which the better is
    returned. Others are oriented so that the effect is positive. Equal scores go by `order_genes`.
    """
    cells = sort_into_cells(successes, trials, group_codes, times)
    # An informative gene scores well with most partners, and those pairs crowd the shortlist.
    crowd = int(top) * ranks.shape[1] + 2**16
    held = min(crowd, _MOST_PAIRS_HELD, _MOST_COUNTS_HELD // len(cells.totals))
    capacity = max(held, 2 * (int(top) + _SPARE))  # two genes may be held both ways round
    order = order_genes(ranks, trials)
    scan = Scan(ranks.take(order, axis=1), has_ties(ranks), cells, capacity, n_jobs, progress)
    first, second = (order[genes] for genes in genes_of(_search(scan, top, disjoint)))
    # Reverse the pairs of negative effect, where that is the same split of the samples.
    counts = count_pairs(ranks, cells, first, second)
    same_split = (counts + count_pairs(ranks, cells, second, first) == cells.totals).all(axis=1)
    effects = pair_effects(ranks, first, second, successes, trials, group_codes, times)
    reverse = same_split & (effects.direction < 0)
    return np.where(reverse, second, first), np.where(reverse, first, second)


def _search(scan: Scan, top: int, disjoint: bool) -> Keys:
    """Choose from a shortlist, and accept the choices that beat all that it turned away.

    The other choices tell how good the last pair is likely to be, so that the next pass, over the
    genes still free, can afford to fit all that might beat it.
    """
    # With one study of a binary outcome, the bound is the score.
    exact = len(scan.cells.totals) == 2 and not scan.cells.is_survival
    chosen = np.empty(0, np.complex128)
    fitted, cutoff = False, NO_CUTOFF
    while True:
        if not disjoint:
            chosen = chosen[:0]
        genes = np.setdiff1d(np.arange(scan.ranks.shape[1]), genes_of(chosen))
        if len(genes) < 2:
            return chosen
        shortlist = shortlist_pairs(scan, genes, fitted, cutoff)
        keys, counts = shortlist.contents()
        complete, wanted = shortlist.cutoff == NO_CUTOFF, top - len(chosen)
        choices = _choose(scan, keys, counts, fitted or exact, disjoint)
        found = np.fromiter(islice(choices, wanted + (0 if complete else _SPARE)), np.complex128)
        certain = found[found <= shortlist.cutoff][:wanted]
        chosen = np.concatenate([chosen, certain])
        if complete or len(chosen) == top:
            return chosen

        guessed = len(found) >= wanted
        cutoff = found[-1] if guessed else NO_CUTOFF
        if len(certain) > 0 and not guessed:
            fitted = False
        elif len(keys) == scan.capacity:
            fitted = not exact


def _choose(
    scan: Scan, keys: Keys, counts: Narrow, scored: bool, disjoint: bool
) -> Iterator[np.complex128]:
    """Yield the greedy choices by score, fitting only the pairs that could come next."""
    first, second = genes_of(keys)
    free = np.ones(scan.ranks.shape[1], bool)
    taken: set[tuple[int, int]] = set()

    def available(pairs: Ints) -> Bools:
        return free[first[pairs]] & free[second[pairs]]

    order = np.argsort(keys)
    runs = [order] if scored else _reorder(_in_batches(order, available), keys, counts, scan.cells)
    for run in runs:
        for pair in run[available(run)]:
            i, j = first[pair], second[pair]
            if free[i] and free[j] and (j, i) not in taken:
                yield keys[pair]
                free[i] = free[j] = not disjoint
                taken.add((i, j))


def _in_batches(pairs: Ints, available: Callable[[Ints], Bools]) -> Iterator[Ints]:
    """Cut into batches, leaving out the pairs that have lost a gene by then."""
    for start in range(0, len(pairs), _FITS_AT_ONCE):
        batch = pairs[start : start + _FITS_AT_ONCE]
        if len(batch := batch[available(batch)]):
            yield batch


def _reorder(
    batches: Iterable[Ints], keys: Keys, counts: Narrow, cells: StudyCells
) -> Iterator[Ints]:
    """From pairs in order of their bounds, yield them in order of their scores.

    A fitted pair waits until it beats the bound of all that are still to come.
    """
    waiting = np.empty(0, np.int64)
    for batch in batches:
        frontier = keys[batch[-1]]
        keys[batch] = refine(keys[batch], counts[batch], cells)
        waiting = np.concatenate([waiting, batch])
        ahead = keys[waiting] <= frontier
        ready, waiting = waiting[ahead], waiting[~ahead]
        yield ready[np.argsort(keys[ready])]
    yield waiting[np.argsort(keys[waiting])]
