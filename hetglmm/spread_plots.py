"""Plots of how effects vary between groups."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from scipy.special import ndtri

from _modelkit.plotting import COLOURS, axes, literal
from hetglmm.plots import AXIS_LABELS, group_deviations, legend_beside, shown_slopes
from hetglmm.response import BINOMIAL, POISSON

_Z = ndtri(0.975)
_HOLDS, _REVERSES = "#A6CEE9", "#F3C09B"


def random_effects(results: Any, ax: Axes | None) -> Any:
    """A caterpillar plot: a row for each group, or for each effect if they outnumber the groups."""
    factor, deviations = group_deviations(results)
    errors = conditional_sds(results)
    if errors.empty:
        raise ValueError(f"No effect varies with {factor}: every fitted variance is zero.")
    levels = deviations.index
    deviations = deviations[errors.columns].sort_values(errors.columns[0])
    errors = errors.loc[deviations.index]
    if deviations.shape[1] > len(deviations):
        # Groups keep the colours that they have in the other plots.
        deviations, errors = deviations.loc[levels].T, errors.loc[levels].T
    n_rows, n_series = deviations.shape
    ax = axes(ax, (6.4, min(1.5 + n_rows * (0.1 + 0.09 * n_series), 10)))
    ax.axvline(0, color="0.7", linewidth=0.8)
    places, marks = np.arange(n_rows), []
    for j, name in enumerate(deviations):
        heights = places + 0.7 * ((j + 0.5) / n_series - 0.5)
        colour, marker = COLOURS[j % len(COLOURS)], "os^Dv"[j // len(COLOURS) % 5]
        bars = _Z * errors[name]
        marks.append(
            ax.errorbar(deviations[name], heights, xerr=bars, fmt=marker, c=colour, ms=3.5, lw=1)
        )
    step = 1 + n_rows // 60
    ax.set_yticks(places[::step], list(map(literal, deviations.index[::step])), size="small")
    ax.set(ylim=(n_rows - 0.4, -0.6), ylabel=literal(deviations.index.name or ""))
    ax.set_xlabel("Deviation from the mean effect, with 95% interval")
    legend_beside(ax, marks, list(deviations))
    return ax.figure


def conditional_sds(results: Any) -> pd.DataFrame:
    """The SD of each varying effect of each group, given its rows and the fitted parameters."""
    factor, deviations = group_deviations(results)
    matrices, mean = results.model.matrices, results.fittedvalues.to_numpy()
    covariance = results.cov_re[factor].to_numpy()
    varies = covariance.diagonal() > 0
    covariance, Z = covariance[np.ix_(varies, varies)], matrices.random.values[:, varies]
    by_family = {BINOMIAL: mean * (1 - mean), POISSON: mean}
    weights = by_family.get(results.model.family, 1 / results.scale)
    weights = weights * matrices.response.trials * matrices.frequencies
    variances = []
    for _, rows in sorted(pd.Series(weights).groupby(matrices.groups).indices.items()):
        information = Z[rows].T @ (weights[rows, None] * Z[rows])
        # This form needs no inverse of the covariance, which may be singular.
        shrink = np.eye(len(covariance)) + covariance @ information
        variances.append(np.linalg.solve(shrink, covariance).diagonal())
    return pd.DataFrame(np.sqrt(variances), deviations.index, deviations.columns[varies])


def heterogeneity(results: Any, ax: Axes | None) -> Any:
    """A row for each effect, steadiest first. A band that crosses zero is coloured apart."""
    factor, _ = group_deviations(results)
    covariance = results.cov_re[factor]
    table = results.fe_params[shown_slopes(results)].to_frame("effect")
    sds = pd.Series(np.sqrt(np.diag(covariance)), covariance.index)
    table = table.assign(sd=sds.reindex(table.index, fill_value=0.0)).sort_values(["sd", "effect"])
    ax = axes(ax, (6.4, 1.7 + 0.22 * len(table)))
    places, reach = np.arange(len(table)), _Z * table["sd"]
    colours = np.where(reach > table["effect"].abs(), _REVERSES, _HOLDS)
    ax.axvline(0, color="0.5", linewidth=0.8)
    ax.barh(places, 2 * reach, 0.7, table["effect"] - reach, color=colours)
    limits = results.conf_int().loc[table.index]
    ax.hlines(places, limits[0], limits[1], color="black", linewidth=1)
    means = ax.plot(table["effect"], places, "s", color="black", markersize=4)
    ax.use_sticky_edges = False
    ax.set_yticks(places, list(map(literal, table.index)), size="small")
    ax.set(ylim=(len(table) - 0.4, -0.6), xlabel=AXIS_LABELS[results.model.family.link])
    right = ax.secondary_yaxis("right")
    right.set_yticks(places, [f"{sd:.3g}" for sd in table["sd"]], size="small")
    right.set_ylabel(f"SD by {literal(factor)}")
    ax.legend(
        [*means, Patch(color=_HOLDS), Patch(color=_REVERSES)],
        ["Mean and 95% interval", "95% of groups: one sign", "Both signs"],
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=3,
        frameon=False,
        fontsize="x-small",
    )
    return ax.figure
