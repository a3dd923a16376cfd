"""What the level of each stratum's baseline takes from the random effects.

A partial likelihood integrates over those levels, where a profile likelihood would maximise. The
difference is that between REML and ML, and is large if a stratum has few groups.
docs/glmm-method.md gives the formulas.
"""

import math

import numpy as np

from _modelkit.mixed.sparse.data import Levels
from _modelkit.mixed.sparse.elimination import Precision, factorize, invert, precision_of, solve
from _modelkit.mixed.sparse.pattern import number_effects
from _modelkit.numerics.compiled import Floats, Ints, floats

VAST = 1e5  # as the SD of a level, it is a flat prior


def with_strata(levels: Levels, stratum: Ints) -> Levels:
    """With one more factor, whose column comes last."""
    return Levels(
        np.vstack([levels.codes, stratum]),
        [*levels.counts, int(stratum.max()) + 1],
        np.append(levels.owners, len(levels.counts)),
    )


class StratumLevels:
    """In the linear model whose rows have these fixed `weights`, at the last `move_to`.

    Attributes
    ----------
    value : float
        Minus half the log of the share of their information that the levels keep.
    T : Floats
        Such that the gradient of that in Γ is ZᵀTᵀ.
    """

    def __init__(self, levels: Levels, stratum: Ints, weights: Floats) -> None:
        both, self._weights = with_strata(levels, stratum), floats(weights)
        self._H, self._with_levels = precision_of(levels), precision_of(both)
        self._places = number_effects(both).places[both.spans[-1], -1]
        self._whole = 0.5 * np.log1p(VAST**2 * np.bincount(stratum, weights)).sum()
        self._U = np.full((len(weights), len(both.owners)), VAST)
        self._is_known = False

    def move_to(self, U: Floats) -> None:
        """U is ZΓ."""
        if self._is_known and np.array_equal(U, self._U[:, :-1]):
            return
        self._U[:, :-1], self._is_known = U, False
        (alone, V), (joint, W) = self._half(self._H, U), self._half(self._with_levels, self._U)
        self.value, self.T = self._whole + alone - joint, (V - W[:, :-1]).T * self._weights
        self._is_known = True

    def step(self, scores: Floats) -> Floats:
        """Newton's, for the log levels."""
        vector = np.zeros(len(self._with_levels.pattern.starts) - 1)
        vector[self._places] = scores
        solve(self._with_levels, vector)
        return VAST**2 * vector[self._places]

    def _half(self, H: Precision, U: Floats) -> tuple[float, Floats]:
        """Of log det H, and U H⁻¹."""
        U, V = floats(U), np.zeros(U.shape)
        if not factorize(H, U, self._weights):
            return math.nan, V
        invert(H, U, V)
        return np.log(H.factor[H.pattern.starts[:-1]]).sum(), V
