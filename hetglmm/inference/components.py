"""Standard deviations and correlations of the random effects, and their shares of the variance."""

import itertools
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from _modelkit.arguments import check_alpha
from _modelkit.families.family import Extras
from _modelkit.numerics.compiled import Floats
from hetglmm.design.matrices import Matrices
from hetglmm.design.model import MixedModel
from hetglmm.inference.prediction import Effects

if TYPE_CHECKING:
    from hetglmm.results.mixed import MixedResults

# Of the logistic, normal and extreme-value errors behind a binary response.
_LATENT_VARIANCES = {"logit": np.pi**2 / 3, "probit": 1.0, "cloglog": np.pi**2 / 6}


def variance_components(results: "MixedResults", alpha: float) -> pd.DataFrame:
    """Each standard deviation, each correlation, and any dispersion."""
    check_alpha(alpha)
    model, params, replicates = results.model, results.params, results.replicates
    sds = np.linalg.norm(results._effects.loadings, axis=1)
    labels = [model._label("sd", c.name, factor=c.factor) for c in model.matrices.random.about]
    spreads = {label: params.get(label, sd) for label, sd in zip(labels, sds, strict=True)}
    last = params.iloc[len(params) - len(model.family.extras) :]
    draws = (
        pd.DataFrame([params])
        if replicates is None
        else pd.concat([params, replicates.T], axis=1).T
    )
    correlations = _correlations(model, params.index, draws.fillna(0.0))
    estimates = {**spreads, **{name: r[0] for name, r in correlations.items()}, **last}
    table = pd.Series(estimates, dtype=float).to_frame("estimate")
    if replicates is None:
        return table
    limits = results._bootstrap_limits(replicates[[*spreads, *last.index]], alpha)
    for name, r in correlations.items():
        # A resample with a variance of zero has no correlation, and counts against both limits.
        limits.loc[name] = [
            np.quantile(np.nan_to_num(r[1:], nan=end), level)
            for end, level in ((-1.0, alpha / 2), (1.0, 1 - alpha / 2))
        ]
    return table.assign(ci_lower=limits[0], ci_upper=limits[1])


def _correlations(model: MixedModel, free: pd.Index, draws: pd.DataFrame) -> dict[str, Floats]:
    """Of the effects that share a column of Cholesky entries among `free`, for each draw."""
    found = {}
    for k, own in enumerate(model.matrices.factor_columns):
        names = model.matrices.random.names[own]
        names = [name for name in names if model._label("sd", name, factor=k) not in free]
        rows = {a: pd.Index([model._label("chol", a, b, factor=k) for b in names]) for a in names}
        is_free = {a: row.isin(free) for a, row in rows.items()}
        units = {}
        for a in filter(lambda name: is_free[name].any(), names):
            values = draws.reindex(columns=rows[a], fill_value=0.0).to_numpy()
            with np.errstate(invalid="ignore"):
                units[a] = values / np.linalg.norm(values, axis=1, keepdims=True)
        for a, b in itertools.combinations(units, 2):
            if (is_free[a] & is_free[b]).any():
                label = model._label("corr", a, b, factor=k)
                found[label] = (units[a] * units[b]).sum(axis=1).clip(-1.0, 1.0)
    return found


def icc(model: MixedModel, effects: Effects) -> pd.Series:
    """Each factor's share of the variance that the fixed effects leave."""
    _, between, residual = _variances(model, effects)
    return (between / (between.sum() + residual)).rename("icc")


def r_squared(model: MixedModel, effects: Effects) -> pd.Series:
    """The share of the fixed effects, and that of all effects."""
    fixed, between, residual = _variances(model, effects)
    explained = pd.Series({"marginal": fixed, "conditional": fixed + between.sum()})
    return (explained / (explained["conditional"] + residual)).rename("r_squared")


def _variances(model: MixedModel, effects: Effects) -> tuple[float, pd.Series, float]:
    """On the scale of the link: of the fixed effects, of each factor, and of one observation."""
    matrices, Z = model.matrices, model.matrices.random.values
    counts = matrices.frequencies * (matrices.response.trials > 0)
    between, residual = {}, _observation_variance(matrices, effects.extras, counts)
    for grouping, own in zip(model.groupings, effects.by_factor(), strict=True):
        share = np.average(((Z[:, own.columns] @ own.loadings) ** 2).sum(axis=1), weights=counts)
        if len(model.groupings) > 1 and len(own.modes) == matrices.frequencies.sum():
            residual += share  # A level for each row is overdispersion, and explains nothing.
        else:
            between[grouping.name] = share
    fixed = np.cov(matrices.fixed.values @ effects.beta, fweights=counts.astype(np.int64))
    return float(fixed), pd.Series(between, dtype=float), residual


def _observation_variance(matrices: Matrices, extras: Extras, counts: Floats) -> float:
    """After Nakagawa, Johnson and Schielzeth (2017), at the mean response."""
    response, family = matrices.response, matrices.response.family
    if family.is_binomial:
        return _LATENT_VARIANCES[family.link]
    weights = counts * response.trials
    mean = np.array(np.average(response.y, weights=weights))
    seen = counts > 0
    noise = np.average(1 / response.trials[seen], weights=counts[seen]) if family.is_scaled else 1.0
    if family.link == "log":
        return float(np.log1p(noise * family.variance(mean, extras) / mean**2))
    return float(noise / family.working_weights(mean, extras))
