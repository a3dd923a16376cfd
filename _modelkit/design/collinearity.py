"""Columns that add nothing to those before them, and what cannot be estimated without them."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Bools, Floats
from _modelkit.numerics.linalg import triangle

# R's lm and lme4 draw the line at the same relative size.
_TOLERANCE = 1e-7


class EstimabilityWarning(UserWarning):
    """A prediction, a contrast or a test is NaN, because the fit has no valid answer."""


def independent_columns(matrix: Floats, *, beside_constant: bool = False) -> Bools:
    """Which columns to keep, the earliest first.

    `beside_constant` is for models whose baseline absorbs a constant, as Cox's does.
    """
    if beside_constant:
        return independent_columns(np.column_stack([np.ones(len(matrix)), matrix]))[1:]
    keep = np.zeros(matrix.shape[1], dtype=bool)
    if not matrix.size:
        return keep
    if matrix.shape[1] == 1:
        return np.array([matrix.any()])
    columns = np.array(matrix.T, dtype=float, order="C")
    if columns[0, 0] != 0 and (columns[0] == columns[0, 0]).all():
        # A shift by one row changes no span, and a column far from zero keeps its precision.
        others, origin = columns[1:], columns[1:, 0].copy()
        others -= origin[:, None]
        others[np.abs(others).max(axis=1) <= 1e-13 * np.abs(origin)] = 0.0
    upper = triangle(columns.T)
    lengths = np.sqrt((upper * upper).sum(axis=0))
    if len(upper) == len(keep) and (np.abs(upper.diagonal()) > _TOLERANCE * lengths).all():
        return ~keep
    found, rank = np.empty((len(keep), len(upper))), 0
    for j, column in enumerate(upper.T):
        basis = found[:rank]
        rest = column - (basis @ column) @ basis
        rest -= (basis @ rest) @ basis
        if np.linalg.norm(rest) > _TOLERANCE * np.linalg.norm(column):
            keep[j] = True
            found[rank] = rest / np.linalg.norm(rest)
            rank += 1
    return keep


class Aliases(NamedTuple):
    """How each column that was left out follows from the kept ones, in the fitted rows."""

    kept: list[str]  # those that take part
    left_out: list[str]
    weights: Floats  # kept by left out
    slack: Floats  # how far a row may miss each relation

    def estimable(self, rows: Floats) -> Bools:
        """Which rows of the `kept` and then the `left_out` columns obey the same relations.

        Any other row's prediction would depend on which columns happened to be left out. A
        relation in which a row has NaN is taken to hold.
        """
        kept, left_out = np.split(rows, [len(self.kept)], axis=1)
        gaps = np.abs(kept @ self.weights - left_out)
        rounding = 1e-3 * _TOLERANCE * (np.abs(kept) @ np.abs(self.weights) + np.abs(left_out))
        return ~(gaps > self.slack + rounding).any(axis=1)

    def directions(self, errors: Floats) -> Floats:
        """As columns, the moves of the `kept` and `left_out` effects that change no fitted value.

        The kept effects' standard `errors` tell, in any units, which weights are only rounding.
        """
        shares = np.abs(self.weights) / np.where(errors > 0, errors, np.nan)[:, None]
        is_small = shares < _TOLERANCE * np.nan_to_num(shares).max(axis=0, initial=0.0)
        weights = np.where(is_small & (np.abs(self.weights) <= self.slack), 0.0, self.weights)
        return np.vstack([weights, -np.eye(len(self.left_out))])


def estimable_contrasts(contrasts: Floats, directions: Floats) -> Bools:
    """Which contrasts are constant along all `directions`, in which the fit is constant too."""
    return np.count_nonzero(clean_product(contrasts, directions), axis=1) == 0


def estimable_combinations(contrasts: Floats, directions: Floats) -> Floats:
    """Orthonormal weights for the rows of `contrasts`, which span all that is estimable of them.

    By elimination, since a rank from singular values would depend on the columns' units.
    """
    weights, gaps = np.eye(len(contrasts)), clean_product(contrasts, directions)
    for gap in gaps.T:
        left = clean_product(weights, gap)
        if left.any():
            pivot = np.abs(left).argmax()
            step = np.eye(len(weights))
            step[:, pivot] -= left / left[pivot]
            weights = clean_product(np.delete(step, pivot, axis=0), weights)
    # Satterthwaite's degrees of freedom are the same only among orthonormal bases.
    for j, row in enumerate(weights):
        row -= (weights[:j] @ row) @ weights[:j]
        row /= np.linalg.norm(row)
    return weights


def clean_product(left: Floats, right: Floats) -> Floats:
    """`left @ right`, with exact zeros where the terms cancel but for rounding."""
    product = left @ right
    return np.where(np.abs(product) > _TOLERANCE * (np.abs(left) @ np.abs(right)), product, 0.0)


def find_aliases(matrix: Floats, keep: Bools, names: Sequence[str]) -> Aliases:
    """For the columns that `independent_columns` did not `keep`.

    Where a baseline absorbs a constant, or one for each stratum, include those columns as kept.
    """
    lengths = np.linalg.norm(matrix, axis=0)
    weights = np.linalg.lstsq(matrix[:, keep] / lengths[keep], matrix[:, ~keep], rcond=0.0)[0]
    weights[np.abs(weights) < 1e-3 * _TOLERANCE * lengths[~keep]] = 0.0
    misses = np.abs(matrix[:, keep] / lengths[keep] @ weights - matrix[:, ~keep]).max(axis=0)
    used, labels = weights.any(axis=1), np.array(names, dtype=object)
    return Aliases(
        list(labels[keep][used]),
        list(labels[~keep]),
        (weights / lengths[keep, None])[used],
        10 * (misses + _TOLERANCE * matrix[:, ~keep].std(axis=0)),
    )


def warn_of_inestimable_rows(estimable: Bools, left_out: Sequence[str], stacklevel: int) -> None:
    """Say why some predictions are NaN, if any is. `stacklevel` counts from the caller."""
    if not estimable.all():
        warnings.warn(
            f"{(~estimable).sum():,} of {len(estimable):,} predictions are NaN: no fitted row has "
            f"such a combination of predictors, and the effect of {', '.join(left_out)} could not "
            "be estimated. To predict there, merge levels or drop that term.",
            EstimabilityWarning,
            stacklevel=stacklevel + 1,
        )


def left_out_note(names: list[str]) -> str:
    """What a warning and a summary say of such columns."""
    return (
        f"Left out as constant, or as an exact combination of earlier columns: {', '.join(names)}."
    )
