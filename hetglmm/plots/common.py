"""What the plots of mixed models share."""

from typing import TYPE_CHECKING, Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from _modelkit.plotting import literal

if TYPE_CHECKING:
    from hetglmm.results import MixedResults

AXIS_LABELS = {
    "logit": "Log odds ratio",
    "probit": "Effect on the probit",
    "cloglog": "Log hazard ratio",
    "log": "Log ratio of means",
    "inverse": "Effect on the reciprocal of the mean",
    "identity": "Effect",
}


def log_penalty_axis(ax: Axes) -> None:
    """A logarithmic x axis with plain numbers."""
    ax.set_xscale("log")
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(NullFormatter())


def legend_beside(ax: Axes, marks: list[Any], names: list[Any]) -> None:
    """Names are passed outright, because matplotlib would hide one that starts with `_`."""
    labels = list(map(literal, names))
    ax.legend(
        marks, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small"
    )


def shown_slopes(results: "MixedResults") -> list[str]:
    """The fixed effects to draw: without the intercept, unless it stands alone."""
    names = results._shown
    return names[results.model.k_constant :] or names


def group_deviations(results: "MixedResults") -> tuple[str, pd.DataFrame]:
    """The grouping factor and its random effects."""
    if not results.random_effects:
        raise ValueError("The model has no groups to compare. Add a term such as (1 | study).")
    return next(iter(results.random_effects.items()))
