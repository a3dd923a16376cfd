"""The first term that Laplace's approximation leaves out, whose slope says how far off it is.

docs/glmm-method.md derives the formulas, in the symbols used here.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from _modelkit.mixed.covariance import unpack_gamma
from _modelkit.mixed.data import GroupedData, Layout
from _modelkit.mixed.terms import row_terms
from _modelkit.mixed.workspace import Workspace
from _modelkit.numerics.compiled import Floats, Ints, floats, lean_kernel
from _modelkit.numerics.linalg import cholesky, cholesky_solve
from _modelkit.numerics.vectors import add_scaled, clear, dot

_DIFFERENCE = 1e-6
_ROWS_AT_A_TIME = 5000
# Several factors take three passes, as each needs the others' h and then their slopes in its own.
_VARIANCES, _PULLS, _SLOPES = range(3)

FactorRuns = tuple[slice, Ints, Ints]  # its columns, the rows in order, and where each group starts


class Slopes(NamedTuple):
    """Of the term, for each row, while the modes are held."""

    terms: Floats  # in w, w′ and w″, and then in η through all three
    U: Floats  # columns by rows
    a: Floats  # H⁻¹Uᵀ times the slopes in η, at each row's group


class Expansion:
    """The rows' derivatives at the modes. `params` are those of a search."""

    def __init__(self, data: GroupedData, layout: Layout, params: Floats, eta: Floats) -> None:
        self._data, self._layout, self._eta = data, layout, eta
        self._chain = data.family.from_searched(params)
        self.terms = self._terms(self._chain.params)
        self.U = floats(unpack_gamma(layout, params).T @ data.Zt)

    def slopes(self, factors: Sequence[FactorRuns]) -> list[Slopes]:
        """Of each factor's term, in which the others add to the variance h of every row."""
        n = self.U.shape[1]
        shared, parts = np.zeros((len(factors), 2, n)), []
        for stage in (_SLOPES,) if len(factors) == 1 else (_VARIANCES, _PULLS, _SLOPES):
            total = shared.sum(axis=0)
            for (columns, order, starts), own in zip(factors, shared, strict=True):
                U, others = self.U[columns], total - own
                rank, size = len(U), n * (stage == _SLOPES)
                found = Slopes(np.zeros((4, size)), np.zeros((rank, size)), np.zeros((rank, n)))
                buffers = map(np.zeros, [(2, rank, rank), (rank + 1, rank * rank), (4, rank)])
                _add_slopes(U, self.terms, own, others, stage, order, starts, found, *buffers)
                parts.append(found)
        return parts[-len(factors) :]

    def gradient(self, slopes: Slopes, modes: Floats, repeats: Floats | float = 1.0) -> Floats:
        """With the movement of the `modes`, which are columns by rows."""
        data, layout, (s, w) = self._data, self._layout, self.terms[:2]
        moved = (self.U * slopes.a).sum(axis=0)
        e = (slopes.terms[3] - w * moved) * repeats
        T = e * modes + (s * slopes.a + slopes.U) * repeats
        parts = [data.Xt @ e, (data.Zt @ T.T)[layout.rows, layout.cols]]
        own = self._chain.params
        for place in range(len(own) - len(data.family.extras), len(own)):
            if data.family.is_scaled and place == len(own) - 1:
                change = -2.0 * self.terms
            else:
                nearby = own + _DIFFERENCE * (np.arange(len(own)) == place)
                change = (self._terms(nearby) - self.terms) / _DIFFERENCE
            parts.append([moved @ change[0] + np.vdot(slopes.terms[:3], change[1:4])])
        gradient = np.concatenate(parts)
        self._chain.pull_back(gradient)
        return gradient

    def _terms(self, params: Floats) -> Floats:
        """Each row's s, w, and three derivatives of w."""
        data, eta, precision = self._data.at(params), self._eta, self._data.precision(params)
        step = _DIFFERENCE * (eta if data.family.link == "inverse" else 1.0)
        at, beside = row_terms(data, eta, precision)[1], row_terms(data, eta + step, precision)[1]
        return np.concatenate([at, (beside[3:] - at[3:]) / step])


def grouped_error_slope(
    data: GroupedData, layout: Layout, params: Floats, work: Workspace
) -> Floats:
    """For one factor, whose modes and η are in `work`. A few groups at a time, to save memory."""
    total, starts = np.zeros(len(params)), data.starts
    firsts = starts.searchsorted(np.arange(0, len(data.y), _ROWS_AT_A_TIME)).tolist()
    for first, end in itertools.pairwise(dict.fromkeys([*firsts, len(starts) - 1])):
        rows, own = slice(starts[first], starts[end]), starts[first : end + 1] - starts[first]
        part = data if len(firsts) == 1 else data.take(rows, own)
        expansion, sizes = Expansion(part, layout, params, work.eta[rows]), own[1:] - own[:-1]
        slopes = expansion.slopes([(slice(None), np.arange(own[-1]), own)])[0]
        repeats = data.repeats[first:end].repeat(sizes) if len(data.repeats) else 1.0
        total += expansion.gradient(slopes, work.modes[first:end].T.repeat(sizes, axis=1), repeats)
    return total


@lean_kernel
def _add_slopes(
    U: Floats,
    terms: Floats,
    shared: Floats,
    others: Floats,
    stage: int,
    order: Ints,
    starts: Ints,
    found: Slopes,
    squares: Floats,
    S: Floats,
    vectors: Floats,
) -> None:
    """Since no axes are special, this works with v = H⁻¹u in place of whitened rows.

    `shared` gets h, and the term's slope in the other factors' h. `others` is the sum of theirs.
    """
    rank, L, M, pair = len(U), squares[0], squares[1], S[-1]
    v, t, g, a = vectors[0], vectors[1], vectors[2], vectors[3]
    w, w1, w2, V = terms[1], terms[2], terms[3], found.a
    for k in range(len(starts) - 1):
        rows = order[starts[k] : starts[k + 1]]
        for c in range(rank):
            t[c] = a[c] = 0.0
            clear(S[c], rank * rank)
            clear(M[c], rank)
            for d in range(c + 1):
                total = 1.0 * (c == d)
                for i in rows:
                    total += w[i] * U[c, i] * U[d, i]
                L[c, d] = total
        if not cholesky(L, rank):  # With the other factors held, some links have no peak.
            continue
        for i in rows:  # t = Σ w′h v, and S = Σ w′ v⊗v⊗v
            h = 0.0
            for c in range(rank):
                v[c] = U[c, i]
            cholesky_solve(L, v, rank)
            for c in range(rank):
                V[c, i], h = v[c], h + v[c] * U[c, i]
                for d in range(rank):
                    pair[c * rank + d] = v[c] * v[d]
            for c in range(rank):
                t[c] += w1[i] * (h + others[0, i]) * v[c]
                if stage == _SLOPES:
                    add_scaled(S[c], w1[i] * v[c], pair, rank * rank)
            shared[0, i] = h
        if stage == _VARIANCES:
            continue
        for i in rows:  # g is the slope in u while H is held, and M = Σ g vᵀ
            h, along, cubed = shared[0, i], 0.0, 0.0
            total = h + others[0, i]
            for c in range(rank):
                along += t[c] * U[c, i]
                for d in range(rank):
                    pair[c * rank + d] = U[c, i] * U[d, i]
            shared[1, i] = 0.25 * w1[i] * along - 0.125 * w2[i] * h
            if stage == _PULLS:
                continue
            for c in range(rank):
                bent = dot(S[c], pair, rank * rank)
                cubed += bent * U[c, i]
                g[c] = w1[i] * (0.5 * (bent + along * V[c, i]) + 0.25 * total * t[c])
                found.U[c, i] = g[c] = (
                    g[c] + (2.0 * others[1, i] - 0.25 * w2[i] * (h + total)) * V[c, i]
                )
                for d in range(rank):
                    M[c, d] += g[c] * V[d, i]
            found.terms[1, i] = 0.25 * total * along + cubed / 6.0
            found.terms[2, i] = -0.125 * h * total
        if stage == _PULLS:
            continue
        for i in rows:
            for c in range(rank):
                pulled = 0.0
                for d in range(rank):
                    pulled += M[c, d] * U[d, i]
                found.U[c, i] -= w[i] * pulled
                found.terms[0, i] -= 0.5 * pulled * U[c, i]
            for j in range(3):
                found.terms[3, i] += found.terms[j, i] * terms[j + 2, i]
            for c in range(rank):
                a[c] += found.terms[3, i] * V[c, i]
        for i in rows:
            for c in range(rank):
                V[c, i] = a[c]
