"""What the EM loop asks of an incidence and of a latency.

Both are immutable, and hold their own covariates for the sorted training rows. A step returns a
new object, so a rejected step needs no undoing and threads can share a fit.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import numpy as np

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp
from curetree.likelihood.row import EStep, Exposure


class Derivatives(NamedTuple):
    """How an incidence's log-odds ζ and its penalty depend on its parameters."""

    jacobian: Floats  # ∂ζ/∂params, rows by parameters
    penalty_gradient: Floats | float = 0.0
    curvature: Floats | float = 0.0  # ∇²penalty − Σ residualᵢ ∇²ζᵢ


class Incidence(Protocol):
    """A model for the probability of being uncured."""

    @property
    def params(self) -> Floats:
        """The parameters in which the model is smooth."""

    @property
    def log_odds(self) -> Floats:
        """Of being uncured, for each training row."""

    @property
    def penalty(self) -> float:
        """What the objective subtracts from the log-likelihood."""

    def update(self, rows: FollowUp, posterior: EStep) -> Self:
        """Improve the fit to `posterior.uncured`, or the likelihood with the latency held."""

    def at(self, params: Floats) -> Self:
        """The same model at other parameters."""

    def derivatives(self, residual: Floats) -> Derivatives:
        """`residual` is the log-likelihood's gradient in each row's log-odds."""

    def predict(self, z: Floats) -> Floats:
        """The log-odds of being uncured, for new rows."""

    def without_rows(self) -> Self:
        """A copy that can predict, but holds nothing of the training rows."""


class Profiled(NamedTuple):
    """The latency's share of the score and information, with its baseline eliminated.

    Both cover the incidence's parameters, then the latency's.
    """

    score: Floats
    information: Floats
    baseline_decrement: float  # the baseline's squared score, in the metric of its information
    move: Callable[[Floats, float], "Latency"]  # takes a Newton step, and the fraction to go
    # Takes x and times s ≤ t to the covariance of the cumulative hazards at s and t, with all
    # parameters held. None if the parameters settle the baseline.
    baseline_covariance: Callable[[Floats, Floats, Floats], Floats] | None = None
    # Information that `move` allows for by following a curve. It vanishes at the optimum.
    bend: Floats | float = 0.0
    exact: bool = True  # False if the information was inflated to make the baseline's definite
    pivots: Floats | None = None  # of the baseline's elimination
    # Changes of the baseline, each of unit variance, that `move` takes after the parameters' step.
    # `baseline_covariance` leaves them out.
    n_changes: int = 0


class Latency(Protocol):
    """A model for the event times of the uncured."""

    @property
    def params(self) -> Floats:
        """The parameters that are reported; a nonparametric baseline is not among them."""

    @property
    def cumhaz(self) -> Floats:
        """The cumulative hazard of each training row at its own time, were it uncured."""

    @property
    def entry_cumhaz(self) -> Floats:
        """The same at each row's entry. Only for rows with delayed entry."""

    @property
    def log_hazard(self) -> Floats:
        """Of each row at its own time. Only an event's is read."""

    def update(self, rows: FollowUp, uncured: Floats) -> Self:
        """The M-step: improve the fit with each row's risk weighted by `uncured`."""

    def at(self, params: Floats) -> Self:
        """The same model and baseline at other parameters."""

    def profile(
        self, jacobian: Floats, at_exit: Exposure, at_entry: Exposure | None
    ) -> Profiled | None:
        """The chain rule from the rows' derivatives. `at_entry` is None unless entry is delayed.

        None where the likelihood is not concave in the baseline.
        """

    def predict(self, x: Floats, times: Floats) -> Floats:
        """The cumulative hazard of the uncured. `times` is one row for all, or a row for each."""

    def without_rows(self) -> Self:
        """A copy that can predict, but holds nothing of the training rows."""


class Parts(NamedTuple):
    """As much of a fit as prediction needs."""

    incidence: Incidence
    latency: Latency


class CureFit(NamedTuple):
    """Both parts, and the E-step that they imply."""

    incidence: Incidence
    latency: Latency
    posterior: EStep

    @property
    def params(self) -> Floats:
        """The incidence's, then the latency's."""
        return np.concatenate((self.incidence.params, self.latency.params))

    @property
    def log_odds(self) -> Floats:
        return self.incidence.log_odds

    @property
    def objective(self) -> float:
        """The penalized log-likelihood, which no step lowers."""
        barrier = getattr(plain(self.latency), "penalty", 0.0)
        return self.posterior.loglik - self.incidence.penalty - barrier

    def without_rows(self) -> Parts:
        return Parts(self.incidence.without_rows(), self.latency.without_rows())


class Integrated(ABC):
    """A latency with random effects in either part, which joins the rows by its own integrals.

    Its parameters are those of `inner`, and then those of the effects' covariance.
    """

    inner: Latency

    @abstractmethod
    def around(self, inner: Latency) -> Latency:
        """The same effects on another latency of the same rows."""

    @abstractmethod
    def held(self) -> Latency:
        """The same with no parameters in the covariance."""

    @abstractmethod
    def joined(self, rows: FollowUp, incidence: Incidence) -> CureFit:
        """The E-step."""

    @abstractmethod
    def expanded(self, jacobian: Floats) -> Profiled | None:
        """As `Latency.profile`, after `joined`, with the log-odds' own information too."""

    @property
    @abstractmethod
    def exposure(self) -> Floats:
        """After `joined`, the log-likelihood's slope in each row's −H, times the row's weight."""

    @abstractmethod
    def cure_fraction(self, rows: FollowUp, log_odds: Floats) -> tuple[float, float, Floats]:
        """Over all centres; its sampling variance; and its slopes in `log_odds`, then `params`."""


def plain(latency: Latency) -> Latency:
    """Without any random effects."""
    return latency.inner if isinstance(latency, Integrated) else latency


def is_mixture(latency: Latency) -> bool:
    """Only a parametric latency can belong to a non-mixture model."""
    return getattr(latency, "is_mixture", True)


def like(latency: Latency, inner: Latency) -> Latency:
    """`inner`, with any random effects that `latency` has."""
    return latency.around(inner) if isinstance(latency, Integrated) else inner
