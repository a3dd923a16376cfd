"""Delayed entry: each row's likelihood is divided by the population's survival at its entry.

So a row that enters late is an ordinary row whose log-odds of being uncured have fallen by the
cumulative hazard at entry.
"""

import numpy as np
from scipy.special import expit, log_expit

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp
from curetree.likelihood.parts import Latency, Posterior


def log_survival(log_odds: Floats, cumhaz: Floats) -> Floats:
    """log(1 − π + π exp(−cumhaz)), to full precision however near 0 or 1."""
    failed = expit(log_odds) * -np.expm1(-cumhaz)
    with np.errstate(divide="ignore"):
        survival = np.log1p(-failed)
    if (failed > 0.5).any():
        exact = np.logaddexp(log_expit(-log_odds), log_expit(log_odds) - cumhaz)
        survival = np.where(failed > 0.5, exact, survival)
    return survival


def given_entry(
    rows: FollowUp, log_odds: Floats, latency: Latency, posterior: Posterior
) -> Posterior:
    """Complete an E-step that took every row to be followed from time 0."""
    if rows.entry is None:
        return posterior
    before = latency.entry_cumhaz
    loglik = posterior.loglik - float(rows.weight @ log_survival(log_odds, before))
    return posterior._replace(loglik=loglik, missed=-np.expm1(-before))


def uncured_at_entry(log_odds: Floats, latency: Latency) -> Floats:
    """The probability of being uncured, for a patient who is event-free on entering."""
    return expit(log_odds - latency.entry_cumhaz)


def with_unseen(rows: FollowUp, posterior: Posterior) -> tuple[FollowUp, Posterior]:
    """Add to each row its like who had their event before they could enter (Turnbull, 1976).

    All of those were uncured. Fitting π to the result is an M-step.
    """
    if rows.entry is None:
        return rows, posterior
    seen = np.maximum(1 - posterior.prior * posterior.missed, 1e-12)
    uncured = 1 - (1 - posterior.uncured) * seen
    return rows._replace(weight=rows.weight / seen), posterior._replace(uncured=uncured)
