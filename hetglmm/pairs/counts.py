"""From expression to the counts that a pair's score depends on.

A *cell* is one class of one study: cell 2k holds the successes of study k, and cell 2k + 1 its
failures. With survival times they hold its events and its *exposure*, the events that each sample
was expected to have. A pair's *counts* say how much of each cell has the first gene above the
second.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from _modelkit.numerics.compiled import Floats, Ints, floats, ints, kernel
from _modelkit.survival.hazard import RiskSets, Times

Narrow = NDArray[np.signedinteger]

_VALUES_RANKED_AT_ONCE = 2**20
_ROWS_AT_ONCE = 4
# Exposure is counted in whole parts of an event, so that its sums are exact in any order.
_PARTS = 2**20


class StudyCells(NamedTuple):
    """The samples sorted by cell. One that has a share in two cells is listed twice."""

    rows: Ints
    weights: Narrow  # of the type that counts are kept in
    starts: Ints  # cell c is rows[starts[c]:starts[c + 1]]
    totals: Ints
    is_survival: bool


def rank_samples(expression: ArrayLike) -> Narrow:
    """Rank the genes (columns) within each sample (row), from 0, with tied values ranked equal."""
    values = np.asarray(expression)
    n_samples, n_genes = values.shape
    ranks = np.empty(values.shape, _narrowest(n_genes))
    step = max(1, _VALUES_RANKED_AT_ONCE // max(n_genes, 1))
    for start in range(0, n_samples, step):
        block = np.ascontiguousarray(values[start : start + step])
        if np.isnan(block).any():
            raise ValueError("Expression has missing values: drop those genes or samples first.")
        # scipy's rankdata sorts stably, which takes several times as long and is not needed.
        order = np.argsort(block, axis=1)
        ascending = np.take_along_axis(block, order, axis=1)
        steps_up = np.zeros(block.shape, ranks.dtype)
        steps_up[:, 1:] = ascending[:, 1:] > ascending[:, :-1]
        np.put_along_axis(ranks[start : start + step], order, steps_up.cumsum(axis=1), axis=1)
    return ranks


def midranks(ranks: Narrow) -> Floats:
    """Ranks in which ties take up room. Without it, a sample with many zeros would look low."""
    middles = np.empty(ranks.shape)
    _fill_midranks(np.ascontiguousarray(ranks), np.empty(ranks.shape[1]), middles)
    return middles


def study_risk_sets(
    events: ArrayLike, patients: ArrayLike, studies: Ints, times: Times
) -> RiskSets:
    """Each study has baselines of its own, so a pair gains nothing by telling the studies apart."""
    codes = studies * (times.stratum.max() + 1) + times.stratum
    within = times._replace(stratum=np.unique(codes, return_inverse=True)[1])
    return RiskSets(within, floats(np.greater(events, 0)), floats(patients))


def expected_events(
    events: ArrayLike,
    patients: ArrayLike,
    studies: Ints,
    times: Times,
    linear: Floats | float = 0.0,
) -> Floats:
    """Of one patient of each row, with the log relative hazard `linear`, by Breslow's estimate."""
    if not np.any(events):
        return np.zeros(len(studies))
    sets, linear = (
        study_risk_sets(events, patients, studies, times),
        linear + np.zeros(len(studies)),
    )
    return np.exp(np.where(sets.is_exposed, linear + sets.log_exposure(linear), -np.inf))


def exposures(events: ArrayLike, patients: ArrayLike, studies: Ints, times: Times) -> Floats:
    """Each row's expected events under no effect, in whole `_PARTS` for each patient."""
    each = expected_events(events, patients, studies, times)
    return np.maximum(np.round(each * _PARTS), each > 0.0) * floats(patients)


def sort_into_cells(
    successes: ArrayLike, trials: ArrayLike, group_codes: ArrayLike, times: Times | None = None
) -> StudyCells:
    """Rows with no trials are left out, and so are studies with none.

    With `times`, the successes are events and the trials are patients. Rows in no risk set are then
    left out too, as are all of a study without events.
    """
    classes = np.column_stack([successes, np.subtract(trials, successes, dtype=float)])
    if not np.all(np.isfinite(classes) & (classes >= 0) & (classes == np.round(classes))):
        raise ValueError(
            "Screening counts samples, so successes, failures and frequency weights must be "
            "whole numbers, none of them negative."
        )
    if times:
        classes[:, 1] = exposures(successes, trials, ints(group_codes), times)
    rows, failed = np.nonzero(classes)
    if len(rows) == 0:
        raise ValueError("There are no samples to screen: every row is missing or has weight zero.")
    studies, study = np.unique(np.asarray(group_codes)[rows], return_inverse=True)
    cell, weights, n_cells = 2 * study + failed, classes[rows, failed], 2 * len(studies)
    totals = ints(np.bincount(cell, weights, n_cells))

    # Rows of weight zero fill each cell up to a number that the counting loop divides evenly.
    filler = np.repeat(np.arange(n_cells), -np.bincount(cell, minlength=n_cells) % _ROWS_AT_ONCE)
    cell = np.concatenate([cell, filler])
    order = np.argsort(cell, kind="stable")
    return StudyCells(
        rows=np.pad(rows, (0, len(filler)))[order],
        weights=np.pad(weights, (0, len(filler)))[order].astype(_narrowest(totals.max())),
        starts=ints(np.searchsorted(cell[order], np.arange(n_cells + 1))),
        totals=totals,
        is_survival=times is not None,
    )


def gather(ranks: Narrow, cells: StudyCells, genes: Ints) -> Narrow:
    """The ranks of some genes, with their rows in the order of the cells."""
    return np.ascontiguousarray(ranks.take(genes, axis=1).take(cells.rows, axis=0))


def count_above(left: Narrow, right: Narrow, cells: StudyCells) -> Narrow:
    """counts[i, c, j]: how many of cell c have gathered gene left[:, i] above right[:, j]."""
    counts = np.zeros((left.shape[1], len(cells.totals), right.shape[1]), cells.weights.dtype)
    _add_comparisons(left, right, cells.weights, cells.starts, counts)
    return counts


def count_pairs(ranks: Narrow, cells: StudyCells, first: ArrayLike, second: ArrayLike) -> Ints:
    """The counts of given pairs of columns, as pairs by cells."""
    above = gather(ranks, cells, ints(first)) > gather(ranks, cells, ints(second))
    by_cell = zip(*(np.split(a, cells.starts[1:-1]) for a in (cells.weights, above)), strict=True)
    return np.column_stack([ints(weights) @ rows for weights, rows in by_cell])


def find_patients(ranks: Narrow, times: Times, labels: np.ndarray) -> tuple[Ints, Ints]:
    """Each start-stop row's patient, and each patient's first row.

    Rows are one patient's if they have the same ranks and `labels`, and one follows the other.
    """
    assert times.start is not None
    seen: dict[bytes, int] = {}
    keys = (own.tobytes() + label.tobytes() for own, label in zip(ranks, labels, strict=True))
    sample = np.array([seen.setdefault(key, len(seen)) for key in keys])
    order = np.lexsort((times.stop, times.start, sample))
    overlaps = times.start[order][1:] < times.stop[order][:-1]
    is_first = np.append(True, (np.diff(sample[order]) != 0) | overlaps)
    return (is_first.cumsum() - 1)[np.argsort(order)], order[is_first]


def has_ties(ranks: Narrow) -> bool:
    """Whether any sample has two genes of equal rank."""
    return bool((np.diff(np.sort(ranks, axis=1), axis=1) == 0).any())


def _narrowest(largest: int) -> type[np.signedinteger]:
    """Two bytes where they suffice: a vector instruction then compares 16 or 32 genes."""
    return next((kind for kind in (np.int16, np.int32) if largest <= np.iinfo(kind).max), np.int64)


@kernel
def _add_comparisons(
    left: Narrow, right: Narrow, weights: Narrow, starts: Ints, counts: Narrow
) -> None:
    for cell in range(len(starts) - 1):
        for row in range(starts[cell], starts[cell + 1], _ROWS_AT_ONCE):
            w0, w1, w2, w3 = weights[row], weights[row + 1], weights[row + 2], weights[row + 3]
            for i in range(left.shape[1]):
                r0, r1, r2, r3 = left[row, i], left[row + 1, i], left[row + 2, i], left[row + 3, i]
                for j in range(right.shape[1]):
                    counts[i, cell, j] += (
                        w0 * (r0 > right[row, j])
                        + w1 * (r1 > right[row + 1, j])
                        + w2 * (r2 > right[row + 2, j])
                        + w3 * (r3 > right[row + 3, j])
                    )


@kernel
def _fill_midranks(ranks: Narrow, places: Floats, middles: Floats) -> None:
    for i in range(ranks.shape[0]):
        for j in range(len(places)):
            places[j] = 0.0
        for j in range(len(places)):
            places[ranks[i, j]] += 1.0
        below = 0.0
        for j in range(len(places)):
            places[j], below = below + 0.5 * places[j], below + places[j]
        for j in range(len(places)):
            middles[i, j] = places[ranks[i, j]]
