"""The shares of the variance that the fixed effects and each grouping factor explain."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from _modelkit.families import ZeroInflated
from _modelkit.families.family import Extras
from _modelkit.numerics.compiled import Floats
from hetglmm.design.matrices import Matrices
from hetglmm.design.specification import Specification
from hetglmm.inference.prediction import Effects

# Of the logistic, normal and extreme-value errors behind a binary response.
_LATENT_VARIANCES = {"logit": np.pi**2 / 3, "probit": 1.0, "cloglog": np.pi**2 / 6}


class Shares(NamedTuple):
    icc: pd.Series  # each factor's, of the variance that the fixed effects leave
    r_squared: pd.Series  # that of the fixed effects, and that of all effects


def variance_shares(spec: Specification, matrices: Matrices, effects: Effects) -> Shares:
    fixed, between, residual = _variances(spec, matrices, effects)
    explained = pd.Series({"marginal": fixed, "conditional": fixed + between.sum()})
    return Shares(
        (between / (between.sum() + residual)).rename("icc"),
        (explained / (explained["conditional"] + residual)).rename("r_squared"),
    )


def _variances(
    spec: Specification, matrices: Matrices, effects: Effects
) -> tuple[float, pd.Series, float]:
    """On the scale of the link: of the fixed effects, of each factor, and of one observation."""
    Z = matrices.random.values
    counts = matrices.frequencies * (matrices.response.trials > 0)
    if times := matrices.response.times:
        counts = times.patients(matrices.response.y, counts)
    between, residual = {}, _observation_variance(matrices, effects.extras, counts)
    for grouping, own in zip(spec.groupings, effects.by_factor(), strict=True):
        share = np.average(((Z[:, own.columns] @ own.loadings) ** 2).sum(axis=1), weights=counts)
        if len(spec.groupings) > 1 and len(own.modes) == matrices.frequencies.sum():
            residual += share  # A level for each row is overdispersion, and explains nothing.
        else:
            between[grouping.name] = share
    fixed = np.cov(matrices.fixed.values @ effects.beta, aweights=counts, ddof=0)
    fixed = fixed * counts.sum() / (counts.sum() - 1)
    return float(fixed), pd.Series(between, dtype=float), residual


def _observation_variance(matrices: Matrices, extras: Extras, counts: Floats) -> float:
    """After Nakagawa, Johnson and Schielzeth (2017), at the mean response."""
    response, family = matrices.response, matrices.response.family
    if family.is_binomial or family.is_ordinal:
        return _LATENT_VARIANCES[family.link]
    if response.times is not None:  # A log cumulative hazard has the extreme-value law.
        return _LATENT_VARIANCES["cloglog"]
    weights = counts * response.trials
    mean = np.array(np.average(response.y, weights=weights))
    seen = counts > 0
    is_scaled, extras = family.plain.is_scaled, matrices.row_values(extras)
    noise = np.average(1 / response.trials[seen], weights=counts[seen]) if is_scaled else 1.0
    if isinstance(family, ZeroInflated):  # The effects explain the counts, and not the extra zeros.
        mean = mean / np.average(1 - extras[0], weights=weights)
        family, extras = family.base, extras[2:]
    if family.link == "log":
        each = np.log1p(noise * family.variance(mean, extras) / mean**2)
    else:
        each = noise / family.working_weights(mean, extras)
    return float(np.average(each, weights=counts) if np.ndim(each) else each)
