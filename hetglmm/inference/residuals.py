"""How far each response lies from its fit, given the groups' effects."""

import numpy as np
from scipy import special

from _modelkit.families.family import Extras
from _modelkit.numerics.compiled import Floats
from hetglmm.design.matrices import Matrices


def raw_residuals(rows: Matrices, mean: Floats, extras: Extras) -> Floats:
    """`mean` is the inverse link, as it is below."""
    return rows.response.y - rows.response.family.expected(mean, rows.row_values(extras))


def pearson_residuals(rows: Matrices, mean: Floats, extras: Extras) -> Floats:
    """Over the root of the variance. As in R, σ is not divided out."""
    family = rows.response.family
    spread = family.variance(mean, rows.row_values(extras)) / family.scale(extras)
    precision = rows.response.trials / spread.clip(min=1e-300)
    return raw_residuals(rows, mean, extras) * np.sqrt(precision)


def deviance_residuals(rows: Matrices, mean: Floats, extras: Extras) -> Floats:
    """The signed roots of the rows' deviances."""
    response = rows.response
    deviance = response.family.deviance(response.y, mean, rows.row_values(extras)).clip(min=0.0)
    return np.sign(raw_residuals(rows, mean, extras)) * np.sqrt(response.trials * deviance)


def quantile_residuals(
    rows: Matrices, mean: Floats, extras: Extras, rng: np.random.Generator
) -> Floats:
    """Standard normal if the model holds: Dunn and Smyth's (1996), randomised for counts."""
    response = rows.response
    family, y = response.family, response.y
    if response.times is not None:  # A censored row would have gone on for an exponential time.
        survived = mean + (1 - y) * rng.exponential(size=len(y))
        return -special.ndtri_exp(-survived.clip(min=1e-300))
    law = family.distribution(mean, response.trials, rows.row_values(extras))
    if family.is_binomial:
        y = np.rint(y * response.trials)
    mass, share = law.pmf(y) if family.is_discrete else 0.0, rng.random(len(y))
    # Each tail is taken from its own side, where it does not round to one.
    below = law.cdf(y - family.is_discrete) + share * mass
    above = law.sf(y) + (1 - share) * mass
    return np.sign(above - below) * special.ndtri(np.minimum(below, above).clip(min=1e-300))
