"""The mixture cure likelihood of one row. Only `shifted` and `variants` know its form too.

A row has the log-odds ζ of being uncured, with π = expit(ζ), and if uncured the cumulative hazards
H₀ at entry and H at exit, and the hazard h. With δ for its event and K(a) = log(1 + exp a),

    ℓ = δ (ζ + log h − H) + (1 − δ) K(ζ − H) − K(ζ − H₀).

So surviving lowers the log-odds by the cumulative hazard, and a row that enters late is an ordinary
row with the log-odds ζ − H₀. If w and w₀ are its chances of being uncured at exit and at entry,

    ∇ℓ = δ ∇log h + w ∇(ζ − H) − w₀ ∇(ζ − H₀),

and in (ζ, H₀, H) the Hessian is w (1 − w) ∇(ζ − H)² − w₀ (1 − w₀) ∇(ζ − H₀)².
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit

from _modelkit.numerics.compiled import Floats, inlined, lean_kernel
from _modelkit.survival.followup import FollowUp


class Cause(NamedTuple):
    """What it costs not to know the cause of a death, along the log of the excess hazard."""

    variance: Floats  # times the row's weight
    in_log_odds: Floats  # that log's slope in ζ
    in_cumhaz: Floats | float  # and in −H


class Exposure(NamedTuple):
    """Each row's weight times its first and second derivatives in ζ − H, at exit or at entry."""

    uncured: Floats  # the probability of being uncured then
    variance: Floats  # of its cure status
    tilt: Floats | None = None  # if given, the second derivatives are in tilt · ζ − H
    events: Floats | None = None  # the weight of each row's event, if only a share of it counts
    cause: Cause | None = None

    @classmethod
    def of(cls, weight: Floats, uncured: Floats) -> "Exposure":
        weighted = weight * uncured
        return cls(weighted, weighted * (1 - uncured))

    def tilted(self, jacobian: Floats) -> Floats:
        return jacobian if self.tilt is None else jacobian * self.tilt[:, None]


class RowSlopes(NamedTuple):
    """The derivatives of rows whose likelihood is not the plain mixture's."""

    at_exit: Exposure
    at_entry: Exposure | None
    residual: Floats  # ∂ℓ/∂ζ
    curvature: Floats  # the weighted information in ζ that the exposures leave out


class EStep(NamedTuple):
    """The E-step, for each row."""

    uncured: Floats  # w, the probability of being uncured given the row's follow-up
    prior: Floats  # π, the same at time 0
    entered: Floats  # w₀, the same at entry
    failed: Floats  # F: 1 for an event, else the chance that an uncured row had had its event
    missed: Floats  # G: the chance that an uncured row had its event before entry
    loglik: float  # of the observed data, without penalties
    slopes: RowSlopes | None = None

    @property
    def residual(self) -> Floats:
        """∂ℓ/∂ζ."""
        return self.uncured - self.entered if self.slopes is None else self.slopes.residual

    def with_unseen(self, weight: Floats) -> tuple[Floats, Floats]:
        """The weight and w of each row with its like who had their event before they could enter.

        All of those were uncured (Turnbull, 1976). Fitting π to the result is an M-step.
        """
        if not self.missed.any():
            return weight, self.uncured
        seen = np.maximum(1 - self.prior * self.missed, 1e-12)
        return weight / seen, 1 - (1 - self.uncured) * seen


@inlined
@lean_kernel
def chances(log_odds: float) -> tuple[float, float]:
    """π and 1 − π, each to full precision."""
    smaller = math.exp(-abs(log_odds))
    likelier = 1.0 / (1.0 + smaller)
    return (smaller * likelier, likelier) if log_odds < 0.0 else (likelier, smaller * likelier)


@lean_kernel
def _expect(
    log_odds: Floats, entry_cumhaz: Floats, cumhaz: Floats, log_hazard: Floats,
    event: Floats, weight: Floats, out: Floats,
) -> float:  # fmt: skip
    """Write w, π, F, and under delayed entry w₀ and G, to `out`. Return the log-likelihood."""
    loglik, product = 0.0, 1.0
    for i in range(len(event)):
        odds, since, lasted = log_odds[i], cumhaz[i], 1.0
        entered, cured = chances(odds)
        out[1, i] = entered
        if len(entry_cumhaz):
            odds, lasted = odds - entry_cumhaz[i], math.exp(-entry_cumhaz[i])
            since -= entry_cumhaz[i] if entry_cumhaz[i] < math.inf else 0.0
            entered, cured = chances(odds)
            out[3, i], out[4, i] = entered, 1.0 - lasted
        # The row's likelihood is factor · exp(rest).
        if event[i] > 0.0:
            out[0, i] = out[2, i] = 1.0
            factor, rest = max(entered, cured), min(odds, 0.0) + log_hazard[i] - since
        else:
            kept = math.exp(-since)
            factor, rest = cured + entered * kept, 0.0
            out[0, i], out[2, i] = min(entered * kept / factor, 1.0), 1.0 - lasted * kept
            if factor < 1e-100:  # Both terms may underflow, so they are added as logarithms.
                out[0, i], other = chances(odds - since)
                factor, rest = 1.0 / max(out[0, i], other), -min(odds, since)
        if weight[i] == 1.0 and product > 1e-200:  # Logarithms would be a third of the work.
            loglik, product = loglik + rest, product * factor
        else:
            loglik += weight[i] * (rest + math.log(factor)) + math.log(product)
            product = 1.0
    return loglik + math.log(product)


def posterior(
    rows: FollowUp, log_odds: Floats, entry_cumhaz: Floats, cumhaz: Floats, log_hazard: Floats
) -> EStep:
    """`entry_cumhaz` is empty unless entry is delayed, and `log_hazard` is read only at events."""
    out = np.empty((5, len(log_odds)))
    loglik = _expect(log_odds, entry_cumhaz, cumhaz, log_hazard, rows.event, rows.weight, out)
    entered, missed = out[3:] if len(entry_cumhaz) else (out[1], np.zeros(len(log_odds)))
    return EStep(out[0], out[1], entered, out[2], missed, loglik)


def sure_events(rows: FollowUp) -> Floats:
    """As `held_row` takes them: none where a death may have had another cause."""
    return rows.event if rows.background is None else np.zeros(len(rows.event))


@inlined
@lean_kernel
def held_row(
    uncured: float, cured: float, event: float, failed: float, missed: float
) -> tuple[float, float, float]:
    """With the latency held: the likelihood, and its log's slope and Fisher information in π.

    An event counts π and a censored row 1 − πF, each over 1 − πG. It has no branch and no
    exponential, so that a loop over it vectorises. F is under G for a death that may have had
    another cause.
    """
    event_free = cured + uncured * (1.0 - failed)
    inflation = 1.0 / (cured + uncured * (1.0 - missed))
    seen = event * uncured + (1.0 - event) * event_free
    slope = (event - (1.0 - event) * failed) / seen + missed * inflation
    information = abs(failed - missed) * inflation * inflation / (uncured * event_free)
    return seen * inflation, slope, information


@lean_kernel
def held_rows(
    uncured: Floats, cured: Floats, event: Floats, failed: Floats, missed: Floats, out: Floats
) -> Floats:
    """Fill `out` with the three results of `held_row`, for every row."""
    for i in range(len(event)):
        terms = held_row(uncured[i], cured[i], event[i], failed[i], missed[i])
        out[0, i], out[1, i], out[2, i] = terms
    return out


def held_gain(uncured: Floats, change: Floats, slope: Floats, missed: Floats) -> Floats:
    """Overwrite a `change` in π with its exact gain: the likelihood is a ratio of lines in π."""
    if missed.any():
        change /= 1.0 - change * (missed / (1.0 - uncured * missed))
    change *= slope
    return np.log1p(np.maximum(change, 1e-12 - 1.0, out=change), out=change)


def log_odds_given(log_odds: Floats, cumhaz: Floats) -> Floats:
    """Of being uncured, for a patient who is still event-free at the cumulative hazard `cumhaz`."""
    return log_odds - cumhaz


def frailty(log_odds: Floats) -> tuple[Floats, Floats]:
    """Cure as a factor of 0 or 1 on the hazard: its mean, and its variance over that mean."""
    return expit(log_odds), expit(-log_odds)


def survival(log_odds: Floats, cumhaz: Floats) -> Floats:
    """Of the cured and the uncured together: 1 − π + π exp(−H)."""
    uncured = expit(log_odds)
    return (1 - uncured) + uncured * np.exp(-cumhaz)


def log_survival(log_odds: Floats, cumhaz: Floats) -> Floats:
    """The log of `survival`, to full precision however near 0 or 1."""
    failed = expit(log_odds) * -np.expm1(-cumhaz)
    with np.errstate(divide="ignore"):
        logged = np.log1p(-failed)
    if (failed > 0.5).any():
        exact = np.logaddexp(log_expit(-log_odds), log_expit(log_odds) - cumhaz)
        logged = np.where(failed > 0.5, exact, logged)
    return logged
