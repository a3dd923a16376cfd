"""What the levels of the baseline hazard take from the random effects.

A partial likelihood integrates over those levels, where a profile likelihood would maximise. The
difference is that between REML and ML, and is large if a stratum has few groups.
docs/glmm-method.md gives the formulas.
"""

import math

import numpy as np

from _modelkit.mixed.sparse.data import Levels
from _modelkit.mixed.sparse.elimination import Precision, factorize, invert, precision_of, solve
from _modelkit.mixed.sparse.pattern import number_effects
from _modelkit.numerics.compiled import Floats, floats
from _modelkit.survival.hazard import RiskSets

VAST = 1e5  # as the SD of a level, it is a flat prior
# The shape of one baseline takes next to nothing. Those of many add up, so each gets periods.
_PERIODS = 4


class BaselineLevels:
    """In the working linear model of the fit without random effects, at the last `move_to`.

    Attributes
    ----------
    of_step : Ints
        The level that each jump belongs to.
    value : float
        Minus half the log of the share of their information that the levels keep.
    T : Floats
        Such that the gradient of that in Γ is ZᵀTᵀ.
    """

    def __init__(self, levels: Levels, own: RiskSets) -> None:
        assert levels.at_risk is not None
        count, risk = _PERIODS if own.times.stratum.any() else 1, own.weight * levels.at_risk.risk
        periods, jumps = (own.ranks * count).astype(np.int64), own.jumps(risk)
        self.of_step = (own.stratum_of_step * count + periods)[own.is_step]
        # A row counts once for each period in which it is at risk.
        weights = np.array([risk * own.exposure(jumps * (periods == k)) for k in range(count)])
        period, self._rows = np.nonzero(weights > 0.0)
        self._weights, level = (
            weights[period, self._rows],
            own.times.stratum[self._rows] * count + period,
        )
        codes, counts, owners, _ = levels = levels.take(self._rows)
        both = Levels(
            np.vstack([codes, level]),
            [*counts, int(level.max()) + 1],
            np.append(owners, len(counts)),
        )
        self._H, self._with_levels = precision_of(levels), precision_of(both)
        self._places = number_effects(both).places[both.spans[-1], -1]
        self._whole = 0.5 * np.log1p(VAST**2 * np.bincount(level, self._weights)).sum()
        self._U = np.full((len(level), len(both.owners)), VAST)
        self._last: Floats | None = None

    def move_to(self, U: Floats) -> None:
        """U is ZΓ."""
        if self._last is not None and np.array_equal(U, self._last):
            return
        self._last, self._U[:, :-1] = None, U.take(self._rows, axis=0)
        alone, V = self._half(self._H, self._U[:, :-1])
        joint, W = self._half(self._with_levels, self._U)
        self.value, self.T = self._whole + alone - joint, np.zeros(U.T.shape)
        for slopes, change in zip(self.T, (V - W[:, :-1]).T, strict=True):
            slopes[:] = np.bincount(self._rows, change * self._weights, len(U))
        self._last = U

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
