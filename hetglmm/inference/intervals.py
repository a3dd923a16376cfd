"""Intervals that allow for how little a few groups say about their own variance."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special

from _modelkit.design.grouping import is_nested
from _modelkit.families import Ordinal
from _modelkit.families.family import Extras
from _modelkit.numerics.compiled import Floats
from hetglmm.design.matrices import Matrices
from hetglmm.inference.prediction import Effects

# Below this, the Monte Carlo error in the degrees of freedom would multiply an upper limit tenfold.
_FEWEST_DF = 3.0


class Spread(NamedTuple):
    """A standard deviation, with what its interval needs besides the replicates."""

    estimate: float
    noise: float = 0.0  # the sampling variance of one group's own effect
    n_groups: float = np.inf  # infinite where their number is no limit to precision
    reml: bool = False

    def limits(self, draws: Floats, alpha: float) -> tuple[float, float]:
        """From the scaled chi-squared law of the variance plus the noise, fitted to the draws."""
        df = self._df(draws**2 + self.noise)
        unbiased = (self.estimate**2 + self.noise) / (1 - (not self.reml) / self.n_groups)
        variances = unbiased * df / special.chdtri(df, [alpha / 2, 1 - alpha / 2]) - self.noise
        lower, upper = np.sqrt(variances.clip(min=0.0))
        return min(lower, self.estimate), max(upper, self.estimate)

    def _df(self, totals: Floats) -> float:
        """Satterthwaite's, up to the groups'."""
        most = min(self.n_groups - 1, 1e12)
        if np.ptp(totals) == 0:
            return most
        df = 2 * totals.mean() ** 2 / totals.var(ddof=1)
        return min(max(df, _FEWEST_DF), most)


def group_noise(matrices: Matrices, mean: Floats, effects: Effects) -> Floats:
    """For each random effect, the variance of its estimate from a typical group by itself."""
    factors, noise = matrices.by_factor(), []
    variances = [(share.loadings**2).sum(axis=1) for share in effects.by_factor()]
    for k, own in enumerate(factors):
        information = _group_scores(own, mean, effects.extras)[1].mean(axis=0)
        variance = pd.Series(1 / np.where(information > 0, information, np.inf), own.random.names)
        for inner, between in zip(factors[:k], variances, strict=False):
            if is_nested(inner.groups, own.groups):
                # The average effect of its few inner groups passes for a group's own.
                share = (own.groups.max() + 1) / (inner.groups.max() + 1)
                added = pd.Series(share * between, inner.random.names)
                variance += added.reindex(variance.index, fill_value=0.0)
        noise.extend(variance)
    return np.array(noise)


def with_dropped_slopes(
    matrices: Matrices, effects: Effects, mean: Floats, fixed_of_random: list[int]
) -> Effects:
    """Give back to each selected effect any variation between groups that selection removed.

    Variation too slight to be selected still adds to the effect's error. Its variance is estimated
    by the moments of DerSimonian and Laird (1986).
    """
    Z, n_groups = matrices.random.values, len(effects.modes)
    is_intercept = np.ptp(Z, axis=0) == 0
    is_selected = np.append(effects.beta != 0, False)[fixed_of_random]
    scores, information = _group_scores(matrices, mean, effects.extras)
    dropped = is_selected & ~is_intercept & ~effects.loadings.any(axis=1)
    columns = [effects.loadings]
    for j in np.flatnonzero(dropped):
        seen = information[:, j] > 1e-10 * information[:, j].max()
        if seen.sum() < 2:
            continue
        u, weights = scores[seen, j], information[seen, j]
        excess = (u**2 / weights).sum() - u.sum() ** 2 / weights.sum() - (seen.sum() - 1)
        variance = max(excess, 0.0) / (weights.sum() - weights @ weights / weights.sum())
        # The slope turns about the data's centre, and is put on the footing of maximum likelihood.
        column, centre = np.zeros(Z.shape[1]), np.average(Z[:, j], weights=matrices.frequencies)
        is_level = is_intercept & (Z[0] != 0)  # A Cox model's strata may have taken it over.
        column[is_level] = -centre / Z[0, is_level]
        column[j] = 1.0
        columns.append(column[:, None] * np.sqrt(variance * (1 - 1 / n_groups)))
    return effects._replace(loadings=np.hstack(columns))


def _group_scores(matrices: Matrices, mean: Floats, extras: Extras) -> tuple[Floats, Floats]:
    """Each group's score and information for each random effect, given the group's intercept.

    The scores are those of a canonical link, or of an ordinal response.
    """
    response, Z, rows = matrices.response, matrices.random.values, np.arange(len(matrices.groups))
    by_group = sparse.csr_array((np.ones(len(rows)), (matrices.groups, rows)))
    sizes = matrices.frequencies * response.trials
    weights = (sizes * response.family.working_weights(mean, matrices.row_values(extras)))[:, None]
    sizes = sizes / response.family.scale(extras)
    if (is_intercept := np.ptp(Z, axis=0) == 0).any():
        centres = (by_group @ (weights * Z)) / (by_group @ weights).clip(min=1e-300)
        centred = Z - ~is_intercept * centres[matrices.groups]
        # A column that is constant within a group must not leave rounding error as information.
        Z = np.where(np.abs(centred) > 1e-12 * np.abs(Z), centred, 0.0)
    family, y = response.family, response.y
    scores = family.scores(y, mean, extras) if isinstance(family, Ordinal) else y - mean
    return by_group @ ((sizes * scores)[:, None] * Z), by_group @ (weights * Z**2)
