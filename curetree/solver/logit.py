"""The logistic incidence."""

from typing import NamedTuple, Self

import numpy as np

from _modelkit.compiled import Floats
from curetree.solver.em import evaluate
from curetree.solver.followup import FollowUp
from curetree.solver.newton import ascent_direction
from curetree.solver.parts import Derivatives, Fit, Latency, Posterior

_HALVINGS = 20


class Logit(NamedTuple):
    """logit π = zᵀγ."""

    z: Floats
    params: Floats
    log_odds: Floats
    penalty: float = 0.0

    def update(self, rows: FollowUp, posterior: Posterior) -> Self:
        """One Newton step on the logistic likelihood of the posterior weights."""
        prior, uncured = posterior.prior, posterior.uncured
        information = (self.z.T * (rows.weight * prior * (1 - prior))) @ self.z
        step, _ = ascent_direction(information, (rows.weight * (uncured - prior)) @ self.z)
        start = self._expected_loglik(rows, uncured)
        for _ in range(_HALVINGS):
            trial = self.at(self.params + step)
            if trial._expected_loglik(rows, uncured) >= start:
                return trial
            step = step / 2
        return self

    def _expected_loglik(self, rows: FollowUp, uncured: Floats) -> float:
        return float(rows.weight @ (uncured * self.log_odds - np.logaddexp(0.0, self.log_odds)))

    def at(self, params: Floats) -> Self:
        return type(self)(self.z, params, self.z @ params)

    def derivatives(self, residual: Floats) -> Derivatives:
        return Derivatives(self.z)

    def predict(self, z: Floats) -> Floats:
        return z @ self.params


def start_logit(rows: FollowUp, z: Floats, latency: Latency) -> Fit:
    """One M-step as if every censored row were cured. `z` is sorted, with its intercept.

    The likelihood can have a second summit, where few are cured and low hazards stand in for cure.
    This start is far from it.
    """
    even = np.full(len(z), 0.5)
    as_observed = Posterior(rows.event, even, np.ones(len(z)), np.nan)
    incidence = Logit(z, np.zeros(z.shape[1]), np.zeros(len(z))).update(rows, as_observed)
    return evaluate(rows, incidence, latency.update(rows, rows.event))
