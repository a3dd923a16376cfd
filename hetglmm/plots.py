"""Plots of fitted mixed models."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from _modelkit.plotting import COLOURS, axes, literal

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


def effects(results: "MixedResults", ax: Axes | None) -> Any:
    """A forest plot, with a dot for each group's own effect."""
    names = shown_slopes(results)
    ax = axes(ax, (6.4, 1.5 + 0.32 * len(names)))
    estimate, limits = results.fe_params[names], results.conf_int().loc[names]
    places = np.arange(len(names))
    ax.axvline(0, color="0.7", linewidth=0.8)
    ax.hlines(places, limits[0], limits[1], color="black")
    ax.plot(estimate, places, "s", color="black", markersize=5, label="Mean and 95% interval")
    for factor, deviations in results.random_effects.items():
        varying = [name for name in names if name in deviations and deviations[name].any()]
        by_group = deviations[varying] + estimate[varying]
        heights = np.array([names.index(name) for name in varying]) + 0.25
        if varying and len(by_group) < len(COLOURS):
            for (level, row), colour in zip(by_group.iterrows(), COLOURS, strict=False):
                ax.plot(row, heights, "o", color=colour, markersize=4, label=str(level))
        elif varying:
            dots = by_group.to_numpy().ravel(), np.tile(heights, len(by_group))
            label = f"Each {factor}"
            ax.plot(*dots, "o", color=COLOURS[0], markersize=3, alpha=0.5, label=label)
    ax.set_yticks(places, list(map(literal, names)))
    ax.set(ylim=(len(names) - 0.4, -0.6), xlabel=AXIS_LABELS[results.model.family.link])
    lines = ax.get_lines()[1:]
    legend_beside(ax, lines, [line.get_label() for line in lines])
    return ax.figure


def coefficient_path(
    path: pd.DataFrame, selected: list[str], chosen: float, ax: Axes | None
) -> Any:
    """`path` has a row for each penalty, largest first, and a column for each effect."""
    if len(path) < 2:
        raise ValueError("There is no path to draw, since only one penalty was fitted.")
    ax = axes(ax)
    named = path.loc[chosen, selected].abs().nlargest(2 * len(COLOURS)).index
    others = path.loc[:, path.any() & ~path.columns.isin(named)]
    if others.shape[1]:
        ax.plot(path.index, others, color="0.8", linewidth=0.8)
    lines = [
        ax.plot(path[name], "--" if j >= len(COLOURS) else "-", color=COLOURS[j % len(COLOURS)])[0]
        for j, name in enumerate(named)
    ]
    lines.append(ax.axvline(chosen, color="black", linestyle=":"))
    legend_beside(ax, lines, [*named, "Chosen penalty"])
    ax.set(xlabel="Penalty on fixed effects, λ", ylabel="Coefficient")
    log_penalty_axis(ax)
    ax.invert_xaxis()
    return ax.figure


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
