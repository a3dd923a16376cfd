"""From the linear predictor to the response: means, variances, residuals and draws.

`dispersion` is σ², or the negative binomial's alpha, and is not read for other families.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from _modelkit.families.densities import (
    BINOMIAL,
    BINOMIALS,
    CLOGLOG,
    COUNTS,
    GAMMA_INVERSE,
    GAMMA_LOG,
    GAMMAS,
    GAUSSIAN,
    GAUSSIAN_LOG,
    NEGATIVE_BINOMIAL,
    PROBIT,
)
from _modelkit.numerics.compiled import Floats

# The trapezoid rule converges geometrically on these smooth integrands: to 1e-10 at this spacing.
_SPACING = 0.6
# Under an inverse link there is no average over groups once η lies within so many SDs of zero.
_NEAR_POLE = 2.0


def inverse_link(family: int, eta: ArrayLike) -> Floats:
    """The mean response at η: NaN where an inverse link has none."""
    eta = np.asarray(eta, dtype=float)
    if family == BINOMIAL:
        return special.expit(eta)
    if family == PROBIT:
        return special.ndtr(eta)
    if family == CLOGLOG:
        return -np.expm1(-np.exp(np.minimum(eta, 7.0)))
    if family == GAMMA_INVERSE:
        return 1.0 / np.where(eta > 0.0, eta, np.nan)
    return eta if family == GAUSSIAN else np.exp(eta)


def mean_slope(family: int, eta: ArrayLike) -> Floats:
    """The derivative of the mean in η."""
    eta = np.asarray(eta, dtype=float)
    if family == BINOMIAL:
        return special.expit(eta) * special.expit(-eta)
    if family == PROBIT:
        return np.exp(-0.5 * eta**2) / np.sqrt(2.0 * np.pi)
    if family == CLOGLOG:
        eta = np.minimum(eta, 7.0)
        return np.exp(eta - np.exp(eta))
    if family == GAMMA_INVERSE:
        return -(inverse_link(family, eta) ** 2)
    return np.ones_like(eta) if family == GAUSSIAN else np.exp(eta)


def variance(family: int, mean: Floats, dispersion: float) -> Floats:
    """The variance of a response of unit weight, given its group's effects."""
    if family in BINOMIALS:
        return mean * (1.0 - mean)
    if family in COUNTS:
        return mean + (family == NEGATIVE_BINOMIAL) * dispersion * mean**2
    return dispersion * (mean**2 if family in GAMMAS else np.ones_like(mean))


def working_weights(family: int, mean: Floats, dispersion: float) -> Floats:
    """The expected information about η in a response of unit weight."""
    slope = mean_slope(family, _link(family, mean))
    return slope**2 / np.maximum(variance(family, mean, dispersion), np.finfo(float).tiny)


def _link(family: int, mean: Floats) -> Floats:
    if family == BINOMIAL:
        return special.logit(mean)
    if family == PROBIT:
        return special.ndtri(mean)
    with np.errstate(divide="ignore"):
        if family == CLOGLOG:
            return np.log(-np.log1p(-mean))
        return mean if family == GAUSSIAN else 1 / mean if family == GAMMA_INVERSE else np.log(mean)


def unit_deviance(family: int, y: Floats, mean: Floats, dispersion: float) -> Floats:
    """Twice the log density that a row of unit weight loses to a perfect fit, at σ = 1 as in R."""
    if family in BINOMIALS:
        half = special.kl_div(y, mean) + special.kl_div(1.0 - y, 1.0 - mean)
    elif family in COUNTS:
        half = special.kl_div(y, mean)
        if family == NEGATIVE_BINOMIAL and dispersion > 0.0:
            gap = dispersion * (y - mean) / (1.0 + dispersion * mean)
            half = special.rel_entr(y, mean) - (y + 1.0 / dispersion) * np.log1p(gap)
    elif family in GAMMAS:
        half = special.kl_div(1.0, y / mean)
    else:
        half = 0.5 * (y - mean) ** 2
    return 2.0 * np.maximum(half, 0.0)


def deviance_residuals(
    family: int, y: Floats, mean: Floats, trials: Floats, dispersion: float
) -> Floats:
    """The signed roots of the rows' deviances. `trials` are prior weights outside the binomial."""
    return np.sign(y - mean) * np.sqrt(trials * unit_deviance(family, y, mean, dispersion))


def starting_eta(family: int, y: Floats, weights: Floats) -> Floats:
    """A finite stand-in for the link of each response."""
    if family in BINOMIALS:
        mean = (weights * y + 0.5) / (weights + 1.0)
        eta = _link(family, mean)
        return eta + (y - mean) / mean_slope(family, eta)
    if family in COUNTS:
        return np.log(y + 0.5 * min(1.0, y.mean() or 1.0))
    if family in (GAUSSIAN_LOG, GAMMA_LOG):
        floor = 0.1 * np.abs(y).mean() if y.min() <= 0.0 else 0.01 * np.median(y)
        return np.log(np.maximum(y, floor))
    # A line through the reciprocals could cross zero.
    return np.full_like(y, weights.sum() / (weights @ y)) if family == GAMMA_INVERSE else y


def marginal_mean(family: int, eta: ArrayLike, sd: ArrayLike) -> Floats:
    """The mean response when the linear predictor is normal, with mean `eta` and SD `sd`.

    Under the inverse link this is the principal value, and NaN close to the pole.
    """
    eta, sd = np.broadcast_arrays(np.asarray(eta, dtype=float), np.asarray(sd, dtype=float))
    if family in (BINOMIAL, CLOGLOG):
        return _latent_mean(family, eta, sd)
    if family == PROBIT:
        return special.ndtr(eta / np.hypot(1.0, sd))
    if family == GAMMA_INVERSE:
        eta = np.where(eta > _NEAR_POLE * sd, eta, np.nan)
        distance = eta / (np.sqrt(2.0) * np.maximum(sd, 1e-9 * eta))
        return 2.0 * distance * special.dawsn(distance) / eta
    return eta.copy() if family == GAUSSIAN else np.exp(eta + 0.5 * sd**2)


def _latent_mean(family: int, eta: Floats, sd: Floats) -> Floats:
    """P(latent error < normal). Sum over the narrower of the two, so the integrand is smooth."""
    mean, wide = np.empty(eta.shape), sd > 1.0
    refine = 2 if family == CLOGLOG else 1  # Its upper tail falls faster.
    centre, spread = eta[~wide], sd[~wide]
    nodes = _SPACING / refine * np.arange(-14 * refine, 14 * refine + 1)
    weights = special.softmax(-0.5 * nodes**2)
    mean[~wide] = sum(
        w * inverse_link(family, centre + spread * z) for z, w in zip(nodes, weights, strict=True)
    )
    centre, spread = eta[wide], sd[wide]
    nodes = _SPACING / refine * np.arange(-50 * refine, 51)
    weights = mean_slope(family, nodes)
    weights /= weights.sum()
    mean[wide] = sum(
        w * special.ndtr((centre - t) / spread) for t, w in zip(nodes, weights, strict=True)
    )
    return np.minimum(mean, 1.0)


def draw_responses(
    family: int, eta: ArrayLike, trials: ArrayLike, dispersion: float, rng: np.random.Generator
) -> Floats:
    """Draw on the scale of the mean. `trials` are prior weights outside the binomial family.

    A count's weight stands for repeats of its row, which the caller must make.
    """
    mean, trials = inverse_link(family, eta), np.asarray(trials, dtype=float)
    if family in BINOMIALS:
        counts = np.rint(trials).astype(np.int64)
        return rng.binomial(counts, mean) / np.maximum(counts, 1)
    if family in COUNTS:
        if family == NEGATIVE_BINOMIAL and dispersion > 0.0:
            mean = rng.gamma(1.0 / dispersion, dispersion * mean)
        return np.asarray(rng.poisson(mean), dtype=float)
    spread = dispersion / np.where(trials > 0.0, trials, 1.0)
    if family in GAMMAS:
        return np.maximum(rng.gamma(1.0 / spread, spread * mean), np.finfo(float).tiny)
    return rng.normal(mean, np.sqrt(spread))
