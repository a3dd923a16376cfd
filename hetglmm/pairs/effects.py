"""How well a pair fits, which way it points, by how much, and how well the studies agree."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import xlogy

from _modelkit.numerics.compiled import Floats, Ints, ints
from _modelkit.survival.hazard import Times
from hetglmm.pairs.counts import Narrow, count_pairs, sort_into_cells, study_risk_sets
from hetglmm.pairs.hazard_ratios import SplitRiskSets
from hetglmm.pairs.scores import DECIMALS, RUNAWAY, fit_pairs


class PairEffects(NamedTuple):
    """The columns that `screen_pairs` describes, for each pair."""

    loglik: Floats
    direction: Ints
    effect: Floats
    effect_sd: Floats
    n_agree: Ints
    n_studies: Ints


def pair_effects(
    ranks: Narrow,
    first: Ints,
    second: Ints,
    successes: ArrayLike,
    trials: ArrayLike,
    group_codes: ArrayLike,
    times: Times | None = None,
) -> PairEffects:
    """The effect of each column `first` > `second` in `y ~ pair + (pair | study)`."""
    cells = sort_into_cells(successes, trials, group_codes, times)
    counts = count_pairs(ranks, cells, first, second)
    fits = fit_pairs(counts, cells.totals, cells.is_survival)
    if times:
        studies = ints(group_codes)
        sets = study_risk_sets(successes, trials, studies, times)
        split = SplitRiskSets(sets, studies, ranks[:, first] > ranks[:, second])
        effect, sd = (own.round(DECIMALS) + 0.0 for own in split.log_hazard_ratios())
        excess = split.excess.round(DECIMALS)
        own = np.where(split.is_informative, excess, np.nan)
        return with_agreement(fits.loglik + split.null_loglik, effect, sd, excess.sum(axis=1), own)
    # Pairs by studies by classes.
    above, below = (n.reshape(len(n), n.shape[1] // 2, 2) for n in (counts, cells.totals - counts))
    effect, sd = fits.effect.round(DECIMALS) + 0.0, fits.sd.round(DECIMALS)
    effect[np.maximum(abs(effect), sd) > RUNAWAY] = np.nan
    # A side of one class has no finite logit, and an empty side has none at all.
    pooled = _log_odds_ratio(above.sum(axis=1), below.sum(axis=1))
    effect = np.where(np.isfinite(pooled), effect, pooled)

    cross = 1.0 * above[..., 0] * below[..., 1] - 1.0 * above[..., 1] * below[..., 0]
    excess = (cross / (above + below).sum(axis=2)).sum(axis=1)
    loglik = fits.loglik if above.shape[1] > 1 else _saturated(above) + _saturated(below)
    return with_agreement(loglik, effect, sd, excess, _log_odds_ratio(above, below))


def with_agreement(
    loglik: Floats, effect: Floats, sd: Floats, excess: Floats, own: Floats
) -> PairEffects:
    """`own` has the sign of each study's effect, or is NaN.

    Where there is no estimate, Mantel and Haenszel's `excess` of events still gives a direction.
    """
    direction = ints(np.sign(np.where(np.isnan(effect), excess.round(DECIMALS), effect)))
    n_studies = (~np.isnan(own)).sum(axis=1)
    n_agree = (np.sign(own) == direction[:, None]).sum(axis=1)
    sd[~np.isfinite(effect) | (n_studies < 2)] = np.nan
    return PairEffects(loglik.round(DECIMALS) + 0.0, direction, effect, sd, n_agree, n_studies)


def _saturated(side: Ints) -> Floats:
    """One study's exact log-likelihood on one side of each pair."""
    return xlogy(side, side / side.sum(axis=2, keepdims=True).clip(min=1)).sum(axis=(1, 2))


def _log_odds_ratio(above: Ints, below: Ints) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(1.0 * above[..., 0] * below[..., 1] / (1.0 * above[..., 1] * below[..., 0]))
