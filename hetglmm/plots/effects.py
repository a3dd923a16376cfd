"""Plots of the fixed effects: at the fit, and along the path of penalties."""

import itertools

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from _modelkit.plotting import COLOURS, DASHES, axes, finished, legend
from hetglmm.inference.fitted import MixedFit
from hetglmm.plots.common import (
    draw_means,
    effect_label,
    fitted_sds,
    label_rows,
    log_penalty_axis,
    shown_slopes,
)
from hetglmm.tuning.fitted import PenalizedFit


def effects(fit: MixedFit, ax: Axes | None) -> Figure:
    """The means, with a dot for each group's predicted effect where the fit lets it vary."""
    names = shown_slopes(fit)
    ax = axes(ax, (6.8, min(max(1.5 + 0.32 * len(names), 2.4), 40)))
    sds = [fitted_sds(fit, k) for k in range(len(fit.spec.groupings))]
    is_assumed = np.full(len(names), bool(sds)) & np.isnan(sds).all(axis=0)
    ax.axvline(0, color="0.7", linewidth=0.8)
    marks = draw_means(ax, fit, names, is_assumed)
    for k, grouping in enumerate(fit.spec.groupings):
        varying = sds[k].dropna().index
        if not grouping.is_known or varying.empty:
            continue
        by_group = fit.deviations(k)[varying] + fit.fe_params[varying]
        heights = np.flatnonzero(sds[k].notna()) + 0.25
        if len(by_group) < len(COLOURS):
            for (level, row), colour in zip(by_group.iterrows(), COLOURS, strict=False):
                marks += ax.plot(row, heights, "o", color=colour, ms=4, label=f"{level} (shrunken)")
        else:
            dots = by_group.to_numpy().ravel(), np.tile(heights, len(by_group))
            label = f"Each {grouping.name} (shrunken)"
            marks += ax.plot(*dots, "o", color=COLOURS[0], ms=3, alpha=0.5, label=label)
    label_rows(ax, names)
    ax.set_xlabel(effect_label(fit))
    legend(ax, marks, "beside")
    return finished(ax)


def coefficient_path(fit: PenalizedFit, ax: Axes | None) -> Figure:
    """The fit's own path, or the sparse one that lost to it. A fit off the path gets dots."""
    own, verdict = fit.estimates, fit.path.verdict
    rival = verdict.sparse if verdict and verdict.is_diffuse else None
    lam, factors = own.lam, own.rank_limit
    if rival:
        lam, factors = (best := rival.best("ebic")).lam, best.factors
    row = [point for point in (rival or fit.path).points if point.lam[1] == lam[1]]
    alike = [point for point in row if point.factors == factors]
    on_path = len(alike) > 1  # A point with factors may be the only one of its kind.
    row = alike if on_path else [p for p in row if p.factors == row[0].factors]
    if len(row) < 2:
        raise ValueError("There is no path to draw, since only one penalty was fitted.")
    path = pd.DataFrame(
        np.array([p.beta for p in row]), [p.lam[0] for p in row], fit.spec.fixed_names
    )
    if (intercept := fit.path.problem.intercept) >= 0:
        path = path.drop(columns=path.columns[intercept])
    selected = path.iloc[-1][path.iloc[-1] != 0] if rival else fit.fe_params[own.selected]
    named = selected.abs().nlargest(2 * len(COLOURS)).index
    others = path.loc[:, path.any() & ~path.columns.isin(named)]

    ax, lines = axes(ax), []
    if others.shape[1]:
        ax.plot(path.index, others, color="0.8", linewidth=0.8)
    for name, (dashes, colour) in zip(named, itertools.product(DASHES, COLOURS), strict=False):
        lines += ax.plot(path[name], dashes, color=colour, label=name)
    if not on_path:
        colours = [line.get_color() for line in lines]
        ax.scatter(np.full(len(named), lam[0]), selected[named], c=colours or None, zorder=3)
    label = "Chosen penalty" if on_path else "Chosen fit (dots)"
    legend(ax, [*lines, ax.axvline(lam[0], color="black", linestyle=":", label=label)], "beside")
    title = f"The MCP path, which lost to a {own.penalty}" * bool(rival)
    ax.set(xlabel="Penalty on fixed effects, λ", ylabel="Coefficient", title=title)
    log_penalty_axis(ax)
    ax.invert_xaxis()
    return finished(ax)
