"""What remains unknown about the random effects, given the data and the parameters."""

import numpy as np

from _modelkit.compiled import Floats, Ints, floats, ints
from hetglmm.engine.estimate import GLMMEstimate
from hetglmm.factors.data import MixedData
from hetglmm.factors.elimination import Precision, gather
from hetglmm.factors.fit import Likelihood, with_log_sd
from hetglmm.factors.pattern import find_pattern, number_effects, unsigned


class Conditional:
    """The normal approximation to the effects at their modes, which a linear model makes exact.

    Methods take `codes` as factors by rows, where -1 is a new level, and Z as rows by columns.
    """

    def __init__(self, data: MixedData, estimate: GLMMEstimate) -> None:
        point = Likelihood(data).point
        is_finite = np.isfinite(point(with_log_sd(data.rows.family, estimate.params)))
        self._levels, self._numbering = data.levels, number_effects(data.levels)
        self._gamma, self._U = estimate.gamma, point.U
        self._w = point.w if is_finite else np.full_like(point.w, np.nan)
        self._fitted = point.H.pattern.unknowns
        self._mode_slopes = -point.regress(data.rows.Xt, self._w)[0]

    def covariances(self) -> list[Floats]:
        """For each factor, the covariance of each level's effects: levels by columns by columns."""
        places, owners = self._numbering.places, self._levels.owners
        H = self._extended(_fill_gaps(places))
        pairs = H.inverse()[H.pattern.slots[len(self._U) :]]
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
        V = self._extended(index).times_inverse(np.vstack([self._U, known]))[len(self._U) :]
        return (known * V + unknown**2).sum(axis=1)

    def fixed_slopes(self, codes: Ints, Z: Floats) -> Floats:
        """How the mode of each row's zᵀb moves with β: rows by fixed columns."""
        index, known, _ = self._read(codes, Z)
        return gather(known, unsigned(index), self._mode_slopes).T

    def _read(self, codes: Ints, Z: Floats) -> tuple[Ints, Floats, Floats]:
        """Each row's unknowns, and its part of U for known levels and for new ones."""
        codes, U = ints(codes), floats(Z) @ self._gamma
        is_known = codes[self._levels.owners].T >= 0
        index = np.where(is_known, self._numbering.unknowns(codes.clip(min=0)), -1)
        return _fill_gaps(index), floats(U * is_known), U * ~is_known

    def _extended(self, index: Ints) -> Precision:
        """H, factored on a pattern that these rows join without weight."""
        H = Precision(find_pattern(self._numbering, np.vstack([self._fitted, index])))
        H.factor(np.vstack([self._U, np.zeros(index.shape)]), np.pad(self._w, (0, len(index))))
        return H


def _fill_gaps(index: Ints) -> Ints:
    """Point each -1 at another unknown of its row, which adds nothing to the pattern."""
    return ints(np.where(index < 0, index.max(axis=1, keepdims=True, initial=0), index))
