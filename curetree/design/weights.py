"""Weights that say how much a patient counts, and not how many there are."""

from typing import Any, NamedTuple

import numpy as np

from _modelkit.data.values import as_numbers, is_missing, listing, plain_values, read_text
from _modelkit.design.table import Table
from _modelkit.numerics.compiled import Bools, Floats


class Weighting(NamedTuple):
    """What a summary says of the weights."""

    name: str
    effective_size: float


def read_weights(table: Table, given: Any, chosen: Bools) -> tuple[str, Floats]:
    """Their name and values, with NaN where they are missing or the row is not `chosen`."""
    name = given if isinstance(given, str) else "weights"
    values = read_text(table.vector(given, name))
    if np.ndim(values) != 1:
        raise ValueError("weights must be the name of one column, or one number for each row.")
    weights, known, index = (
        np.full(len(chosen), np.nan),
        chosen & ~is_missing(values),
        table.data.index,
    )
    weights[known] = as_numbers(plain_values(values[known]), name, index[known])
    if (weights < 0).any():
        raise ValueError(
            f"{name!r} is negative in rows {listing(index[weights < 0])}. Correct them."
        )
    if not (weights > 0).any():
        raise ValueError(f"No rows are left to fit: none has a positive weight in {name!r}.")
    return name, weights


def to_effective_size(weights: Floats, counts: Floats) -> Floats:
    """Rescaled to sum to Kish's effective sample size.

    The likelihood then has about the curvature that the data warrant, so that trees, penalties and
    profiles judge evidence as they do without weights.
    """
    weights = weights / weights.max()
    return np.maximum(weights * (counts @ weights) / (counts @ weights**2), 1e-100)
