"""P-values and limits that allow for making several comparisons at once."""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
from scipy import optimize, special, stats
from statsmodels.stats.multitest import multipletests

from _modelkit.numerics.compiled import Floats, floats
from _modelkit.results.ranges import range_tail

ADJUSTMENTS = ("none", "tukey", "dunnett", "holm", "bonferroni", "sidak")
_NORMAL = 1e6  # degrees of freedom at which Student's law is the normal one to five digits
_DIRECTIONS, _MOST_NUMBERS, _BINS = 2**14, 2**22, 400

Tail = Callable[[Floats, Floats], Floats]  # of statistics, on their degrees of freedom


def adjusted(
    method: str, pvalues: Floats, df: Floats, correlation: Floats, alpha: float
) -> tuple[Floats, Floats]:
    """The two-sided `pvalues` of one family, and the levels at which all its limits hold together.

    Holm's method has no limits of its own, and takes Bonferroni's.
    """
    count = len(pvalues)
    if count == 1 or method == "none":
        return pvalues, np.full(count, alpha)
    if method == "holm":  # statsmodels' own runs the garbage collector, for 0.1 s a family.
        ranks = pvalues.argsort().argsort()
        stepped = np.maximum.accumulate(np.sort(pvalues) * np.arange(count, 0, -1))
        return stepped[ranks].clip(max=1.0), np.full(count, alpha / count)
    if method in ("bonferroni", "sidak"):
        each = 1 - (1 - alpha) ** (1 / count) if method == "sidak" else alpha / count
        return multipletests(pvalues, method=method)[1], np.full(count, each)
    if method == "tukey":
        # As in emmeans, pairs that cannot be estimated do not count.
        tail: Tail = partial(_tukey, (1 + math.sqrt(1 + 8 * count)) / 2)
    else:
        tail = _Dunnett(correlation)
    statistics = -special.stdtrit(df, pvalues.clip(min=1e-300) / 2).clip(min=-1e100)
    distinct, place = np.unique(df := df.clip(max=_NORMAL), return_inverse=True)

    def excess(log_t: Floats) -> Floats:
        return np.log(tail(np.exp(np.atleast_1d(log_t)), distinct) / alpha).squeeze()

    start = np.log(-special.stdtrit(distinct, alpha / 2 / count**0.8)).squeeze()[()]
    critical = np.exp(np.atleast_1d(optimize.newton(excess, start, tol=1e-8)))
    return tail(statistics, df).clip(pvalues, 1.0), 2 * special.stdtr(df, -critical[place])


def _tukey(n_means: float, statistics: Floats, df: Floats) -> Floats:
    return range_tail(math.sqrt(2) * statistics, n_means, df)


class _Dunnett:
    """The chance that some comparison is as extreme as each statistic.

    Along any direction the normal vector's length has a known law, so only directions are sampled,
    by a fixed quasi-random sequence. They give the ratio to Bonferroni's bound, which suits the
    far tail as well, and comparisons that repeat each other.
    """

    def __init__(self, correlation: Floats) -> None:
        values, vectors = np.linalg.eigh(correlation)
        axes = (vectors * np.sqrt(values.clip(min=0.0)))[:, values > 1e-10]
        self._count, self._rank = axes.shape
        power = math.floor(math.log2(min(_DIRECTIONS, _MOST_NUMBERS / self._count)))
        sizes = np.abs(_directions(self._rank, power) @ axes.T)
        self._largest, self._each = _binned(sizes.max(axis=1)), _binned(sizes.ravel())

    def __call__(self, statistics: Floats, df: Floats) -> Floats:
        ratios, df = np.c_[statistics**2 / self._rank], np.c_[df]
        some, every = (
            special.fdtrc(self._rank, df, ratios / sizes**2) @ counts
            for sizes, counts in (self._largest, self._each)
        )
        share = np.divide(some, every, out=np.ones(len(some)), where=every > 0)
        return 2 * special.stdtr(df[:, 0], -statistics) * self._count * share


@lru_cache(8)
def _directions(rank: int, power: int) -> Floats:
    normal = special.ndtri(stats.qmc.Sobol(rank, seed=0).random_base2(power) + 2.0**-31)
    return normal / np.linalg.norm(normal, axis=1, keepdims=True)


def _binned(sizes: Floats) -> tuple[Floats, Floats]:
    """The mean and the count of each narrow bin."""
    bins = (sizes * _BINS).astype(np.int64)
    counts, sums = np.bincount(bins), np.bincount(bins, sizes)
    return (sums[counts > 0] / counts[counts > 0]).clip(min=1e-9), floats(counts[counts > 0])
