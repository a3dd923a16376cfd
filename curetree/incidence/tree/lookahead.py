"""The best hard subtrees of depth one, two and three, by weighted squared error on histograms.

A pure interaction shows nothing to a single split, so the search looks ahead. Columns are first
put in order (a categorical one by its levels' mean residuals), and a split sends the ranks above
its cut to "yes". A plan lists (column, cut) for the seven gates of a full tree of depth three: the
children of gate k are 2k + 1 and 2k + 2, and column −1 means a leaf.

The last axis of a histogram holds the weight and the weighted residual. A gain is a fall in the
sum of squares, less the `charge` of each column that is split on.
"""

from collections.abc import Iterator

import numpy as np

from _modelkit.numerics.compiled import Arrays, Floats, Ints, lean_kernel, sequential
from curetree.incidence.tree.covariates import N_BINS

MIN_LEAF = 7.0
DEEP_WEIGHT = 100.0  # of a leaf, to look three splits ahead
PAIR_COLUMNS, TRIPLE_COLUMNS = 64, 6  # the most columns searched two and three splits ahead
_NO_PLAN = np.full((7, 2), -1)
_TIE = 1e-9  # gains this close are equal, so that rounding never decides between two splits


def best_plans(
    bins: Ints, n_levels: Ints, weight: Floats, total: float, residual: Floats, charge: Floats
) -> Iterator[tuple[float, Ints, Ints]]:
    """The best gain and plan of each depth that beats the shallower ones, and the bins' order."""
    shape, rows = (len(bins), max(N_BINS, *n_levels.tolist())), (bins, weight, residual, charge)
    order, below, merit = np.empty(shape, np.int64), np.empty(shape), np.empty(len(bins))
    plan, histogram = _NO_PLAN.copy(), np.empty((shape[1], 2))
    best = _best_stump(rows, n_levels, histogram, (order, below, merit, plan))
    if best > -0.5 * charge[plan[0, 0]]:
        yield best, plan, order
    for depth, count, needed in (2, PAIR_COLUMNS, 3 * MIN_LEAF), (3, TRIPLE_COLUMNS, DEEP_WEIGHT):
        if total < needed:
            return
        columns = np.arange(len(bins))
        if len(bins) > count:
            columns = np.sort((-merit).round(8).argsort(kind="stable")[:count])
        layers, size = (1, 8) if depth == 2 else (4, 4)
        plan, sums = _NO_PLAN.copy(), np.empty((layers, len(columns), len(columns), size, size, 2))
        groups = np.zeros((len(columns) + 1, len(weight)), np.int64)
        work = groups, sums, sums.reshape(layers, -1), _NO_PLAN.copy()
        gain = _best_subtree(rows, columns, below, merit, plan, work)
        if gain > max(best, 0.0) + 1e-6 and max(plan[2 ** (depth - 1) - 1 :, 0].tolist()) >= 0:
            best = gain
            yield best, plan, order


@lean_kernel
def _split_gain(left_weight: float, left_sum: float, weight: float, total: float) -> float:
    right_weight = weight - left_weight
    if min(left_weight, right_weight) < MIN_LEAF - _TIE:
        return -np.inf
    return (left_sum * weight - total * left_weight) ** 2 / (left_weight * right_weight * weight)


@sequential
@lean_kernel
def _best_stump(rows: Arrays, n_levels: Ints, histogram: Floats, out: Arrays) -> float:
    """Return the best gain and write its plan, with each column's own best gain in `merit`.

    Also writes each column's bins in `order`, and the share of weight `below` each one's middle.
    """
    bins, weight, residual, charge = rows
    order, below, merit, plan = out
    best, width = -np.inf, len(histogram)
    for j in range(len(bins)):
        for b in range(width):
            histogram[b, 0] = histogram[b, 1] = 0.0
            order[j, b] = b
        whole = total = 0.0
        for i in range(len(weight)):
            histogram[bins[j, i], 0] += weight[i]
            histogram[bins[j, i], 1] += residual[i]
            whole += weight[i]
            total += residual[i]
        for b in range(1, n_levels[j]):
            place, mean = b, histogram[b, 1] / (histogram[b, 0] + 1.0)
            while place > 0:
                before = order[j, place - 1]
                if histogram[before, 1] / (histogram[before, 0] + 1.0) <= mean + _TIE:
                    break
                order[j, place], order[j, place - 1] = before, b
                place -= 1
        left_weight = left_sum = 0.0
        merit[j] = -np.inf
        for cut in range(width):
            b = order[j, cut]
            below[j, b] = (left_weight + 0.5 * histogram[b, 0]) / whole
            left_weight += histogram[b, 0]
            left_sum += histogram[b, 1]
            gain = _split_gain(left_weight, left_sum, whole, total) - charge[j]
            merit[j] = max(merit[j], gain)
            if gain > best + _TIE:
                best, plan[0, 0], plan[0, 1] = gain, j, cut
    return best


@lean_kernel
def _best_pair(
    cumulative: Floats, columns: Ints, charge: Floats, merit: Floats, plan: Ints, root: int
) -> float:
    """The best subtree of depth two at most, written to `plan` from gate `root`.

    `cumulative[j, k, a, b]` sums the rows with column j in groups up to a, and k in groups up to b.
    """
    top = cumulative.shape[2] - 1
    whole, total = cumulative[0, 0, top, top, 0], cumulative[0, 0, top, top, 1]
    best = 0.0
    plan[root, 0] = plan[2 * root + 1, 0] = plan[2 * root + 2, 0] = -1
    for j in range(len(columns)):
        for a in range(top):
            low_weight, low_sum = cumulative[j, j, a, top, 0], cumulative[j, j, a, top, 1]
            gain = _split_gain(low_weight, low_sum, whole, total) - charge[columns[j]]
            if gain == -np.inf:
                continue
            low = high = 0.0
            low_column = high_column = low_cut = high_cut = -1
            for k in range(len(columns)):
                price = charge[columns[k]]
                for b in range(top):
                    weight, part = cumulative[j, k, a, b, 0], cumulative[j, k, a, b, 1]
                    split = _split_gain(weight, part, low_weight, low_sum) - price
                    if split > low + _TIE:
                        low, low_column, low_cut = split, columns[k], b
                    weight = cumulative[j, k, top, b, 0] - weight
                    part = cumulative[j, k, top, b, 1] - part
                    split = _split_gain(weight, part, whole - low_weight, total - low_sum) - price
                    if split > high + _TIE:
                        high, high_column, high_cut = split, columns[k], b
            gain += low + high
            merit[columns[j]] = max(merit[columns[j]], gain)
            if gain > best + _TIE:
                best, plan[root, 0], plan[root, 1] = gain, columns[j], a
                plan[2 * root + 1, 0], plan[2 * root + 1, 1] = low_column, low_cut
                plan[2 * root + 2, 0], plan[2 * root + 2, 1] = high_column, high_cut
    return best


@lean_kernel
def _tabulate(
    groups: Ints, layer: Ints, weight: Floats, residual: Floats, cumulative: Floats
) -> None:
    """Fill zeroed `cumulative[c]` with the sums `_best_pair` takes, for the rows of `layer` c."""
    layers, count, _, size, _, _ = cumulative.shape
    for j in range(count):
        for k in range(j + 1):
            for i in range(len(weight)):
                # Unsigned indices spare the checks for negative ones.
                at, u, v = np.uint64(layer[i]), np.uint64(groups[j, i]), np.uint64(groups[k, i])
                cumulative[at, j, k, u, v, 0] += weight[i]
                cumulative[at, j, k, u, v, 1] += residual[i]
            for c in range(layers):
                for s in range(2):
                    for a in range(size):
                        running = 0.0
                        for b in range(size):
                            running += cumulative[c, j, k, a, b, s]
                            above = cumulative[c, j, k, a - 1, b, s] if a > 0 else 0.0
                            cumulative[c, j, k, a, b, s] = running + above
                            if k < j:
                                cumulative[c, k, j, b, a, s] = running + above


@sequential
@lean_kernel
def _best_subtree(
    rows: Arrays, columns: Ints, below: Floats, merit: Floats, plan: Ints, work: Arrays
) -> float:
    """The best gain and plan on `columns`: of depth two on octiles, or of three on quartiles.

    At depth three the sums have a layer for each quartile of the first split's column.
    """
    bins, weight, residual, charge = rows
    groups, cumulative, flat, trial = work
    layers, count, _, size, _, _ = cumulative.shape
    for j in range(count):
        for i in range(len(weight)):
            share = below[columns[j], bins[columns[j], i]]
            groups[j, i] = min(size * share + _TIE, size - 1.0)  # rounded down
    best = 0.0
    for j in range(1 if layers == 1 else count):
        for c in range(layers):
            for k in range(flat.shape[1]):
                flat[c, k] = 0.0
        _tabulate(groups, groups[count if layers == 1 else j], weight, residual, cumulative)
        for c in range(1, layers):
            for k in range(flat.shape[1]):
                flat[c, k] += flat[c - 1, k]
        if layers == 1:
            best = _best_pair(cumulative[0], columns, charge, merit, plan, 0)
        for cut in range(layers - 1):
            side = cumulative[cut]
            gain = _split_gain(flat[cut, -2], flat[cut, -1], flat[-1, -2], flat[-1, -1])
            gain -= charge[columns[j]]
            if gain == -np.inf:
                continue
            gain += _best_pair(side, columns, charge, merit, trial, 1)
            for k in range(flat.shape[1]):
                flat[cut, k] = flat[-1, k] - flat[cut, k]
            gain += _best_pair(side, columns, charge, merit, trial, 2)
            if gain > best + _TIE:
                best, trial[0, 0], trial[0, 1] = gain, columns[j], cut
                for k in range(7):
                    plan[k, 0], plan[k, 1] = trial[k, 0], trial[k, 1]
    # So far a cut is the last group on its low side. Make it the last rank.
    for k in range(7):
        if plan[k, 0] >= 0:
            ranks = 0
            for b in range(below.shape[1]):
                ranks += np.int64(size * below[plan[k, 0], b] + _TIE) <= plan[k, 1]
            plan[k, 1] = ranks - 1
    return best
