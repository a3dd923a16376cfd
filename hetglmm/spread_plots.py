"""Plots of how effects vary between groups."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.special import ndtri

from _modelkit.plotting import COLOURS, axes, literal
from hetglmm.plots import AXIS_LABELS, group_deviations, legend_beside, shown_slopes
from hetglmm.response import BINOMIAL, POISSON

_Z = ndtri(0.975)
_MOST_NAMED = 15


def random_effects(results: Any, ax: Axes | None) -> Any:
    """A caterpillar plot: a row for each group, or for each effect if they outnumber the groups."""
    factor, deviations = group_deviations(results)
    errors = conditional_sds(results)
    if errors.empty:
        raise ValueError(f"No effect varies with {factor}: every fitted variance is zero.")
    deviations = deviations[errors.columns].sort_values(errors.columns[0])
    errors = errors.loc[deviations.index]
    if deviations.shape[1] > len(deviations):
        deviations, errors = deviations.T, errors.T
    n_rows, n_series = deviations.shape
    ax = axes(ax, (6.4, min(1.5 + n_rows * (0.1 + 0.09 * n_series), 10)))
    ax.axvline(0, color="0.7", linewidth=0.8)
    places, marks = np.arange(n_rows), []
    for j, name in enumerate(deviations):
        heights = places + 0.7 * ((j + 0.5) / n_series - 0.5)
        style = {"color": COLOURS[j % len(COLOURS)], "fmt": "os^Dv"[j // len(COLOURS) % 5]}
        bars = _Z * errors[name]
        marks.append(ax.errorbar(deviations[name], heights, xerr=bars, ms=3.5, lw=1, **style))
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
    """Inside the shaded wedge, more than 2.5% of groups have an effect of the opposite sign."""
    factor, _ = group_deviations(results)
    names, covariance = shown_slopes(results), results.cov_re[factor]
    effect, limits = results.fe_params[names], results.conf_int().loc[names]
    sd = pd.Series(np.sqrt(np.diag(covariance)), covariance.index).reindex(names, fill_value=0.0)
    ax = axes(ax)
    reach = 1.1 * np.nanmax(np.abs([effect, limits[0], limits[1]]))
    top = 1.3 * sd.max() or reach / _Z
    wedge = ax.fill([0, _Z * top, -_Z * top], [0, top, top], color="0.92", linewidth=0)
    ax.hlines(sd, limits[0], limits[1], color=COLOURS[0], linewidth=0.8, alpha=0.6)
    dots = ax.plot(effect, sd, "o", color=COLOURS[0], markersize=5)
    # Effects that do not vary share one line, so their names hang below it.
    steady, varying = effect[sd == 0].abs().nlargest(_MOST_NAMED), sd[sd > 0].nlargest(_MOST_NAMED)
    for name in [*varying.index, *steady.index]:
        below = {"rotation": 90, "va": "top", "xytext": (0, -6)}
        placing = below if name in steady else {"xytext": (0, 5)}
        ax.annotate(
            literal(name),
            (effect[name], sd[name]),
            textcoords="offset points",
            ha="center",
            size="x-small",
            **placing,
        )
    depth = 0.05 + 0.025 * min(max(map(len, steady.index), default=0), 24)
    ax.set(xlim=(-reach, reach), ylim=(-depth * top, top))
    ax.set_yticks([tick for tick in ax.get_yticks() if 0 <= tick <= top])
    ax.set_xlabel(f"{AXIS_LABELS[results.model.family.link]}, with 95% interval")
    ax.set_ylabel(f"SD between levels of {literal(factor)}")
    labels = ["Mean effect", "Opposite sign in over 2.5% of groups"]
    ax.legend(
        dots + wedge,
        labels,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=2,
        frameon=False,
        fontsize="small",
    )
    return ax.figure
