"""Predictions for known groups, for new ones, and averaged over groups."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _modelkit.compiled import Floats, Ints
from hetglmm.engine.responses import inverse_link, marginal_mean
from hetglmm.model import MixedModel
from hetglmm.response import Family

KINDS = ("mean", "marginal", "fixed", "linear")


class Effects(NamedTuple):
    """All that prediction and simulation need of a fit, on the data's scale."""

    beta: Floats
    loadings: Floats  # Γ, with ΓΓᵀ the covariance of the random effects
    modes: Floats  # groups by random effects
    dispersion: float


def predict_rows(
    family: Family, effects: Effects, X: Floats, Z: Floats, groups: Ints, offset: Floats, which: str
) -> Floats:
    """`groups` is -1 for a row whose group the fit has not seen."""
    eta = offset + X @ effects.beta
    known = (groups >= 0) & (which in ("mean", "linear"))
    eta[known] += np.einsum("ij,ij->i", Z[known], effects.modes[groups[known]])
    if which == "linear":
        return eta
    mean = inverse_link(family.code, eta)
    if which != "fixed" and effects.loadings.any():
        sd = np.linalg.norm(Z[~known] @ effects.loadings, axis=1)
        mean[~known] = marginal_mean(family.code, eta[~known], sd)
    return mean


def predict_new_rows(
    model: MixedModel, effects: Effects, exog: Any, which: str, arrays: dict[str, Any]
) -> pd.Series:
    """Build only the columns whose effects are not zero, and predict from them."""
    fixed = effects.beta != 0
    random = (np.count_nonzero(effects.loadings, axis=1) > 0) & (which != "fixed")
    wanted = [
        *itertools.compress(model.matrices.fixed.about, fixed),
        *itertools.compress(model.matrices.random.about, random),
    ]
    rows = model.recipe.new_rows(exog, wanted, which in ("mean", "linear"), arrays)
    groups = np.full(len(rows.frame), -1)
    if model.grouping and rows.groups:
        groups = model.grouping.codes(rows.groups)
    used = effects._replace(
        beta=effects.beta[fixed], loadings=effects.loadings[random], modes=effects.modes[:, random]
    )
    X, Z = np.hsplit(rows.columns, [np.count_nonzero(fixed)])
    values = predict_rows(model.family, used, X, Z, groups, rows.offset, which)
    return rows.frame.spread(values, which)
