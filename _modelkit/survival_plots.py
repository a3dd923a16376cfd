"""Kaplan–Meier curves as journals print them. Import it on first use, as `plotting`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from _modelkit.numerics.compiled import Floats
from _modelkit.plotting import literal
from _modelkit.survival.followup import FollowUp, entry_times
from _modelkit.survival.kaplan_meier import kaplan_meier

_MOST_MARKS = 300  # places along a curve; more marks would only thicken it
_FIRST_ROW, _ROW = 40.0, 12.0  # points below the axis


def draw_kaplan_meier(ax: Axes, rows: FollowUp, colour: str, has_band: bool = True) -> None:
    """The curve to the end of follow-up, with its 95% band and a mark at each censoring."""
    estimate = kaplan_meier(rows)
    times = np.concatenate(([0.0], estimate.time, rows.time[-1:]))
    survival, lower, upper = (np.pad(np.append(1.0, y), (0, 1), "edge") for y in estimate[1:])
    ax.step(times, survival, where="post", color=colour, linewidth=1.1)
    if has_band:
        ax.fill_between(times, lower, upper, step="post", color=colour, alpha=0.15, linewidth=0)
    censored = np.unique(rows.time[rows.event == 0])
    if len(censored) > _MOST_MARKS:
        censored = censored[np.unique(censored * _MOST_MARKS // times[-1], return_index=True)[1]]
    heights = survival[estimate.time.searchsorted(censored, "right")]
    ax.scatter(censored, heights, s=22, color=colour, marker="|", linewidths=0.6)


def time_axis(ax: Axes, name: str, end: float, last: float = np.inf) -> Floats:
    """From 0 to `end`, with a line where follow-up stops at `last`. Returns its round ticks."""
    steps = [1, 1.2, 2.4, 3, 6, 10] if "month" in name.casefold() and end > 12 else [1, 2, 5, 10]
    ticks = np.asarray(MaxNLocator(9, steps=steps).tick_values(0, end))
    ticks = ticks[ticks <= end * (1 + 1e-9)]
    ax.set_xticks(ticks, [f"{tick:,.10g}" for tick in ticks])
    ax.set(xlim=(0, end), xlabel=f"Time ({name})")
    if end > 1.02 * last:
        ax.axvline(last, color="0.75", linewidth=0.8, zorder=0)
    return ticks


def draw_at_risk(
    ax: Axes, ticks: Floats, groups: Mapping[str, FollowUp], colours: Sequence[str]
) -> None:
    """A row of counts under the axis for each group."""

    def write(text: str, x: float, row: int, shift: float = 0.0, **style: Any) -> None:
        place, offset = (x, 0.0), (shift, -_FIRST_ROW - _ROW * row)
        where = ax.get_xaxis_transform(), "offset points"
        ax.annotate(
            text, place, offset, *where, annotation_clip=False, va="top", size="small", **style
        )

    write("Number at risk", 0.0, 0, -16.0, ha="left", weight="bold")
    for row, ((label, rows), colour) in enumerate(zip(groups.items(), colours, strict=True), 1):
        entry = entry_times(rows)
        for tick in ticks:
            count = rows.patients @ ((rows.time >= tick * (1 - 1e-9)) & (entry < tick))
            write(f"{count:,.0f}", tick, row, ha="center", color=colour)
        if label:
            write(literal(label), 0.0, row, -20.0, ha="right", color=colour)
    if (figure := ax.figure.figure).get_layout_engine() is None:  # A plain figure makes no room.
        whole, own = ax.get_tightbbox(), ax.get_position()
        assert whole is not None
        left, below = np.maximum(0.01 - figure.transFigure.inverted().transform(whole.p0), 0.0)
        ax.set_position((own.x0 + left, own.y0 + below, own.width - left, own.height - below))
