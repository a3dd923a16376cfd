"""Kaplan–Meier curves of each held-out study, by groups of predicted risk."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from _modelkit.numerics.compiled import Ints
from _modelkit.plotting import COLOURS, axes, finished, legend, literal
from _modelkit.survival.followup import FollowUp, entry_times
from _modelkit.survival_plots import draw_kaplan_meier
from hetglmm.validation.calibration import log_hazard_ratio
from hetglmm.validation.samples import HeldOut
from hetglmm.validation.summary import with_interval

_RISING = [COLOURS[j] for j in (0, 5, 2, 3, 4, 1)]  # from blue to red
_MOST_ACROSS, _LINE = 4, 11  # panels; points


def risk_group_curves(
    samples: Mapping[Any, HeldOut],
    method: str,
    count: int,
    own_cuts: bool,
    time_name: str,
    ax: Axes | None,
) -> Figure:
    """A panel for each study, with the numbers at risk under it."""
    names = {2: ["Low", "High"], 3: ["Low", "Middle", "High"]}.get(count)
    names = names or ["Lowest", *map(str, range(2, count)), "Highest"]
    colours = [_RISING[j] for j in np.linspace(0, len(_RISING) - 1, count).astype(int)]
    marks = [Line2D([], [], color=c, lw=3, label=n) for n, c in zip(names, colours, strict=True)]
    source = "each study's own" if own_cuts else "the training studies'"
    title = f"Risk by {literal(method)}, cut at {source} {'median' if count == 2 else 'quantiles'}"
    style: dict[str, Any] = {"title": title, "title_fontsize": "small", "ncols": count}
    if len(samples) == 1:
        panels = [axes(ax, (6.0, 4.4 + 0.15 * count))]
        legend(panels[0], marks, "upper right", **style)
    else:
        down = math.ceil(len(samples) / _MOST_ACROSS)
        across = math.ceil(len(samples) / down)
        size = 3.2 * across, 0.6 + (2.9 + 0.15 * count) * down
        figure = pyplot.figure(figsize=size, layout="constrained")
        grid = figure.add_gridspec(down, across)
        panels = [figure.add_subplot(grid[k]) for k in range(len(samples))]
        figure.legend(handles=marks, loc="outside upper center", frameon=False, **style)
        for panel in panels:
            panel.spines[["top", "right"]].set_visible(False)
    for panel, (study, sample) in zip(panels, samples.items(), strict=True):
        groups = sample.survival.rankings[method].groups(count, sample.counts if own_cuts else None)
        _draw_study(panel, sample, groups, colours)
        panel.set_xlabel(f"Time ({literal(time_name)})")
        contrast = _contrast(sample, groups, names)
        panel.set_title(f"{literal(study)}\n{contrast}", fontsize="medium")
        if len(panels) == 1 or panel.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            panel.set_ylabel("Probability of no event")
    return finished(panels[0])


def _draw_study(ax: Axes, sample: HeldOut, groups: Ints, colours: list[str]) -> None:
    rows = sample.rows(sample.counts)
    end = rows.time[sample.counts > 0].max(initial=0.0) or 1.0
    ticks = [t for t in MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(0, end) if t <= end]
    ax.set(xlim=(-0.03 * end, 1.03 * end), ylim=(0, 1.02), xticks=ticks)
    under: dict[str, Any] = {"textcoords": "offset points", "size": "small", "va": "top"}
    ax.annotate("At risk", (0, 0), (-6, -24), "axes fraction", ha="right", **under)
    for j, colour in enumerate(colours):
        own = rows.reweighted(sample.counts * (groups == j))
        if len(own.time):
            draw_kaplan_meier(ax, own, colour)
        for time in ticks:
            place = (time, 0), (0, -36 - _LINE * j), ax.get_xaxis_transform()
            ax.annotate(f"{_at_risk(own, time):,.0f}", *place, ha="center", color=colour, **under)


def _at_risk(rows: FollowUp, time: float) -> float:
    return float(rows.weight @ ((entry_times(rows) < time) & (rows.time >= time)))


def _contrast(sample: HeldOut, groups: Ints, names: list[str]) -> str:
    """The hazard ratio between the outer groups."""
    is_highest = groups == len(names) - 1
    counts = sample.counts * (is_highest | (groups == 0))
    found = log_hazard_ratio(sample, counts, 1.0 * is_highest, np.inf, 0.05)
    if math.isnan(found.value):
        return "No hazard ratio"
    cell = with_interval(pd.Series(np.exp(found[:3]), ["estimate", "ci_lower", "ci_upper"]), 2)
    return f"HR {cell}" if len(names) == 2 else f"Outer groups: HR {cell}"
