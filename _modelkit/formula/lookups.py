"""Which of the caller's variables hold a column's own values, as `means` in `id.map(means)`."""

import re
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np
import pandas as pd

from _modelkit.data.values import Values, spelling

FEW = 20  # So many labels, or fewer, are taken for categories rather than patients.
_MATCHING = re.compile(r"[=!]=|\b(in|isin|eq|ne|map|replace|match|levels|loc)\b|\w\[\s*[^\W\d]")


def matches_values(code: str) -> bool:
    """Whether a term uses numbers as labels. Elsewhere they are cut points, knots or origins."""
    return bool(_MATCHING.search(code))


def labels_in(value: Any, with_numbers: bool) -> set[str]:
    """All that may be a label in `value`, at any depth. Keys count even if they are numbers."""
    if isinstance(value, tuple) and with_numbers and set(map(type, value)) <= {int, str}:
        return set(map(str, value))  # as a grouping factor's thousands of labels usually are
    return set(_labels(value, with_numbers))


def _labels(value: Any, with_numbers: bool) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _labels(list(value), True)
        yield from _labels(list(value.values()), False)
    elif isinstance(value, pd.Series | pd.DataFrame):
        # Series of quantiles are common, and their index is no list of patients.
        yield from _labels(value.index, with_numbers or any(value.index.names))
        yield from _labels(value.to_numpy(), with_numbers)
    elif isinstance(value, np.ndarray):
        if with_numbers or value.dtype.kind not in "biufmM":
            yield from _labels(list(value.ravel()), with_numbers)
    elif isinstance(
        value, list | tuple | range | Set | pd.Index | pd.api.extensions.ExtensionArray
    ):
        for item in value:
            yield from _labels(item, with_numbers)
    elif isinstance(value, str):
        yield value
    elif with_numbers and not (isinstance(value, bool | np.bool_) or callable(value)):
        yield spelling(value)


def _matched_columns(code: str, constant: str, columns: list[str]) -> list[str]:
    """The columns that the text plainly matches with `constant`, or else all of them."""
    name = rf"\b{re.escape(constant)}\b"
    plain = re.findall(rf"(\w+)\s*(?:\.(?:map|isin|replace)\(|%in%)\s*{name}", code)
    is_plain = 0 < len(plain) == len(re.findall(name, code)) and set(plain) <= set(columns)
    return plain if is_plain else columns


def find_lookups(
    code: str, constants: Mapping[str, Any], columns: Mapping[str, Values]
) -> dict[str, dict[str, int]]:
    """For each constant, the columns whose values it lists, and how many values those have."""
    found: dict[str, dict[str, int]] = {}
    for name, constant in constants.items():
        if not (held := labels_in(constant, matches_values(code))):
            continue
        for column in _matched_columns(code, name, list(columns)):
            if (values := columns[column]).ndim > 1:
                continue
            distinct = pd.Series(values).dropna().unique()
            if distinct.dtype.kind == "f" and (distinct != np.round(distinct)).any():
                continue  # Measurements name nobody.
            shared = held & labels_in(distinct, True)
            # A few numbers in common are chance. A Series may have a value beside each key.
            if len(shared) > FEW or 2 * len(shared) >= len(held):
                found.setdefault(name, {})[column] = len(distinct)
    return found
