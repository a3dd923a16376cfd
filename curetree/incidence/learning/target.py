"""What a learner is asked to fit, and what it must offer."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.special import expit

from _modelkit.numerics.compiled import Floats, Ints
from _modelkit.survival.followup import FollowUp
from curetree.incidence.learned import Predictor
from curetree.likelihood.row import EStep, held_rows, sure_events


class Target(NamedTuple):
    """The E-step for some rows.

    A classifier fits `uncured`. Other learners fit the observed likelihood with the latency held,
    which takes far fewer rounds of EM.
    """

    event: Floats
    failed: Floats  # F, and 1 for an event
    missed: Floats  # G: the same at entry
    uncured: Floats  # w, of the row and its like who had their event before they could enter
    multiple: Floats  # how many times the row's weight they are together; 1 without delayed entry
    weight: Floats

    @classmethod
    def of(cls, rows: FollowUp, posterior: EStep) -> "Target":
        multiple, uncured = posterior.with_unseen(np.ones(len(rows.weight)))
        held = sure_events(rows), posterior.failed, posterior.missed
        return cls(*held, uncured, multiple, rows.weight)

    @property
    def class_weights(self) -> Floats:
        """Each row's weight as cured, then as uncured."""
        return self.weight * self.multiple * [1.0 - self.uncured, self.uncured]

    def take(self, index: Ints) -> "Target":
        return Target(*[array[index] for array in self])

    def expand(self, log_odds: Floats) -> tuple[float, Floats, Floats]:
        """The log-likelihood, with each row's score and Fisher information in its log-odds."""
        bounded = np.clip(log_odds, -30.0, 30.0)
        uncured, cured = expit(bounded), expit(-bounded)
        held, out = (self.event, self.failed, self.missed), np.empty((3, len(uncured)))
        value, slope, information = held_rows(uncured, cured, *held, out)
        rate = uncured * cured  # of π in the log-odds
        loglik = float(self.weight @ np.log(value))
        return loglik, self.weight * rate * slope, self.weight * rate**2 * information


class Learner(Protocol):
    def fit(self, x: Floats, target: Target, seed: int, previous: Any) -> Predictor:
        """`previous` is what the last round of EM gave for these rows, or None."""


class Member(NamedTuple):
    """A learner, and the map to its inputs, which does not depend on the outcome."""

    inputs: Callable[[Floats], Floats]
    learner: Learner
    share: float = 1.0  # of a blend, before the data speak
