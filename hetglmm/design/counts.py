"""A Cox model as the Poisson model that it is once its baseline is known."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from _modelkit.mixed.cox.data import absorbed_means
from _modelkit.numerics.compiled import Floats
from hetglmm.design.matrices import Column, Columns, Matrices
from hetglmm.design.response import POISSON

# With more strata than this, a factor that lies within them has degrees of freedom to spare.
_MOST_LEVELS = 100


class Counts(NamedTuple):
    """At Breslow's baseline for some linear predictor."""

    matrices: Matrices  # with any strata's levels as its first columns, and the others centred
    expected: Floats  # each row's events, at unit weight
    centres: Floats  # of Z, in each stratum that lies within a group

    @classmethod
    def of(cls, matrices: Matrices, linear: Floats) -> Self:
        own = matrices.risk_sets
        stratum, X, Z = own.times.stratum, matrices.fixed.values, matrices.random.values
        with np.errstate(all="ignore"):  # as a fit that failed may give
            expected = np.where(own.is_exposed, np.exp(linear + own.log_exposure(linear)), 0.0)
        weights = np.nan_to_num(expected * own.weight, nan=1.0, posinf=1.0)
        centres = np.zeros((stratum.max() + 1, Z.shape[1]))
        for factor, columns in zip(matrices.factors, matrices.factor_columns, strict=True):
            centres[:, columns] = absorbed_means(factor, stratum, weights)
        used = np.unique(stratum[own.is_exposed])
        used = used if len(used) <= _MOST_LEVELS else used[:0]
        means = absorbed_means((stratum, X), stratum, weights)
        fixed = Columns(
            np.column_stack([stratum[:, None] == used, X - means[stratum]]),
            (*[Column("level", "level", "level")] * len(used), *matrices.fixed.about),
        )
        centred = Z - centres[stratum]
        centred[np.abs(centred) < 1e-12 * np.abs(Z)] = 0.0
        response = matrices.response._replace(
            family=POISSON, trials=own.is_exposed.astype(float), times=None
        )
        random = matrices.random._replace(values=centred)
        counts = dataclasses.replace(matrices, response=response, fixed=fixed, random=random)
        return cls(counts, expected, centres)


def beside_baseline(matrices: Matrices) -> Floats:
    """X; but only what no Cox baseline, and no thresholds, could take over."""
    X = matrices.fixed.values
    if matrices.response.family.is_ordinal:
        seen = X[matrices.response.trials > 0]
        return (X - seen.mean(axis=0)) * (np.ptp(seen, axis=0) > 1e-13 * np.abs(seen[0]))
    if matrices.response.times is None:
        return X
    own = matrices.risk_sets
    centred = own.centred(own.weight, X)
    return centred * (np.abs(centred).max(axis=0) > 1e-8 * np.ptp(X, axis=0))
