"""The incidence as a binomial regression."""

from typing import NamedTuple, Self, TypeVar

import numpy as np
from scipy.special import expit

from _modelkit.numerics.compiled import Floats, floats
from _modelkit.numerics.newton import ascent_direction, backtrack
from _modelkit.survival.followup import FollowUp
from curetree.incidence.links import Link, logit
from curetree.likelihood.em import evaluate
from curetree.likelihood.parts import CureFit, Derivatives, Incidence, Latency
from curetree.likelihood.row import EStep

Smooth = TypeVar("Smooth", bound=Incidence)


def scoring_step(current: Smooth, weight: Floats, uncured: Floats) -> Smooth:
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


class Regression(NamedTuple):
    """link(π) = zᵀγ."""

    link: Link
    z: Floats
    params: Floats
    log_odds: Floats
    slope: Floats | float
    bend: Floats | float
    penalty: float = 0.0

    @classmethod
    def of(cls, link: Link, z: Floats, params: Floats) -> Self:
        return cls(link, z, params, *link(z @ params))

    def update(self, rows: FollowUp, posterior: EStep) -> Self:
        return scoring_step(self, *posterior.with_unseen(rows.weight))

    def at(self, params: Floats) -> Self:
        return self.of(self.link, self.z, params)

    def derivatives(self, residual: Floats) -> Derivatives:
        if self.link is logit:
            return Derivatives(self.z)
        curvature = (self.z.T * -(residual * self.bend)) @ self.z
        return Derivatives(self.z * np.reshape(self.slope, (-1, 1)), curvature=curvature)

    def predict(self, z: Floats) -> Floats:
        return self.link(z @ self.params)[0]

    def without_rows(self) -> Self:
        return self.of(self.link, np.empty((0, len(self.params))), self.params)


def start_regression(
    rows: FollowUp, z: Floats, latency: Latency, link: Link = logit, few_cured: bool = False
) -> CureFit:
    """One M-step as if every censored row were cured. `z` is sorted, with its intercept.

    The likelihood can have a second maximum, where few are cured and low hazards stand in for cure.
    `few_cured` starts near that one, by calling only the rows after the last event cured.
    """
    uncured = rows.event
    if few_cured:
        uncured = floats(rows.time <= rows.time[rows.event > 0][-1])
    origin = np.zeros(z.shape[1])
    incidence = scoring_step(Regression.of(logit, z, origin), rows.weight, uncured)
    if link is not logit:  # one step towards the same π
        incidence = scoring_step(
            Regression.of(link, z, origin), rows.weight, expit(incidence.log_odds)
        )
    return evaluate(rows, incidence, latency.update(rows, uncured))
