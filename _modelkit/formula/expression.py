"""One factor of a formula, such as `log(dose)`: its value on any rows."""

import dataclasses
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import patsy
from patsy import PatsyError

from _modelkit.data.values import (
    Values,
    is_missing,
    is_text,
    known_codes,
    listing,
    match_levels,
    plain_values,
    refuse_lookalike_labels,
)
from _modelkit.formula.functions import EDITIONS, OPERATORS, Factor, Function, check_basis
from _modelkit.formula.functions.factors import OF_LABELS
from _modelkit.formula.lookups import find_lookups


@dataclasses.dataclass(frozen=True)
class Expression:
    """All that is needed to evaluate a factor again, and no rows of data."""

    code: str
    columns: tuple[str, ...]
    python: str | None = None  # None for a bare column
    constants: dict[str, Any] = dataclasses.field(default_factory=dict)
    modules: dict[str, str] = dataclasses.field(default_factory=dict)
    # By call number: a transform's state, or a summary such as `x.mean()`, from the fitted rows.
    learned: dict[int, Any] = dataclasses.field(default_factory=dict)
    # Each Categorical's type in the fitted rows, so that `stage > "low"` keeps its order.
    categories: dict[str, pd.CategoricalDtype] = dataclasses.field(default_factory=dict)
    may_be_missing: frozenset[str] = frozenset()
    checks_labels: bool = True
    edition: int = 1  # of the functions' meanings
    makes_gaps: bool = False  # as `cut` does beyond its breaks
    counts_levels: bool = False  # and so needs even those that no fitted row has
    is_rowwise: bool = False  # if that is plain from the code
    # By constant: the columns whose values it lists, and how many each had in the fitted rows.
    lookups: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)

    @property
    def may_have_gaps(self) -> bool:
        """Whether only its values, and not its columns, tell which rows are incomplete."""
        return self.edition > 1 and (self.makes_gaps or bool(self.may_be_missing))

    @property
    def depends_on_frequencies(self) -> bool:
        """Whether repeating some rows would change what it learned."""
        states = self.learned.values()
        return any(not (isinstance(state, dict) and state.keys() <= OF_LABELS) for state in states)

    def learn(
        self, columns: Mapping[str, Values], declared: Mapping[str, Any]
    ) -> tuple["Expression", Any]:
        """Evaluate on the fitted rows, and keep what was learned from them.

        `declared` has the columns' types in the caller's table.
        """
        for name in self.columns:
            if self.checks_labels and is_text(columns[name]):
                refuse_lookalike_labels(columns[name], name)
        if self.python is None:
            return self, self.evaluate(columns)
        types = {n: declared[n] if self.counts_levels else columns[n].dtype for n in self.columns}
        categories = {n: t for n, t in types.items() if isinstance(t, pd.CategoricalDtype)}
        lookups = find_lookups(self.code, self.constants, {n: columns[n] for n in self.columns})
        learner = dataclasses.replace(self, learned={}, categories=categories, lookups=lookups)
        value = learner._run(columns, learner._learning_call)
        if isinstance(value, Factor) and value.values.ndim != 1:
            raise ValueError(f"{self.code} has several columns, so it cannot be categorical.")
        return learner, value

    def evaluate(self, columns: Mapping[str, Values]) -> Any:
        """Plain values, or a `Factor` that holds them."""
        if self.python is None:
            return columns[self.columns[0]]
        return self._run(columns, self._learned_call)

    def _run(self, columns: Mapping[str, Values], call: Callable[..., Any]) -> Any:
        columns = {n: _as_fitted(columns[n], self.categories.get(n), n) for n in self.columns}
        namespace = {
            **EDITIONS[self.edition],
            **self.constants,
            **{name: importlib.import_module(module) for name, module in self.modules.items()},
            **OPERATORS,
            "_column": lambda name: self._for_user_code(name, columns[name]),
            "_call": call,
        }
        try:
            # Infinite and undefined values are reported afterwards, with their rows.
            with np.errstate(all="ignore"):
                value = eval(str(self.python), namespace)
            if not self.columns:
                return value.tolist() if self.code.startswith("c(") and np.ndim(value) else value
            if isinstance(value, Factor):
                return value._replace(values=_from_user_code(value.values))
            return _from_user_code(value)
        except Exception as error:
            raise PatsyError(
                f"{self.code} could not be evaluated. {type(error).__name__}: {error}"
                + _text_hint(self.columns, columns)
            ) from error

    def _for_user_code(self, name: str, values: Values) -> Any:
        """A copy, since other terms read the same column and a user's function may write to it."""
        if values.ndim > 1:
            return values.copy()
        series = pd.Series(values, name=name, copy=True)
        may_be_blank = self.edition > 1 and name in self.may_be_missing and is_text(values)
        return series.mask(gaps) if may_be_blank and (gaps := is_missing(values)).any() else series

    def _learning_call(self, number: int, function: Any, /, *args: Any, **keywords: Any) -> Any:
        if hasattr(function, "__patsy_stateful_transform__"):
            check_basis(function, args, keywords)
            transform = function.__patsy_stateful_transform__()
            transform.memorize_chunk(*args, **keywords)
            transform.memorize_finish()
            self.learned[number] = vars(transform)
            return transform.transform(*args, **keywords)
        state: dict[str, Any] = {}
        if isinstance(function, Function):
            value = function.run(state, args, keywords)
        else:
            value = function(*args, **keywords)
        if np.isscalar(value) or isinstance(value, pd.Timestamp | pd.Timedelta):
            self.learned[number] = value
        elif state:
            self.learned[number] = state
        return value

    def _learned_call(self, number: int, function: Any, /, *args: Any, **keywords: Any) -> Any:
        if number not in self.learned:
            return function(*args, **keywords)
        if hasattr(function, "__patsy_stateful_transform__"):
            transform = function.__patsy_stateful_transform__()
            vars(transform).update(self.learned[number])
            if function is patsy.bs:
                _check_within_knots(args[0], transform._all_knots)
            return transform.transform(*args, **keywords)
        if isinstance(function, Function) and isinstance(self.learned[number], dict):
            return function.run(dict(self.learned[number]), args, keywords)
        return self.learned[number]


def _check_within_knots(values: Any, knots: Any) -> None:
    outside = values[(values < knots.min()) | (values > knots.max())]
    if len(outside):
        raise ValueError(
            f"The spline covers {knots.min():g} to {knots.max():g}, but new rows have "
            f"{listing(outside)}. Widen it with lower_bound= and upper_bound=, or use cr(), "
            "which extends linearly."
        )


def _as_fitted(values: Values, dtype: pd.CategoricalDtype | None, name: str) -> Values:
    if dtype is None:
        return values
    codes = match_levels(values, list(dtype.categories), name)
    unseen = (codes < 0) & ~is_missing(values)
    if unseen.any() and dtype.ordered:
        known_codes(values[unseen], list(dtype.categories), name)
    return values if unseen.any() else pd.Categorical.from_codes(codes, dtype=dtype)


def _from_user_code(value: Any) -> Values:
    if np.ndim(value) not in (1, 2) or np.shape(value)[1:] == (0,):
        raise ValueError("A term must give one value for each row of the data.")
    if isinstance(value, pd.Series):
        value = value.array
    if isinstance(value, pd.arrays.NumpyExtensionArray) or not hasattr(value, "take"):
        value = np.asarray(value)
    elif isinstance(value, pd.DataFrame):
        value = value.to_numpy()
    if value.dtype.kind == "c":
        raise ValueError("A term must give real numbers, not complex ones.")
    return plain_values(value)


def _text_hint(used: tuple[str, ...], columns: Mapping[str, Values]) -> str:
    texts = [name for name in used if is_text(columns[name])]
    return f" Note that {texts[0]!r} holds text, such as {columns[texts[0]][0]!r}." if texts else ""
