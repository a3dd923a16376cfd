"""The logistic incidence."""

from typing import NamedTuple, Self, TypeVar

import numpy as np

from _modelkit.numerics.compiled import Floats, floats
from _modelkit.survival.followup import FollowUp
from curetree.likelihood.em import evaluate
from curetree.likelihood.entry import with_unseen
from curetree.likelihood.information import ascent_direction
from curetree.likelihood.parts import Derivatives, Fit, Incidence, Latency, Posterior

_HALVINGS = 20

Regression = TypeVar("Regression", bound=Incidence)


def newton_update(current: Regression, rows: FollowUp, posterior: Posterior) -> Regression:
    """One scoring step on the binomial likelihood of the posterior weights."""
    rows, posterior = with_unseen(rows, posterior)
    prior, uncured = posterior.prior, posterior.uncured

    def merit(one: Incidence) -> float:
        expected = uncured * one.log_odds - np.logaddexp(0.0, one.log_odds)
        return float(rows.weight @ expected) - one.penalty

    jacobian, gradient, curvature = current.derivatives(np.zeros(len(prior)))
    information = (jacobian.T * (rows.weight * prior * (1 - prior))) @ jacobian + curvature
    step, _ = ascent_direction(information, (rows.weight * (uncured - prior)) @ jacobian - gradient)
    start = merit(current)
    for _ in range(_HALVINGS):
        trial = current.at(current.params + step)
        if merit(trial) >= start:
            return trial
        step = step / 2
    return current


class Logit(NamedTuple):
    """logit π = zᵀγ."""

    z: Floats
    params: Floats
    log_odds: Floats
    penalty: float = 0.0

    def update(self, rows: FollowUp, posterior: Posterior) -> Self:
        return newton_update(self, rows, posterior)

    def at(self, params: Floats) -> Self:
        return type(self)(self.z, params, self.z @ params)

    def derivatives(self, residual: Floats) -> Derivatives:
        return Derivatives(self.z)

    def predict(self, z: Floats) -> Floats:
        return z @ self.params

    def without_rows(self) -> Self:
        return self._replace(z=np.empty((0, len(self.params))), log_odds=np.empty(0))


def start_logit(rows: FollowUp, z: Floats, latency: Latency, *, few_cured: bool = False) -> Fit:
    """One M-step as if every censored row were cured. `z` is sorted, with its intercept.

    The likelihood can have a second summit, where few are cured and low hazards stand in for cure.
    `few_cured` starts near that one, by calling only the rows after the last event cured.
    """
    uncured = rows.event
    if few_cured:
        uncured = floats(rows.time <= rows.time[rows.event > 0][-1])
    guess = Posterior(uncured, np.full(len(z), 0.5), np.ones(len(z)), np.nan)
    incidence = Logit(z, np.zeros(z.shape[1]), np.zeros(len(z))).update(rows, guess)
    return evaluate(rows, incidence, latency.update(rows, uncured))
