"""The complete rows of the columns that a model reads, copied out of the caller's table."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from _modelkit import limits
from _modelkit.data.values import Text, Values, as_numbers, is_missing, plain_values
from _modelkit.formula.expression import Expression
from _modelkit.formula.functions import Factor
from _modelkit.numerics.compiled import Bools, Floats


class Frame:
    """Rows ready for evaluation, and where they stand in the caller's table.

    Attributes
    ----------
    index : pandas.Index
        The labels of the rows that were kept.
    kept : ndarray of bool
        Which of the caller's rows those are.
    freq_weights : ndarray or None
        Positive whole numbers, one for each kept row.
    n_incomplete : int
        The rows dropped for a missing value.
    """

    def __init__(
        self,
        columns: Mapping[str, Any],
        kept: Bools,
        full_index: pd.Index,
        expressions: Mapping[str, Expression],
        freq_weights: Floats | None,
        n_incomplete: int,
    ) -> None:
        whole = bool(kept.all())
        self.columns = {
            name: plain_values(values if whole and isinstance(values, Text) else values[kept])
            for name, values in columns.items()
        }
        self._declared = {name: values.dtype for name, values in columns.items()}
        full_index = full_index.view()  # the caller may rename theirs
        self.kept, self.full_index = kept, full_index
        self.index = full_index if whole else full_index[kept]
        self.freq_weights = freq_weights
        self.n_incomplete = n_incomplete
        self._expressions = expressions
        self._learned: dict[str, tuple[Expression, Any]] = {}

    def __len__(self) -> int:
        return len(self.index)

    @property
    def frequencies(self) -> Floats:
        """How many patients each row stands for."""
        return np.ones(len(self)) if self.freq_weights is None else self.freq_weights

    def learn(self, code: str) -> tuple[Expression, Any]:
        """The factor with what it learned from these rows, and its values or `Factor`."""
        if code in self._learned:
            return self._learned[code]
        expression, value = self._expressions[code].learn(self.columns, self._declared)
        if self.freq_weights is not None and expression.depends_on_frequencies:
            repeated = self._repeated(expression, self.freq_weights)
            expression, _ = expression.learn(repeated, self._declared)
            value = expression.evaluate(self.columns)
        return self._learned.setdefault(code, (expression, self._checked(code, value)))

    def inherit(self, expression: Expression) -> None:
        """Keep what a factor learned from more rows: `cut` would otherwise move its breaks."""
        self._learned[expression.code] = expression, self.evaluate(expression)

    def gaps(self, expression: Expression, value: Any) -> Bools:
        """In which of the caller's rows a value is R's NA, and not just undefined as log(-1) is."""
        lacking = is_missing(bare(value))
        if not expression.makes_gaps:
            reasons = [is_missing(self.columns[name]) for name in expression.may_be_missing]
            lacking &= np.any(reasons, axis=0)
        gaps = np.zeros(len(self.kept), dtype=bool)
        gaps[self.kept] = lacking
        return gaps

    def evaluate(self, expression: Expression) -> Any:
        """The values, or `Factor`, of a learned expression on these rows."""
        return self._checked(expression.code, expression.evaluate(self.columns))

    def values(self, code: str) -> Values:
        """One value for each row: for responses, times and groups."""
        values = bare(self.learn(code)[1])
        if values.ndim == 2 and values.shape[1] != 1:
            raise ValueError(f"{code} must be one column, but it is {values.shape[1]}.")
        return values[:, 0] if values.ndim == 2 else values

    def categories(self, name: str) -> Sequence[Any]:
        """All those of a categorical column, whether or not they occur. Otherwise none."""
        return list(getattr(self._declared.get(name), "categories", ()))

    def numbers(self, code: str) -> Floats:
        """One finite number for each row. Durations count in days."""
        return as_numbers(self.values(code), code, self.index)

    def spread(self, values: Floats, labels: Hashable | Sequence[Any] | pd.Index) -> Any:
        """A Series or DataFrame on the caller's index, with NaN in the rows that were not kept."""
        full = values
        if len(values) < len(self.kept):
            full = np.full((len(self.kept), *values.shape[1:]), np.nan)
            full[self.kept] = values
        if values.ndim == 1:
            return pd.Series(full, index=self.full_index, name=labels)
        return pd.DataFrame(full, index=self.full_index, columns=labels, copy=False)

    def _checked(self, code: str, value: Any) -> Any:
        values = bare(value)
        if values.ndim not in (1, 2) or len(values) != len(self):
            raise ValueError(f"{code} must give one value for each row of the data.")
        return value

    def _repeated(self, expression: Expression, counts: Floats) -> dict[str, Values]:
        if counts.sum() > limits.REPEATED_ROWS:
            raise ValueError(
                f"{expression.code} learns from the rows, and freq_weights makes over "
                f"{limits.REPEATED_ROWS:,} of them. Compute that column beforehand."
            )
        rows = np.repeat(np.arange(len(self)), counts.astype(np.int64))
        return {name: self.columns[name][rows] for name in expression.columns}


def bare(value: Any) -> Values:
    """The values, whether or not the formula wrapped them in `C()`."""
    return value.values if isinstance(value, Factor) else value
