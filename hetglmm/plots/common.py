"""What the plots of mixed models share."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from _modelkit.arguments import check_choice
from _modelkit.design.grouping import NO_GROUPS
from _modelkit.numerics.compiled import Bools
from _modelkit.plotting import literal
from _modelkit.results.coefficients import conf_int
from hetglmm.inference.fitted import MixedFit

ASSUMED = "Assumed equal"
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


def label_rows(ax: Axes, names: Collection[Any], **style: Any) -> None:
    """Name the rows 0, 1, ..., from the top down."""
    ax.set_yticks(range(len(names)), list(map(literal, names)), **style)
    ax.set_ylim(max(len(names), 1) - 0.4, -0.6)


def shown_slopes(fit: MixedFit) -> list[str]:
    """The fixed effects to draw: without the intercept, unless it stands alone."""
    if not (names := fit.shown):
        raise ValueError("The fit has no fixed effect to draw.")
    return [name for name in names if name not in _intercepts(fit)] or names


def _intercepts(fit: MixedFit) -> list[str]:
    """Under `0 + arm` the model has a constant, but no column is the intercept."""
    first = fit.spec.fixed[: fit.spec.has_intercept]
    return [column.name for column in first if column.name == column.term]


def effect_label(fit: MixedFit) -> str:
    """What the numbers of `shown_slopes` are."""
    if shown_slopes(fit) != _intercepts(fit):
        return AXIS_LABELS["cloglog" if fit.spec.survival else fit.spec.family.link]
    return "Linear predictor" + " (no predictor was selected)" * (len(fit.fe_params) > 1)


def factor_place(fit: MixedFit, factor: str | None) -> int:
    """Among the groupings, of the factor named or else the first."""
    names = [grouping.name for grouping in fit.spec.groupings]
    if not names:
        raise ValueError(NO_GROUPS)
    if factor is not None:
        check_choice("factor", factor, names)
    return names.index(factor or names[0])


def fitted_sds(fit: MixedFit, k: int) -> pd.Series:
    """Each shown effect's SD by the `k`-th factor, or NaN if the fit takes it as equal throughout.

    A slope that is absent, dropped or estimated at zero is no evidence that groups agree.
    """
    own = fit.spec.factor_columns[k]
    sds = pd.Series(fit.sds[own], fit.spec.random_names[own])
    return sds[sds > 0].reindex(shown_slopes(fit))


def draw_means(ax: Axes, fit: MixedFit, names: list[str], is_assumed: Bools) -> list[Any]:
    """Squares, hollow if `is_assumed` equal, and any intervals. Returns the marks for a legend."""
    places, means = np.arange(len(names)), fit.fe_params[names].to_numpy()
    limits = conf_int(fit).loc[names].to_numpy()
    known = np.isfinite(limits).all(axis=1)
    if known.any():
        ax.hlines(places[known], *limits[known].T, color="black", linewidth=1.2)
    label = "Mean and 95% interval" if known.any() else "Mean (no interval)"
    label += ", if any" * bool(known.any() and not known.all())
    marks: list[Any] = ax.plot(means, places, "s", color="black", markersize=5, label=label)
    if is_assumed.any():
        label = f"{ASSUMED} in all groups"
        style: dict[str, Any] = {"marker": "s", "c": "white", "edgecolors": "black", "zorder": 3}
        marks.append(ax.scatter(means[is_assumed], places[is_assumed], 25, label=label, **style))
    return marks
