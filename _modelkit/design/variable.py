"""A factor as a predictor: numeric columns, or a categorical with its levels."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from patsy import PatsyError

from _modelkit import limits
from _modelkit.data.values import (
    Values,
    as_numbers,
    find_levels,
    is_text,
    known_codes,
    listing,
    plain_level,
    refuse_numbers_as_text,
)
from _modelkit.design.frame import Frame, bare
from _modelkit.formula.expression import Expression
from _modelkit.formula.functions import Factor
from _modelkit.formula.functions.contrasts import CONTRASTS
from _modelkit.formula.functions.factors import collation


class Variable(NamedTuple):
    """What was learned about one factor. Its data are a matrix of floats, or level codes."""

    expression: Expression
    levels: tuple[Hashable, ...] | None
    suffixes: tuple[str, ...]  # of a numeric factor's columns
    row_by_row: bool

    def data(self, frame: Frame) -> np.ndarray:
        """The factor on new rows."""
        code = self.expression.code
        if not self.row_by_row:
            raise ValueError(
                f"{code} depends on the other rows, so it has no meaning for new data. Compute it "
                "as a column before fitting, or use center(), standardize() or fixed cut points."
            )
        values = bare(frame.evaluate(self.expression))
        if self.levels is None:
            return _matrix(values, code, frame.index)
        return known_codes(values, self.levels, code)


def learn_variable(code: str, frame: Frame) -> tuple[Variable, np.ndarray, Any]:
    """The variable, its data on the fitted rows, and the contrast that the formula asked for."""
    expression, value = frame.learn(code)
    values = bare(value)
    row_by_row = expression.python is None or expression.is_rowwise
    row_by_row = row_by_row or _is_row_by_row(expression, values, frame)
    declared = isinstance(value, Factor)
    if not (declared or is_text(values) or values.dtype.kind == "b"):
        matrix = _matrix(values, code, frame.index)
        suffixes = ("",) if values.ndim == 1 else tuple(f"[{j}]" for j in range(matrix.shape[1]))
        return Variable(expression, None, suffixes, row_by_row), matrix, None
    if values.ndim != 1:
        raise ValueError(f"{code} has several columns, so it cannot be categorical.")
    codes, levels = find_levels(values)
    if (codes < 0).any():
        raise ValueError(
            f"{code} is undefined in rows {listing(frame.index[codes < 0])}. Give every row a "
            "level, or remove those rows."
        )
    if declared and value.levels is not None:
        listed = tuple(map(plain_level, value.levels))
        used, codes = np.unique(known_codes(values, listed, code), return_inverse=True)
        levels = tuple(listed[position] for position in used)
    elif declared and value.collated and isinstance(values, np.ndarray) and is_text(values):
        order = sorted(range(len(levels)), key=lambda position: collation(levels[position]))
        codes, levels = np.argsort(order)[codes], tuple(levels[position] for position in order)
    elif not declared:
        _refuse_accidental_categories(values, levels, code)
    remedy = "Merge levels, or use it as a grouping factor."
    limits.refuse_over(limits.LEVELS, len(levels), f"levels of {code}", remedy)
    contrast = value.contrast if declared else None
    if declared and contrast is None and value.ordered:
        contrast = CONTRASTS["contr_poly"]
    return Variable(expression, levels, (), row_by_row), codes, contrast


def _matrix(values: Values, code: str, index: pd.Index) -> np.ndarray:
    numbers = as_numbers(values, code, index)
    return numbers[:, None] if numbers.ndim == 1 else numbers


def _refuse_accidental_categories(values: Values, levels: tuple[Hashable, ...], code: str) -> None:
    if not isinstance(values, pd.Categorical) or len(levels) > 20:
        refuse_numbers_as_text(levels, code)
    if len(levels) > max(20, len(values) / 2):
        raise ValueError(
            f"{code!r} has {len(levels):,} different labels in {len(values):,} rows, such as "
            f"{listing(levels[:3])}, so it looks like an identifier or a date. Leave it out, "
            f"convert it to numbers, or write C({code}) if each label is meant as a level."
        )


def _is_row_by_row(expression: Expression, values: Values, frame: Frame) -> bool:
    """Whether some rows alone give what they gave among all, which ranks and lags do not."""
    spread = np.arange(len(frame) - 1, -1, -max(2, len(frame) // 50))
    # Many rows share the range and the levels of all, so two unlike rows are also tried singly.
    first_column = values if values.ndim == 1 else values[:, 0]
    unlike = pd.factorize(first_column)[0].argmax(keepdims=True)
    samples = spread, np.array([0]), unlike
    return all(_same_alone(expression, values, frame, rows) for rows in samples)


def _same_alone(expression: Expression, values: Values, frame: Frame, rows: np.ndarray) -> bool:
    try:
        alone = bare(expression.evaluate({n: frame.columns[n][rows] for n in expression.columns}))
    except PatsyError:
        return False
    among = values[rows]
    if alone.shape != among.shape:
        return False
    if values.dtype.kind == "f":
        return np.allclose(alone, among, rtol=1e-9, atol=1e-12, equal_nan=True)
    return list(alone.ravel()) == list(among.ravel())
