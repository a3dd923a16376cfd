"""Plots of the fixed effects: at the fit, and along the path of penalties."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from _modelkit.plotting import COLOURS, axes, finished, literal
from hetglmm.plots.common import AXIS_LABELS, legend_beside, log_penalty_axis, shown_slopes

if TYPE_CHECKING:
    from hetglmm.results import MixedResults


def effects(results: "MixedResults", ax: Axes | None) -> Figure:
    """A forest plot, with a dot for each group's own effect."""
    names = shown_slopes(results)
    ax = axes(ax, (6.4, 1.5 + 0.32 * len(names)))
    estimate, limits = results.fe_params[names], results.conf_int().loc[names]
    places = np.arange(len(names))
    ax.axvline(0, color="0.7", linewidth=0.8)
    ax.hlines(places, limits[0], limits[1], color="black")
    ax.plot(estimate, places, "s", color="black", markersize=5, label="Mean and 95% interval")
    for factor, deviations in results._effects_of(results._labelled_factors).items():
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
    return finished(ax)


def coefficient_path(
    path: pd.DataFrame, selected: pd.Series, chosen: float, ax: Axes | None, on_path: bool = True
) -> Figure:
    """`path` has a row for each penalty, largest first, and a column for each effect.

    The `selected` effects of a fit that is not `on_path` are drawn as dots.
    """
    if len(path) < 2:
        raise ValueError("There is no path to draw, since only one penalty was fitted.")
    ax = axes(ax)
    named = selected.abs().nlargest(2 * len(COLOURS)).index
    others = path.loc[:, path.any() & ~path.columns.isin(named)]
    if others.shape[1]:
        ax.plot(path.index, others, color="0.8", linewidth=0.8)
    lines = [
        ax.plot(path[name], "--" if j >= len(COLOURS) else "-", color=COLOURS[j % len(COLOURS)])[0]
        for j, name in enumerate(named)
    ]
    if not on_path:
        colours = [line.get_color() for line in lines]
        ax.scatter(np.full(len(named), chosen), selected[named], c=colours or None, zorder=3)
    lines.append(ax.axvline(chosen, color="black", linestyle=":"))
    legend_beside(ax, lines, [*named, "Chosen penalty" if on_path else "Chosen fit (dots)"])
    ax.set(xlabel="Penalty on fixed effects, λ", ylabel="Coefficient")
    log_penalty_axis(ax)
    ax.invert_xaxis()
    return finished(ax)
