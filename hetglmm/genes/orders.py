"""One order for a column that several studies each hold as an ordered categorical."""

from collections.abc import Hashable, Mapping
from itertools import pairwise
from typing import Any

import pandas as pd

from _modelkit.data.values import listing


def declared_orders(columns: Mapping[Hashable, pd.Series]) -> dict[Hashable, list[Any]]:
    return {
        study: column.cat.categories.tolist()
        for study, column in columns.items()
        if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered
    }


def shared_order(columns: Mapping[Hashable, pd.Series], name: str) -> pd.CategoricalDtype | None:
    """The one order that holds each study's. None if no study declares any."""
    if not (declared := declared_orders(columns)):
        return None
    seen = [*declared.values(), *(column.dropna().unique() for column in columns.values())]
    left = list(dict.fromkeys(level for levels in seen for level in levels))
    steps = {step for levels in declared.values() for step in pairwise(levels)}
    if all(map(pd.api.types.is_number, left)) and all(low < high for low, high in steps):
        return pd.CategoricalDtype(sorted(left), ordered=True)
    order = []
    while len(lowest := [b for b in left if not any((a, b) in steps for a in left)]) == 1:
        order.append(left.pop(left.index(lowest[0])))
    if left:
        orders = "; ".join(f"{listing(own, 6)} in {study!r}" for study, own in declared.items())
        raise ValueError(
            f"The studies do not settle the order of {listing(left)} in {name!r}: they have "
            f"{orders}. Give all the same categories, with pd.Categorical(..., ordered=True)."
        )
    return pd.CategoricalDtype(order, ordered=True)
