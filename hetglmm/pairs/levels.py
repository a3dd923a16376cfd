"""Pairs and an ordinal response: the scores of its levels, and the chosen pairs' effects."""

import numpy as np

from _modelkit.families import Ordinal
from _modelkit.mixed.fit import fit_mixed
from _modelkit.mixed.sparse.data import GroupingFactor, mixed_data
from _modelkit.numerics.compiled import Bools, Floats, Ints, floats, ints
from hetglmm.pairs.effects import PairEffects, with_agreement
from hetglmm.pairs.scores import DECIMALS, RUNAWAY


def ridits(y: Floats, counts: Floats, strata: Ints) -> Floats:
    """The share of each row's stratum that is below its level, with ties counted as half.

    Less ½, they are half the scores of a cumulative logit with the stratum's own thresholds.
    """
    table = _table(y, counts, strata)
    shares = table / table.sum(axis=1, keepdims=True).clip(min=1e-300)
    return (shares.cumsum(axis=1) - 0.5 * shares)[strata, ints(y)]


def _table(y: Floats, counts: Floats, strata: Ints) -> Floats:
    """Strata by levels."""
    table = np.zeros((strata.max() + 1, int(y.max()) + 1))
    np.add.at(table, (strata, ints(y)), counts)
    return table


def ordinal_effects(indicators: Bools, y: Floats, counts: Floats, studies: Ints) -> PairEffects:
    """Those of each column in the cumulative logit model `y ~ pair + (pair | study)`."""
    used = counts > 0
    indicators, counts = indicators[used], counts[used]
    y = floats(np.unique(y[used], return_inverse=True)[1])
    studies = np.unique(studies[used], return_inverse=True)[1]
    whole, centred = _table(y, counts, studies), ridits(y, counts, studies) - 0.5
    above = np.reshape([_table(y, counts * x, studies) for x in indicators.T], (-1, *whole.shape))
    fits = [_fit(np.array([whole - own, own])) for own in above]
    loglik, effect, sd = np.reshape(fits, (-1, 3)).T.round(DECIMALS) + 0.0
    excess = np.zeros((len(whole), len(above)))
    np.add.at(excess, studies, (counts * centred)[:, None] * indicators)
    sizes, varies = above.sum(axis=2), np.count_nonzero(whole, axis=1) > 1
    compares = (sizes > 0) & (sizes < whole.sum(axis=1)) & varies
    own = np.where(compares, excess.T.round(DECIMALS), np.nan)
    return with_agreement(loglik, effect, sd, excess.sum(axis=0), own)


def _fit(table: Floats) -> tuple[float, float, float]:
    """The log-likelihood, the effect and its SD, from counts by side, study and level."""
    side, study, level = np.nonzero(table)
    Z = np.column_stack([np.ones(len(side)), side])[:, : 1 + np.ptp(side)]
    factors = [GroupingFactor(study, Z, [Z.shape[1]])] * (table.shape[1] > 1)
    family, counts = Ordinal("logit", tuple(range(table.shape[2]))), table[side, study, level]
    data = mixed_data(floats(level), Z[:, 1:], factors, family, frequencies=counts)
    found = fit_mixed(data, errors=False)
    if not np.ptp(side):
        return found.loglik, np.nan, np.nan
    if found.separating:
        return found.loglik, np.inf * np.sign(found.beta[0]), np.nan
    effect, sd = found.beta[0], np.linalg.norm(found.gamma[1:])
    is_sound = found.converged and max(abs(effect), sd) <= RUNAWAY
    return found.loglik, effect if is_sound else np.nan, float(sd)
