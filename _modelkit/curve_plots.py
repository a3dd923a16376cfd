"""Patients' predicted curves, with their bands. Import it on first use, as `plotting`."""

import itertools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from _modelkit.data.containers import as_dataframe
from _modelkit.numerics.compiled import Floats, Ints
from _modelkit.plotting import COLOURS, DASHES, legend

MOST_CURVES = 12
MOST_NAMED = 6
_PERCENTILES = (10, 50, 90)


def draw_curves(
    ax: Axes, curves: Sequence[Any], labels: list[str], alpha: float, is_smooth: bool = False
) -> None:
    """`curves` are tables of the predictions and of their two limits. The legend goes below."""
    style: str = "default" if is_smooth else "steps-post"
    step: Any = None if is_smooth else "post"
    times, lines = curves[0].columns, []
    values = np.array(curves)
    styles = zip(labels, itertools.cycle(COLOURS), itertools.cycle(DASHES))
    for (label, colour, dashes), curve, lower, upper in zip(styles, *values, strict=True):
        lines += ax.plot(times, curve, ds=style, color=colour, linestyle=dashes, label=label)
        ax.fill_between(times, lower, upper, step=step, color=colour, alpha=0.15, linewidth=0)
    legend_below(ax, lines, values[1], alpha)
    ax.set_xlim(0, times[-1])


def spread_of_risk(risk: Floats, weight: Floats) -> tuple[Ints, list[str]]:
    """The patients to draw if the caller names none, with their labels."""
    order = np.argsort(risk)
    reached = weight[order].cumsum()
    chosen = order[reached.searchsorted(np.array(_PERCENTILES) / 100 * reached[-1])]
    return chosen, [f"Patient at the {percent}th percentile of risk" for percent in _PERCENTILES]


def patient_labels(exog: Any, used: Container[str], index: pd.Index) -> list[str]:
    """The index if it is text; else the `used` values in which the patients differ, if few."""
    if index.dtype.kind == "O":
        return [str(label) for label in index]
    if used:
        table = as_dataframe(exog)
        names = [n for n in table if n in used and (len(table) == 1 or table[n].nunique() > 1)]
        if 0 < len(names) <= MOST_NAMED:
            return [described(row) for row in table[names].to_dict("records")]
    return [f"Patient {label}" for label in index]


def legend_below(ax: Axes, marks: list, lower: Floats, alpha: float, as_line: bool = False) -> None:
    """With a key to any limits. Wide bands leave no clear corner within the axes."""
    if np.isfinite(lower).any():
        label = f"{100 - 100 * alpha:g}% {'interval' if as_line else 'pointwise band'}"
        line = Line2D([], [], color="0.3", marker="|", markersize=10, linestyle="", label=label)
        band = Patch(color="0.3", alpha=0.15, linewidth=0, label=label)
        marks = [*marks, line if as_line else band]
    short = max(len(str(mark.get_label())) for mark in marks) <= 40
    legend(ax, marks, "below", ncols=1 + short)


def described(values: Mapping[Any, Any]) -> str:
    """`age = 60, arm = B`."""
    return ", ".join(f"{name} = {shown(value)}" for name, value in values.items())


def shown(value: Any) -> str:
    """A number with four digits, or any other value."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)
