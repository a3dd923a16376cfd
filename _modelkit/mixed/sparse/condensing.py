"""Fewer rows with the same likelihood."""

import math

import numpy as np

from _modelkit.mixed.data import GroupedData
from _modelkit.mixed.sparse.data import MixedData
from _modelkit.numerics.compiled import Bools, Floats, Ints, floats, lean_kernel
from _modelkit.numerics.linalg import triangle
from _modelkit.numerics.vectors import add_scaled, clear, dot

# The work repays itself if it can remove this many rows, and half of all.
_WORTHWHILE = 200
# The share of its length that a column keeps when earlier ones span it.
_ROUNDING = 1e-13
# Longer groups are seldom alike.
_SHORT = 20


def distinct_groups(rows: GroupedData) -> tuple[GroupedData, Ints | slice]:
    """One copy of each group that has the same rows as others, and which copy each group is.

    Panels of discrete responses and predictors have far fewer patterns than subjects.
    """
    n, firsts, sizes = len(rows.y), rows.starts[:-1], np.diff(rows.starts)
    if rows.family.extras or not _WORTHWHILE <= n <= _SHORT * len(sizes) or not sizes.all():
        return rows, slice(None)
    columns = np.concatenate([[rows.y, rows.weights, rows.offset], rows.Xt, rows.Zt])
    places = np.arange(n) - firsts.repeat(sizes)
    # Any irregular weights serve, since the groups that they match are compared in full.
    by_row = np.sin(np.arange(1.0, len(columns) + 1.0)) @ columns / (places + math.pi)
    _, kept, copies, repeats = np.unique(
        np.add.reduceat(by_row, firsts), return_index=True, return_inverse=True, return_counts=True
    )
    twins = kept[copies]
    if 2 * len(kept) > len(sizes) or (sizes[twins] != sizes).any():
        return rows, slice(None)
    if (columns.take(firsts[twins].repeat(sizes) + places, axis=1) != columns).any():
        return rows, slice(None)
    starts = np.concatenate([[0], sizes[kept].cumsum()])
    shifts = (firsts[kept] - starts[:-1]).repeat(sizes[kept])
    fewer = rows.take(np.arange(starts[-1]) + shifts, starts)
    return fewer._replace(repeats=repeats.astype(float)), copies


def distinct_rows(rows: GroupedData, codes: np.ndarray) -> tuple[GroupedData, Ints]:
    """One row for all that have the same η whatever the parameters, and which rows those are.

    A binomial log density is linear in the response, so its outcomes are pooled too.
    """
    pools = rows.family.is_binomial and not rows.family.extras
    others = [rows.offset, rows.y * (not pools)]
    columns = np.concatenate([codes, rows.Zt, rows.Xt, rows.Wt, rows.sides.T, others])
    _, kept, copies = np.unique(columns, axis=1, return_index=True, return_inverse=True)
    fewer, weights = rows.take(kept, np.array([0, len(kept)])), np.bincount(copies, rows.weights)
    if pools:
        fewer = fewer._replace(y=(np.bincount(copies, rows.weights * rows.y) / weights).clip(max=1))
    return fewer._replace(weights=floats(weights)), kept


def condensed(data: MixedData) -> MixedData:
    """For a linear model, rows with the same weighted cross-products whatever the effects.

    Rows that share all their levels are rotated so that as few as possible involve Z. What is
    left of all such cells is reduced to one triangle.
    """
    rows, codes = data.rows, data.levels.codes
    if not rows.family.is_linear or len(rows.y) < _WORTHWHILE:
        return data
    n, q = len(rows.y), len(rows.Zt)
    changes = np.flatnonzero((codes[:, 1:] != codes[:, :-1]).any(axis=0)) + 1
    if n - len(changes) < max(_WORTHWHILE, n / 2):
        return data
    columns = np.concatenate([rows.Zt, rows.Xt, [rows.y - rows.offset]])
    columns *= np.sqrt(rows.weights)
    involved = np.zeros(n, dtype=bool)
    _rotate_cells(columns, q, np.concatenate([[0], changes, [n]]), involved)
    kept = np.flatnonzero(involved)
    leading = columns.take(kept, axis=1)
    columns[q:, kept] = 0.0
    rest = triangle(columns[q:].T).T
    size = len(kept) + rest.shape[1]
    short = np.zeros((len(columns), size))
    short[:, : len(kept)], short[q:, len(kept) :] = leading, rest
    # The weights keep their sum, so that weighted means of squares stay as they were.
    weight = rows.weights.sum() / size
    short /= math.sqrt(weight)
    origins = np.concatenate([kept, np.full(rest.shape[1], n - 1)])
    fewer = rows._replace(
        y=short[-1],
        weights=np.full(size, weight),
        offset=np.zeros(size),
        Xt=short[q:-1],
        Zt=short[:q],
        Wt=np.zeros((0, size)),
        sides=np.zeros((size, 0)),
        starts=np.searchsorted(origins, rows.starts),
    )
    return MixedData(fewer, data.levels.take(origins), data.blocks)


@lean_kernel
def _rotate_cells(columns: Floats, q: int, bounds: Ints, involved: Bools) -> None:
    """Make the first `q` columns triangular within each cell, by Householder's reflections."""
    for cell in range(len(bounds) - 1):
        first, end = bounds[cell], bounds[cell + 1]
        top = first
        for c in range(q):
            pivot, n = columns[c][top:], end - top
            square, whole = dot(pivot, pivot, n), columns[c][first:]
            if square > _ROUNDING * _ROUNDING * dot(whole, whole, end - first):
                length = math.copysign(math.sqrt(square), pivot[0])
                pivot[0] += length
                for d in range(c + 1, len(columns)):
                    other = columns[d][top:]
                    add_scaled(other, -dot(pivot, other, n) / (length * pivot[0]), pivot, n)
                clear(pivot, n)
                pivot[0], involved[top] = -length, True
                top += 1
            else:
                clear(pivot, n)
