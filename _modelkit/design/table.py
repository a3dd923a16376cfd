"""The caller's table and variables, and the choice of rows that a model may use."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from patsy import EvalEnvironment, PatsyError

from _modelkit.data.containers import as_dataframe, as_pandas, unlabelled
from _modelkit.data.values import (
    as_numbers,
    did_you_mean,
    is_missing,
    listing,
    plain_values,
    read_text,
)
from _modelkit.design.frame import Frame
from _modelkit.formula.expression import Expression
from _modelkit.formula.resolving import resolve
from _modelkit.formula.syntax import Terms, factors_in, formula_error, read_terms, split_call
from _modelkit.formula.tokens import is_name
from _modelkit.numerics.compiled import Bools, Floats

# Simulations and resampling read one formula many times.
plain_terms = functools.lru_cache(maxsize=64)(read_terms)


def caller_scope(eval_env: int | EvalEnvironment | Mapping[str, Any]) -> Mapping[str, Any]:
    """The variables of whoever called the function that calls this, or those of `eval_env`."""
    if isinstance(eval_env, Mapping):
        return eval_env
    return EvalEnvironment.capture(eval_env, reference=2).namespace


def is_heading(name: str) -> bool:
    """False for what pandas and polars call a blank heading, such as that of R's row names."""
    return bool(name) and not name.startswith("Unnamed: ")


class Table:
    """The caller's data, read but never changed, with the variables in their scope."""

    def __init__(self, data: Any, formula: str = "", scope: Mapping[str, Any] | None = None):
        self.data = as_dataframe(data)
        if self.data.attrs or type(self.data) is not pd.DataFrame:
            # A new frame sheds `attrs`, which pandas would deep-copy for every column read.
            self.data = pd.DataFrame(self.data, copy=False)
        self.formula = formula
        self.scope: Mapping[str, Any] = {} if scope is None else scope
        self._has_labels = isinstance(data, pd.DataFrame)
        self._labels = np.asarray(self.data.columns, dtype=object).tolist()
        names = [str(name) for name in self._labels]
        self._positions = {name: position for position, name in enumerate(names)}
        self._repeated = {name for name, count in Counter(names).items() if count > 1}
        self.adopted: dict[str, Any] = {}
        self._expressions: dict[str, Expression] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._positions or name in self.adopted

    @property
    def headings(self) -> list[str]:
        """The columns that are variables, for whatever takes all of them."""
        return list(filter(is_heading, self._positions))

    def position(self, name: str) -> int:
        """Where a column stands, or an error if it is absent or there twice."""
        if name not in self._positions:
            raise self.unknown(name)
        if name in self._repeated:
            raise ValueError(f"More than one column is named {name!r}. Rename or drop the others.")
        return self._positions[name]

    def unknown(self, name: str) -> PatsyError:
        """The error for a name that is not a column, with the nearest that is."""
        # `donor age` and `HLA-A` reach here in pieces.
        whole = [n for n in self._positions if name in n and n in self.formula]
        if whole and not is_name(whole[0]):
            hint = f"Write the column {whole[0]!r} as Q({whole[0]!r})."
        elif name in self.data.index.names:
            hint = "It is in the index; make it a column with reset_index()."
        elif separator := _unsplit_separator(self._positions):
            hint = f"Its heading is one piece of text, so read the file with sep={separator!r}."
        elif not (hint := did_you_mean(name, self._positions)):
            hint = f"Its columns are {listing(self._positions, 12)}."
            if not all(map(is_heading, list(self._positions)[1:])):
                hint += " If a title stands above the headings, read the file with skiprows=."
        if isinstance(self.scope.get(name), pd.DataFrame):
            hint += f" Your variable {name} is a whole table; name its columns by themselves."
        return formula_error(f"The data has no column {name!r}. {hint}", self.formula, name)

    def adopt(self, name: str) -> bool:
        """Take the caller's variable as a column, if it has one value for each row."""
        value = as_pandas(self.scope.get(name), self.data.index)
        if isinstance(value, pd.Series | pd.DataFrame):
            fits = len(value) == len(self.data) or self.data.index.isin(value.index).all()
        else:
            is_vector = isinstance(value, list | pd.Categorical | pd.Index) or (
                hasattr(value, "__array__") and np.ndim(value) > 0
            )
            fits = is_vector and len(value) == len(self.data)
        if fits and isinstance(value, pd.DataFrame) and not self._is_a_matrix(value):
            raise self.unknown(name)
        if fits:
            self.adopted[name] = unlabelled(self.aligned(value, name))
        return bool(fits)

    def _is_a_matrix(self, table: pd.DataFrame) -> bool:
        """Whether `table` can be a block of predictors, as the data itself cannot."""
        is_numeric = all(dtype.kind in "biuf" for dtype in table.dtypes)
        return is_numeric and not table.columns.equals(self.data.columns)

    def aligned(self, values: Any, name: str) -> Any:
        """`values` in the order of the table's rows: by index if both have one."""
        values = as_pandas(values, self.data.index)
        labelled = self._has_labels and isinstance(values, pd.Series | pd.DataFrame)
        if labelled and not values.index.equals(self.data.index):
            absent = self.data.index[~self.data.index.isin(values.index)]
            if len(absent) or not values.index.is_unique:
                cause = f"it lacks rows {listing(absent)}" if len(absent) else "its index repeats"
                raise ValueError(
                    f"{name!r} cannot be aligned with the data: {cause}. Give both the same index."
                )
            return values.reindex(self.data.index)
        if np.ndim(values) == 0 or len(values) != len(self.data):
            raise ValueError(f"{name!r} needs one value for each of the {len(self.data)} rows.")
        return values

    def expression(self, code: str) -> Expression:
        """The factor `code`, with its names resolved."""
        if code not in self._expressions:
            self._expressions[code] = resolve(code, self)
        return self._expressions[code]

    def option(self, code: str) -> Any:
        """The value of a setting written in the formula, such as the 8 of `max_leaves=8`."""
        if code.isidentifier() and code in self.scope:
            return as_pandas(self.scope[code], self.data.index)
        return resolve(code, self, rows=False).evaluate({})

    def column_names(self, code: str, term: str) -> list[str]:
        """The list of columns that the argument `code` of `term` stands for."""
        if code.isidentifier() and code not in self.scope:
            raise formula_error(
                f"{term} takes a list of column names, but no variable {code!r} is defined. "
                f"Define it first, as in {code} = ['first', 'second'].",
                self.formula,
                code,
            )
        value = self.option(code)
        if isinstance(value, str | pd.DataFrame) or not isinstance(value, Iterable):
            raise TypeError(f"{term} takes a list of column names, not {type(value).__name__}.")
        names = []
        for name in map(str, value):
            self.position(name)
            names.append(name)
        if isinstance(value, set | frozenset):
            names.sort()
        if not names:
            raise ValueError(f"{term} was given an empty list of columns.")
        return list(dict.fromkeys(names))

    def terms(self, text: str, used: Iterable[str] = ()) -> Terms:
        """The terms of `text`, with `cols(names)` and `.` written out as columns.

        `.` leaves out the columns `used` elsewhere, and those that `text` itself transforms.
        """

        def expand(code: str) -> list[str]:
            if code == ".":
                taken = {*used, *self._transformed_in(text)}
                return [name for name in self.headings if name not in taken]
            call = split_call(code) if code.startswith("cols") else None
            if call is None or call.name != "cols":
                return [code]
            if len(call.args) != 1 or call.keywords:
                raise formula_error("cols() takes one list of column names.", self.formula, code)
            return self.column_names(call.args[0], code)

        return read_terms(text, expand) if "." in text or "cols" in text else plain_terms(text)

    def _transformed_in(self, text: str) -> list[str]:
        calls = [code for code in factors_in(text) if "(" in code]
        return self.columns_of(code for code in calls if not code.startswith(("cols(", "tsp(")))

    def columns_of(self, codes: Iterable[str]) -> list[str]:
        """The columns that these factors read."""
        return [name for code in codes for name in self.expression(code).columns]

    def frame(
        self,
        codes: Iterable[str],
        *,
        subset: Any = None,
        missing: str = "drop",
        freq_weights: Any = None,
        also_missing: Mapping[str, Bools] | None = None,
    ) -> Frame:
        """The rows to fit: chosen by `subset`, complete in every factor, and of positive weight."""
        if missing not in ("drop", "raise"):
            raise ValueError(f"missing must be 'drop' or 'raise', not {missing!r}.")
        expressions = {code: self.expression(code) for code in codes}
        columns, gaps = self._read(expressions.values())
        gaps.update(also_missing or {})
        counts = None if freq_weights is None else self.vector(freq_weights, "freq_weights")
        if counts is not None:
            gaps["freq_weights"] = is_missing(counts)
        chosen = self.chosen_rows(subset)

        def complete_rows() -> Frame:
            keep, weights, n_incomplete = self._kept(chosen, gaps, counts, missing)
            return Frame(columns, keep, self.data.index, expressions, weights, n_incomplete)

        frame = complete_rows()
        learned = [frame.learn(code) for code, e in expressions.items() if e.may_have_gaps]
        if lacking := [(e, gap) for e, value in learned if (gap := frame.gaps(e, value)).any()]:
            gaps.update({expression.code: gap for expression, gap in lacking})
            frame = complete_rows()
            for expression, _ in learned:
                frame.inherit(expression)
        return frame

    def _kept(
        self, chosen: Bools, gaps: Mapping[str, Bools], counts: Any, missing: str
    ) -> tuple[Bools, Floats | None, int]:
        """The rows to fit, their weights, and how many are incomplete."""
        incomplete = chosen & _any_of(gaps, len(chosen))
        if missing == "raise" and incomplete.any():
            gappy = [name for name, gap in gaps.items() if gap[chosen].any()]
            raise ValueError(
                f"Values are missing from {listing(gappy)} in rows "
                f"{listing(self.data.index[incomplete])}. Fill them in, or use missing='drop'."
            )
        keep, weights = chosen & ~incomplete, None
        if counts is not None:
            weights = frequencies(counts[keep], self.data.index[keep])
            keep[keep] = weights > 0
            weights = weights[weights > 0]
        if not keep.any():
            raise ValueError(f"No rows are left to fit: {_why_empty(chosen, incomplete, gaps)}.")
        return keep, weights, int(incomplete.sum())

    def new_rows(
        self, expressions: Iterable[Expression], also_missing: Bools | None = None
    ) -> Frame:
        """The rows on which a fitted model's expressions can be evaluated."""
        expressions = list(expressions)
        columns, gaps = self._read(expressions)
        incomplete = _any_of(gaps, len(self.data))
        if also_missing is not None:
            incomplete |= also_missing
        frame = Frame(columns, ~incomplete, self.data.index, {}, None, int(incomplete.sum()))
        for expression in expressions:
            if expression.may_have_gaps and len(frame):
                incomplete |= frame.gaps(expression, frame.evaluate(expression))
        if incomplete.sum() == frame.n_incomplete:
            return frame
        return Frame(columns, ~incomplete, self.data.index, {}, None, int(incomplete.sum()))

    def chosen_rows(self, subset: Any) -> Bools:
        """`subset`, given as a mask or as index labels, as a mask."""
        if subset is None:
            return np.ones(len(self.data), dtype=bool)
        subset = as_pandas(subset, self.data.index)
        if isinstance(subset, str) or np.ndim(subset) != 1:
            raise TypeError("subset must be a boolean mask or a list of index labels.")
        if pd.api.types.infer_dtype(pd.Series(subset)) == "boolean":
            mask = pd.array(self.vector(subset, "subset"), dtype="boolean")
            return mask.to_numpy(dtype=bool, na_value=False)
        labels = pd.Index(subset)
        if not labels.isin(self.data.index).all():
            absent = labels.difference(self.data.index)
            raise ValueError(f"subset names rows that the data lacks: {listing(absent)}.")
        if not labels.is_unique and self.data.index.is_unique:
            raise ValueError(
                "subset names some rows twice. Give a mask of True and False to choose rows, or "
                "freq_weights to repeat them."
            )
        return self.data.index.isin(labels)

    def _column(self, name: str) -> Any:
        if name in self.adopted:
            return self.adopted[name]
        return unlabelled(self.data[self._labels[self.position(name)]])

    def vector(self, given: Any, name: str) -> Any:
        """The argument `name`, given as a column's name or as one value for each row."""
        if isinstance(given, str):
            return self._column(given)
        return unlabelled(self.aligned(given, name))

    def _read(self, expressions: Iterable[Expression]) -> tuple[dict[str, Any], dict[str, Bools]]:
        columns, gaps = {}, {}
        for expression in expressions:
            for name in expression.columns:
                if name not in columns:
                    columns[name] = read_text(self._column(name))
                if name not in gaps and name not in expression.may_be_missing:
                    gaps[name] = is_missing(columns[name])
        return columns, gaps


def frequencies(values: Any, index: pd.Index) -> Floats:
    """Frequency weights as floats, or an error if they are not counts."""
    weights = as_numbers(plain_values(values), "freq_weights", index)
    bad = (weights < 0) | (weights != np.round(weights))
    if bad.any():
        raise ValueError(
            f"freq_weights says how often each row occurs, so it takes whole numbers from 0 up, "
            f"but rows {listing(index[bad])} have {listing(weights[bad])}."
        )
    return weights


def _unsplit_separator(names: Collection[str]) -> str | None:
    """The separator of a file that was read as a single column."""
    return next((s for name in names for s in ";\t,|" if len(names) == 1 and s in name), None)


def _any_of(gaps: Mapping[str, Bools], n_rows: int) -> Bools:
    return functools.reduce(np.logical_or, gaps.values(), np.zeros(n_rows, dtype=bool))


def _why_empty(chosen: Bools, incomplete: Bools, gaps: Mapping[str, Bools]) -> str:
    if not chosen.any():
        return "subset chooses none" if len(chosen) else "the data is empty"
    if incomplete.sum() < chosen.sum():
        return "every complete row has a weight of zero"
    worst = max(gaps, key=lambda name: gaps[name][chosen].sum())
    return (
        f"each has a missing value, and {worst!r} is missing in {gaps[worst][chosen].sum()} of "
        f"{chosen.sum()}. Fill it in, or leave it out of the formula"
    )
