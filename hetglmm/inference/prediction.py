"""Predictions for known groups, for new ones, and averaged over groups."""

import contextlib
import itertools
import warnings
from typing import Any, NamedTuple

import numpy as np
from patsy import PatsyError

from _modelkit.design.collinearity import warn_of_inestimable_rows
from _modelkit.design.frame import Frame
from _modelkit.design.grouping import forgotten_note
from _modelkit.families import Family
from _modelkit.families.family import Extras
from _modelkit.numerics.compiled import Bools, Floats, Ints
from hetglmm.design.matrices import Matrices
from hetglmm.design.specification import Specification

KINDS = ("mean", "marginal", "fixed", "linear")


class FactorEffects(NamedTuple):
    """One grouping factor's share of the effects."""

    columns: slice  # of Z
    loadings: Floats  # the rows of Γ for those columns
    modes: Floats  # its levels by those columns


class Effects(NamedTuple):
    """All that prediction and simulation need of a fit, on the data's scale."""

    beta: Floats
    loadings: Floats  # Γ, with ΓΓᵀ the covariance of the random effects
    modes: Floats  # the levels of each factor in turn, by the columns of Z
    extras: Extras  # the family's
    shapes: tuple[tuple[int, int], ...] = ()  # each factor's levels and columns, if several
    residual: Floats = np.empty(0)  # the parameters of correlated residuals, whose σ is an average

    def by_factor(self) -> list[FactorEffects]:
        """Views of each factor's loadings and modes."""
        shapes = self.shapes or [self.modes.shape] * bool(len(self.loadings))
        shares, level, column = [], 0, 0
        for n_levels, n_columns in shapes:
            own = slice(column, column + n_columns)
            modes = self.modes[level : level + n_levels, own]
            shares.append(FactorEffects(own, self.loadings[own], modes))
            level, column = level + n_levels, own.stop
        return shares


class DesignRows(NamedTuple):
    """The rows to predict."""

    X: Floats
    Z: Floats
    codes: Ints  # factors by rows; -1 for a level that the fit has not seen
    offset: Floats


def fitted_rows(matrices: Matrices) -> DesignRows:
    """The rows of the fit."""
    return DesignRows(
        matrices.fixed.values, matrices.random.values, matrices.codes, matrices.offset
    )


def predict_rows(family: Family, effects: Effects, rows: DesignRows, which: str) -> Floats:
    """Use the effects of a row's known levels, and average over those of its new ones."""
    if which in ("marginal", "fixed"):
        rows = rows._replace(codes=np.full_like(rows.codes, -1))
    eta = rows.offset + rows.X @ effects.beta
    for factor, codes in zip(effects.by_factor(), rows.codes, strict=True):
        known = codes >= 0
        eta[known] += np.einsum(
            "ij,ij->i", rows.Z[known, factor.columns], factor.modes[codes[known]]
        )
    if which == "linear":
        return eta
    mean = family.mean(eta)
    if which != "fixed":
        variance = unknown_variance(effects, rows)
        if (varies := variance > 0).any():
            mean[varies] = family.marginal_mean(eta[varies], np.sqrt(variance[varies]))
    return mean


def unknown_variance(effects: Effects, rows: DesignRows) -> Floats:
    """The variance that the effects of each row's new levels add to its linear predictor."""
    variance = np.zeros(len(rows.offset))
    for factor, codes in zip(effects.by_factor(), rows.codes, strict=True):
        new = codes < 0
        variance[new] += ((rows.Z[new, factor.columns] @ factor.loadings) ** 2).sum(axis=1)
    return variance


def read_rows(
    spec: Specification,
    exog: Any,
    which: str,
    arrays: dict[str, Any],
    fixed: Bools,
    random: Bools,
) -> tuple[Frame, DesignRows]:
    """The complete rows of `exog`. Columns outside the masks are not read, and hold zeros."""
    n_fixed, about = len(spec.fixed), spec.fixed + spec.random
    read = np.append(fixed, random & (which != "fixed"))
    wanted = list(itertools.compress(about, read))
    new = spec.recipe.new_rows(exog, wanted, which in ("mean", "linear"), arrays)
    columns = np.zeros((len(new.frame), len(about)), order="F")
    columns[:, read] = new.columns
    codes = np.full((len(spec.groupings), len(new.frame)), -1)
    for k, grouping in enumerate(spec.groupings):
        if grouping.name in new.groups and grouping.is_known:
            codes[k] = grouping.codes(new.groups[grouping.name])
    if lost := [g.name for g in spec.groupings if g.name in new.groups and not g.is_known]:
        warnings.warn(forgotten_note(lost), stacklevel=5)
    offset = new.offset
    if spec.redundant and len(new.frame):
        estimable = _estimable(spec, exog, which, arrays)[new.frame.kept]
        left_out = [name for own in spec.redundant for name in own.aliases.left_out]
        warn_of_inestimable_rows(estimable, list(dict.fromkeys(left_out)), stacklevel=5)
        offset = np.where(estimable, offset, np.nan)
    return new.frame, DesignRows(columns[:, :n_fixed], columns[:, n_fixed:], codes, offset)


def _estimable(spec: Specification, exog: Any, which: str, arrays: dict[str, Any]) -> Bools:
    """For every row of `exog`, whether it relates its columns as the fitted rows did."""
    estimable = np.ones(len(spec.recipe.new_rows(exog, [], False, arrays).frame.kept), dtype=bool)
    for aliases, columns in spec.redundant:
        if which == "fixed" and columns[-1].bar >= 0:
            continue
        # New rows need not have the variables of a left-out column, so each term is read apart.
        n_kept, terms = len(aliases.kept), np.array([column.term for column in columns])
        values = np.full((len(estimable), len(columns)), np.nan)
        left_out = np.arange(n_kept, len(columns))
        by_term = (left_out[terms[left_out] == term] for term in dict.fromkeys(terms[left_out]))
        for own in [np.arange(n_kept), *by_term]:
            with contextlib.suppress(PatsyError, ValueError):
                new = spec.recipe.new_rows(exog, [columns[j] for j in own], False, arrays)
                values[np.ix_(new.frame.kept, own)] = new.columns
        estimable &= aliases.estimable(values)
    return estimable
