"""The best hard subtrees of depth one, two and three, by weighted squared error on histograms.

A pure interaction shows nothing to a single split, so the search looks ahead. Columns are first
put in order (a categorical one by its levels' mean residuals), and a split sends the ranks above
its cut to "yes". A plan lists (column, cut) for the seven gates of a full tree of depth three: the
children of gate k are 2k + 1 and 2k + 2, and column −1 means a leaf.

The last axis of a histogram holds the weight and the weighted residual. A gain is a fall in the
sum of squares, less the `charge` of each column that is split on.
"""

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints, kernel

MIN_LEAF = 7.0
_TIE = 1e-9  # gains this close are equal, so that rounding never decides between two splits


@kernel
def _split_gain(left_weight: float, left_sum: float, weight: float, total: float) -> float:
    right_weight = weight - left_weight
    if min(left_weight, right_weight) < MIN_LEAF - _TIE:
        return -np.inf
    return (left_sum * weight - total * left_weight) ** 2 / (left_weight * right_weight * weight)


@kernel
def best_stump(
    bins: Ints,
    n_levels: Ints,
    weight: Floats,
    residual: Floats,
    charge: Floats,
    order: Ints,
    below: Floats,
    merit: Floats,
    plan: Ints,
) -> float:
    """Return the best gain and write its plan, with each column's own best gain in `merit`.

    Also writes each column's bins in `order`, and the share of weight `below` each one's middle.
    """
    width = order.shape[1]
    histogram = np.empty((width, 2))
    best = -np.inf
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


@kernel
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


@kernel
def _tabulate(
    groups: Ints, layer: Ints, weight: Floats, residual: Floats, cumulative: Floats
) -> None:
    """Fill zeroed `cumulative[c]` with the sums `_best_pair` takes, for rows of `layer` up to c."""
    layers, count, _, size = cumulative.shape[:4]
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
            for c in range(layers):
                for a in range(size):
                    for b in range(size):
                        for s in range(2):
                            if c > 0:
                                cumulative[c, j, k, a, b, s] += cumulative[c - 1, j, k, a, b, s]
                            if k < j:
                                cumulative[c, k, j, b, a, s] = cumulative[c, j, k, a, b, s]


@kernel
def best_subtree(
    bins: Ints,
    columns: Ints,
    weight: Floats,
    residual: Floats,
    charge: Floats,
    below: Floats,
    merit: Floats,
    plan: Ints,
    depth: int,
) -> float:
    """The best gain and plan on `columns`: of depth two on octiles, or of three on quartiles."""
    count, size = len(columns), 8 if depth == 2 else 4
    groups = np.zeros((count + 1, len(weight)), np.int64)
    for j in range(count):
        for i in range(len(weight)):
            groups[j, i] = min(int(size * below[columns[j], bins[columns[j], i]] + _TIE), size - 1)
    best, root = 0.0, int(np.int64(0))  # not a literal, which would compile a second `_best_pair`
    if depth == 2:
        cumulative = np.zeros((1, count, count, size, size, 2))
        _tabulate(groups, groups[count], weight, residual, cumulative)
        best = _best_pair(cumulative[0], columns, charge, merit, plan, root)
    trial = np.empty((7, 2), np.int64)
    for j in range(count if depth == 3 else 0):
        cumulative = np.zeros((size, count, count, size, size, 2))
        _tabulate(groups, groups[j], weight, residual, cumulative)
        whole = cumulative[-1]
        for cut in range(size - 1):
            side = cumulative[cut]
            gain = -charge[columns[j]] + _split_gain(
                side[0, 0, -1, -1, 0], side[0, 0, -1, -1, 1],
                whole[0, 0, -1, -1, 0], whole[0, 0, -1, -1, 1],
            )  # fmt: skip
            if gain == -np.inf:
                continue
            gain += _best_pair(side, columns, charge, merit, trial, root + 1)
            flat, flat_whole = side.reshape(-1), whole.reshape(-1)
            for k in range(len(flat)):
                flat[k] = flat_whole[k] - flat[k]
            gain += _best_pair(side, columns, charge, merit, trial, root + 2)
            if gain > best + _TIE:
                best, trial[0, 0], trial[0, 1] = gain, columns[j], cut
                for k in range(7):
                    plan[k, 0], plan[k, 1] = trial[k, 0], trial[k, 1]
    # So far a cut is the last group on its low side. Make it the last rank.
    for k in range(7):
        if plan[k, 0] >= 0:
            ranks = 0
            for share in below[plan[k, 0]]:
                ranks += int(size * share + _TIE) <= plan[k, 1]
            plan[k, 1] = ranks - 1
    return best
