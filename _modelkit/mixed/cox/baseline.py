"""The baseline hazard that maximises any likelihood of the counts, at given parameters."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from _modelkit.mixed.cox.levels import BaselineLevels
from _modelkit.mixed.data import GroupedData
from _modelkit.mixed.sparse.data import Levels
from _modelkit.numerics.compiled import Floats, Ints, floats
from _modelkit.survival.hazard import RiskSets

_STEPS = 200
_MEMORY = 8
_LONGEST = 3.0  # of a step in any log jump
_ROUGH = 1e-2  # of the squared distance that a rough climb sets out from
_SLACK = 0.05  # by which a rough integral may fall over a step that truly climbs
# Within this squared distance, in standard errors, steps that stop shrinking have met the noise.
_NEARBY, _PATIENCE = 1e-6, 4

# From the offset to the log-likelihood of the counts, and its slope in each row's offset.
Counts = Callable[[Floats], tuple[float, Floats]]


class _Point(NamedTuple):
    logs: Floats  # of the jumps
    value: float
    score: Floats  # in those, but in a form that makes Breslow's step exact
    risk: Floats  # each row's weight times its relative hazard, averaged over the random effects


class BaselineAscent:
    """L-BFGS on the log jumps, without the steps that open the strata.

    `newton` is a guess at the step that goes with a score. The jumps of one of the `levels`, by
    default a stratum, may move together far more freely than each by itself.
    """

    def __init__(
        self,
        risk_sets: RiskSets,
        newton: Callable[[Floats], Floats],
        tolerance: float,
        levels: Ints | None = None,
    ) -> None:
        self.risk_sets = own = risk_sets
        self._mass = own.steps.mass[own.is_step]
        self._level = own.stratum_of_step[own.is_step] if levels is None else levels
        self._events = np.bincount(self._level, self._mass).clip(min=1e-300)
        self._newton, self._tolerance = newton, tolerance
        self._memory: deque[tuple[Floats, Floats, float]] = deque(maxlen=_MEMORY)

    def climb(self, counts: Counts, start: Floats, is_rough: bool = False) -> _Point | None:
        """The maximum, from these log jumps. The last call of `counts` is there.

        A rough climb goes most of the way, which is enough while the parameters are on the move.
        """
        point, least, stalls, enough = self._at(counts, start), math.inf, 0, self._tolerance
        for _ in range(_STEPS):
            if point is None:
                break
            step = self._direction(point.score)
            distance = float(point.score @ step)
            stalls = stalls + 1 if distance > 0.5 * least else 0
            if is_rough and least == math.inf:
                enough = max(enough, _ROUGH * min(distance, 1.0))
            if distance < enough or (distance < _NEARBY and stalls >= _PATIENCE):
                return point
            least = min(least, distance)
            point = self._advance(counts, point, step * min(1.0, _LONGEST / np.abs(step).max()))
        return None

    def _advance(self, counts: Counts, point: _Point, step: Floats) -> _Point | None:
        for _ in range(10):
            trial = self._at(counts, point.logs + step)
            if trial is not None and trial.value > point.value - _SLACK:
                fall = point.score - trial.score
                if (bend := float(fall @ step)) > 0.0:
                    self._memory.append((step, fall, bend))
                return trial
            self._memory.clear()
            step = 0.4 * step
        return None

    def _at(self, counts: Counts, logs: Floats) -> _Point | None:
        own, jumps, mass = self.risk_sets, self._jumps(logs), self._mass
        exposure = own.exposure(jumps)
        offset = np.log(exposure)
        if not np.isfinite(offset).all():
            return None
        value, slopes = counts(offset)
        risk = (own.events - slopes) / exposure
        ratios = (jumps * own.sums(risk)[:, 0])[own.is_step] / mass
        value += own.to_partial(jumps, offset)
        if not math.isfinite(value + ratios.sum()):
            return None
        # A level is far flatter than the shape, so its score must be the true one.
        score = -mass * np.log(ratios.clip(min=1e-2))
        misses = np.bincount(self._level, mass * (1.0 - ratios) - score) / self._events
        score += mass * misses[self._level]
        return _Point(logs, value, score, risk.clip(min=1e-300))

    def _direction(self, score: Floats) -> Floats:
        rest, shares = score.copy(), []
        for step, fall, bend in reversed(self._memory):
            shares.append(step @ rest / bend)
            rest -= shares[-1] * fall
        direction = self._newton(rest)
        for (step, fall, bend), share in zip(self._memory, reversed(shares), strict=True):
            direction += (share - fall @ direction / bend) * step
        return direction

    def _jumps(self, logs: Floats) -> Floats:
        jumps = np.zeros(len(self.risk_sets.is_step))
        jumps[self.risk_sets.is_step] = np.exp(logs)
        return jumps


class BaselineSearch(BaselineAscent):
    """Breslow's update, with Newton's for the levels, accelerated by L-BFGS.

    Each search starts where the last one ended, and knows what it learned of the curvature.
    """

    def __init__(self, data: GroupedData, levels: Levels, tolerance: float) -> None:
        assert levels.at_risk is not None
        own = RiskSets(levels.at_risk.times, data.y, data.weights)
        self.levels = BaselineLevels(levels, own)
        super().__init__(own, self._with_levels, tolerance, self.levels.of_step)
        self._last: tuple[Floats, _Point] | None = None

    @property
    def jumps(self) -> Floats:
        """At the last maximum, without the steps that open the strata."""
        assert self._last is not None
        return np.exp(self._last[1].logs)

    @np.errstate(all="ignore")
    def maximize(self, counts: Counts, linear: Floats, U: Floats, is_rough: bool = False) -> float:
        """On the scale of the partial likelihood, or −inf. The last call of `counts` is there.

        `linear` is η without the baseline and the random effects, and U is ZΓ.
        """
        self.levels.move_to(U)
        if not math.isfinite(self.levels.value):
            return -math.inf
        for is_warm in [True] * (self._last is not None) + [False]:
            risk = self.risk_sets.weight * np.exp(linear)
            if is_warm and self._last is not None:
                risk = self._last[1].risk * np.exp(linear - self._last[0])
            start = np.log(self.risk_sets.jumps(risk)[self.risk_sets.is_step])
            if top := self.climb(counts, start, is_rough):
                self._last = linear, top
                return top.value + self.levels.value
            self._memory.clear()
        return -math.inf

    def _with_levels(self, score: Floats) -> Floats:
        totals = floats(np.bincount(self._level, score))
        levels = self.levels.step(totals) - totals / self._events
        return score / self._mass + levels[self._level]
