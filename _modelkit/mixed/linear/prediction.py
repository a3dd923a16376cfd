"""How the error of a prediction for known groups depends on the variance parameters.

The error is a weighted sum of all effects and residuals. The best weights are stationary, so its
variance moves only through the covariance of what they weigh.
"""

import numpy as np

from _modelkit.mixed.linear.likelihood import reported_surface
from _modelkit.mixed.linear.subjects import Subjects
from _modelkit.numerics.compiled import Floats, Ints

_CELLS_AT_ONCE = 2_000_000


class ErrorSlopes:
    """At the reported variance parameters of a fit."""

    def __init__(self, data: Subjects, params: Floats) -> None:
        surface, own = reported_surface(data, True, params)
        self._data, self._found = data, surface.evaluate(own)
        self._gamma, self._units = surface.gamma(own), np.ones(len(params))
        sds = slice(surface.n_entries, surface.n_entries + data.structure.n_sds)
        self._units[sds] = params[sds]

    def of_rows(self, X: Floats, Z: Floats, codes: Ints) -> Floats:
        """Parameters by rows. `codes` are factors by rows, where -1 is a new level."""
        slopes, frame = np.full((len(self._units), len(X)), np.nan), self._data.frame
        step = 1 + _CELLS_AT_ONCE // (self._data.width + self._data.n_inner**2)
        for start in range(0, len(X), step) if self._found else ():
            rows = slice(start, start + step)
            own = X[rows] @ frame.fixed_map, Z[rows] @ frame.random_map, codes[:, rows]
            slopes[:, rows] = self._conditioned(*own)
        return slopes / self._units[:, None]

    def _conditioned(self, X: Floats, Z: Floats, codes: Ints) -> Floats:
        assert self._found is not None
        data, projection, forms = (
            self._data,
            self._found.point.projection,
            self._found.derivatives.forms,
        )
        d, first, levels = data.n_inner, data.structure.n_cells, data.levels
        asked, c = (
            np.pad(Z, [(0, 0), (first, 0)]),
            np.pad(X, [(0, 0), (0, data.width - data.n_fixed)]),
        )
        w = np.pad(Z @ self._gamma @ self._gamma.T, [(0, 0), (first, 0)])[:, :d]
        for factor in data.outer:
            level, (count, q) = codes[levels.owners[factor.effects.start - first]], factor.shape
            rows = np.flatnonzero((level >= 0) & (level < count))
            places = factor.columns.start + q * level[rows, None] + np.arange(q)
            c[rows[:, None], places], asked[rows, factor.effects] = asked[rows, factor.effects], 0.0
        subjects = np.full(levels.counts[0] + 1, -1)
        if d > first:
            subjects[levels.codes[0]] = data.visits.subject
        subject, e, members = subjects[codes[0]], -asked, []
        for table, batch in zip(data.tables, forms.batches, strict=True):
            place = np.full(data.n_subjects + 1, -1)
            place[table.subjects] = np.arange(len(table.subjects))
            rows = np.flatnonzero(place[subject] >= 0)
            units, cells = place[subject[rows]], np.ix_(rows, batch.columns)
            c[cells] -= np.einsum("ia,iab->ib", w[rows], batch.F[units])
            e[rows, :d] += np.einsum("ia,iab->ib", w[rows], batch.S[batch.pattern[units]])
            members.append((rows, cells, batch.F[units]))
        a, shared = c @ projection.A(True), np.zeros(e.shape)
        for rows, cells, F in members:
            shared[rows, :d] = np.einsum("iab,ib->ia", F, a[cells])
        own = np.array([((e @ D) * (e + 2.0 * shared)).sum(axis=1) for D in forms.directions])
        return own + forms.over_all(a, a @ projection.N - c)
