"""Plots of a cure model's predictions, with their bands."""

import itertools
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from _modelkit.arguments import check_choice
from _modelkit.curve_plots import (
    MOST_CURVES,
    MOST_NAMED,
    described,
    draw_curves,
    legend_below,
    patient_labels,
    shown,
    spread_of_risk,
)
from _modelkit.data.values import listing
from _modelkit.numerics.compiled import Floats
from _modelkit.plotting import COLOURS, DASHES, axes, finished, legend, literal
from _modelkit.survival_plots import time_axis
from curetree.inference.effects import Variables
from curetree.inference.fitted import FittedCure
from curetree.inference.intervals import get_prediction
from curetree.inference.prediction import PROBABILITIES
from curetree.inference.request import TITLES, Request, title_of
from curetree.inference.standardising import model_columns
from curetree.plots.fit import time_grid

_CURVES = ("survival", "latency", "cumhaz", "hazard", "relative", "excess_hazard")
_MESH = 31
_PAST_EVENTS = 1.25  # how far to draw where the rows no longer say when follow-up ended


def plot_survival(fit: FittedCure, request: Request, alpha: float, ax: Axes | None) -> Figure:
    """One curve and band for each patient."""
    spec, which, given, labels = fit.spec, request.which, request.given, None
    check_choice("which", which, _CURVES)
    if request.exog is None and request.exog_incidence is None:
        request, labels = _spread_of_risk(fit, request)
    if len(fit.predict(request._replace(times=[0.0]))) > MOST_CURVES:
        raise ValueError(f"Give up to {MOST_CURVES} patients. For groups, use plot_fit(by=...).")
    last = np.inf if fit.rows is None else fit.rows.rows.time[-1]
    end = _PAST_EVENTS * spec.event_times[-1] if fit.rows is None else last
    times, is_hazard = time_grid(spec, end, request.times), which.endswith("hazard")
    # A hazard may be infinite at 0.
    request = request._replace(times=times[times >= times[-1] / 500 * is_hazard])
    own = fit.estimates
    if fit.rows is None and spec.tail != "parametric" and (spec.centres or not own.refits):
        predicted = fit.predict(request)  # A Cox baseline's bands need the rows.
        curves = [predicted, np.nan * predicted, np.nan * predicted]
    else:
        prediction = get_prediction(fit, request)
        curves = [prediction.predicted, *prediction.limits(alpha)]
    used = set(model_columns(spec) if spec.formula else ())
    if random := spec.random:
        used |= {name for expression in random.expressions for name in expression.columns}
    labels = labels or patient_labels(request.exog, used, curves[0].index)
    draw_curves(ax := axes(ax), curves, labels, alpha, spec.tail == "parametric")
    condition = f", given none by {given:g}" if isinstance(given, int | float) else ""
    ax.set_ylim(0, None if is_hazard or which == "cumhaz" else 1.02)
    ax.set_ylabel(title_of(spec, which) + condition)
    time_axis(ax, literal(spec.response[0]), times[-1], last)
    return finished(ax)


def _spread_of_risk(fit: FittedCure, request: Request) -> tuple[Request, list[str]]:
    if not (names := model_columns(fit.spec)):
        return request._replace(exog=pd.DataFrame(index=[0])), ["All patients"]
    if fit.rows is None:
        raise ValueError(
            "These results no longer hold the fitted rows. Give the patients to draw, as a table "
            f"with {listing(names)}, or save the fit with save(path, rows=True)."
        )
    problem = fit.problem
    rows, latency, incidence = problem.rows, problem.latency.columns, problem.incidence.columns
    times = np.quantile(rows.time[rows.event > 0], [0.25, 0.5, 0.75, 1.0])
    survival = fit.predict(Request(None, None, "survival", times, None)).to_numpy()
    places, labels = spread_of_risk(-survival.mean(axis=1)[rows.source], rows.weight)
    chosen = rows.source[places]
    if incidence.design is not None:
        return request._replace(exog=pd.DataFrame(problem.frame.columns).iloc[chosen]), labels
    x, z = (part.as_table().iloc[chosen] for part in (latency, incidence))
    return request._replace(exog=x, exog_incidence=z), labels


class Slice(NamedTuple):
    """Patients who differ in one or two variables. The last of `names` changes fastest."""

    variables: Variables
    names: list[str]
    table: pd.DataFrame
    held: dict[str, Any]

    @classmethod
    def of(cls, variables: Variables, names: Sequence[str], at: Mapping[str, Any]) -> Self:
        """The variable of the horizontal axis comes last: a continuous one, if there is one."""
        if not names:
            importance = variables.importance().drop(list(at), errors="ignore")
            names = list(importance.index[: np.clip((importance > 0).sum(), 1, 2)])
        if not 1 <= len(names) <= 2:
            raise ValueError("plot_cure() needs one or two covariates of the incidence.")
        names = sorted(names, key=variables.is_discrete)[::-1]
        others = [name for name in variables.table if name not in names]
        if not set(at) <= set(others):
            raise ValueError(f"at= can set {listing(others) or 'nothing'}, not {listing(at)}.")
        held = {name: at[name] if name in at else variables.typical(name) for name in others}
        points = 101 if len(names) == 1 or variables.is_discrete(names[0]) else _MESH
        table = variables.settings(names, {}, points)
        return cls(variables, names, table.join(pd.DataFrame(held, table.index)), held)


def plot_cure(fit: FittedCure, cut: Slice, which: str, alpha: float, ax: Axes | None) -> Figure:
    """Curves, points or a surface, as the variables are continuous or not."""
    check_choice("which", which, PROBABILITIES)
    prediction = get_prediction(fit, cut.variables.request(cut.table, which))
    size = cut.table[cut.names[-1]].nunique()
    values = np.array([prediction.predicted, *prediction.limits(alpha)]).reshape(3, -1, size)
    if len(cut.names) == 1 or cut.variables.is_discrete(cut.names[0]):
        ax = _draw_curves(axes(ax), cut, values, TITLES[which], alpha)
    elif ax is None or ax.name == "3d":
        ax = _draw_surface(ax, cut, values, TITLES[which], alpha)
    else:
        _draw_contours(ax, cut, values[0], TITLES[which])
    if cut.held:
        held = described(cut.held) if len(cut.held) <= MOST_NAMED else "fixed other covariates"
        ax.set_title(literal(textwrap.fill(f"At {held}", 80)), fontsize="small", loc="left")
    return finished(ax)


def _draw_curves(ax: Axes, cut: Slice, values: Floats, title: str, alpha: float) -> Axes:
    *by, name = cut.names
    count, size = values.shape[1:]
    if count > MOST_CURVES:
        raise ValueError(f"{by[0]!r} has {count} levels. Draw one with at={{{by[0]!r}: ...}}.")
    grid, discrete, handles = cut.table[name][:size], cut.variables.is_discrete(name), []
    styles = zip(range(count), itertools.cycle(COLOURS), itertools.cycle(DASHES))
    for (j, colour, dashes), curve, lower, upper in zip(styles, *values, strict=True):
        label = described({other: cut.table[other][j * size] for other in by}) or "Estimate"
        if discrete:
            places = np.arange(size) + (j - (count - 1) / 2) * min(0.15, 0.6 / count)
            ax.vlines(places, lower, upper, color=colour)
            handles += ax.plot(places, curve, "osD^v"[j % 5], color=colour, label=label)
        else:
            ax.fill_between(grid, lower, upper, color=colour, alpha=0.15, linewidth=0)
            handles += ax.plot(grid, curve, color=colour, linestyle=dashes, label=label)
    if discrete:
        ax.set_xticks(range(size), [literal(shown(level)) for level in grid])
        ax.set_xlim(-0.5, size - 0.5)
    else:
        ax.set_xlim(grid.iloc[0], grid.iloc[-1])
    legend_below(ax, handles, values[1], alpha, discrete)
    ax.set(ylim=(0, 1.02), xlabel=literal(name), ylabel=title)
    return ax


def _draw_surface(ax: Any, cut: Slice, values: Floats, title: str, alpha: float) -> Axes:
    if ax is None:
        ax = pyplot.figure(figsize=(6.4, 5.4), layout="constrained").add_subplot(projection="3d")
    y, x = (cut.table[name].to_numpy(float).reshape(_MESH, _MESH) for name in cut.names)
    estimate, lower, upper = values
    ax.computed_zorder = False  # seen from above, the three sheets lie in the order drawn
    wire = {"color": "0.35", "linewidth": 0.5, "rstride": 3, "cstride": 3}
    ax.plot_wireframe(x, y, lower, zorder=1, **wire)
    ax.plot_surface(x, y, estimate, cmap="viridis", vmin=0, vmax=1, alpha=0.85, lw=0, zorder=2)
    ax.plot_wireframe(x, y, upper, zorder=3, **wire)
    # Look from the lowest corner, so that the surface rises away from the eye.
    corners = estimate[[0, 0, -1, -1], [0, -1, -1, 0]]
    ax.view_init(elev=22, azim=-125 + 90 * corners.argmin())
    ax.grid(False)  # its lines would pass for limits
    ax.set_box_aspect((1, 1, 0.75), zoom=0.9)
    ax.set(xlabel=literal(cut.names[1]), ylabel=literal(cut.names[0]), zlim=(0, 1), zlabel=title)
    for axis in ax.xaxis, ax.yaxis, ax.zaxis:
        axis.set_pane_color("0.96")
    if np.isfinite(lower).any():
        key = Line2D([], [], color="0.35", linewidth=0.5, label=f"{100 - 100 * alpha:g}% limits")
        legend(ax, [key], loc="upper right")
    return cast(Axes, ax)


def _draw_contours(ax: Axes, cut: Slice, estimate: Floats, title: str) -> None:
    y, x = (cut.table[name].to_numpy(float).reshape(_MESH, _MESH) for name in cut.names)
    filled = ax.contourf(x, y, estimate, np.linspace(0, 1, 21), cmap="viridis")
    ax.figure.colorbar(filled, ax=ax, label=title, ticks=np.linspace(0, 1, 6))
    ax.set(xlabel=literal(cut.names[1]), ylabel=literal(cut.names[0]))
