"""From the linear predictor to the response: means, means over random effects, and draws."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from _modelkit.compiled import Floats
from hetglmm.engine.families import BINOMIAL, POISSON

# The trapezoid rule converges geometrically on these smooth integrands: to 1e-10 at this spacing.
_SPACING = 0.6


def inverse_link(family: int, eta: ArrayLike) -> Floats:
    """The mean response at η."""
    eta = np.asarray(eta, dtype=float)
    if family == BINOMIAL:
        return special.expit(eta)
    return np.exp(eta) if family == POISSON else eta


def starting_eta(family: int, y: Floats, weights: Floats) -> Floats:
    """A finite stand-in for the link of each response."""
    if family == BINOMIAL:
        mean = (weights * y + 0.5) / (weights + 1.0)
        return np.log(mean / (1.0 - mean)) + (y - mean) / (mean * (1.0 - mean))
    return np.log(y + 0.5 * min(1.0, y.mean() or 1.0)) if family == POISSON else y


def marginal_mean(family: int, eta: ArrayLike, sd: ArrayLike) -> Floats:
    """The mean response when the linear predictor is normal, with mean `eta` and SD `sd`."""
    eta, sd = np.broadcast_arrays(np.asarray(eta, dtype=float), np.asarray(sd, dtype=float))
    if family != BINOMIAL:
        return np.exp(eta + 0.5 * sd**2) if family == POISSON else eta.copy()
    # This is P(logistic < normal). Sum over the narrower of the two, so the integrand is smooth.
    mean, wide = np.empty(eta.shape), sd > 1.0
    centre, spread = eta[~wide], sd[~wide]
    nodes = _SPACING * np.arange(-14, 15)
    weights = special.softmax(-0.5 * nodes**2)
    mean[~wide] = sum(
        w * special.expit(centre + spread * z) for z, w in zip(nodes, weights, strict=True)
    )
    centre, spread = eta[wide], sd[wide]
    nodes = _SPACING * np.arange(-50, 51)
    weights = special.softmax(-2.0 * np.logaddexp(nodes / 2, -nodes / 2))
    mean[wide] = sum(
        w * special.ndtr((centre - t) / spread) for t, w in zip(nodes, weights, strict=True)
    )
    return np.minimum(mean, 1.0)


def draw_responses(
    family: int, eta: ArrayLike, trials: ArrayLike, dispersion: float, rng: np.random.Generator
) -> Floats:
    """Draw on the scale of the mean. `trials` are prior weights outside the binomial family."""
    mean, trials = inverse_link(family, eta), np.asarray(trials, dtype=float)
    if family == BINOMIAL:
        counts = np.rint(trials).astype(np.int64)
        return rng.binomial(counts, mean) / np.maximum(counts, 1)
    if family == POISSON:
        return np.asarray(rng.poisson(mean), dtype=float)
    return rng.normal(mean, np.sqrt(dispersion / trials))
