"""Predictions for known groups, for new ones, and averaged over groups."""

import contextlib
import itertools
import warnings
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
from patsy import PatsyError
from scipy import special

from _modelkit.design.collinearity import warn_of_inestimable_rows
from _modelkit.design.frame import Frame
from _modelkit.design.grouping import forgotten_note
from _modelkit.families import Family, Ordinal, ZeroInflated
from _modelkit.families.family import Extras
from _modelkit.families.links import LINKS
from _modelkit.numerics.compiled import Bools, Floats, Ints
from hetglmm.design.matrices import Matrices
from hetglmm.design.sides import BARS
from hetglmm.design.specification import Specification

KINDS = ("mean", "marginal", "fixed", "linear")
SIDE_KINDS = {"zero_inflation": LINKS["logit"], "dispersion": LINKS["log"]}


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
    W: Floats = np.empty((0, 0))  # of the zero inflation and the dispersion


def fitted_rows(matrices: Matrices) -> DesignRows:
    """The rows of the fit."""
    columns = matrices.fixed.values, matrices.random.values
    return DesignRows(*columns, matrices.codes, matrices.offset, matrices.W)


def predict_rows(family: Family, effects: Effects, rows: DesignRows, which: str) -> Floats:
    """Use the effects of a row's known levels, and average over those of its new ones.

    An ordinal response has rows by levels.
    """
    if which in SIDE_KINDS:
        return SIDE_KINDS[which].mean(side_of(family, effects, rows, which)) + 0.0 * rows.offset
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
    variance = np.zeros(len(eta)) if which == "fixed" else unknown_variance(effects, rows)
    return response_mean(family, eta, variance, effects.extras, rows.W)


def response_mean(
    family: Family, eta: Floats, variance: Floats, extras: Extras, W: Floats
) -> Floats:
    """Where the linear predictor is normal about `eta`, with this `variance`."""
    if isinstance(family, Ordinal):
        return family.probabilities(eta, extras, np.sqrt(variance))
    mean = family.mean(eta)
    if (varies := variance > 0).any():
        mean[varies] = family.marginal_mean(eta[varies], np.sqrt(variance[varies]))
    if isinstance(family, ZeroInflated):
        mean *= special.expit(-family.side(extras, W))
    return mean


def side_slice(family: Family, which: str) -> slice:
    """Where the coefficients of one of `SIDE_KINDS` stand among the extras, and in W."""
    n_zero = len(family.columns) if isinstance(family, ZeroInflated) else 0
    n_all = 0 if family.is_ordinal else family.n_coefficients
    own = slice(0, n_zero) if which == "zero_inflation" else slice(n_zero, n_all)
    if own.start == own.stop:
        raise ValueError(f"which={which!r} needs a model that was given {which}=.")
    return own


def side_of(family: Family, effects: Effects, rows: DesignRows, which: str) -> Floats:
    """That side predictor."""
    own = side_slice(family, which)
    return rows.W[:, own] @ np.array(effects.extras[own])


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
    sides: Container[str] = (),
) -> tuple[Frame, DesignRows]:
    """The complete rows of `exog`. Columns outside the masks are not read, and hold zeros.

    Of the zero inflation and the dispersion, only those in `sides` are read.
    """
    about, bars = spec.fixed + spec.random + spec.sides, [BARS[n] for n in BARS if n in sides]
    is_side = np.array([column.bar in bars for column in spec.sides], dtype=bool)
    read = np.concatenate([fixed, random & (which != "fixed"), is_side])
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
        estimable = _estimable(spec, exog, which, arrays, bars)[new.frame.kept]
        left_out = [name for own in spec.redundant for name in own.aliases.left_out]
        warn_of_inestimable_rows(estimable, list(dict.fromkeys(left_out)), stacklevel=5)
        offset = np.where(estimable, offset, np.nan)
    X, Z, W = np.split(columns, np.cumsum([len(fixed), len(random)]), axis=1)
    return new.frame, DesignRows(X, Z, codes, offset, W)


def _estimable(
    spec: Specification, exog: Any, which: str, arrays: dict[str, Any], sides: list[int]
) -> Bools:
    """For every row of `exog`, whether it relates its columns as the fitted rows did."""
    estimable = np.ones(len(spec.recipe.new_rows(exog, [], False, arrays).frame.kept), dtype=bool)
    for aliases, columns in spec.redundant:
        bar = columns[-1].bar
        if (which == "fixed" and bar >= 0) or (bar < -1 and bar not in sides):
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
