"""Plots of the fixed effects: at the fit, and along the path of penalties."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from _modelkit.plotting import COLOURS, axes, finished, literal
from hetglmm.inference.fitted import MixedFit
from hetglmm.plots.common import (
    draw_means,
    effect_label,
    fitted_sds,
    legend_beside,
    log_penalty_axis,
    shown_slopes,
)
from hetglmm.tuning.fitted import PenalizedFit


def effects(fit: MixedFit, ax: Axes | None) -> Figure:
    """The means, with a dot for each group's predicted effect where the fit lets it vary."""
    names = shown_slopes(fit)
    ax = axes(ax, (6.8, min(max(1.5 + 0.32 * len(names), 2.4), 40)))
    is_assumed = np.full(len(names), bool(fit.spec.groupings))
    for grouping in fit.spec.groupings:
        is_assumed &= fitted_sds(fit, grouping.name).isna().to_numpy()
    ax.axvline(0, color="0.7", linewidth=0.8)
    key = list(draw_means(ax, fit, names, is_assumed).items())
    known = {g.name: fit.deviations(k) for k, g in enumerate(fit.spec.groupings) if g.is_known}
    for factor, deviations in known.items():
        varying = list(fitted_sds(fit, factor).dropna().index)
        by_group = deviations[varying] + fit.fe_params[varying]
        heights = np.array([names.index(name) for name in varying]) + 0.25
        if varying and len(by_group) < len(COLOURS):
            for (level, row), colour in zip(by_group.iterrows(), COLOURS, strict=False):
                (mark,) = ax.plot(row, heights, "o", color=colour, markersize=4)
                key.append((f"{level} (shrunken)", mark))
        elif varying:
            dots = by_group.to_numpy().ravel(), np.tile(heights, len(by_group))
            (mark,) = ax.plot(*dots, "o", color=COLOURS[0], markersize=3, alpha=0.5)
            key.append((f"Each {factor} (shrunken)", mark))
    ax.set_yticks(range(len(names)), list(map(literal, names)))
    ax.set(ylim=(len(names) - 0.4, -0.6), xlabel=effect_label(fit))
    legend_beside(ax, [mark for _, mark in key], [label for label, _ in key])
    return finished(ax)


def coefficient_path(fit: PenalizedFit, ax: Axes | None) -> Figure:
    """The fit's own path, or the sparse one that lost to it."""
    own, verdict = fit.estimates, fit.path.verdict
    rival = verdict.sparse if verdict and verdict.is_diffuse else None
    lam, factors = own.lam, own.rank_limit
    if rival:
        lam, factors = (best := rival.best("ebic")).lam, best.factors
    row = [point for point in (rival or fit.path).points if point.lam[1] == lam[1]]
    alike = [point for point in row if point.factors == factors]
    # A point with factors may be the only one of its kind.
    row = alike if len(alike) > 1 else [p for p in row if p.factors == row[0].factors]
    path = pd.DataFrame(
        np.array([p.beta for p in row]), [p.lam[0] for p in row], fit.spec.fixed_names
    )
    intercept = fit.path.problem.intercept
    slopes = path.drop(columns=path.columns[intercept]) if intercept >= 0 else path
    named = slopes.iloc[-1][slopes.iloc[-1] != 0] if rival else fit.fe_params[own.selected]
    title = f"The MCP path, which lost to a {own.penalty}" * bool(rival)
    return _draw_path(slopes, named, lam[0], ax, len(alike) > 1, title)


def _draw_path(
    path: pd.DataFrame,
    selected: pd.Series,
    chosen: float,
    ax: Axes | None,
    on_path: bool,
    title: str,
) -> Figure:
    """`path` has a row for each penalty, largest first, and a column for each effect.

    The `selected` effects of a fit that is not `on_path` are drawn as dots.
    """
    if len(path) < 2:
        raise ValueError("There is no path to draw, since only one penalty was fitted.")
    ax = axes(ax)
    named = selected.abs().nlargest(2 * len(COLOURS)).index
    others = path.loc[:, path.any() & ~path.columns.isin(named)]
    if others.shape[1]:
        ax.plot(path.index, others, color="0.8", linewidth=0.8)
    lines = [
        ax.plot(path[name], "--" if j >= len(COLOURS) else "-", color=COLOURS[j % len(COLOURS)])[0]
        for j, name in enumerate(named)
    ]
    if not on_path:
        colours = [line.get_color() for line in lines]
        ax.scatter(np.full(len(named), chosen), selected[named], c=colours or None, zorder=3)
    lines.append(ax.axvline(chosen, color="black", linestyle=":"))
    legend_beside(ax, lines, [*named, "Chosen penalty" if on_path else "Chosen fit (dots)"])
    ax.set(xlabel="Penalty on fixed effects, λ", ylabel="Coefficient", title=title)
    log_penalty_axis(ax)
    ax.invert_xaxis()
    return finished(ax)
