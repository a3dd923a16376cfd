"""What the data leave unknown about each group's effects, for any fit."""

import functools

import numpy as np
import pandas as pd

from _modelkit.mixed.conditional import Conditional
from _modelkit.mixed.sparse.data import GroupingFactor, mixed_data
from _modelkit.numerics.compiled import Floats
from hetglmm.design.matrices import Matrices
from hetglmm.design.specification import Specification
from hetglmm.inference.prediction import DesignRows, Effects


class Posterior:
    """The effects given the parameters.

    It works on the columns ZΓ, whose effects are standard normal. So every form of covariance is
    treated alike, and what a fit left at zero costs nothing.
    """

    def __init__(self, matrices: Matrices, effects: Effects) -> None:
        self._shares = [
            own._replace(loadings=own.loadings[:, own.loadings.any(axis=0)])
            for own in effects.by_factor()
        ]
        self._varying = [k for k, own in enumerate(self._shares) if own.loadings.size]
        columns, response = self._columns(matrices.random.values), matrices.response
        levels = zip(matrices.codes[self._varying], columns, strict=True)
        self.data = data = mixed_data(
            response.y,
            matrices.fixed.values,
            [GroupingFactor(codes, U, [1] * U.shape[1]) for codes, U in levels],
            response.family,
            trials=response.trials,
            frequencies=matrices.frequencies,
            offset=matrices.offset,
            W=matrices.W,
        )
        self.params = np.r_[effects.beta, np.ones(sum(data.blocks)), effects.extras]
        self._still = np.zeros((0, len(self.params)))

    @functools.cached_property
    def _conditional(self) -> Conditional:
        return Conditional(self.data, self.params)

    def covariances(self) -> list[Floats]:
        """For each factor: levels by columns by columns."""
        standard = self._conditional.covariances() if self._varying else []
        inner = dict(zip(self._varying, standard, strict=True))
        return [
            own.loadings @ inner.get(k, np.zeros((len(own.modes), 0, 0))) @ own.loadings.T
            for k, own in enumerate(self._shares)
        ]

    def of_rows(self, rows: DesignRows) -> tuple[Floats, Floats]:
        """The variance of each row's zᵀb, and how its linear predictor moves with β."""
        if not (self._varying and len(rows.X)):
            return np.zeros(len(rows.X)), rows.X
        asked = rows.codes[self._varying], np.hstack(self._columns(rows.Z))
        [(variances, slopes)] = self._conditional.of_rows(*asked, self._still)
        return variances, beside_sides(rows.X, slopes)

    def _columns(self, Z: Floats) -> list[Floats]:
        return [Z[:, self._shares[k].columns] @ self._shares[k].loadings for k in self._varying]


def beside_sides(X: Floats, slopes: Floats) -> Floats:
    """Their sum. The modes also have `slopes` in the family's coefficients, which come last."""
    total = slopes.copy()
    total[:, : X.shape[1]] += X
    return total


def covariance_tables(spec: Specification, posterior: Posterior) -> dict[str, pd.DataFrame]:
    """For each factor, the levels' covariance matrices one below another."""
    tables, covariances = {}, posterior.covariances()
    for grouping, own, stack in zip(spec.groupings, spec.factor_columns, covariances, strict=True):
        names = spec.random_names[own]
        index = pd.MultiIndex.from_product([grouping.levels, names])
        tables[grouping.name] = pd.DataFrame(stack.reshape(-1, len(names)), index, names)
    return tables


def error_tables(spec: Specification, posterior: Posterior) -> dict[str, pd.DataFrame]:
    """For each factor, the standard deviations as levels by columns."""
    tables, covariances = {}, posterior.covariances()
    for grouping, own, stack in zip(spec.groupings, spec.factor_columns, covariances, strict=True):
        errors = np.sqrt(stack.diagonal(axis1=1, axis2=2).clip(min=0.0))
        tables[grouping.name] = pd.DataFrame(errors, grouping.levels, spec.random_names[own])
    return tables
