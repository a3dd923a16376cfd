"""Fits against the Kaplan–Meier curve, and beyond it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from _modelkit.curve_plots import MOST_CURVES, described
from _modelkit.design.outcome import read_times
from _modelkit.numerics.compiled import Floats
from _modelkit.plotting import COLOURS, DASHES, axes, finished, legend, literal
from _modelkit.survival.followup import FollowUp
from _modelkit.survival_plots import draw_at_risk, draw_kaplan_meier, time_axis
from curetree.design.specification import Specification
from curetree.inference.fitted import FittedCure
from curetree.inference.request import Request, read, title_of
from curetree.inference.standardising import group_codes

_GRID = 200
_EXTINCT = 0.005  # a survival that a plot cannot tell from 0


def plot_fit(
    fit: FittedCure, groups: dict[str, FollowUp], times: Any, at_risk: bool, ax: Axes | None
) -> Figure:
    """Kaplan–Meier curves with 95% bands, the mean fitted curves, and where they level off."""
    spec, last = fit.spec, fit.problem.rows.time[-1]
    grid, handles = time_grid(spec, last, times), []
    ax = axes(ax, (6.4, 4.5 + 0.17 * (len(groups) + 1) * at_risk))
    colours = [colour for colour, _ in zip(itertools.cycle(COLOURS), groups)]
    curves = _mean_curves(fit, list(groups.values()), grid)
    for (label, rows), colour, (mean, level) in zip(groups.items(), colours, curves, strict=True):
        draw_kaplan_meier(ax, rows, colour)
        ax.plot(grid, mean, color=colour, linestyle="--", linewidth=1.8, drawstyle=style_of(spec))
        if spec.has_cure or spec.population:
            ax.plot(grid, level, color=colour, linestyle=":", linewidth=1)
        if label:
            handles.append(Line2D([], [], color=colour, linewidth=4, label=label))
    key = "0.3" if handles else COLOURS[0]
    is_net = spec.background is not None and spec.population is None
    keys: dict[Any, str] = {"-": "Kaplan–Meier" + " of all causes" * is_net + ", 95% band"}
    keys["--"] = "Model" + " of relative survival" * is_net
    if spec.has_cure or spec.population:
        keys[":"] = "General population" if spec.population else "Cure fraction"
    handles += [Line2D([], [], color=key, linestyle=s, label=text) for s, text in keys.items()]
    # Wide bands leave no clear corner within the axes.
    legend(ax, handles, "above", ncols=3 - is_net)
    return _framed(ax, fit, groups if at_risk else {}, colours, grid[-1])


def plot_comparison(
    fits: Sequence[FittedCure],
    labels: Sequence[str],
    groups: Sequence[dict[str, FollowUp]],
    times: Any,
    at_risk: bool,
    ax: Axes | None,
) -> Figure:
    """Each fit's mean curve for each of its `groups`, which are the same patients."""
    if len(fits) > MOST_CURVES:
        raise ValueError(f"That is {len(fits)} fits. Draw up to {MOST_CURVES} at a time.")
    first, shown = fits[0], groups[0]
    last, population = first.problem.rows.time[-1], first.spec.population
    if times is None and population and population.spans_a_life:
        grid = np.linspace(0, population.mortality.span, _GRID // 4)
        alive = np.max([_mean_curves(fit, [fit.problem.rows], grid)[0, 0] for fit in fits], axis=0)
        times = max(grid[min((alive > _EXTINCT).sum(), len(grid) - 1)], last)
    grid = time_grid(first.spec, last, 2 * last if times is None else times)
    ax, handles = axes(ax, (6.4, 4.6 + 0.17 * (len(shown) + 1) * at_risk)), []
    greys = list(map(str, np.linspace(0, 0.6, len(shown))))
    for (label, rows), grey in zip(shown.items(), greys, strict=True):
        draw_kaplan_meier(ax, rows, grey, has_band=False)
        name = "Kaplan–Meier" + " of all causes" * (
            first.spec.background is not None and not population
        )
        handles.append(Line2D([], [], color=grey, label=f"{name}, {label}" if label else name))
    styles = zip(itertools.cycle(COLOURS[:-1]), itertools.cycle(DASHES))
    for fit, label, own, (colour, dashes) in zip(fits, labels, groups, styles, strict=False):
        style: dict[str, Any] = {"color": colour, "ls": dashes, "ds": style_of(fit.spec), "lw": 1.3}
        for mean, _ in _mean_curves(fit, list(own.values()), grid):
            ax.plot(grid, mean, **style)
        handles.append(Line2D([], [], label=label, **style))
    legend(ax, handles)
    return _framed(ax, first, shown if at_risk else {}, greys, grid[-1])


def _framed(
    ax: Axes, fit: FittedCure, counted: dict[str, FollowUp], colours: list[str], end: float
) -> Figure:
    spec = fit.spec
    is_net = spec.background is not None and spec.population is None
    ax.set(ylim=(0, 1.02), ylabel="Survival" if is_net else title_of(spec, "survival"))
    ticks = time_axis(ax, literal(spec.response[0]), end, fit.problem.rows.time[-1])
    if counted and len(followed := ticks[ticks <= fit.problem.rows.time[-1]]) > 1:
        draw_at_risk(ax, followed, counted, colours)
    return finished(ax)


def style_of(spec: Specification) -> str:
    return "default" if spec.tail == "parametric" else "steps-post"


def time_grid(spec: Specification, last: float, times: Any) -> Floats:
    """From 0 to `last`, or to the latest of `times`; dense where the events are."""
    asked = np.array([last]) if times is None else read_times(times)
    if not (end := asked.max(initial=0.0)) > 0:
        raise ValueError("times must reach past 0. Give the time at which to end, as in times=30.")
    steep = np.quantile(spec.event_times, np.linspace(0, 1, _GRID), method="nearest")
    return np.unique([*np.linspace(0, end, _GRID), *steep[steep < end], *asked[: 5 * _GRID]])


def groups_of(fit: FittedCure, by: Any, source: pd.DataFrame | None) -> dict[str, FollowUp]:
    """The rows of each, by its label."""
    rows, (codes, levels) = fit.problem.rows, group_codes(fit, by, source)
    if len(levels) > MOST_CURVES:
        raise ValueError(f"by makes {len(levels)} groups. Cut it into a few, as pd.qcut does.")
    is_named = isinstance(by, str | list | tuple) or getattr(by, "name", None)
    weight, groups = rows.by_caller(rows.weight), {}
    for code in range(len(levels)):
        own = {name: values.iloc[code] for name, values in levels.items()}
        label = described(own) if is_named else "".join(map(str, own.values()))
        groups[label] = rows.reweighted(weight * (codes == code))
    return groups


def _mean_curves(fit: FittedCure, groups: list[FollowUp], times: Floats) -> Floats:
    """Of each group, with each row in its own centre; then that of its cured, or its population."""
    parts, found = fit.estimates.parts, []
    query = read(fit.spec, fit.problem, Request(None, None, "survival", times, None))
    for rows in groups:
        own, weight = query.take(rows.source), rows.weight
        if rows.entry is not None:  # A row also stands for those like it whose event came too soon.
            weight = weight / own._replace(times=rows.entry[:, None]).put_to(parts)[:, 0]
        total, first = np.zeros((2, len(times))), 0
        for block in own.blocks():
            ingredients = block.ingredients(parts)
            level = block._replace(which="cure").answer(ingredients)
            level = level if ingredients.expected is None else np.exp(-ingredients.expected)
            share, first = weight[first : first + block.n_rows], first + block.n_rows
            total[0] += share @ block.answer(ingredients)
            total[1] += share @ level
        found.append(total / weight.sum())
    return np.array(found)
