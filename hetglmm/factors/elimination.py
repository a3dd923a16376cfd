"""H = I + UᵀWU on a sparse pattern: its Cholesky factor, solves, and entries of its inverse."""

import math

import numpy as np
from scipy.linalg import lapack

from _modelkit.compiled import Floats, floats
from hetglmm.engine.vectors import lean_kernel
from hetglmm.factors.pattern import Pattern, Places


class Precision:
    """The conditional precision H of the standardised effects. U is rows by columns of Z."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.size = len(pattern.starts) - 1
        self.is_factored = False
        self._diagonal = pattern.starts[:-1]
        self._sparse = pattern.starts, pattern.rows, pattern.n_sparse
        self._values, self._inverse = np.zeros((2, pattern.starts[-1]))
        width, first = self.size - pattern.n_sparse, len(pattern.rows)
        self._dense, self._dense_inverse = (
            values[first : first + width**2].reshape(width, width).T
            for values in (self._values, self._inverse)
        )

    def factor(self, U: Floats, w: Floats) -> bool:
        """Form H and factor it. False if it is not positive definite."""
        self._values.fill(0.0)
        self._values[self._diagonal] = 1.0
        _assemble(U, w, self.pattern.slots, self._values)
        self.is_factored = _eliminate(*self._sparse, self._values)
        if self.is_factored and self._dense.size:
            self.is_factored = lapack.dpotrf(self._dense, 1, 0, 1)[1] == 0
        return self.is_factored

    def log_det(self) -> float:
        return 2.0 * float(np.log(self._values[self._diagonal]).sum())

    def solve(self, right: Floats) -> Floats:
        """H⁻¹ times a vector, or times each row of a matrix."""
        solved = right.copy()
        stack, n_sparse = np.atleast_2d(solved), self.pattern.n_sparse
        _solve_down(*self._sparse, self._values, stack)
        if self._dense.size and len(stack):
            stack[:, n_sparse:] = lapack.dpotrs(self._dense, stack[:, n_sparse:].T, 1)[0].T
        _solve_up(*self._sparse, self._values, stack)
        return solved

    def inverse(self) -> Floats:
        """The entries of H⁻¹ on the pattern. The next call overwrites them."""
        if self._dense.size:
            self._dense_inverse[:] = self._dense
            lapack.dpotri(self._dense_inverse, 1, 1)
        _invert_sparse(*self._sparse, self._values, self._inverse)
        return self._inverse

    def times_inverse(self, U: Floats) -> Floats:
        """U H⁻¹, at the entries where U is not zero."""
        V = np.zeros_like(U)
        _multiply_rows(U, self.pattern.slots, self.inverse(), V)
        return V

    def scatter(self, U: Floats, by_row: Floats) -> Floats:
        """Uᵀ times a vector, or times each row of a matrix."""
        out = np.zeros((*by_row.shape[:-1], self.size))
        _scatter(U, self.pattern.unknowns, floats(np.atleast_2d(by_row)), np.atleast_2d(out))
        return out

    def gather(self, U: Floats, effects: Floats) -> Floats:
        """U times a vector, or times each row of a matrix."""
        return gather(U, self.pattern.unknowns, effects)


def gather(U: Floats, index: Places, effects: Floats) -> Floats:
    """U times a vector or each row of a matrix, where row i of U lies at `index[i]`."""
    out = np.zeros((*effects.shape[:-1], len(U)))
    _gather(U, index, np.atleast_2d(effects), np.atleast_2d(out))
    return out


@lean_kernel
def _scatter(U: Floats, index: Places, by_row: Floats, out: Floats) -> None:
    for k in range(len(out)):
        for i in range(len(U)):
            for c in range(U.shape[1]):
                out[k, index[i, c]] += U[i, c] * by_row[k, i]


@lean_kernel
def _gather(U: Floats, index: Places, effects: Floats, out: Floats) -> None:
    for k in range(len(out)):
        for c in range(U.shape[1]):
            for i in range(len(U)):
                out[k, i] += U[i, c] * effects[k, index[i, c]]


@lean_kernel
def _assemble(U: Floats, w: Floats, slots: Places, values: Floats) -> None:
    for i in range(len(U)):
        pair = 0
        for c in range(U.shape[1]):
            weighted = w[i] * U[i, c]
            for d in range(c + 1):
                values[slots[i, pair]] += weighted * U[i, d]
                pair += 1


@lean_kernel
def _multiply_rows(U: Floats, slots: Places, inverse: Floats, V: Floats) -> None:
    for i in range(len(U)):
        pair = 0
        for c in range(U.shape[1]):
            for d in range(c + 1):
                entry = inverse[slots[i, pair]]
                pair += 1
                V[i, c] += entry * U[i, d]
                if d < c:
                    V[i, d] += entry * U[i, c]


@lean_kernel
def _eliminate(starts: Places, rows: Places, n_sparse: int, values: Floats) -> bool:
    """Factor the sparse columns in place, and leave their Schur complement in the dense ones."""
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
            else:
                target = values[starts[r] - r :]
                for b in range(len(below)):
                    target[below[b]] -= entry * column[b]
    return True


@lean_kernel
def _invert_sparse(
    starts: Places, rows: Places, n_sparse: int, values: Floats, inverse: Floats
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
            else:
                source = inverse[starts[r] - r :]
                for b in range(len(below)):
                    total += source[below[b]] * column[b]
                    sums[b] += source[below[b]] * entry
            diagonal += total * entry
            inverse[a] = -total / values[first]
        inverse[first] = diagonal / values[first] ** 2


@lean_kernel
def _solve_down(starts: Places, rows: Places, n_sparse: int, values: Floats, stack: Floats) -> None:
    for k in range(len(stack)):
        for j in range(n_sparse):
            solved = stack[k, j] / values[starts[j]]
            stack[k, j] = solved
            for a in range(starts[j] + 1, starts[j + 1]):
                stack[k, rows[a]] -= values[a] * solved


@lean_kernel
def _solve_up(starts: Places, rows: Places, n_sparse: int, values: Floats, stack: Floats) -> None:
    for k in range(len(stack)):
        for j in range(n_sparse - 1, -1, -1):
            rest = stack[k, j]
            for a in range(starts[j] + 1, starts[j + 1]):
                rest -= values[a] * stack[k, rows[a]]
            stack[k, j] = rest / values[starts[j]]
