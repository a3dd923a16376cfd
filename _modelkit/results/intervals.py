"""Predictions with their errors and intervals."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import pandas as pd

from _modelkit.arguments import check_alpha
from _modelkit.numerics.compiled import Floats

Labelled: TypeAlias = pd.Series | pd.DataFrame


class Prediction:
    """What `get_prediction` returns. Errors and limits are NaN where the fit gives none.

    Attributes
    ----------
    predicted : pandas.Series or pandas.DataFrame
        What `predict` returns.
    se : pandas.Series or pandas.DataFrame
        The standard errors, in the same shape.
    cov_type : str
        Where they come from.
    """

    def __init__(
        self,
        predicted: Floats,
        se: Floats,
        limits: Callable[[float], Floats],
        label: Callable[[Floats], Labelled],
        cov_type: str,
        response_limits: Callable[[float], Floats] | None = None,
    ) -> None:
        """Each `limits` takes alpha to both limits; `label` puts an array on the caller's rows."""
        self.predicted, self.se, self.cov_type = label(predicted), label(se), cov_type
        self._limits, self._response_limits, self._label = limits, response_limits, label

    def limits(self, alpha: float = 0.05) -> tuple[Labelled, Labelled]:
        """The lower and the upper pointwise confidence limits, each shaped like `predicted`."""
        check_alpha(alpha)
        lower, upper = self._limits(alpha)
        return self._label(lower), self._label(upper)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The columns `predicted`, `se`, `ci_lower` and `ci_upper`.

        A linear mixed model adds `pi_lower` and `pi_upper`, the limits for one new response.
        Curves have one row for each patient and time, with the time as the last index level.

        Parameters
        ----------
        alpha : float
            One minus the coverage of the intervals.
        """
        lower, upper = self.limits(alpha)
        parts = {"predicted": self.predicted, "se": self.se, "ci_lower": lower, "ci_upper": upper}
        if self._response_limits is not None:
            parts["pi_lower"], parts["pi_upper"] = map(self._label, self._response_limits(alpha))
        index = self.predicted.index
        if isinstance(self.predicted, pd.DataFrame):
            times = self.predicted.columns
            rows = index.repeat(len(times))
            levels = [rows.get_level_values(level) for level in range(rows.nlevels)]
            index = pd.MultiIndex.from_arrays(
                [*levels, np.tile(times, len(index))], names=[*index.names, times.name]
            )
        return pd.DataFrame({name: part.to_numpy().ravel() for name, part in parts.items()}, index)

    def __repr__(self) -> str:
        return repr(self.summary_frame())
