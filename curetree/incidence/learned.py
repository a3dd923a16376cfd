"""EM for an incidence that is learned: one with no smooth parameters, and no promise of ascent.

A round fits the learner to the last E-step, then maximises the likelihood in the latency with π
held. There is no score in π to stop on, and a noisy learner never takes small steps. So the loop
stops when the cure fraction and the survival of the uncured no longer drift.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
from scipy.special import logit

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp
from curetree.likelihood.em import Estimate, evaluate, maximize
from curetree.likelihood.parts import CureFit, Derivatives
from curetree.likelihood.row import EStep

DRIFT = 0.05  # in one round, as a share of the sampling error
MAX_ROUNDS = 60
_SURE = 1e-6  # a learner's 0 or 1 would make the likelihood of one surprising row zero


class Predictor(Protocol):
    """A fitted learner. It holds what prediction needs, and no training rows."""

    def uncured(self, z: Floats) -> Floats:
        """π for each row."""


class Average(NamedTuple):
    """The mean of several predictions."""

    members: tuple[Predictor, ...]

    def uncured(self, z: Floats) -> Floats:
        total = sum((member.uncured(z) for member in self.members), np.zeros(len(z)))
        return total / len(self.members)


class Learned(NamedTuple):
    """An incidence without parameters, which `maximize` therefore holds while the latency moves."""

    predictor: Predictor
    log_odds: Floats  # of the training rows; if cross-fitted, not what `predictor` gives them
    penalty: float = 0.0

    @classmethod
    def of(cls, predictor: Predictor, uncured: Floats) -> Self:
        return cls(predictor, bounded_logit(uncured))

    @property
    def params(self) -> Floats:
        return np.empty(0)

    def update(self, rows: FollowUp, posterior: EStep) -> Self:
        return self

    def at(self, params: Floats) -> Self:
        return self

    def derivatives(self, residual: Floats) -> Derivatives:
        return Derivatives(np.empty((len(residual), 0)))

    def predict(self, z: Floats) -> Floats:
        return bounded_logit(self.predictor.uncured(z))

    def without_rows(self) -> Self:
        return self._replace(log_odds=np.empty(0))


def bounded_logit(uncured: Floats) -> Floats:
    return logit(np.clip(uncured, _SURE, 1 - _SURE))


class _Round(NamedTuple):
    predictor: Predictor
    uncured: Floats
    survival: Floats  # of each row at its own time, were it uncured


def alternate(
    rows: FollowUp,
    fit: CureFit,
    learn: Callable[[EStep], Learned],
    *,
    window: int = 1,
    max_rounds: int = MAX_ROUNDS,
) -> Estimate:
    """Alternate `learn` with the latency from `fit`, and average the last `window` rounds.

    Drift is measured between the means of two windows in a row, so a noisy learner needs a longer
    one. The score and information are the latency's as if π were known: they give no errors.
    """
    recent: deque[_Round] = deque(maxlen=2 * window)
    objectives, steady = [fit.objective], False
    while not steady and len(objectives) <= max_rounds:
        learned = learn(fit.posterior)
        fit = maximize(rows, evaluate(rows, learned, fit.latency)).fit
        objectives.append(fit.objective)
        recent.append(_Round(learned.predictor, fit.posterior.prior, np.exp(-fit.latency.cumhaz)))
        steady = len(recent) == 2 * window and _drift(rows, list(recent)) < DRIFT
    last = list(recent)[-window:]
    mean = Learned.of(
        Average(tuple(one.predictor for one in last)), np.mean([one.uncured for one in last], 0)
    )
    estimate = maximize(rows, evaluate(rows, mean, fit.latency))
    return estimate._replace(converged=steady and estimate.converged, objectives=objectives)


def with_verdict_of(start: Estimate, estimate: Estimate) -> Estimate:
    """`estimate` went on from `start` with any learned incidence held, and so no more settled."""
    if isinstance(start.fit.incidence, Learned) and not start.converged:
        return estimate._replace(converged=False)
    return estimate


def _drift(rows: FollowUp, rounds: Sequence[_Round]) -> float:
    """The change in a round, in rough standard errors: ½/√patients for π, 1/√events for S_u."""
    window, total = len(rounds) // 2, rows.weight.sum()
    contrast = np.repeat([-1.0, 1.0], window) / window**2
    fraction = contrast @ [rows.weight @ one.uncured for one in rounds] / total
    survival = rows.weight @ (contrast @ [one.survival for one in rounds]) ** 2 / total
    return max(2 * abs(fraction) * math.sqrt(total), math.sqrt(survival * rows.weight @ rows.event))
