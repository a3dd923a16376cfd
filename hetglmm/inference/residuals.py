"""How far each response lies from its fit, given the groups' effects."""

import numpy as np
from scipy import special, stats

from _modelkit.families.densities import COUNTS, GAMMAS
from _modelkit.families.responses import variance
from _modelkit.numerics.compiled import Floats
from hetglmm.design.response import NEGATIVE_BINOMIAL, Response


def pearson_residuals(response: Response, mean: Floats, dispersion: float) -> Floats:
    """Over the root of the variance function. As in R, σ is not divided out."""
    family = response.family
    spread = variance(family.code, mean, 1.0 if family.is_scaled else dispersion)
    return (response.y - mean) * np.sqrt(response.trials / spread.clip(min=1e-300))


def quantile_residuals(
    response: Response, mean: Floats, dispersion: float, rng: np.random.Generator
) -> Floats:
    """Standard normal if the model holds: Dunn and Smyth's (1996), randomised for counts."""
    family, y, trials = response.family, response.y, response.trials
    if family.is_binomial:
        law, y = stats.binom(trials.astype(np.int64), mean), np.rint(y * trials)
    elif family == NEGATIVE_BINOMIAL and dispersion > 0.0:
        law = stats.nbinom(1 / dispersion, 1 / (1 + dispersion * mean))
    elif family.code in COUNTS:
        law = stats.poisson(mean)
    elif family.code in GAMMAS:
        law = stats.gamma(trials / dispersion, scale=mean * dispersion / trials)
    else:
        return pearson_residuals(response, mean, dispersion) / np.sqrt(dispersion)
    mass = 0.0 if family.is_scaled else law.pmf(y)
    share = rng.random(len(y))
    # Each tail is taken from its own side, where it does not round to one.
    below = law.cdf(y - (not family.is_scaled)) + share * mass
    above = law.sf(y) + (1 - share) * mass
    return np.sign(above - below) * special.ndtri(np.minimum(below, above).clip(min=1e-300))
