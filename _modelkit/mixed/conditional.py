"""What remains unknown about the random effects, given the data and the parameters.

docs/glmm-method.md gives the formulas, in the symbols used here.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from _modelkit.mixed.covariance import block_layout, gamma_entries, unpack_gamma
from _modelkit.mixed.likelihood import Likelihood
from _modelkit.mixed.sparse.condensing import condensed
from _modelkit.mixed.sparse.data import MixedData
from _modelkit.mixed.sparse.elimination import (
    Precision,
    as_matrix,
    factorize,
    invert,
    precision,
    solve,
)
from _modelkit.mixed.sparse.pattern import find_pattern, number_effects
from _modelkit.mixed.terms import row_terms, side_terms
from _modelkit.numerics.compiled import Floats, Ints, floats, ints
from _modelkit.numerics.interrupts import interruptibly

# The solves for so many rows cost about as much as to factor H and invert it on its pattern.
_ROWS_PER_INVERSE = 10


class Conditional:
    """The normal approximation to the effects at their modes, which a linear model makes exact.

    `effects` are those modes, as in an estimate, and save the search for them.
    """

    def __init__(self, data: MixedData, params: Floats, effects: Floats | None = None) -> None:
        self._rows, self._levels, blocks = data = condensed(data)
        rows, self._numbering = data.rows, number_effects(data.levels)
        self._params, self._layout = params, block_layout(len(rows.Xt), blocks)
        self._gamma, self._tables = unpack_gamma(self._layout, params), self._numbering.tables()
        self._index = self._numbering.unknowns(data.levels.codes)
        if rows.family.is_linear:
            self._eta = rows.offset  # No curvature depends on it.
        elif effects is None:
            point = Likelihood(data).point
            is_finite = np.isfinite(point(rows.family.from_reported(params).params))
            self._eta = np.where(is_finite, point.state.eta, np.nan)
        else:
            at = data.levels.codes[data.levels.owners].T + self._numbering.firsts
            random = np.einsum("ij,ji->i", np.take_along_axis(effects, at, axis=0), rows.Zt)
            self._eta = rows.offset + params[: len(rows.Xt)] @ rows.Xt + random
        self._terms = self._terms_at(params)
        self._w, self.n_fixed = self._terms[1], len(rows.Xt)

    def covariances(self) -> list[Floats]:
        """For each factor, the covariance of each level's effects: levels by columns by columns."""
        places, owners = self._numbering.places, self._levels.owners
        H = self._extended(_fill_gaps(places))
        _inverted(H, np.vstack([self._rows.Zt.T @ self._gamma, np.zeros(places.shape)]), self._w)
        inverse, pairs = np.zeros((*places.shape, len(owners))), H.pattern.slots[len(self._w) :]
        lower, upper = np.tril_indices(len(owners))
        inverse[:, lower, upper] = inverse[:, upper, lower] = H.inverse[pairs]
        loadings = (self._gamma[owners == f] for f in range(len(self._levels.counts)))
        return [
            own @ inverse[span] @ own.T
            for own, span in zip(loadings, self._levels.spans, strict=True)
        ]

    def fixed_information(self, basis: Floats) -> tuple[Floats, Floats]:
        """A linear model's, for the columns X `basis`. With its slope in each later parameter."""
        modes, residuals = (part @ basis for part in self._regression)
        weighted = self._w[:, None] * residuals
        scores, within = self._Z.T @ weighted, residuals.T @ weighted
        slopes = np.zeros((len(self._params) - len(basis), *within.shape))
        slopes[:-1], slopes[-1] = self._paired(scores, modes), within / self._params[-1]
        return within + modes.T @ modes, -(slopes + slopes.transpose(0, 2, 1))

    def missing_information(self, among: slice) -> Floats:
        """What not knowing the effects takes from XᵀWX: some of its rows."""
        Xt = self._rows.Xt
        return (Xt[among] * self._w) @ (Xt.T - self._regression[1])

    def of_rows(self, codes: Ints, Z: Floats, moves: Floats) -> Iterator[tuple[Floats, Floats]]:
        """The variance of each row's zᵀb, and how its mode moves with β: rows by fixed columns.

        A family's coefficients, such as thresholds, move it too, and follow those columns.
        First at the parameters, then after each of some small `moves` of them that leave β alone.
        `codes` are factors by rows, where -1 is a new level.
        """
        is_known = ints(codes)[self._levels.owners].T >= 0
        index = _fill_gaps(np.where(is_known, self._numbering.unknowns(codes.clip(min=0)), -1))
        changes = np.zeros((1 + len(moves), len(self._w)))
        for move, change in zip(moves, changes[1:], strict=True):
            change[:] = self._curvature_change(move)
        moves = np.vstack([np.zeros(len(self._params)), moves])
        by = self._by_solves if len(Z) <= _ROWS_PER_INVERSE * len(moves) else self._by_inverses
        known, new = Z * is_known, Z * ~is_known
        for move, (variances, slopes) in zip(moves, by(index, known, moves, changes), strict=True):
            unknown = new @ unpack_gamma(self._layout, self._params + move)
            yield variances + (unknown**2).sum(axis=1), slopes

    def _by_solves(
        self, index: Ints, Z: Floats, moves: Floats, changes: Floats
    ) -> Iterator[tuple[Floats, Floats]]:
        """To first order in the moves, from one solve for each row."""
        modes, residuals = self._regression
        scores = self._Z.T @ (self._w[:, None] * residuals)
        entries, variances = moves[:, gamma_entries(self._layout)], np.zeros((len(moves), len(Z)))
        slopes = np.zeros((*variances.shape, modes.shape[1]))
        for i, (at, own) in enumerate(zip(index, Z, strict=True)):
            z = floats(np.bincount(at, own, len(modes)))[:, None]
            u = self._mixed(self._gamma.T, z)
            y = self._solve(u)
            t = self._U @ y[:, 0]
            rest = z - (self._Z.T @ (self._w * t))[:, None]
            variances[:, i] = np.vdot(u, y) + 2.0 * entries @ self._paired(rest, y)[:, 0, 0]
            variances[:, i] -= changes @ (t * t)
            direct = self._paired(rest, modes)[:, 0] + self._paired(scores, y)[:, :, 0]
            slopes[:, i] = -(u.T @ modes + entries @ direct + (changes * t) @ residuals)
        return zip(variances, slopes, strict=True)

    def _by_inverses(
        self, index: Ints, Z: Floats, moves: Floats, changes: Floats
    ) -> Iterator[tuple[Floats, Floats]]:
        """From H⁻¹ after each move, at the pairs of the rows' unknowns."""
        H, n, size = self._extended(index), len(self._w), self._numbering.size
        for move, change in zip(moves, changes, strict=True):
            U = np.vstack([self._rows.Zt.T, Z]) @ unpack_gamma(self._layout, self._params + move)
            w, fitted = self._w + change, as_matrix(U[:n], self._index, size)
            V = _inverted(H, U, w)
            modes = _regress(fitted, w, partial(_solved, H), self._columns)[0]
            yield (U[n:] * V[n:]).sum(axis=1), -(as_matrix(U[n:], index, size) @ modes)

    def _terms_at(self, params: Floats) -> Floats:
        """s, w and w′ with the extras of `params`, while η is held."""
        rows, own = self._rows, self._rows.family.from_reported(params).params
        if rows.family.is_linear:
            return np.outer([0.0, rows.precision(own)], rows.weights)
        return row_terms(rows.at(own), self._eta, rows.precision(own))[1]

    def _curvature_change(self, move: Floats) -> Floats:
        """How w follows a small move, as the modes do."""
        if self._rows.family.is_linear:
            return -2.0 * move[-1] / self._params[-1] * self._w
        terms, gamma = self._terms, unpack_gamma(self._layout, move)
        has_extras = move[gamma_entries(self._layout).stop :].any()
        ds, dw = (self._terms_at(self._params + move) - terms)[:2] if has_extras else (0.0, 0.0)
        score = self._Z.T @ terms[0]
        d = self._Z @ self._mixed(gamma @ self._gamma.T, score)
        pull = self._mixed(gamma.T, score) + self._U.T @ (ds - self._w * d)
        return dw + terms[2] * (d + self._U @ self._solve(pull[:, None])[:, 0])

    @cached_property
    def _Z(self) -> sparse.csr_array:
        return as_matrix(self._rows.Zt.T, self._index, self._numbering.size)

    @cached_property
    def _U(self) -> sparse.csr_array:
        return as_matrix(self._rows.Zt.T @ self._gamma, self._index, self._numbering.size)

    @cached_property
    def _solve(self) -> Callable[[Floats], Floats]:
        """Multiplies columns by H⁻¹."""
        U, size = self._U.data.reshape(self._index.shape), self._numbering.size
        if len(self._levels.counts) > 1:
            H = precision(find_pattern(self._numbering, self._index), inverse=False)
            _factored(H, U, self._w)
            return partial(_solved, H)
        # One factor is fitted without the sparse kernels, which would have to be compiled.
        q, levels = U.shape[1], self._levels.counts[0]
        blocks = (self._U.T @ (self._w[:, None] * U)).reshape(levels, q, q) + np.eye(q)
        index = np.arange(size).reshape(levels, q).repeat(q, axis=0)
        return as_matrix(np.linalg.inv(blocks).reshape(size, q), index, size).dot

    @cached_property
    def _regression(self) -> tuple[Floats, Floats]:
        return _regress(self._U, self._w, self._solve, self._columns)

    @cached_property
    def _columns(self) -> Floats:
        """X, then the change in η that would move the scores as each side coefficient does."""
        family = self._rows.family
        if not family.n_coefficients:
            return self._rows.Xt.T
        rows = self._rows.at(family.from_reported(self._params).params)
        owners = [extra.side for extra in family.extras[: family.n_coefficients]]
        slopes = {side: side_terms(rows, self._eta, 1.0, side, side)[1] for side in owners}
        moves = -rows.Wt[: len(owners)] * [slopes[side] for side in owners]
        return np.vstack([rows.Xt, moves / np.where(self._w != 0.0, self._w, np.inf)]).T

    def _mixed(self, matrix: Floats, effects: Floats) -> Floats:
        """Multiply each level's effects by its factor's block of a matrix like Γ."""
        mixed = np.empty(effects.shape)
        for own, at in self._tables:
            part = slice(at[0, 0], at[-1, -1] + 1)
            mixed[part].flat[:] = effects[part].reshape(at.shape) @ matrix[own[:, None], own].T
        return mixed

    def _paired(self, left: Floats, right: Floats) -> Floats:
        """For each entry of Γ, sum over levels `left` at its row by `right` at its column."""
        of = {
            c: slice(at[0, j], at[-1, j] + 1, len(own))
            for own, at in self._tables
            for j, c in enumerate(own.tolist())
        }
        pairs = zip(self._layout.rows.tolist(), self._layout.cols.tolist(), strict=True)
        products = [left[of[r]].T @ right[of[c]] for r, c in pairs]
        return np.reshape(products, (len(products), left.shape[1], right.shape[1]))

    def _extended(self, index: Ints) -> Precision:
        """On a pattern that also holds some rows without weight."""
        return precision(find_pattern(self._numbering, np.vstack([self._index, index])))


def _regress(
    U: sparse.csr_array, w: Floats, solver: Callable[[Floats], Floats], X: Floats
) -> tuple[Floats, Floats]:
    """B = H⁻¹UᵀWX and R = X − UB. A second pass restores the digits that large variances cancel."""
    modes, residuals = np.zeros((U.shape[1], X.shape[1])), np.array(X, order="C")
    weighted = U.T * w
    for _ in range(2):
        step = solver(weighted @ residuals - modes)
        modes += step
        residuals -= U @ step
    return modes, residuals


def _factored(H: Precision, U: Floats, w: Floats) -> None:
    """Where a fit failed, H may have no factor, and all that follows is NaN."""
    if not interruptibly(len(H.factor) ** 1.5, factorize, H, floats(U), w):
        H.factor.fill(np.nan)


def _inverted(H: Precision, U: Floats, w: Floats) -> Floats:
    """Fill in `H.inverse`, and return U H⁻¹. The last rows of U have no weight."""
    _factored(H, U, np.pad(w, (0, len(U) - len(w))))
    invert(H, floats(U), V := np.zeros(U.shape))
    return V


def _solved(H: Precision, columns: Floats) -> Floats:
    rows = np.array(columns.T, order="C")
    for row in rows:
        solve(H, row)
    return rows.T


def _fill_gaps(index: Ints) -> Ints:
    """Point each -1 at another unknown of its row, which adds nothing to the pattern."""
    return ints(np.where(index < 0, index.max(axis=1, keepdims=True, initial=0), index))
