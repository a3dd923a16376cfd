"""The forest plot of one effect across studies."""

import textwrap
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from _modelkit.numerics.compiled import Floats
from _modelkit.plotting import COLOURS, axes, finished, literal

_MOST_LABELS = 60
_CROWDED_ROWS = 22  # the height that unlabelled groups share
_LETTER = 5.2  # points, at the small size


class Forest(NamedTuple):
    """The tables are those of `Heterogeneity`, on the scale of the link."""

    term: str
    studies: pd.DataFrame
    pooled: pd.DataFrame
    measure: str
    is_ratio: bool
    alpha: float
    caption: list[str]


def forest(found: Forest, ax: Axes | None) -> Figure:
    """Labels and sizes on the left, and numbers on the right. Arrows mark intervals that go on."""
    studies, level = found.studies, f"{100 * (1 - found.alpha):g}%"
    if is_crowded := len(studies) > _MOST_LABELS:
        studies = studies.dropna(subset="estimate").sort_values("estimate")
    n_rows = _CROWDED_ROWS if is_crowded else len(studies)
    places = np.linspace(0, n_rows - 1, len(studies))
    caption = [part for line in found.caption for part in textwrap.wrap(line, 108)]
    ax = axes(ax, (8.5, 1.7 + 0.21 * n_rows + 0.15 * len(caption)))
    own, pooled = (
        t[["estimate", "ci_lower", "ci_upper"]].to_numpy() for t in (studies, found.pooled)
    )
    with np.errstate(over="ignore"):
        own, pooled = (np.exp(own), np.exp(pooled)) if found.is_ratio else (own, pooled)
    left, right = _set_axis(ax, found)

    colour = (COLOURS[0], 0.5 if is_crowded else 1.0)
    _intervals(ax, places, own, colour, 0.5 if is_crowded else 1.2, arrows=not is_crowded)
    areas = 3 if is_crowded else 8 + 70 * (studies["weight"] / studies["weight"].max()).fillna(0)
    ax.scatter(own[:, 0], places, areas, marker="s", color=COLOURS[0], linewidths=0, zorder=3)
    mean, lower, upper = pooled[0].clip(left, right)
    at = n_rows + np.array([0.5, 1.5])
    if has_limits := np.isfinite(lower):
        ax.fill([lower, mean, upper, mean], at[0] + np.array([0, 0.35, 0, -0.35]), color="black")
    else:
        ax.plot(mean, at[0], "D", color="black", markerfacecolor="white")
    _intervals(ax, at[:1], pooled[:1], "black", 0.5)
    _intervals(ax, at[1:], pooled[1:], COLOURS[1], 3)
    ax.axvline(float(found.is_ratio), color="0.5", linewidth=0.8)
    ax.vlines(mean, -0.5, at[0], color="black", linestyle=":", linewidth=0.8)
    ax.axhline(n_rows - 0.25, color="0.8", linewidth=0.8)
    ax.set(ylim=(n_rows + 2.2, -0.7), yticks=[], xlabel=found.measure)
    ax.spines["left"].set_visible(False)

    # Each column is a heading, the groups' cells, and the cells of the two last rows.
    used = studies[studies["note"] == ""]
    names = [" ".join(str(name).split()) for name in studies.index]
    names = [name if len(name) <= 32 else f"{name[:20]}…{name[-11:]}" for name in names]
    before = [[str(studies.index.name), *names, "Pooled", "New study"]]
    for size in studies.filter(["rows", "trials", "events"]):
        before.append([size.title(), *map("{:,}".format, [*studies[size], used[size].sum()]), ""])
    cells = [note or _cell(row) for note, row in zip(studies["note"], own, strict=True)]
    after = [
        [f"{found.measure if found.is_ratio else 'Estimate'} ({level} CI)", *cells],
        ["Weight", *(f"{w:.1%}" if w > 0 else "" for w in studies["weight"]), "", ""],
    ]
    if has_limits:
        after[0] += [_cell(pooled[0]), "{} to {}".format(*map(_number, pooled[1, 1:]))]
    else:
        after[0] += [f"{_number(mean)} (no interval)", "no interval"]
    heights = np.r_[-1.3, places, at]
    if is_crowded:
        ends = [0, -2, -1]
        heights, after = heights[ends], after[:1]
        before, after = ([[column[j] for j in ends] for column in side] for side in (before, after))
        note = (
            f"{len(studies):,} of {len(found.studies):,} groups,\nin order of their\nown estimates"
        )
        ax.annotate(note, (0, 0.6), (-12, 0), "axes fraction", "offset points", ha="right")
    start = _columns(ax, before[::-1], heights, -1)
    _columns(ax, after, heights, 1)
    ax.set_title(literal(found.term), fontsize="medium", fontweight="bold", pad=22)
    text = literal("\n".join(caption))
    style: dict[str, Any] = {"va": "top", "size": "small"}
    ax.annotate(text, (0, 0), (start, -40), "axes fraction", "offset points", **style)
    return finished(ax)


def _set_axis(ax: Axes, found: Forest) -> Floats:
    """Room for every estimate and for no effect, but not for a few very long intervals."""
    studies = found.studies.dropna(subset="estimate")
    ends = pd.concat([studies, found.pooled])[["ci_lower", "ci_upper"]].dropna().to_numpy()
    typical = 1.5 * np.quantile(studies["ci_upper"] - studies["ci_lower"], 0.5, method="lower")
    low, high = min(studies["estimate"].min(), 0), max(studies["estimate"].max(), 0)
    limits = np.array([min(ends.min(), 0), max(ends.max(), 0)]).clip(low - typical, high + typical)
    limits += 0.04 * np.ptp(limits) * np.array([-1, 1])
    if found.is_ratio:
        limits = np.exp(limits.clip(-300, 300))
        ax.set_xscale("log")
        span = limits[1] / limits[0]
        ticks = LogLocator(subs=(1, 2, 5) if span < 200 else (1,), numticks=7)
        ax.xaxis.set_major_locator(MaxNLocator(5) if span < 5 else ticks)
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_locator(NullLocator())
    ax.set_xlim(*limits)
    return limits


def _intervals(
    ax: Axes, places: Floats, rows: Floats, colour: Any, width: float, arrows: bool = True
) -> None:
    left, right = ax.get_xlim()
    ax.hlines(places, *rows[:, 1:].clip(left, right).T, color=colour, linewidth=width)
    for edge, is_cut, marker in ((left, rows[:, 1] < left, "<"), (right, rows[:, 2] > right, ">")):
        if arrows and is_cut.any():
            edges = np.full(is_cut.sum(), edge)
            ax.plot(edges, places[is_cut], marker, color=colour, markersize=5, clip_on=False)


def _columns(ax: Axes, columns: list[list[str]], heights: Floats, side: int) -> float:
    """Write columns outwards from the left (-1) or right (1) edge. Returns the last's offset."""
    reach = 0.0
    for column in columns:
        reach += side * (10 + _LETTER * max(map(len, column)))
        is_names = side < 0 and column is columns[-1]
        shift = reach if is_names or side > 0 else reach + _LETTER * max(map(len, column))
        for j, (text, height) in enumerate(zip(column, heights, strict=True)):
            ax.annotate(
                literal(text),
                (max(side, 0), height),
                (shift - 12 * is_names, 0),
                ax.get_yaxis_transform(),
                "offset points",
                annotation_clip=False,
                ha="left" if is_names else "right",
                va="center",
                size="small",
                weight="bold" if j in (0, len(column) - 2) else "normal",
            )
    return reach - 12


def _number(value: float) -> str:
    if 1000 <= abs(value) < 1e6:
        return f"{value:,.0f}".replace("-", "−")
    return f"{value:#.3g}".rstrip(".").replace("-", "−")


def _cell(row: Floats) -> str:
    return "{} ({} to {})".format(*map(_number, row))
