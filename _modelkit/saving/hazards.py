"""A baseline hazard that no longer shows single patients."""

from typing import Any

import numpy as np
import pandas as pd

from _modelkit.design.strata import Strata
from _modelkit.numerics.compiled import Floats, Ints


def rounded_cumhaz(cumhaz: Floats, errors: Floats, stratum: Ints) -> pd.Series:
    """Two exact jumps differ by one patient's relative risk."""
    return pd.Series(rounded(cumhaz, errors)).groupby(stratum).cummax()


def rounded(values: Floats, errors: Floats) -> Floats:
    """To the `grid_of` their errors."""
    return np.round(values / grid_of(errors)) * grid_of(errors)


def grid_of(errors: Any) -> Any:
    """Rounding to it moves a value by at most an eighth of its standard error.

    It is a power of two, since an exact share of the error would show the jumps again.
    """
    return np.exp2(np.floor(np.log2(np.maximum(errors, 1e-300) / 4)))


def refuse_small_strata(strata: Strata, codes: Ints, weights: Floats) -> None:
    """`codes` and `weights` are the fitted rows'."""
    sizes = np.bincount(codes, weights)
    if len(sizes) > 20 and np.median(sizes) <= 3:
        raise ValueError(
            f"strata({strata.name}) has {len(sizes):,} strata of a few rows each, so their "
            "labels and baselines would show single patients, and the results cannot do "
            "without rows. Use save(path, rows=True), or share summary_frame() instead."
        )
