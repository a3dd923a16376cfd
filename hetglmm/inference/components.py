"""Standard deviations and correlations of the random effects."""

import itertools

import numpy as np
import pandas as pd

from _modelkit.arguments import check_alpha
from _modelkit.numerics.compiled import Floats
from _modelkit.results.coefficients import bootstrap_limits
from hetglmm.design.specification import Specification
from hetglmm.inference.fitted import MixedFit


def variance_components(fit: MixedFit, alpha: float) -> pd.DataFrame:
    """Each standard deviation, each correlation, and any dispersion."""
    check_alpha(alpha)
    spec, params, replicates = fit.spec, fit.estimates.params, fit.estimates.replicates
    labels = [spec.label("sd", column) for column in spec.random]
    spreads = {label: params.get(label, sd) for label, sd in zip(labels, fit.sds, strict=True)}
    last = params.iloc[spec.side_places.stop :]
    draws = pd.concat([params.to_frame().T, replicates])  # the estimates, then any resamples
    correlations = _correlations(spec, params.index, draws.fillna(0.0))
    estimates = {**spreads, **{name: r[0] for name, r in correlations.items()}, **last}
    table = pd.Series(estimates, dtype=float).to_frame("estimate")
    if replicates is None:
        return table
    limits = bootstrap_limits(fit, pd.Index([*spreads, *last.index]), alpha)
    for name, r in correlations.items():
        # A resample with a variance of zero has no correlation, and counts against both limits.
        limits.loc[name] = [
            np.quantile(np.nan_to_num(r[1:], nan=end), level)
            for end, level in ((-1.0, alpha / 2), (1.0, 1 - alpha / 2))
        ]
    return table.assign(ci_lower=limits[0], ci_upper=limits[1])


def _correlations(spec: Specification, free: pd.Index, draws: pd.DataFrame) -> dict[str, Floats]:
    """Of the effects that share a column of Cholesky entries among `free`, for each draw."""
    found = {}
    for own in spec.factor_columns:
        columns = [column for column in spec.random[own] if spec.label("sd", column) not in free]
        rows = {a: pd.Index([spec.label("chol", a, b) for b in columns]) for a in columns}
        is_free = {a: row.isin(free) for a, row in rows.items()}
        units = {}
        for a in filter(lambda column: is_free[column].any(), columns):
            values = draws.reindex(columns=rows[a], fill_value=0.0).to_numpy()
            with np.errstate(invalid="ignore"):
                units[a] = values / np.linalg.norm(values, axis=1, keepdims=True)
        for a, b in itertools.combinations(units, 2):
            if (is_free[a] & is_free[b]).any():
                label = spec.label("corr", a, b)
                found[label] = (units[a] * units[b]).sum(axis=1).clip(-1.0, 1.0)
    return found
