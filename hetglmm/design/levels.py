"""An ordinal response: its levels, and their order."""

from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from _modelkit.data.values import Values, listing, refuse_numbers_as_text
from _modelkit.limits import refuse_over
from hetglmm.design.visit_order import is_jumbled

MAX_LEVELS = 101  # as on a scale from 0 to 100


def is_ordered(values: Values) -> bool:
    """Whether the caller declared an order of three levels or more."""
    return isinstance(values, pd.Categorical) and values.ordered and len(values.categories) > 2


def ordered_levels(values: Values, levels: tuple[Any, ...], name: str) -> tuple[Any, ...]:
    """The `levels` that were found, or an error if only the alphabet has put them in order."""
    remedy = "Merge levels, or fit it as a measurement with family='gaussian'."
    refuse_over(MAX_LEVELS, len(levels), f"levels of the ordinal response {name!r}", remedy)
    if all(isinstance(level, Number) for level in levels):
        if not np.isfinite(np.array(levels, dtype=float)).all():
            raise ValueError(f"The response {name!r} has infinite values. Remove those rows.")
        return tuple(int(level) if level == int(level) else level for level in levels)
    labels = list(map(str, levels))
    is_sorted = labels in (sorted(labels), sorted(labels, key=str.casefold))
    how = (
        f"Give the order, lowest first, as in ordered({name if name.isidentifier() else 'y'}, "
        "levels=[...]) or pd.Categorical(..., [...], ordered=True)."
    )
    if not (isinstance(values, pd.Categorical) and (values.ordered or not is_sorted)):
        refuse_numbers_as_text(levels, name)
        raise ValueError(f"The levels of {name!r} have no order: {listing(levels, 8)}. {how}")
    if is_sorted and is_jumbled(labels):
        raise ValueError(
            f"The levels of {name!r} are in the alphabet's order, which their numbers contradict: "
            f"{listing(levels, 8)}. {how}"
        )
    return tuple(level if isinstance(level, str) else str(level) for level in levels)
