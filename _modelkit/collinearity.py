"""Columns that add nothing to those before them."""

import numpy as np

from _modelkit.compiled import Bools, Floats
from _modelkit.linalg import triangle

# R's lm and lme4 draw the line at the same relative size.
_TOLERANCE = 1e-7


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


def left_out_note(names: list[str]) -> str:
    """What a warning and a summary say of such columns."""
    return (
        f"Left out as constant, or as an exact combination of earlier columns: {', '.join(names)}."
    )
