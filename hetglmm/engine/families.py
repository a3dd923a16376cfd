"""Response distributions with their links: all that the likelihood needs to know of a family."""

import math

import numpy as np
from scipy import special

from _modelkit.compiled import Floats, kernel

BINOMIAL = 0
POISSON = 1
GAUSSIAN = 2

# Larger counts are measured from their own saturated fit, or rounding would swamp their density.
_LARGE_COUNT = 1000.0


@kernel
def row_terms(family: int, y: float, eta: float) -> tuple[float, float, float, float, float]:
    """One row of unit weight: log density ℓ without its constant, ℓ', and w = −ℓ'', w', w''."""
    if family == BINOMIAL:
        odds = math.exp(-abs(eta))
        larger = 1.0 / (1.0 + odds)
        smaller = odds * larger
        mean, rest = (larger, smaller) if eta > 0.0 else (smaller, larger)
        w = larger * smaller
        log_density = y * eta - max(eta, 0.0) + math.log(larger)
        return log_density, y * rest - (1.0 - y) * mean, w, w * (rest - mean), w * (1.0 - 6.0 * w)
    if family == POISSON:
        mean = math.exp(eta)
        if y > _LARGE_COUNT:
            excess = eta - math.log(y)
            return y * (excess - math.expm1(excess)), y - mean, mean, mean, mean
        return y * eta - mean, y - mean, mean, mean, mean
    return -0.5 * (y - eta) * (y - eta), y - eta, 1.0, 0.0, 0.0


def log_constants(family: int, y: Floats, trials: Floats) -> Floats:
    """The part of each row's log density that no parameter enters."""
    if family == BINOMIAL:
        if np.all(trials == 1.0):
            return np.zeros_like(y)
        return -np.log1p(trials) - special.betaln(trials * y + 1.0, trials * (1.0 - y) + 1.0)
    if family == POISSON:
        saturated = np.where(y > _LARGE_COUNT, special.xlogy(y, y) - y, 0.0)
        return trials * (saturated - special.gammaln(y + 1.0))
    return 0.5 * np.log(trials / (2.0 * np.pi))
