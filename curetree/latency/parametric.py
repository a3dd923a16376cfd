"""A latency with any `Distribution`. Its parameters are the intercept, β and the ancillary ones."""

from typing import NamedTuple, Self

import numpy as np

from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.newton import ascent_direction, backtrack
from _modelkit.survival.followup import NO_ROWS, FollowUp
from curetree.latency.distribution import Distribution
from curetree.likelihood.information import FLAT
from curetree.likelihood.parts import Profiled
from curetree.likelihood.row import Exposure


class Parametric(NamedTuple):
    """A parametric latency at given parameters. `x` leads with a column of ones."""

    distribution: Distribution
    rows: FollowUp
    x: Floats
    centre: float  # the events' mean log time
    params: Floats
    cumhaz: Floats
    log_hazard: Floats

    @property
    def entry_cumhaz(self) -> Floats:
        assert self.rows.entry is not None
        return self.predict(self.x, self.rows.entry[:, None])[:, 0]

    def _predictors(self, x: Floats) -> tuple[Floats, Floats]:
        """Each row's η, and the ancillary parameters."""
        return x @ self.params[: x.shape[1]], self.params[x.shape[1] :]

    def at(self, params: Floats) -> Self:
        moved, log_time = self._replace(params=params), _log(self.rows.time)
        cumhaz, log_rate = self.distribution.hazards(log_time, *moved._predictors(self.x))
        return moved._replace(cumhaz=cumhaz * (self.rows.time > 0), log_hazard=log_rate - log_time)

    def update(self, rows: FollowUp, uncured: Floats) -> Self:
        """One Newton step on the likelihood with each row's exposure weighted."""
        known = Exposure(rows.weight * uncured, np.zeros(len(uncured)))
        profiled = self.profile(np.empty((len(uncured), 0)), known, known)
        # A level whose rows all have weight 0 has no information, and must stay where it is.
        ridge = FLAT * np.eye(len(self.params))
        step, _ = ascent_direction(profiled.information + ridge, profiled.score)

        def expected(one: Parametric) -> float:
            exposure = one.cumhaz if rows.entry is None else one.cumhaz - one.entry_cumhaz
            return float((rows.weight * rows.event) @ one.log_hazard - known.uncured @ exposure)

        return backtrack(lambda share: self._moved(share * step), expected, expected(self)) or self

    def _moved(self, step: Floats) -> Self:
        params, size = self.params + step, self.x.shape[1]
        if curve := self.distribution.curve:
            params[0] -= curve(self.centre, self.params[size:], step[size:])[0]
        return self.at(params)

    def profile(self, jacobian: Floats, at_exit: Exposure, at_entry: Exposure | None) -> Profiled:
        rows, split = self.rows, jacobian.shape[1]
        events, ancillary = rows.weight * rows.event, self.params[self.x.shape[1] :]
        score, information, _ = self.terms(rows.time, events, at_exit, jacobian)
        if at_entry and rows.entry is not None:
            before = self.terms(rows.entry, 0 * events, at_entry, jacobian)
            score, information = score - before[0], information - before[1]
        bend, last = np.zeros(information.shape), slice(len(score) - len(ancillary), None)
        if curve := self.distribution.curve:
            bend[last, last] = -score[split] * curve(self.centre, ancillary, 0 * ancillary)[1]

        def move(step: Floats, fraction: float) -> Parametric:
            return self._moved(fraction * step[split:])

        return Profiled(score, information - bend, 0.0, move, bend=bend)

    def terms(
        self, time: Floats, events: Floats, exposure: Exposure, jacobian: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """The score and information from following the rows until `time`, and each ∇(ζ − H)."""
        x, split, begun = self.x, jacobian.shape[1], time > 0
        derivatives = self.distribution.derivatives(
            _log(time), *self._predictors(x), events, exposure.uncured * begun
        )
        slopes, first, second = map(np.array, derivatives)
        slopes *= -1.0 * begun
        jacobian = exposure.tilted(jacobian)
        gradient = np.concatenate((jacobian, x * slopes[0, :, None], slopes[1:].T), axis=1)
        information = (gradient.T * -exposure.variance) @ gradient
        beta, last = slice(split, split + x.shape[1]), slice(split + x.shape[1], None)
        cross = second[0, 1:] @ x
        information[beta, beta] -= (x.T * second[0, 0]) @ x
        information[last, beta] -= cross
        information[beta, last] -= cross.T
        information[last, last] -= second[1:, 1:].sum(axis=2)
        score = np.concatenate((np.zeros(split), first[0] @ x, first[1:].sum(axis=1)))
        return score, information, gradient

    def predict(self, x: Floats, times: Floats) -> Floats:
        linear, ancillary = self._predictors(x)
        return self.distribution.hazards(_log(times), linear[:, None], ancillary)[0] * (times > 0)

    def without_rows(self) -> "Parametric":
        return rowless_parametric(self.distribution, self.centre, self.params)


def rowless_parametric(distribution: Distribution, centre: float, params: Floats) -> Parametric:
    """A parametric latency that can only predict."""
    x = np.empty((0, len(params) - len(distribution.ancillary)))
    return Parametric(distribution, NO_ROWS, x, centre, params, np.empty(0), np.empty(0))


def start_parametric(rows: FollowUp, x: Floats, distribution: Distribution) -> Parametric:
    """β = 0, with the mean and spread of the events' log times. `x` leads with ones."""
    events, log_time = rows.weight * rows.event, _log(rows.time)
    centre = float(np.average(log_time, weights=events))
    spread = max(np.sqrt(np.average((log_time - centre) ** 2, weights=events)), 0.05)
    intercept, *ancillary = distribution.start(centre, spread)
    params = np.concatenate(([intercept], np.zeros(x.shape[1] - 1), ancillary))
    return rowless_parametric(distribution, centre, params)._replace(rows=rows, x=x).at(params)


def _log(times: Floats) -> Floats:
    """With a stand-in at time 0, where callers set the hazard to 0."""
    if times.min(initial=1.0) > 0:
        return np.log(times)
    return np.log(np.where(times > 0, times, times.max(initial=0.0) or 1.0))
