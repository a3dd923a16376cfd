"""Whether counts vary more than their family allows, or need less than it was given."""

import math

import numpy as np
from scipy import linalg, special

from _modelkit.families.family import EXTREME
from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.linalg import triangle
from hetglmm.design.matrices import Matrices
from hetglmm.inference.containment import absorbed_df
from hetglmm.inference.prediction import Effects

# With this much more variance than it allows for, a 95% interval covers 91% of the time.
_ENOUGH_TO_MATTER = float(special.ndtri(0.975) / special.ndtri(0.955)) ** 2
_BEYOND_CHANCE = 1e-3


def is_counted(matrices: Matrices) -> bool:
    """Whether the rows are counts whose variance follows from their mean alone."""
    family, trials = matrices.response.family, matrices.response.trials
    if matrices.response.times is not None or family.plain.extras or not family.is_discrete:
        return False
    return not family.is_binomial or bool((trials > 1).any())


def clear_overdispersion(matrices: Matrices, effects: Effects, mean: Floats) -> float:
    """The ratio of the variances, or 0 unless it is both large and beyond chance.

    Pearson's statistic makes much of one event in a row whose mean is small. Farrington's (1996)
    does not, but is too large where small groups have no events. So the lesser counts.
    """
    response, values = matrices.response, matrices.row_values(effects.extras)
    family, n = response.family, response.trials.clip(min=1.0)
    if not family.is_binomial:
        n = np.ones(len(n))
    counts = matrices.frequencies * (response.trials > 1 if family.is_binomial else response.trials)
    centre, variance = family.expected(mean, values), family.variance(mean, values)
    residuals, slope = response.y - centre, 1 - 2 * centre * family.is_binomial
    squares, leans = np.array([n * residuals**2, slope * residuals]) / variance.clip(min=1e-100)
    total, observed = counts.sum(), counts @ squares - max(counts @ leans, 0.0)
    taken = matrices.fixed.values.shape[1] + absorbed_df(matrices, effects, mean)
    left = total * (1 - taken / matrices.nobs)
    if not left >= 1:
        return 0.0
    # A row whose mean is small tells little, and its rare large terms give a long tail.
    skew = 4 * counts @ (1 / (n * variance).clip(min=1e-100) + 2)
    spread = 2 * left
    df = max(8 * spread**3 / (skew * left / total) ** 2, 1.0)
    statistic = df + (observed - left) * math.sqrt(2 * df / spread)
    ratio = float(observed / left)
    is_clear = special.chdtrc(df, max(statistic, 0.0)) < _BEYOND_CHANCE
    return ratio if is_clear and ratio > _ENOUGH_TO_MATTER else 0.0


def unbounded_sides(matrices: Matrices, extras: Floats) -> list[str]:
    """The coefficients that are left open by the rows whose side predictor has not run off."""
    found: list[str] = []
    about = matrices.sides.about if matrices.sides and matrices.response.family.is_discrete else ()
    for bar in dict.fromkeys(column.bar for column in about):
        own = np.flatnonzero([column.bar == bar for column in about])
        W = matrices.W[:, own]
        if not (is_finite := np.abs(W @ extras[own]) < EXTREME).all():
            seen = triangle(W / np.linalg.norm(W, axis=0) * is_finite[:, None])
            free = np.abs(linalg.null_space(seen, rcond=1e-9)).max(axis=1, initial=0.0)
            found += [about[j].name for j in own[free > 1e-6]]
    return found
