"""The rows of a Cox model as the engines take them, from a first fit without random effects."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from _modelkit.families import Cox
from _modelkit.mixed.sparse.data import AtRisk, GroupingFactor, MixedData, mixed_data
from _modelkit.numerics.compiled import Floats, Ints, floats, ints
from _modelkit.numerics.newton import backtrack, less_rounding
from _modelkit.survival.cox import partial_likelihood
from _modelkit.survival.hazard import RiskSets

_STEPS = 60
_TOLERANCE = 1e-12  # on the squared distance to the maximum, in standard errors
# A step that gains nothing and yet moves a log hazard ratio by this much has no maximum ahead.
_RUNNING = 1e-2
_LARGEST_SPAN = 60.0  # of the log relative hazards, in the fit that the others start from


def cox_data(
    risk_sets: RiskSets, X: Floats, factors: Sequence[GroupingFactor], offset: Floats
) -> MixedData:
    """Rows that are in no risk set are left out. X has no intercept."""
    exposed, stratum = risk_sets.is_exposed, risk_sets.times.stratum
    shares = risk_sets.weight * exposed / (risk_sets.weight @ exposed)
    centre, level = floats(shares @ X), float(shares @ offset)
    X, offset = (X - centre) * exposed[:, None], (offset - level) * exposed
    beta, separating = _pooled(risk_sets, X, offset)
    risk = np.exp(offset + X @ beta) * exposed
    weights = risk_sets.expected(risk_sets.weight * risk)
    means = [absorbed_means(factor, stratum, weights) for factor in factors]
    return mixed_data(
        1.0 * (risk_sets.events > 0),
        X,
        [f._replace(Z=floats(f.Z) - mean[stratum]) for f, mean in zip(factors, means, strict=True)],
        Cox("log"),
        trials=exposed,
        frequencies=risk_sets.weight,
        offset=offset,
        at_risk=AtRisk(risk_sets.times, risk, beta, separating),
    )


def absorbed_means(factor: tuple[Any, ...], stratum: Ints, weights: Floats) -> Floats:
    """Of a factor's Z, in each stratum that lies within one group and so takes over that part."""
    codes, Z, seen = ints(factor[0]), np.asarray(factor[1]), weights > 0
    some = np.zeros(stratum.max() + 1, dtype=np.int64)
    some[stratum[seen]] = codes[seen]
    totals = np.bincount(stratum, weights)
    is_within = (np.bincount(stratum, seen & (codes != some[stratum])) == 0) & (totals > 0)
    if not is_within.any():
        return np.zeros((len(some), Z.shape[1]))
    shares = weights * is_within[stratum] / totals.clip(min=1e-300)[stratum]
    return floats(sparse.csr_array((shares, (stratum, np.arange(len(Z))))) @ Z)


def _pooled(risk_sets: RiskSets, X: Floats, offset: Floats) -> tuple[Floats, tuple[int, ...]]:
    """Cox's estimate, and the columns along which the partial likelihood rises for ever.

    It then does so whatever the random effects.
    """
    if not X.shape[1]:
        return np.zeros(0), ()
    spans = np.ptp(X, axis=0)
    data = risk_sets.with_columns(X / spans)
    weight = risk_sets.weight * np.exp(offset) * risk_sets.is_exposed
    fit = moderate = partial_likelihood(data, weight, np.zeros(len(spans)))
    step = fit.direction
    for _ in range(_STEPS):
        if not np.sum((fit.direction @ np.tril(fit.factor)) ** 2) > _TOLERANCE:
            step = fit.direction if fit.direction.any() else step
            break
        step, start = fit.direction, fit.params
        moved = backtrack(
            lambda share: partial_likelihood(data, weight, start + share * step),  # noqa: B023
            lambda trial: trial.loglik,
            less_rounding(fit.loglik),
        )
        if moved is None:
            break
        fit = moved
        moderate = fit if np.ptp(data.x @ fit.params) < _LARGEST_SPAN else moderate
    is_running = np.ptp(data.x @ step) > _RUNNING
    if not is_running:
        return fit.params / spans, ()
    running = np.abs(step) > _RUNNING * np.abs(step).max()
    return moderate.params / spans, tuple(np.flatnonzero(running).tolist())
