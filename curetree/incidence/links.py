"""The probit and complementary log-log incidences, as curves in the log-odds."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy.special import log_ndtr

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp
from curetree.incidence.logit import scoring_step
from curetree.likelihood.em import evaluate
from curetree.likelihood.parts import Derivatives, Fit
from curetree.likelihood.row import Posterior

# From the linear predictor to the log-odds, with the first two derivatives.
Link = Callable[[Floats], tuple[Floats, Floats, Floats]]


def probit(linear: Floats) -> tuple[Floats, Floats, Floats]:
    """π = Φ(η)."""
    log_uncured, log_cured = log_ndtr(linear), log_ndtr(-linear)
    log_density = -0.5 * (linear**2 + math.log(2 * math.pi))
    rising, falling = np.exp(log_density - log_uncured), np.exp(log_density - log_cured)
    slope = rising + falling
    return log_uncured - log_cured, slope, slope * (falling - rising - linear)


def cloglog(linear: Floats) -> tuple[Floats, Floats, Floats]:
    """π = 1 − exp(−exp η). The log-odds are η below the bounds, and all but infinite above."""
    rate = np.exp(np.clip(linear, -300.0, 300.0))
    uncured = -np.expm1(-rate)
    slope = rate / uncured
    log_odds = np.where(linear < -300.0, linear, rate + np.log(uncured))
    return log_odds, slope, slope * (1.0 - slope * np.exp(-rate))


class Linked(NamedTuple):
    """link(π) = zᵀγ."""

    link: Link
    z: Floats
    params: Floats
    log_odds: Floats
    slope: Floats
    bend: Floats
    penalty: float = 0.0

    def update(self, rows: FollowUp, posterior: Posterior) -> Self:
        return scoring_step(self, *posterior.with_unseen(rows.weight))

    def at(self, params: Floats) -> Self:
        return type(self)(self.link, self.z, params, *self.link(self.z @ params))

    def derivatives(self, residual: Floats) -> Derivatives:
        curvature = (self.z.T * -(residual * self.bend)) @ self.z
        return Derivatives(self.z * self.slope[:, None], curvature=curvature)

    def predict(self, z: Floats) -> Floats:
        return self.link(z @ self.params)[0]

    def without_rows(self) -> Self:
        return self._replace(z=np.empty((0, len(self.params)))).at(self.params)


def relink(rows: FollowUp, z: Floats, start: Fit, link: Link) -> Fit:
    """A start under `link`, by one step from γ = 0 towards the π of `start`."""
    origin = Linked(link, z, np.zeros(z.shape[1]), *link(np.zeros(len(z))))
    return evaluate(rows, scoring_step(origin, rows.weight, start.posterior.prior), start.latency)
