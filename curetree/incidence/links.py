"""The links of a regression incidence, as curves in the log-odds."""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import log_ndtr

from _modelkit.numerics.compiled import Floats

# From the linear predictor to the log-odds, with the first two derivatives.
Linked = tuple[Floats, Floats | float, Floats | float]
Link = Callable[[Floats], Linked]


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


LINKS = {"logit": logit, "probit": probit, "cloglog": cloglog}
