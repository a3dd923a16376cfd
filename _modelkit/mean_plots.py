"""Marginal means with their intervals. Import it on first use, as `plotting`."""

import itertools

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from _modelkit.curve_plots import MOST_CURVES, described, legend_below, shown
from _modelkit.numerics.compiled import Floats
from _modelkit.plotting import COLOURS, DASHES, axes, finished, literal


def plot_means(
    labels: pd.DataFrame, table: Floats, over: str | None, title: str, alpha: float, ax: Axes | None
) -> Figure:
    """Curves `over` a column of `labels`, or else points along its first. The rest are lines.

    `table` has each row's estimate and limits.
    """
    labels = labels if labels.shape[1] else pd.DataFrame({"": ["All patients"]})
    along = over or labels.columns[0]
    others, lines = labels.drop(columns=along), dict[str, list[int]]()
    for row in range(len(labels)):
        name = described({column: values.iloc[row] for column, values in others.items()})
        lines.setdefault(name or "Estimate", []).append(row)
    if len(lines) > MOST_CURVES:
        raise ValueError(f"That is {len(lines)} lines. Ask for {MOST_CURVES} at most.")
    ax, handles, (places, ticks) = axes(ax), [], pd.factorize(labels[along])
    styles = zip(lines.items(), itertools.cycle(COLOURS), itertools.cycle(DASHES))
    for j, ((name, rows), colour, dashes) in enumerate(styles):
        if over:
            rows = sorted(rows, key=labels[over].to_numpy().__getitem__)
            x, (estimate, lower, upper) = labels[over].iloc[rows], table[rows].T
            ax.fill_between(x, lower, upper, color=colour, alpha=0.15, linewidth=0)
            handles += ax.plot(x, estimate, color=colour, linestyle=dashes, label=name)
        else:
            x = places[rows] + (j - (len(lines) - 1) / 2) * min(0.15, 0.6 / len(lines))
            ax.vlines(x, *table[rows, 1:].T, color=colour)
            handles += ax.plot(x, table[rows, 0], "osD^v"[j % 5], color=colour, label=name)
    if not over:
        ax.set_xticks(np.arange(len(ticks)), [literal(shown(tick)) for tick in ticks])
        ax.set_xlim(-0.5, len(ticks) - 0.5)
    legend_below(ax, handles, table[:, 1], alpha, not over)
    ax.set(xlabel=literal(along), ylabel=literal(title))
    return finished(ax)
