"""H = I + UᵀWU on a sparse pattern: its Cholesky factor, solves, and entries of its inverse.

U is rows by columns of Z, and its row i lies at the unknowns `index[i]`.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from _modelkit.mixed.sparse.data import Levels
from _modelkit.mixed.sparse.pattern import Pattern, Places, find_pattern, number_effects
from _modelkit.numerics.compiled import Floats, Ints, lean_kernel
from _modelkit.numerics.lapack import Sizes, blank_sizes, factor_square, invert_square
from _modelkit.numerics.vectors import add_scaled, clear, dot, set_scaled

# From this share of the dense rows, and this number of them, BLAS is quicker in spite of the zeros.
_FULL, _WIDE = 0.3, 16


class Precision(NamedTuple):
    """The conditional precision H of the standardised effects."""

    pattern: Pattern
    factor: Floats
    inverse: Floats  # on the pattern alone
    sizes: Sizes
    # Where the sparse columns fill much of the dense rows, a copy of that part of the factor for
    # BLAS, and its product with the dense part of the inverse. Otherwise these have no rows.
    panel: Floats
    product: Floats


def precision(pattern: Pattern, inverse: bool = True) -> Precision:
    """Allocate for `factorize`, and by default for `invert`."""
    starts, rows, n_sparse, _, _ = pattern
    length, width = starts[-1], len(starts) - 1 - n_sparse
    is_full = width >= _WIDE and np.count_nonzero(rows >= n_sparse) > _FULL * n_sparse * width
    panels = (np.zeros((n_sparse * is_full * wanted, width)) for wanted in (True, inverse))
    return Precision(pattern, np.zeros(length), np.zeros(length * inverse), blank_sizes(), *panels)


def precision_of(levels: Levels) -> Precision:
    """On the pattern of the fitted rows."""
    numbering = number_effects(levels)
    return precision(find_pattern(numbering, numbering.unknowns(levels.codes)))


def as_matrix(U: Floats, index: Places | Ints, size: int) -> sparse.csr_array:
    """U as rows by unknowns."""
    starts = U.shape[1] * np.arange(len(U) + 1)
    return sparse.csr_array((U.ravel(), index.ravel(), starts), shape=(len(U), size))


@lean_kernel
def factorize(H: Precision, U: Floats, w: Floats) -> bool:
    """Form H and factor it. False if it is not positive definite."""
    starts, rows, n_sparse, _, slots = H.pattern
    values, width = H.factor, len(starts) - 1 - n_sparse
    clear(values, len(values))
    for j in range(len(starts) - 1):
        values[starts[j]] = 1.0
    for i in range(len(U)):
        pair = 0
        for c in range(U.shape[1]):
            weighted = w[i] * U[i, c]
            for d in range(c + 1):
                values[slots[i, pair]] += weighted * U[i, d]
                pair += 1
    if not _eliminate(starts, rows, n_sparse, values, H.panel):
        return False
    return width == 0 or factor_square(values[len(rows) :], H.panel, H.sizes)


@lean_kernel
def solve(H: Precision, vector: Floats) -> None:
    """Overwrite a vector with H⁻¹ times it."""
    starts, rows, n_sparse = H.pattern.starts, H.pattern.rows, H.pattern.n_sparse
    values, size, panel, tail = H.factor, len(starts) - 1, H.panel, vector[n_sparse:]
    for j in range(n_sparse):
        solved = vector[j] = vector[j] / values[starts[j]]
        for a in range(starts[j] + 1, starts[j + 1]):
            if len(panel) and rows[a] >= n_sparse:
                add_scaled(tail, -solved, panel[j], len(tail))
                break
            vector[rows[a]] -= values[a] * solved
    for j in range(n_sparse, size):
        vector[j] /= values[starts[j]]
        add_scaled(vector[j + 1 :], -vector[j], values[starts[j] + 1 :], size - j - 1)
    for j in range(size - 1, n_sparse - 1, -1):
        known = dot(vector[j + 1 :], values[starts[j] + 1 :], size - j - 1)
        vector[j] = (vector[j] - known) / values[starts[j]]
    for j in range(n_sparse - 1, -1, -1):
        rest = vector[j]
        for a in range(starts[j] + 1, starts[j + 1]):
            if len(panel) and rows[a] >= n_sparse:
                rest -= dot(tail, panel[j], len(tail))
                break
            rest -= values[a] * vector[rows[a]]
        vector[j] = rest / values[starts[j]]


@lean_kernel
def invert(H: Precision, U: Floats, V: Floats) -> None:
    """Fill in `H.inverse`, and set V to U H⁻¹ at the entries where U is not zero."""
    starts, rows, n_sparse, _, slots = H.pattern
    inverse, width = H.inverse, len(starts) - 1 - n_sparse
    if width:
        set_scaled(inverse[len(rows) :], 1.0, H.factor[len(rows) :], width * width)
        invert_square(inverse[len(rows) :], H.panel, H.product, H.sizes)
    _invert_sparse(starts, rows, n_sparse, H.factor, inverse, H.product)
    for i in range(len(U)):
        pair = 0
        for c in range(U.shape[1]):
            total = 0.0
            for d in range(c):
                entry = inverse[slots[i, pair + d]]
                total += entry * U[i, d]
                V[i, d] += entry * U[i, c]
            V[i, c] = total + inverse[slots[i, pair + c]] * U[i, c]
            pair += c + 1


@lean_kernel
def scatter(U: Floats, index: Places, by_row: Floats, out: Floats) -> None:
    """Set `out` to Uᵀ times a vector."""
    clear(out, len(out))
    for i in range(len(U)):
        value = by_row[i]
        for c in range(U.shape[1]):
            out[index[i, c]] += U[i, c] * value


@lean_kernel
def gather(U: Floats, index: Places, effects: Floats, out: Floats) -> None:
    """Set `out` to U times a vector."""
    clear(out, len(U))
    for c in range(U.shape[1]):
        for i in range(len(U)):
            out[i] += U[i, c] * effects[index[i, c]]


@lean_kernel
def _eliminate(starts: Places, rows: Places, n_sparse: int, values: Floats, panel: Floats) -> bool:
    """Factor the sparse columns in place. Their update of the dense ones may be left to `panel`."""
    for j in range(n_sparse):
        first, end = starts[j], starts[j + 1]
        if not 0.0 < values[first] < math.inf:
            return False
        scale = 1.0 / math.sqrt(values[first])
        for a in range(first, end):
            values[a] *= scale
        for a in range(first + 1, end):
            r, below, column = rows[a], rows[a:end], values[a:end]
            entry = column[0]
            if r < n_sparse:
                slot = np.int64(starts[r])
                for b in range(len(below)):
                    while rows[slot] < below[b]:
                        slot += 1
                    values[slot] -= entry * column[b]
            elif len(panel):
                panel[j, r - n_sparse] = entry
            else:
                target = values[starts[r] - r :]
                for b in range(len(below)):
                    target[below[b]] -= entry * column[b]
    return True


@lean_kernel
def _invert_sparse(
    starts: Places, rows: Places, n_sparse: int, values: Floats, inverse: Floats, product: Floats
) -> None:
    """Takahashi's recurrence, which extends the inverse of the dense part column by column."""
    for j in range(n_sparse - 1, -1, -1):
        first, end = starts[j], starts[j + 1]
        for a in range(first, end):
            inverse[a] = 0.0
        diagonal = 1.0
        for a in range(first + 1, end):
            r, entry = rows[a], values[a]
            below, column, sums = rows[a + 1 : end], values[a + 1 : end], inverse[a + 1 : end]
            total = inverse[a] + inverse[starts[r]] * entry
            if r < n_sparse:
                slot = np.int64(starts[r])
                for b in range(len(below)):
                    while rows[slot] < below[b]:
                        slot += 1
                    total += inverse[slot] * column[b]
                    sums[b] += inverse[slot] * entry
            elif len(product):
                total = inverse[a] + product[j, r - n_sparse]
            else:
                source = inverse[starts[r] - r :]
                for b in range(len(below)):
                    total += source[below[b]] * column[b]
                    sums[b] += source[below[b]] * entry
            diagonal += total * entry
            inverse[a] = -total / values[first]
        inverse[first] = diagonal / values[first] ** 2
