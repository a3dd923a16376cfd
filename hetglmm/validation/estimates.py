"""An estimate in one held-out study, and the mean of such estimates over the studies."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from _modelkit.numerics.compiled import Floats
from hetglmm.replication.pooling import Pooled


class Estimate(NamedTuple):
    """A value with its limits, and the variance that sampling the study's rows gives it."""

    value: float = math.nan
    lower: float = math.nan
    upper: float = math.nan
    variance: float = math.nan


def student(value: float, variance: float, df: float, alpha: float) -> Estimate:
    """Student's interval."""
    reach = stdtrit(df, 1.0 - alpha / 2.0) * math.sqrt(variance)
    return Estimate(value, value - reach, value + reach, variance)


def proportion(hits: float, total: float, alpha: float) -> Estimate:
    """Wilson's interval, with Agresti and Coull's variance, which is never zero."""
    if total == 0:
        return Estimate()
    z = ndtri(1.0 - alpha / 2.0)
    share, padded = hits / total, total + z**2
    centre = (hits + z**2 / 2.0) / padded
    reach = z * math.sqrt(hits * (1.0 - share) + z**2 / 4.0) / padded
    lower, upper = np.clip([centre - reach, centre + reach], [0.0, share], [share, 1.0])
    return Estimate(share, lower, upper, centre * (1.0 - centre) / padded)


def over_studies(
    estimates: Sequence[Estimate],
    alpha: float,
    new_studies: bool,
    by_precision: bool = False,
    sizes: Floats | None = None,
) -> tuple[Estimate, int]:
    """The mean, weighted by any `sizes`, and the number of studies in which the value is defined.

    Each study trains the fits that predict the others, which can double the variance of the mean.
    Nadeau and Bengio's (2003) factor allows for that. The mean in these very studies has only the
    sampling error of their rows. That is also the least for `new_studies`, as a few studies can
    agree by luck.
    """
    values, _, _, within = np.array(estimates, dtype=float).T
    defined = np.isfinite(values)
    values, within, k = values[defined], np.nan_to_num(within[defined]), int(defined.sum())
    if k < 2:
        return Estimate(*values), k
    weights = np.full(k, 1.0 / k) if sizes is None else sizes[defined] / sizes[defined].sum()
    if by_precision and within.all():
        fixed = Pooled(values, within, 0.0)  # and then at DerSimonian and Laird's τ²
        weights = fixed.at(max(fixed.q / fixed.df - 1.0, 0.0) * fixed.typical_variance).weights
        weights /= weights.sum()
    mean, factor = weights @ values, 1.0 + k / (k - 1)
    own = student(mean, factor * weights**2 @ within, math.inf, alpha)
    shares, df = (weights / (k - 1), k - 1) if sizes is None else _sandwich(weights)
    across = student(mean, factor * shares @ (values - mean) ** 2, df, alpha)
    return across if new_studies and across.upper > own.upper else own, k


def _sandwich(weights: Floats) -> tuple[Floats, float]:
    """What each squared residual adds to a weighted mean's variance, and that variance's df.

    Sizes are not precisions, since the studies' true scores differ. So this is unbiased if all
    vary alike, and has Satterthwaite's degrees of freedom there (Bell and McCaffrey 2002).
    """
    covariance = np.eye(len(weights)) - np.add.outer(weights, weights) + weights @ weights
    shares = weights**2 / covariance.diagonal()
    return shares, float((weights @ weights) ** 2 / (shares @ covariance**2 @ shares))
