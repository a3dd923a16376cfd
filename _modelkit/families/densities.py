"""Response distributions with their links: all that the likelihood needs to know of a family."""

import math

import numpy as np
from scipy import special

from _modelkit.numerics.compiled import Floats, inlined, kernel

BINOMIAL = 0
POISSON = 1
GAUSSIAN = 2
PROBIT = 3
CLOGLOG = 4
NEGATIVE_BINOMIAL = 5
GAUSSIAN_LOG = 6
GAMMA_LOG = 7
GAMMA_INVERSE = 8

BINOMIALS = (BINOMIAL, PROBIT, CLOGLOG)
COUNTS = (POISSON, NEGATIVE_BINOMIAL)
GAMMAS = (GAMMA_LOG, GAMMA_INVERSE)
# These divide each row's log density by σ².
SCALED = (GAUSSIAN, GAUSSIAN_LOG, *GAMMAS)
# These have one more parameter: σ, or the negative binomial's alpha = 1/θ.
DISPERSED = (*SCALED, NEGATIVE_BINOMIAL)

Terms = tuple[float, float, float, float, float]

# Larger counts are measured from their own saturated fit, or rounding would swamp their density.
_LARGE_COUNT = 1000.0


@inlined
@kernel
def row_terms(family: int, y: float, eta: float) -> Terms:
    """`family_terms` for the logit, Poisson and linear models alone."""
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


@kernel
def family_terms(family: int, y: float, eta: float, alpha: float) -> Terms:
    """One row of unit weight: log density ℓ without its constant, ℓ', and w = −ℓ'', w', w''.

    Only the negative binomial reads `alpha`.
    """
    if family <= GAUSSIAN:
        return row_terms(family, y, eta)
    if family <= CLOGLOG:
        return _binomial_terms(family, y, eta)
    if family == GAMMA_INVERSE:
        if eta <= 0.0:
            return -math.inf, 0.0, 0.0, 0.0, 0.0
        mean, ratio = 1.0 / eta, y * eta
        w = mean * mean
        return math.log(ratio) + (1.0 - ratio), mean - y, w, -2.0 * w * mean, 6.0 * w * w
    mean = math.exp(eta)
    if family == GAMMA_LOG:
        ratio = y / mean
        return math.log(ratio) + (1.0 - ratio), ratio - 1.0, ratio, -ratio, ratio
    if family == GAUSSIAN_LOG:
        s, square = (y - mean) * mean, mean * mean
        return -0.5 * (y - mean) * (y - mean), s, square - s, 3.0 * square - s, 7.0 * square - s
    # The negative binomial, measured from its saturated fit. At alpha = 0 it is the Poisson.
    rest, spread = 1.0 / (1.0 + alpha * mean), 1.0 + alpha * y
    share, s, gap = alpha * mean * rest, (y - mean) * rest, (mean - y) / spread
    log_density = -gap
    if alpha != 0.0:
        log_density = -_log_ratio(alpha * gap, 1.0 / (rest * spread)) / alpha
    if y > 0.0:
        log_density += y * _log_ratio(-s / y, mean * rest * spread / y)
    w = spread * mean * rest * rest
    return log_density, s, w, w * (rest - share), w * (1.0 - 6.0 * rest * share)


@kernel
def _log_ratio(excess: float, ratio: float) -> float:
    """The log of ratio = 1 + excess, from whichever of the two has kept its digits."""
    return math.log1p(excess) if excess > -0.5 else math.log(ratio)


@kernel
def _binomial_terms(family: int, y: float, eta: float) -> Terms:
    """Successes and failures are taken apart, so that an impossible one that is absent adds 0."""
    value = s = w = w1 = w2 = 0.0
    if y > 0.0:
        t = _log_normal_terms(eta) if family == PROBIT else _log_gumbel_terms(eta)
        value, s, w, w1, w2 = y * t[0], y * t[1], y * t[2], y * t[3], y * t[4]
    if y == 1.0:
        return value, s, w, w1, w2
    if family == PROBIT:
        t = _log_normal_terms(-eta)
    else:
        hazard = math.exp(eta)
        t = -hazard, hazard, hazard, -hazard, hazard
    rest = 1.0 - y
    return value + rest * t[0], s - rest * t[1], w + rest * t[2], w1 - rest * t[3], w2 + rest * t[4]


@kernel
def _log_normal_terms(t: float) -> Terms:
    """The terms of log Φ(t). Far to the left, Mills' ratio comes from its continued fraction."""
    log_height = -0.5 * t * t - 0.5 * math.log(2.0 * math.pi)
    if t > -8.0:
        probability = 0.5 * math.erfc(-t * math.sqrt(0.5))
        value, s = math.log(probability), math.exp(log_height) / probability
        gap = s + t
    else:
        gap = 0.0
        for depth in range(20, 0, -1):
            gap = depth / (gap - t)
        s = gap - t
        value = log_height - math.log(s)
    w = s * gap
    w1 = s - w * (gap + s)
    return value, s, w, w1, -w1 * (gap + s) - 2.0 * w * (1.0 - w)


@kernel
def _log_gumbel_terms(t: float) -> Terms:
    """The terms of log(1 − exp(−exp t))."""
    hazard = math.exp(min(t, 7.0))
    if t < -18.0:
        half = 0.5 * hazard
        return t - half, 1.0 - half, half, half, half
    probability = -math.expm1(-hazard)
    s = hazard * math.exp(-hazard) / probability
    gap = hazard + s - 1.0
    w = s * gap
    w1 = s * (hazard - w) - w * gap
    return math.log(probability), s, w, w1, s * (hazard - w1) - w1 * gap - 2.0 * w * (hazard - w)


@kernel
def alpha_terms(
    y: float, eta: float, alpha: float
) -> tuple[float, float, float, float, float, float, float]:
    """A negative binomial row's slopes in alpha of ℓ, ℓ', w, w', then curvatures of ℓ, ℓ', w."""
    mean = math.exp(eta)
    rest, spread = 1.0 / (1.0 + alpha * mean), 1.0 + alpha * y
    damped, s, gap = mean * rest, (y - mean) * rest, (mean - y) / spread
    # With x = alpha · gap, these are (log(1 + x) − x / (1 + x)) / x² and its derivative.
    x, ratio = alpha * gap, 1.0 / (rest * spread)
    if abs(x) > 0.05:
        bend = (_log_ratio(x, ratio) - x / ratio) / (x * x)
        bend_slope = (1.0 / (ratio * ratio) - 2.0 * bend) / x
    else:
        bend = bend_slope = 0.0
        for k in range(14, 0, -1):
            bend = k / (k + 1.0) - x * bend
            bend_slope = -k * (k + 1.0) / (k + 2.0) - x * bend_slope
    w = spread * damped * rest
    w_a = damped * (s - damped * spread) * rest
    return (
        gap * gap * bend,
        -s * damped,
        w_a,
        w_a * (2.0 * rest - 1.0) - 2.0 * w * damped * rest,
        gap * gap * (gap * bend_slope - 2.0 * y * bend) / spread,
        2.0 * s * damped * damped,
        2.0 * damped * damped * (w - 2.0 * s * rest),
    )


def log_constants(family: int, y: Floats, trials: Floats) -> Floats:
    """The part of each row's log density that no parameter enters."""
    if family in BINOMIALS:
        if np.all(trials == 1.0):
            return np.zeros_like(y)
        return -np.log1p(trials) - special.betaln(trials * y + 1.0, trials * (1.0 - y) + 1.0)
    if family in COUNTS:
        is_saturated = (y > _LARGE_COUNT) | (family == NEGATIVE_BINOMIAL)
        saturated = np.where(is_saturated, special.xlogy(y, y) - y, 0.0)
        return trials * (saturated - special.gammaln(y + 1.0))
    normal = 0.5 * np.log(trials / (2.0 * np.pi))
    return normal - np.log(y) if family in GAMMAS else normal
