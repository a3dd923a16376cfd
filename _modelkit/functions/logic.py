"""Conditions as R has them: TRUE, FALSE, or NA where the answer depends on a missing value."""

import operator
from typing import Any

import numpy as np
import pandas as pd

from _modelkit.compiled import Bools
from _modelkit.functions.calling import Factor, Function, absent, labels_for, numbers, vector
from _modelkit.functions.factors import categorical
from _modelkit.values import is_text, spelling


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
    unknown = _unknown(left) | _unknown(right)
    for rows, label in (left, right), (right, left):
        if name in ("eq", "ne") and isinstance(rows, pd.Series):
            if np.isscalar(label) and (is_text(rows) or isinstance(label, str)):
                if rows.dtype.kind not in "mM":
                    return _condition(_matches(rows, [label]) == (name == "eq"), unknown)
            elif isinstance(label, pd.Series) and is_text(rows):
                left, right = rows.astype(object), label.astype(object)  # of any levels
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


def _matches(x: pd.Series, table: Any) -> Bools:
    wanted = labels_for(x, table)
    if x.dtype.kind in "mM":
        return x.isin(wanted.astype(x.dtype)).to_numpy()
    labels = set(map(spelling, wanted.dropna()))
    codes, present = pd.factorize(x)
    return np.array([*(spelling(level) in labels for level in present), wanted.hasnans])[codes]


def _ifelse(test: Any, yes: Any, no: Any) -> Any:
    test = numbers(test)
    branches = [vector(branch) for branch in (yes, no)]
    kinds = {branch.dtype.kind for branch in branches if branch.notna().any()}
    if kinds <= set("biuf"):
        choices = [b.to_numpy() if isinstance(b.dtype, np.dtype) else numbers(b) for b in branches]
    else:
        choices = [branch.to_numpy(dtype=object, na_value=np.nan) for branch in branches]
    chosen = np.where(test != 0, *choices)
    if np.isnan(test).any():
        chosen = np.where(np.isnan(test), np.nan, chosen)
    if kinds == {"b"}:
        return _condition(chosen == 1, chosen != chosen)
    return pd.Series(chosen).infer_objects() if test.ndim else chosen[0]


FUNCTIONS = {
    "_in": Function(lambda x, table: _matches(vector(x), table)),
    "ifelse": Function(_ifelse),
    "is_na": Function(lambda x: absent(vector(x))),
    "xor": Function(lambda x, y: compare("ne", negation(x), negation(y))),
    "as_logical": Function(lambda x: negation(negation(x))),
}
