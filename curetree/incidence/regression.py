"""The incidence as a binomial regression, whose links are curves in the log-odds."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import numpy as np
from scipy.special import expit, log_ndtr

from _modelkit.numerics.compiled import Floats, floats
from _modelkit.numerics.newton import ascent_direction, backtrack
from _modelkit.survival.followup import FollowUp
from curetree.likelihood.em import evaluate
from curetree.likelihood.parts import CureFit, Derivatives, Incidence, Latency
from curetree.likelihood.row import EStep

# From the linear predictor to the log-odds, with the first two derivatives.
Linked = tuple[Floats, Floats | float, Floats | float]
Link = Callable[[Floats], Linked]
Smooth = TypeVar("Smooth", bound=Incidence)


def logit(linear: Floats) -> Linked:
    return linear, 1.0, 0.0


def probit(linear: Floats) -> Linked:
    """π = Φ(η)."""
    log_uncured, log_cured = log_ndtr(linear), log_ndtr(-linear)
    log_density = -0.5 * (linear**2 + math.log(2 * math.pi))
    rising, falling = np.exp(log_density - log_uncured), np.exp(log_density - log_cured)
    slope = rising + falling
    return log_uncured - log_cured, slope, slope * (falling - rising - linear)


def cloglog(linear: Floats) -> Linked:
    """π = 1 − exp(−exp η). The log-odds are η below the bounds, and all but infinite above."""
    rate = np.exp(np.clip(linear, -300.0, 300.0))
    uncured = -np.expm1(-rate)
    slope = rate / uncured
    log_odds = np.where(linear < -300.0, linear, rate + np.log(uncured))
    return log_odds, slope, slope * (1.0 - slope * np.exp(-rate))


def nobody(linear: Floats) -> Linked:
    """Nobody is cured, whatever the hazard that they have lived through."""
    return linear + 1e300, 1.0, 0.0


LINKS = {"logit": logit, "probit": probit, "cloglog": cloglog, "nobody": nobody}


def scoring_step(current: Smooth, weight: Floats, uncured: Floats) -> Smooth:
    """One step on the binomial likelihood of the shares `uncured`."""
    if not len(current.params):
        return current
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
    uncured = np.ones(len(z)) if link is nobody else rows.event
    if few_cured:
        uncured = floats(rows.time <= rows.time[rows.event > 0][-1])
    origin = np.zeros(z.shape[1])
    incidence = scoring_step(Regression.of(logit, z, origin), rows.weight, uncured)
    if link is not logit:  # one step towards the same π
        incidence = scoring_step(
            Regression.of(link, z, origin), rows.weight, expit(incidence.log_odds)
        )
    return evaluate(rows, incidence, latency.update(rows, uncured))
