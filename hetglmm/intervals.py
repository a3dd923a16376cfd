"""Bootstrap intervals that allow for how little a few groups say about their own variance."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special

from _modelkit.compiled import Bools, Floats
from hetglmm.matrices import Matrices
from hetglmm.response import BINOMIAL, GAUSSIAN


class Spread(NamedTuple):
    """A standard deviation, with what its interval needs besides the replicates."""

    estimate: float
    noise: float = 0.0  # the sampling variance of one group's own effect
    n_groups: float = np.inf  # infinite where their number is no limit to precision

    def limits(self, draws: Floats, alpha: float) -> tuple[float, float]:
        """From the scaled chi-squared law of the variance plus the noise, fitted to the draws."""
        totals = draws**2 + self.noise
        with np.errstate(divide="ignore", invalid="ignore"):
            df = np.fmin(2 * totals.mean() ** 2 / totals.var(ddof=1), min(self.n_groups - 1, 1e12))
            unbiased = (self.estimate**2 + self.noise) / (1 - 1 / np.float64(self.n_groups))
            variances = unbiased * df / special.chdtri(df, [alpha / 2, 1 - alpha / 2]) - self.noise
        lower, upper = np.sqrt(variances.clip(min=0.0))
        return min(lower, self.estimate), max(upper, self.estimate)


def between_group_df(matrices: Matrices, kept: Bools, varying: Bools) -> Floats:
    """Degrees of freedom of the `kept` fixed effects, given which random effects are `varying`.

    A column that within every group is a multiple of a random one is learned from the groups
    alone, and all such columns share their number. Any other column has no limit.
    """
    X, Z = matrices.fixed.values[:, kept], matrices.random.values
    by_group = _group_sums(matrices)
    squares = by_group @ X**2
    df = np.full(X.shape[1], np.inf)
    for z, varies in zip(Z.T, varying, strict=True):
        products, z_squares = by_group @ (X * z[:, None]), (by_group @ z**2)[:, None]
        explained = products**2 / np.where(z_squares > 0, z_squares, np.inf)
        contained = (explained >= (1 - 1e-10) * squares).all(axis=0)
        left = max(by_group.shape[0] - contained.sum(), 1)
        # A variance of zero cannot be too large, so only one of its two tails remains.
        df[contained] = np.minimum(df[contained], left if varies else 2 * left)
    return df


def group_noise(matrices: Matrices, mean: Floats, dispersion: float) -> Floats:
    """For each random effect, the variance of its estimate from a typical group by itself."""
    family, Z = matrices.response.family, matrices.random.values
    variance = mean * (1 - mean) if family == BINOMIAL else 1.0 if family == GAUSSIAN else mean
    weights = matrices.frequencies * matrices.response.trials * variance / dispersion
    by_group = _group_sums(matrices)
    information = weights @ Z**2
    is_intercept = np.ptp(Z, axis=0) == 0
    if is_intercept.any():
        sums, totals = by_group @ (weights[:, None] * Z), (by_group @ weights).clip(min=1e-300)
        information = information - ~is_intercept * ((1 / totals) @ sums**2)
    return by_group.shape[0] / np.where(information > 0, information, np.inf)


def t_limits(estimates: pd.Series, errors: pd.Series, df: pd.Series, alpha: float) -> pd.DataFrame:
    """Student's limits, in columns 0 and 1."""
    margin = -special.stdtrit(df, alpha / 2) * errors
    return pd.DataFrame({0: estimates - margin, 1: estimates + margin})


def _group_sums(matrices: Matrices) -> sparse.csr_array:
    rows = np.arange(len(matrices.groups))
    return sparse.csr_array((np.ones(len(rows)), (matrices.groups, rows)))
