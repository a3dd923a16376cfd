"""What remains unknown about the random effects, given the data and the parameters."""

import numpy as np

from _modelkit.mixed.covariance import unpack_gamma
from _modelkit.mixed.fit import Likelihood
from _modelkit.mixed.sparse.data import MixedData
from _modelkit.mixed.sparse.elimination import factorize, gathered, invert, precision
from _modelkit.mixed.sparse.pattern import find_pattern, number_effects, unsigned
from _modelkit.numerics.compiled import Floats, Ints, floats, ints


class Conditional:
    """The normal approximation to the effects at their modes, which a linear model makes exact.

    Methods take `codes` as factors by rows, where -1 is a new level, and Z as rows by columns.
    """

    def __init__(self, data: MixedData, params: Floats) -> None:
        likelihood = Likelihood(data)
        data, point = likelihood.data, likelihood.point
        is_finite = np.isfinite(point(data.rows.family.from_reported(params).params))
        self._levels, self._numbering = data.levels, number_effects(data.levels)
        self._gamma, self._U = unpack_gamma(point.layout, params), point.state.U
        self._w = point.state.w if is_finite else np.full_like(point.state.w, np.nan)
        self._fitted = point.H.pattern.unknowns
        modes, information = point.regress(data.rows.Xt)
        known = 1.0 if is_finite else np.nan
        self._mode_slopes, self.fixed_information = -known * modes, known * information

    def covariances(self) -> list[Floats]:
        """For each factor, the covariance of each level's effects: levels by columns by columns."""
        places, owners = self._numbering.places, self._levels.owners
        pairs, _ = self._extended(_fill_gaps(places), np.zeros(places.shape))
        inverse = np.zeros((len(places), len(owners), len(owners)))
        lower, upper = np.tril_indices(len(owners))
        inverse[:, lower, upper] = inverse[:, upper, lower] = pairs
        loadings = (self._gamma[owners == f] for f in range(len(self._levels.counts)))
        return [
            own @ inverse[span] @ own.T
            for own, span in zip(loadings, self._levels.spans, strict=True)
        ]

    def row_variances(self, codes: Ints, Z: Floats) -> Floats:
        """The variance of each row's zᵀb, with the covariances between factors."""
        index, known, unknown = self._read(codes, Z)
        V = self._extended(index, known)[1]
        return (known * V + unknown**2).sum(axis=1)

    def fixed_slopes(self, codes: Ints, Z: Floats) -> Floats:
        """How the mode of each row's zᵀb moves with β: rows by fixed columns."""
        index, known, _ = self._read(codes, Z)
        return gathered(known, unsigned(index), self._mode_slopes).T

    def _read(self, codes: Ints, Z: Floats) -> tuple[Ints, Floats, Floats]:
        """Each row's unknowns, and its part of U for known levels and for new ones."""
        codes, U = ints(codes), floats(Z) @ self._gamma
        is_known = codes[self._levels.owners].T >= 0
        index = np.where(is_known, self._numbering.unknowns(codes.clip(min=0)), -1)
        return _fill_gaps(index), floats(U * is_known), U * ~is_known

    def _extended(self, index: Ints, added: Floats) -> tuple[Floats, Floats]:
        """For rows of U that join without weight: H⁻¹ at each pair of their unknowns, and U H⁻¹."""
        H = precision(find_pattern(self._numbering, np.vstack([self._fitted, index])))
        U, n = floats(np.vstack([self._U, added])), len(self._U)
        V = np.full_like(U, np.nan)
        if factorize(H, U, np.pad(self._w, (0, len(index)))):
            invert(H, U, V)
        else:
            H.inverse.fill(np.nan)
        return H.inverse[H.pattern.slots[n:]], V[n:]


def _fill_gaps(index: Ints) -> Ints:
    """Point each -1 at another unknown of its row, which adds nothing to the pattern."""
    return ints(np.where(index < 0, index.max(axis=1, keepdims=True, initial=0), index))
