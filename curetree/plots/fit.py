"""The fit against the Kaplan–Meier curve."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from _modelkit.curve_plots import MOST_CURVES
from _modelkit.data.values import find_levels, plain_values
from _modelkit.design.table import Table
from _modelkit.numerics.compiled import Floats
from _modelkit.plotting import COLOURS, axes, draw_kaplan_meier, finished, legend, literal
from _modelkit.survival.followup import FollowUp, entry_times
from curetree.centres.latency import Centred
from curetree.fitting.problem import Problem
from curetree.inference.prediction import Ingredients, curve
from curetree.likelihood.parts import CureFit

_GRID = 200


def plot_fit(problem: Problem, fit: CureFit, ax: Axes | None, by: Any) -> Figure:
    """Kaplan–Meier curves with 95% bands, the mean fitted curves, and the cure fractions."""
    groups = _groups(problem, by)
    ax = axes(ax)
    log_odds = np.empty(len(problem.frame))
    log_odds[problem.rows.source] = fit.incidence.log_odds
    handles = []
    for (label, rows), colour in zip(groups.items(), itertools.cycle(COLOURS)):
        draw_kaplan_meier(ax, rows, colour)
        survival, times = _survival(problem, fit, log_odds, rows), time_grid(rows)
        weight = _before_entry(rows, survival)
        # One time at once keeps memory linear.
        *mean, cured = (np.average(survival(t), weights=weight) for t in np.c_[[*times, np.inf]])
        ax.step(times, mean, where="post", color=colour, linestyle="--", linewidth=1.8)
        ax.axhline(cured, color=colour, linestyle=":", linewidth=1)
        if by is not None:
            handles.append(Line2D([], [], color=colour, linewidth=4, label=label))
    key = COLOURS[0] if by is None else "0.3"
    handles += [
        Line2D([], [], color=key, label="Kaplan–Meier, 95% band"),
        Line2D([], [], color=key, linestyle="--", label="Model"),
        Line2D([], [], color=key, linestyle=":", label="Cure fraction"),
    ]
    legend(ax, handles)
    ax.set(xlim=(0, problem.rows.time[-1]), ylim=(0, 1.02), ylabel="Probability of no event")
    ax.set_xlabel(f"Time ({literal(problem.outcome.time_name)})")
    return finished(ax)


def time_grid(rows: FollowUp) -> Floats:
    """Times over all of follow-up, dense where the rows end."""
    steep = np.quantile(rows.time, np.linspace(0, 1, _GRID), method="nearest")
    return np.union1d(np.linspace(0, rows.time[-1], _GRID), steep)


def _groups(problem: Problem, by: Any) -> dict[str, FollowUp]:
    rows, frame = problem.rows, problem.frame
    if by is None:
        return {"": rows}
    if isinstance(by, str):
        if by not in frame.columns:
            raise ValueError(f"The formula does not use {by!r}. Pass the column: by=data[{by!r}].")
        name, values = by, frame.columns[by]
    elif np.ndim(by) != 1:
        raise ValueError("by must be the name of one column, or one label for each row.")
    else:
        name = getattr(by, "name", "")
        whole = len(by) == len(frame.kept)  # labels for the rows before any were dropped
        table = Table(pd.DataFrame(index=frame.full_index if whole else frame.index))
        labels = pd.Series(table.aligned(by, "by")).array
        values = plain_values(labels[frame.kept] if whole else labels)
    codes, levels = find_levels(values)
    if len(levels) > MOST_CURVES:
        raise ValueError(f"by makes {len(levels)} groups. Cut it into a few, as pd.qcut does.")
    titles = [f"{name} = {level}" if name else str(level) for level in levels]
    return {
        title: rows.reweighted(frame.frequencies * (codes == code))
        for code, title in enumerate(titles)
    }


def _survival(
    problem: Problem, fit: CureFit, log_odds: Floats, rows: FollowUp
) -> Callable[[Floats], Floats]:
    """Of each of `rows` in its own centre, at one time or at a column of them."""
    own, x, shifts = log_odds[rows.source, None], problem.x[rows.source], None
    if isinstance(fit.latency, Centred) and (centres := problem.centres):
        shifts = fit.latency.shifts(centres.matrix[rows.source], centres.codes[rows.source])

    def at(times: Floats) -> Floats:
        cumhaz = (
            np.full(own.shape, np.inf) if np.isinf(times).all() else fit.latency.predict(x, times)
        )
        settled = Ingredients(own, np.zeros(own.shape), cumhaz, shifts).settled()
        return curve("survival", settled.log_odds, settled.reached)[:, 0]

    return at


def _before_entry(rows: FollowUp, survival: Callable[[Floats], Floats]) -> Floats:
    """Under delayed entry a row also stands for those like it whose event came too soon."""
    entry = entry_times(rows).clip(min=0.0)
    return rows.weight / np.where(entry > 0, survival(entry[:, None]), 1.0)
