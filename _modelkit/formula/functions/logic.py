"""Conditions as R has them: TRUE, FALSE, or NA where the answer depends on a missing value."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from _modelkit.data.values import is_text, spelling
from _modelkit.formula.functions.calling import (
    Factor,
    Function,
    absent,
    labels_for,
    numbers,
    vector,
)
from _modelkit.formula.functions.factors import categorical
from _modelkit.numerics.compiled import Bools


def _condition(holds: Any, unknown: Any) -> Any:
    """Nullable only where it must be, since NumPy's functions refuse that type."""
    holds, unknown = np.broadcast_arrays(holds, unknown)
    if holds.ndim == 0:
        return np.nan if unknown else bool(holds)
    if holds.ndim > 1:
        return np.where(unknown, np.nan, holds) if unknown.any() else holds
    if unknown.any():
        return pd.Series(pd.arrays.BooleanArray(holds.copy(), unknown.copy()))
    return pd.Series(holds, copy=True)


def _unknown(x: Any) -> Any:
    return absent(x) if isinstance(x, pd.Series) else pd.isna(x)


def compare(name: str, left: Any, right: Any) -> Any:
    """`operator.name(left, right)`, for which the label "1" is the number 1."""
    left, right = _comparable(left, right), _comparable(right, left)
    for rows, other in (left, right), (right, left):
        if name in ("eq", "ne") and isinstance(rows, pd.Series) and rows.dtype.kind not in "mM":
            if np.isscalar(other) and (is_text(rows) or isinstance(other, str)):
                equal, unknown = _matches(rows, [other])
                return _condition(equal == (name == "eq"), unknown | pd.isna(other))
            if isinstance(other, pd.Series) and is_text(rows):
                left, right = rows.astype(object), other.astype(object)  # of any levels
    unknown = _unknown(left) | _unknown(right)
    holds = getattr(operator, name)(left, right)
    if isinstance(holds, pd.Series):
        holds = holds.to_numpy(dtype=bool, na_value=False)
    return _condition(holds, unknown)


def _comparable(x: Any, other: Any) -> Any:
    if isinstance(x, Factor):
        return pd.Series(categorical(x))
    if isinstance(x, pd.Series) and x.dtype.kind == "m" and isinstance(other, int | float):
        return pd.Series(numbers(x))
    return x[0] if isinstance(x, np.ndarray) and x.shape == (1,) else x


def both(left: Any, right: Any) -> Any:
    """`&`. FALSE on one side decides it."""
    left, right = numbers(left), numbers(right)
    holds = (left != 0) & (right != 0)
    return _condition(holds, holds & (np.isnan(left) | np.isnan(right)))


def either(left: Any, right: Any) -> Any:
    """`|`. TRUE on one side decides it."""
    return negation(both(negation(left), negation(right)))


def negation(x: Any) -> Any:
    """`!`."""
    x = numbers(x)
    return _condition(x == 0, np.isnan(x))


def _matches(x: pd.Series, labels: Iterable[Any]) -> tuple[Bools, Bools]:
    """Which rows have one of `labels`, and which have none at all."""
    wanted = set(map(spelling, labels_for(x, labels) if x.dtype.kind == "b" else labels))
    codes, present = pd.factorize(x.values)
    return np.array([*(spelling(level) in wanted for level in present), False])[codes], codes < 0


def _in(x: Any, table: Any) -> Bools:
    x, table = vector(x), vector(table)
    if x.dtype.kind in "mM":
        return x.isin(table.astype(x.dtype)).to_numpy()
    found, unknown = _matches(x, table.dropna())
    return found | (unknown & table.hasnans)


def _ifelse(test: Any, yes: Any, no: Any) -> Any:
    test = numbers(test)
    choices = [_branch(yes), _branch(no)]
    kinds = {choice.dtype.kind for choice in choices if not pd.isna(choice).all()}
    chosen = np.where(test != 0, *choices)
    if np.isnan(test).any():
        chosen = np.where(np.isnan(test), np.nan, chosen)
    if kinds == {"b"}:
        return _condition(chosen == 1, chosen != chosen)
    return pd.Series(chosen).infer_objects() if chosen.dtype.kind == "O" and chosen.ndim else chosen


def _branch(x: Any) -> np.ndarray:
    """Numbers as they are. Anything else is an object, which can stand beside a number or NaN."""
    if isinstance(x, int | float):
        return np.asarray(x)
    x = vector(x)
    if x.dtype.kind in "biuf":
        return x.to_numpy() if isinstance(x.dtype, np.dtype) else numbers(x)
    return x.to_numpy(dtype=object, na_value=np.nan)


FUNCTIONS = {
    "_in": Function(_in),
    "ifelse": Function(_ifelse),
    "is_na": Function(lambda x: absent(vector(x))),
    "xor": Function(lambda x, y: compare("ne", negation(x), negation(y))),
    "as_logical": Function(lambda x: negation(negation(x))),
}
