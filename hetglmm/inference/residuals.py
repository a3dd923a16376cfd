"""How far each response lies from its fit, given the groups' effects."""

import numpy as np
from scipy import special

from _modelkit.families.family import Extras
from _modelkit.numerics.compiled import Floats
from hetglmm.design.response import Response


def pearson_residuals(response: Response, mean: Floats, extras: Extras) -> Floats:
    """Over the root of the variance. As in R, σ is not divided out."""
    spread = response.family.variance(mean, extras) / response.family.scale(extras)
    return (response.y - mean) * np.sqrt(response.trials / spread.clip(min=1e-300))


def deviance_residuals(response: Response, mean: Floats, extras: Extras) -> Floats:
    """The signed roots of the rows' deviances."""
    deviance = response.family.deviance(response.y, mean, extras).clip(min=0.0)
    return np.sign(response.y - mean) * np.sqrt(response.trials * deviance)


def quantile_residuals(
    response: Response, mean: Floats, extras: Extras, rng: np.random.Generator
) -> Floats:
    """Standard normal if the model holds: Dunn and Smyth's (1996), randomised for counts."""
    family, y = response.family, response.y
    if response.times is not None:  # A censored row would have gone on for an exponential time.
        survived = mean + (1 - y) * rng.exponential(size=len(y))
        return -special.ndtri_exp(-survived.clip(min=1e-300))
    law = family.distribution(mean, response.trials, extras)
    if family.is_binomial:
        y = np.rint(y * response.trials)
    mass, share = law.pmf(y) if family.is_discrete else 0.0, rng.random(len(y))
    # Each tail is taken from its own side, where it does not round to one.
    below = law.cdf(y - family.is_discrete) + share * mass
    above = law.sf(y) + (1 - share) * mass
    return np.sign(above - below) * special.ndtri(np.minimum(below, above).clip(min=1e-300))
