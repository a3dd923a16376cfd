"""The fit against the Kaplan–Meier curve."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.special import expit

from _modelkit.curve_plots import MOST_CURVES
from _modelkit.data.values import find_levels, plain_values
from _modelkit.design.table import Table
from _modelkit.numerics.compiled import Floats
from _modelkit.plotting import COLOURS, axes, draw_kaplan_meier, finished, legend, literal
from _modelkit.survival.followup import FollowUp, entry_times
from curetree.fitting.problem import Problem
from curetree.inference.prediction import curve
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
        own, x = log_odds[rows.source], problem.x[rows.source]
        rows = _before_entry(fit, rows, own, x)
        times, survival = _mean_survival(fit, rows, own, x)
        ax.step(times, survival, where="post", color=colour, linestyle="--", linewidth=1.8)
        cured = np.average(expit(-own), weights=rows.weight)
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


def _before_entry(fit: CureFit, rows: FollowUp, log_odds: Floats, x: Floats) -> FollowUp:
    """Under delayed entry a row also stands for those like it whose event came too soon."""
    entry = entry_times(rows).clip(min=0.0)
    cumhaz = np.where(entry > 0, fit.latency.predict(x, entry[:, None])[:, 0], 0.0)
    return rows._replace(weight=rows.weight / curve("survival", log_odds, cumhaz))


def _mean_survival(
    fit: CureFit, rows: FollowUp, log_odds: Floats, x: Floats
) -> tuple[Floats, Floats]:
    """One time at once, to keep memory linear."""
    times = time_grid(rows)
    survival = [
        rows.weight @ curve("survival", log_odds, fit.latency.predict(x, time)[:, 0])
        for time in times[:, None]
    ]
    return times, np.array(survival) / rows.weight.sum()
