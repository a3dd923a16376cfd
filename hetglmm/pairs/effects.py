"""How well a pair fits, which way it points, by how much, and how well the studies agree."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import xlogy

from _modelkit.numerics.compiled import Floats, Ints, ints
from hetglmm.pairs.counts import Narrow, StudyCells, count_pairs
from hetglmm.pairs.scores import DECIMALS, fit_pairs

# An effect or its spread beyond this many logits comes of separation within studies.
_RUNAWAY = 10.0


class PairEffects(NamedTuple):
    """The columns that `screen_pairs` describes, for each pair."""

    loglik: Floats
    direction: Ints
    effect: Floats
    effect_sd: Floats
    n_agree: Ints
    n_studies: Ints


def pair_effects(
    ranks: Narrow, cells: StudyCells, first: ArrayLike, second: ArrayLike
) -> PairEffects:
    """The effect of each column `first` > `second` in `y ~ pair + (pair | study)`."""
    counts = count_pairs(ranks, cells, first, second)
    fits = fit_pairs(counts, cells.totals)
    # Pairs by studies by classes.
    above, below = (n.reshape(len(n), n.shape[1] // 2, 2) for n in (counts, cells.totals - counts))
    effect = (fits.means[:, 1] - fits.means[:, 0]).round(DECIMALS) + 0.0
    sd = np.linalg.norm(fits.roots[:, 1] - fits.roots[:, 0], axis=1).round(DECIMALS)
    effect[np.maximum(abs(effect), sd) > _RUNAWAY] = np.nan
    # A side of one class has no finite logit, and an empty side has none at all.
    pooled = _log_odds_ratio(above.sum(axis=1), below.sum(axis=1))
    effect = np.where(np.isfinite(pooled), effect, pooled)

    # Where there is no estimate, the sign of Mantel and Haenszel's still gives a direction.
    cross = 1.0 * above[..., 0] * below[..., 1] - 1.0 * above[..., 1] * below[..., 0]
    excess = (cross / (above + below).sum(axis=2)).sum(axis=1).round(DECIMALS)
    direction = ints(np.sign(np.where(np.isnan(effect), excess, effect)))
    own = _log_odds_ratio(above, below)
    n_studies = (~np.isnan(own)).sum(axis=1)
    n_agree = (np.sign(own) == direction[:, None]).sum(axis=1)
    sd[~np.isfinite(effect) | (n_studies < 2)] = np.nan
    loglik = fits.loglik if above.shape[1] > 1 else _saturated(above) + _saturated(below)
    return PairEffects(loglik.round(DECIMALS) + 0.0, direction, effect, sd, n_agree, n_studies)


def _saturated(side: Ints) -> Floats:
    """One study's exact log-likelihood on one side of each pair."""
    return xlogy(side, side / side.sum(axis=2, keepdims=True).clip(min=1)).sum(axis=(1, 2))


def _log_odds_ratio(above: Ints, below: Ints) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(1.0 * above[..., 0] * below[..., 1] / (1.0 * above[..., 1] * below[..., 0]))
