"""P-values and limits that allow for making several comparisons at once."""

import math

import numpy as np
from scipy import optimize, special, stats
from statsmodels.stats.multitest import multipletests

from _modelkit.numerics.compiled import Floats
from _modelkit.results.ranges import range_quantile, range_tail

ADJUSTMENTS = ("none", "tukey", "dunnett", "holm", "bonferroni", "sidak")
_NORMAL = 1e5  # degrees of freedom at which Student's law is the normal one to five digits
_POINTS = 4_000  # of the quasi-random integral, for each comparison


def adjusted(method: str, pvalues: Floats, df: Floats, correlation: Floats) -> Floats:
    """The two-sided `pvalues` of one family."""
    count = len(pvalues)
    if count == 1 or method == "none":
        return pvalues
    if method in ("holm", "bonferroni", "sidak"):
        return multipletests(pvalues, method=method)[1]
    statistics, df = -special.stdtrit(df, pvalues.clip(min=1e-300) / 2), df.clip(max=_NORMAL)
    if method == "tukey":
        return range_tail(np.sqrt(2) * statistics.clip(max=1e100), _n_means(count), df)
    found = [_beyond(t, own, correlation) for t, own in zip(statistics, df, strict=True)]
    # The integral does not resolve a tiny tail, for which Bonferroni's bound stands.
    bound = np.minimum(count * pvalues, 1.0)
    return np.where(bound < 1e-4, bound, np.clip(found, pvalues, bound))


def each_alpha(method: str, alpha: float, df: Floats, correlation: Floats) -> Floats:
    """For each comparison of a family, the level at which all their limits hold together.

    Holm's method has no limits of its own, and takes Bonferroni's.
    """
    count = len(df)
    if count == 1 or method == "none":
        return np.full(count, alpha)
    if method in ("holm", "bonferroni", "sidak"):
        return np.full(
            count, 1 - (1 - alpha) ** (1 / count) if method == "sidak" else alpha / count
        )
    distinct, place = np.unique(df.clip(max=_NORMAL), return_inverse=True)
    if method == "tukey":
        critical = range_quantile(alpha, _n_means(count), distinct) / np.sqrt(2)
    else:
        critical = np.array([_dunnett(alpha, own, correlation) for own in distinct.tolist()])
    return 2 * special.stdtr(df, -critical[place])


def _n_means(n_pairs: int) -> float:
    """As in emmeans, pairs that cannot be estimated do not count."""
    return (1 + math.sqrt(1 + 8 * n_pairs)) / 2


def _dunnett(alpha: float, df: float, correlation: Floats) -> float:
    least, most = -special.stdtrit(df, [alpha / 1.9, alpha / 2.1 / len(correlation)])
    return optimize.brentq(lambda t: _beyond(t, df, correlation) - alpha, least, most, xtol=1e-4)


def _beyond(statistic: float, df: float, correlation: Floats) -> float:
    """The chance that some comparison is as extreme. Its seed is fixed, so that it is smooth."""
    corner = np.full(len(correlation), statistic)
    inside = stats.multivariate_t.cdf(
        corner,
        shape=correlation,
        df=df,
        allow_singular=True,
        maxpts=_POINTS * len(corner),
        lower_limit=-corner,
        random_state=np.random.default_rng(0),
    )
    return float(1 - inside)
