"""Traces and quadratic forms in the inverse covariance of the responses, which is never formed.

The responses have the covariance V = B + Z G Zᵀ, where B has a block for each *unit*: a subject, or
a level of the largest factor. A unit has *inner* effects with columns L, and Z has the *outer* ones
that units share. With K = B⁻¹ and C = [X Z], REML's projection is P = K − K C A Cᵀ K. The
covariance of all effects, inner then outer, is Ω, and a *direction* is a change in it.
docs/repeated-measures.md gives the formulas.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from _modelkit.limits import refuse_over
from _modelkit.numerics.compiled import Floats, Ints

MAX_MOMENTS = 100_000_000
_CELLS_AT_ONCE = 1_000_000
_FEW_COLUMNS = 32
_LARGEST_TENSOR = 10_000_000


class Outer(NamedTuple):
    """A factor whose levels hold several units. In C, each level's effects stand side by side."""

    effects: slice  # of Ω
    columns: slice  # of C

    @property
    def shape(self) -> tuple[int, int]:
        """Its levels, and the effects of each."""
        width = self.effects.stop - self.effects.start
        return (self.columns.stop - self.columns.start) // width, width


class Batch(NamedTuple):
    """Some units. Those of one pattern have the same B and L, and follow each other."""

    columns: Ints  # of C, outside which these units have zeros
    pattern: Ints
    counts: Floats  # of the units in each pattern, for which fewer rows of F may stand
    S: Floats  # LᵀKL of each pattern
    F: Floats  # LᵀKC of each unit

    def summed(self, values: Floats) -> Floats:
        """Over the units of each pattern."""
        return np.add.reduceat(values, np.flatnonzero(np.diff(self.pattern, prepend=-1)))


def outer_columns(
    codes: Ints, owners: Ints, Z: Floats, first_effect: int, n_fixed: int
) -> tuple[list[Outer], sparse.csr_array]:
    """The factors that own these columns of Z, and their part of C."""
    factors, places, first = [], np.zeros(Z.shape, dtype=np.int64), 0
    for k in np.unique(owners):
        own, levels = np.flatnonzero(owners == k), codes[k]
        places[:, own] = first + levels[:, None] * len(own) + np.arange(len(own))
        last = first + int(levels.max() + 1) * len(own)
        effects = slice(first_effect + own[0], first_effect + own[-1] + 1)
        factors.append(Outer(effects, slice(n_fixed + first, n_fixed + last)))
        first = last
    starts = Z.shape[1] * np.arange(len(Z) + 1)
    return factors, sparse.csr_array((Z.ravel(), places.ravel(), starts), (len(Z), first))


def check_size(n_fixed: int, n_outer: int, most: int, n_directions: int, remedy: str) -> None:
    """Refuse dense matrices over more columns of C than memory and time allow."""
    what = "random effects beside those of the subjects, or of the largest factor"
    refuse_over(most, n_outer, what, remedy)
    what = "numbers (variance parameters times the square of the effects that subjects share)"
    refuse_over(MAX_MOMENTS, n_directions * (n_fixed + n_outer) ** 2, what, remedy)


def batches_of(
    units: Ints, touched: sparse.csr_array, width: int, depth: int
) -> Iterator[tuple[Ints, Ints]]:
    """Runs of `units` that touch few outer columns between them, each with those columns.

    A unit takes `depth` numbers for each of those, and for `width` more.
    """
    pending = [(units, touched[units])]
    while pending:
        units, own = pending.pop()
        columns = np.unique(own.indices)
        is_narrow = len(columns) <= max(_FEW_COLUMNS, 3 * own.nnz / len(units))
        fits = len(units) * depth * (width + len(columns)) <= _CELLS_AT_ONCE
        if len(units) == 1 or (is_narrow and fits):
            yield units, columns
        else:
            half = len(units) // 2
            pending += [(units[half:], own[half:]), (units[:half], own[:half])]


class Projection:
    """Of N = CᵀKC, and a root Γ of Ω. It raises LinAlgError where A cannot be computed."""

    def __init__(self, N: Floats, n_fixed: int, outer: Sequence[Outer], gamma: Floats) -> None:
        self.N, self.n_fixed, self.outer, self._gamma = N, n_fixed, outer, gamma
        # With X last, the leading part of the factor is that of V alone.
        H = np.roll(self._loaded(gamma.T, self._loaded(gamma.T, N).T), -n_fixed, axis=(0, 1))
        n_random = len(N) - n_fixed
        H[np.diag_indices(n_random)] += 1.0
        self._factor = np.linalg.cholesky(H)
        logs = 2.0 * np.log(self._factor.diagonal())
        self.logdet, self.fixed_logdet = float(logs[:n_random].sum()), float(logs[n_random:].sum())

    def A(self, with_fixed: bool) -> Floats:
        """Without the fixed effects, P is V⁻¹."""
        return self._both[with_fixed]

    @cached_property
    def _both(self) -> tuple[Floats, Floats]:
        size, p = len(self.N), self.n_fixed
        inverse = linalg.solve_triangular(
            self._factor, np.eye(size), lower=True, check_finite=False
        )
        root = self._loaded(self._gamma, np.roll(inverse.T, p, axis=0))
        random, fixed = root[:, : size - p], root[:, size - p :]
        alone = random @ random.T
        return alone, alone + fixed @ fixed.T

    def times(self, matrix: Floats, values: Floats) -> Floats:
        """Multiply each level's rows of `values` by its factor's part of a matrix like Ω."""
        product = np.zeros(values.shape)
        for own in self.outer:
            by_level = values[own.columns].reshape(*own.shape, values.shape[1])
            moved = matrix[own.effects, own.effects] @ by_level
            product[own.columns] = moved.reshape(product[own.columns].shape)
        return product

    def _loaded(self, root: Floats, values: Floats) -> Floats:
        product = self.times(root, values)
        product[: self.n_fixed] = values[: self.n_fixed]
        return product


class Forms:
    """What the likelihood and the covariance of β need along some directions: k and l below."""

    def __init__(
        self, projection: Projection, batches: Sequence[Batch], directions: Floats, reml: bool
    ) -> None:
        self._projection, self.batches, self.directions = projection, batches, directions
        d, self._N, self._A = batches[0].S.shape[1], projection.N, projection.A(reml)
        is_inner = directions[:, :d, :d].any(axis=(1, 2))
        self._inner, self._outer = np.flatnonzero(is_inner), np.flatnonzero(~is_inner)
        self._D = directions[self._inner, :d, :d]
        # With more directions than effects, it is quicker to work entry by entry of Ω.
        self._by_entry = len(self._D) > d and d**4 <= _LARGEST_TENSOR
        self._M = np.zeros((len(self._D), *self._N.shape))
        self._explained = []  # each pattern's sum of F A Fᵀ
        for batch in batches:
            F, square = batch.F, np.ix_(batch.columns, batch.columns)
            self._M[:, square[0], square[1]] += self._moments(F, F)
            self._explained.append(batch.summed(F @ self._A[square] @ F.transpose(0, 2, 1)))

    def traces(self) -> tuple[Floats, Floats]:
        """The derivative of tr(P V) in each entry of Ω while P is held, and tr(P Vₖ P Vₗ)."""
        N, A, M, times = self._N, self._A, self._M, self._projection.times
        first, d = np.zeros(self.directions.shape[1:]), self._D.shape[1]
        second, inner, outer = np.zeros((len(self.directions),) * 2), self._inner, self._outer
        within = _traced(A @ M)
        for batch, explained in zip(self.batches, self._explained, strict=True):
            total = batch.counts[:, None, None] * batch.S
            first[:d, :d] += (total - explained).sum(axis=0)
            within += self._paired(batch.S, total - 2.0 * explained)
        second[np.ix_(inner, inner)] = within
        if self._projection.outer:
            left = np.eye(len(N)) - A @ N
            seen = N @ left
            for own in self._projection.outer:
                blocks = seen[own.columns, own.columns].reshape(2 * own.shape)
                first[own.effects, own.effects] = np.einsum("iaib->ab", blocks)
            for k in outer:
                mixed = np.tensordot(M, left @ times(self.directions[k], left.T), 2)
                second[inner, k] = second[k, inner] = mixed
            moved = np.array([times(self.directions[k], seen) for k in outer])
            second[np.ix_(outer, outer)] = _traced(moved)
        return first, 0.5 * (second + second.T)

    def squares(self, u: Sequence[Floats], s: Floats, A: Floats) -> tuple[Floats, Floats, Floats]:
        """For a vector v, given Lᵀv of each unit, Cᵀv, and the A of some P.

        The derivative of vᵀVv in each entry of Ω, vᵀVₖ P Vₗ v, and CᵀP Vₖ v.
        """
        first, d = np.zeros(self.directions.shape[1:]), self._D.shape[1]
        second, h = np.zeros((len(self.directions),) * 2), np.zeros((len(self._D), len(s), 1))
        for batch, own in zip(self.batches, u, strict=True):
            first[:d, :d] += own.T @ own
            products = batch.summed(own[:, :, None] * own[:, None, :])
            second[np.ix_(self._inner, self._inner)] += self._paired(batch.S, products)
            h[:, batch.columns] += self._moments(batch.F, own[:, :, None])
        for factor in self._projection.outer:
            levels = s[factor.columns].reshape(factor.shape)
            first[factor.effects, factor.effects] = levels.T @ levels
        h, e, t = (part[:, :, 0] for part in self._images(h, s[:, None]))
        second += h @ e.T + e @ t.T - t @ A @ t.T
        return first, 0.5 * (second + second.T), t - t @ A @ self._N

    def fixed_covariance(self) -> tuple[Floats, Floats]:
        """Φ = (XᵀV⁻¹X)⁻¹, and its slope along each direction."""
        a = self._projection.A(True)[:, : self._projection.n_fixed]
        return a[: a.shape[1]], a.T @ self._images(self._M @ a, self._N @ a)[2]

    def fixed_spread(self, W: Floats) -> Floats:
        """What errors of covariance W along the directions add to the variance of β."""
        A, D = self._projection.A(True), self._D
        a, d = A[:, : self._projection.n_fixed], D.shape[1]
        h, e, t = self._images(self._M @ a, self._N @ a)
        pairs = (h, e), (e, t), (t, -A @ t)
        total = sum(np.tensordot(x, np.tensordot(W, y, 1), ([0, 1], [0, 1])) for x, y in pairs)
        mixed = np.tensordot(W[np.ix_(self._inner, self._inner)], D, 1)
        tensor = np.einsum("kab,kcd->bcad", D, mixed, optimize=True) if self._by_entry else None
        for batch in self.batches:
            if tensor is None:
                middle = sum(one @ batch.S @ other for one, other in zip(D, mixed, strict=True))
            else:
                middle = np.tensordot(batch.S, tensor, 2)
            u = batch.F @ a[batch.columns]
            weighted = np.reshape(middle, (-1, d, d))[batch.pattern] @ u
            total += np.tensordot(u, weighted, ([0, 1], [0, 1]))
        # Rounding must not turn a variance negative, as it can where a fit failed.
        values, vectors = np.linalg.eigh(0.5 * (total + np.transpose(total)))
        return (vectors * values.clip(min=0.0)) @ vectors.T

    def over_all(self, a: Floats, outer: Floats) -> Floats:
        """Directions by rows: the change in the variance of a weighted sum of the effects.

        A row's weights are F a on each unit's effects, and `outer` on the others.
        """
        changes, times = np.zeros((len(self.directions), len(a))), self._projection.times
        for k, M in zip(self._inner, self._M, strict=True):
            changes[k] = ((a @ M) * a).sum(axis=1)
        for k in self._outer:
            changes[k] = (times(self.directions[k], outer.T) * outer.T).sum(axis=0)
        return changes

    def _images(self, inner: Floats, s: Floats) -> tuple[Floats, Floats, Floats]:
        """CᵀK Vₖ v = t, which is h along an inner direction, and N e along an outer one."""
        h, e = np.zeros((2, len(self.directions), *s.shape))
        h[self._inner], t = inner, h
        if self._projection.outer:
            e[self._outer] = [self._projection.times(self.directions[k], s) for k in self._outer]
            t = h + self._N @ e
        return h, e, t

    def _moments(self, left: Floats, right: Floats) -> Floats:
        """The sum over units of leftᵀ Dₖ right."""
        (n, d, rows), columns = left.shape, right.shape[2]
        if self._by_entry and d * d * rows * columns <= _LARGEST_TENSOR:
            cross = left.reshape(n, d * rows).T @ right.reshape(n, d * columns)
            return np.tensordot(self._D, cross.reshape(d, rows, d, columns), ([1, 2], [0, 2]))
        flat = left.reshape(n * d, rows).T
        each = [flat @ (D @ right).reshape(n * d, columns) for D in self._D]
        return np.reshape(each, (len(each), rows, columns))

    def _paired(self, S: Floats, E: Floats) -> Floats:
        """The sum over patterns of tr(Dₖ S Dₗ E)."""
        D, d = self._D, self._D.shape[1]
        if self._by_entry:
            tensor = np.tensordot(E, S, (0, 0)).transpose(0, 2, 1, 3).reshape(d * d, d * d)
            return D.reshape(-1, d * d) @ tensor @ D.reshape(-1, d * d).T
        return np.transpose([np.tensordot(D, (S @ own @ E).sum(axis=0), 2) for own in D])


def _traced(stack: Floats) -> Floats:
    """The trace of the product of each pair of these matrices."""
    return np.tensordot(stack, stack, ([1, 2], [2, 1]))
