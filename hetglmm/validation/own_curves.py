"""Survival curves as a user's function may return them, read at one time."""

from typing import Any

import numpy as np
import pandas as pd


def survival_at(horizon: float, given: Any, name: str) -> Any:
    """Each row's survival at `horizon`, or None if `given` holds no curves.

    Curves are a table of rows by times, or a function of time for each row.
    """
    if isinstance(given, pd.DataFrame) and (given.shape[1] > 1 or list(given) == [horizon]):
        times = given.columns
        if isinstance(times, pd.RangeIndex) or not pd.api.types.is_numeric_dtype(times):
            raise ValueError(
                f"The method {name!r} gave a table whose columns are not times. Label each column "
                "of survival probabilities with its time, or return one risk score for each row."
            )
        curves = given.sort_index(axis=1)
        reached = np.searchsorted(curves.columns, _required(horizon, name), "right")
        if not reached:
            raise ValueError(
                f"The method {name!r} gave survival from time {curves.columns[0]:g} on, which is "
                f"after the horizon ({horizon:g}). That is held_out.attrs['horizon']."
            )
        return curves.iloc[:, reached - 1]
    if isinstance(given, list | np.ndarray) and np.ndim(given) == 1 and all(map(callable, given)):
        return [float(curve(_required(horizon, name))) for curve in given]
    return None


def _required(horizon: float, name: str) -> float:
    if np.isnan(horizon):
        raise ValueError(
            f"The method {name!r} gave survival curves, but start-stop rows have no horizon. "
            "Return one risk score for each row."
        )
    return horizon
