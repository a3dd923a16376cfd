"""The logistic incidence."""

from typing import NamedTuple, Self, TypeVar

import numpy as np
from scipy.special import expit

from _modelkit.numerics.compiled import Floats, floats
from _modelkit.numerics.newton import ascent_direction, backtrack
from _modelkit.survival.followup import FollowUp
from curetree.likelihood.em import evaluate
from curetree.likelihood.parts import Derivatives, Fit, Incidence, Latency
from curetree.likelihood.row import Posterior

Regression = TypeVar("Regression", bound=Incidence)


def scoring_step(current: Regression, weight: Floats, uncured: Floats) -> Regression:
    """One step on the binomial likelihood of the shares `uncured`."""
    prior = expit(current.log_odds)

    def merit(one: Incidence) -> float:
        expected = uncured * one.log_odds - np.logaddexp(0.0, one.log_odds)
        return float(weight @ expected) - one.penalty

    jacobian, gradient, curvature = current.derivatives(np.zeros(len(prior)))
    information = (jacobian.T * (weight * prior * (1 - prior))) @ jacobian + curvature
    step, _ = ascent_direction(information, (weight * (uncured - prior)) @ jacobian - gradient)
    better = backtrack(
        lambda share: current.at(current.params + share * step), merit, merit(current)
    )
    return better or current


class Logit(NamedTuple):
    """logit π = zᵀγ."""

    z: Floats
    params: Floats
    log_odds: Floats
    penalty: float = 0.0

    def update(self, rows: FollowUp, posterior: Posterior) -> Self:
        return scoring_step(self, *posterior.with_unseen(rows.weight))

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

    The likelihood can have a second maximum, where few are cured and low hazards stand in for cure.
    `few_cured` starts near that one, by calling only the rows after the last event cured.
    """
    uncured = rows.event
    if few_cured:
        uncured = floats(rows.time <= rows.time[rows.event > 0][-1])
    incidence = scoring_step(Logit(z, np.zeros(z.shape[1]), np.zeros(len(z))), rows.weight, uncured)
    return evaluate(rows, incidence, latency.update(rows, uncured))
