"""Each centre's cure rate, against what to expect in a new one."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from _modelkit.plotting import COLOURS, axes, finished, legend, literal

_MOST_LABELS = 60


def plot_centres(
    table: pd.DataFrame, new: tuple[float, float, float], alpha: float, ax: Axes | None
) -> Figure:
    """`new` has the median centre's rate, and the limits of a new one's."""
    table, count = table.sort_values("cure_rate", kind="stable"), len(table)
    ax = axes(ax, (6.4, float(np.clip(1.8 + 0.16 * count, 3.0, 1.8 + 0.16 * _MOST_LABELS))))
    places, percent, is_dense = np.arange(count), f"{100 - 100 * alpha:g}%", count > _MOST_LABELS
    band = ax.axvspan(
        new[1],
        new[2],
        color="0.5",
        alpha=0.15,
        linewidth=0,
        label=f"A new one, {percent} prediction",
    )
    median = ax.axvline(new[0], color="0.3", linestyle=":", linewidth=1, label="Median")
    width = 0.5 if is_dense else 1.2
    ax.hlines(places, table["ci_lower"], table["ci_upper"], color=COLOURS[0], linewidth=width)
    areas = (4 if is_dense else 10) + (12 if is_dense else 50) * table["patients"] / table[
        "patients"
    ].max()
    ax.scatter(table["cure_rate"], places, areas, color=COLOURS[0], zorder=3)
    labels = [] if is_dense else list(map(literal, table.index))
    ax.set_yticks(range(len(labels)), labels, fontsize="small")
    ax.set(xlim=(0, 1), ylim=(-0.7, count - 0.3), ylabel=literal(table.index.name))
    ax.set_xlabel("Cure rate, had each treated all the patients")
    own = Line2D([], [], color=COLOURS[0], marker="o", label=f"Estimate, {percent} interval")
    legend(ax, [own, median, band], "above", ncols=3)
    return finished(ax)
