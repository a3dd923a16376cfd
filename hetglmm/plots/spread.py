"""Plots of how effects vary between groups."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from scipy.special import ndtri

from _modelkit.data.values import listing
from _modelkit.plotting import COLOURS, axes, finished, legend, literal
from hetglmm.inference.fitted import MixedFit
from hetglmm.inference.posterior import error_tables
from hetglmm.plots.common import (
    ASSUMED,
    draw_means,
    effect_label,
    factor_place,
    fitted_sds,
    label_rows,
)

_Z = ndtri(0.975)
_HOLDS, _REVERSES = "#A6CEE9", "#F3C09B"
_BANDS = {_HOLDS: "95% of groups: one sign", _REVERSES: "95% of groups: both signs"}
_MOST_PANELS, _MOST_LABELS = 3, 60
_DEVIATION = "Shrunken deviation from the mean effect, with 95% interval"


def random_effects(fit: MixedFit, factor: str | None, ax: Axes | None) -> Figure:
    """Caterpillar plots: a band of the figure for each factor, or one factor on the given axes."""
    first = fit.spec.groupings[factor_place(fit, factor)].name
    deviations, errors = fit.random_effects, error_tables(fit.spec, fit.posterior())
    factors = list(deviations) if factor is None else [factor]
    errors = {name: errors[name].loc[:, errors[name].any()] for name in factors}
    errors = {name: table for name, table in errors.items() if not table.empty}
    if not errors:
        raise ValueError(
            f"No effect varies with {first} in this fit: every fitted variance is zero. That does "
            "not show that the groups agree. plot_forest(term) draws their own estimates."
        )
    if ax is not None:
        name = next(iter(errors))
        _caterpillar(ax, deviations[name], errors[name])
        ax.set_xlabel(_caption(fit, [name]))
        return finished(ax)
    # Effects have units of their own, so a few get a panel each.
    apart = {name: t.shape[1] <= min(len(t), _MOST_PANELS) for name, t in errors.items()}
    heights = [
        _height(len(table), 1) if apart[name] else _height(max(table.shape), min(table.shape))
        for name, table in errors.items()
    ]
    figure = pyplot.figure(figsize=(6.4, sum(heights) + 0.3), layout="constrained")
    bands = figure.add_gridspec(len(errors), height_ratios=heights)
    for k, (name, table) in enumerate(errors.items()):
        parts = [table[[effect]] for effect in table] if apart[name] else [table]
        order = deviations[name][table.columns[0]].sort_values().index
        panels = bands[k].subgridspec(1, len(parts)).subplots(sharey=True, squeeze=False)[0]
        for panel, part in zip(panels, parts, strict=True):
            _caterpillar(panel, deviations[name], part, order)
            panel.spines[["top", "right"]].set_visible(False)
        for panel in panels[1:]:
            panel.set_ylabel("")
    figure.supxlabel(_caption(fit, factors), fontsize="medium")
    return finished(figure.axes[0])


def _caption(fit: MixedFit, factors: list[str]) -> str:
    """The axis label, and which effects have no deviations to draw."""
    if not fit.shown:
        return _DEVIATION
    sds = pd.concat([fitted_sds(fit, factor_place(fit, factor)) for factor in factors], axis=1)
    if not len(equal := sds.index[sds.isna().all(axis=1)]):
        return _DEVIATION
    note = f"{ASSUMED} in all groups, so not drawn: {literal(listing(equal, 3))}"
    return f"{_DEVIATION}\n{textwrap.fill(note, 75)}"


def _height(n_rows: int, n_series: int) -> float:
    if n_rows > _MOST_LABELS and n_series == 1:
        return 3.2
    return min(1.2 + n_rows * (0.07 + 0.09 * n_series), 10)


def _caterpillar(
    ax: Axes, deviations: pd.DataFrame, errors: pd.DataFrame, order: pd.Index | None = None
) -> None:
    """A row for each group, or for each effect if they outnumber the groups."""
    deviations = deviations[errors.columns]
    if errors.shape[1] > len(errors):
        deviations, errors = deviations.T, errors.T  # Groups keep their colours of other plots.
    else:
        order = deviations.iloc[:, 0].sort_values().index if order is None else order
        deviations, errors = deviations.loc[order], errors.loc[order]
    n_rows, n_series = deviations.shape
    is_crowded = n_rows > _MOST_LABELS
    ax.axvline(0, color="0.7", linewidth=0.8)
    places, marks = np.arange(n_rows), []
    for j, name in enumerate(deviations):
        heights = places + 0.7 * ((j + 0.5) / n_series - 0.5)
        colour, marker = COLOURS[j % len(COLOURS)], "os^Dv"[j // len(COLOURS) % 5]
        style: dict[str, Any] = {"fmt": marker, "c": colour, "ms": 3.5, "lw": 1, "label": str(name)}
        if is_crowded:
            style |= {"ms": 1.5, "lw": 0.5, "ecolor": (colour, 0.3)}
        marks.append(ax.errorbar(deviations[name], heights, xerr=_Z * errors[name], **style))
    label = literal(deviations.index.name or "")
    if is_crowded and label:
        ax.set(
            yticks=[], ylabel=f"{label} ({n_rows:,} levels)", ylim=(1.02 * n_rows, -0.02 * n_rows)
        )
    else:
        step = 1 + (n_rows - 1) // _MOST_LABELS
        ax.set_yticks(places[::step], list(map(literal, deviations.index[::step])), size="small")
        ax.set(ylim=(n_rows - 0.4, -0.6), ylabel=label)
    if n_series == 1:
        ax.set_title(literal(deviations.columns[0]), fontsize="medium")
    else:
        legend(ax, marks, "beside")


def heterogeneity(fit: MixedFit, factor: str | None, ax: Axes | None) -> Figure:
    """A row for each effect, steadiest first, and last those that the fit takes as equal.

    A band that crosses zero is coloured apart.
    """
    k = factor_place(fit, factor)
    sds = fitted_sds(fit, k)
    table = pd.DataFrame({"effect": fit.fe_params[sds.index], "sd": sds})
    table = table.sort_values(["sd", "effect"])
    ax = axes(ax, (6.8, min(1.9 + 0.22 * len(table), 40)))
    varying = table.dropna()
    reach = _Z * varying["sd"]
    colours = np.where(reach > varying["effect"].abs(), _REVERSES, _HOLDS)
    ax.axvline(0, color="0.5", linewidth=0.8)
    marks = draw_means(ax, fit, list(table.index), table["sd"].isna().to_numpy())
    if len(varying):
        ax.barh(range(len(varying)), 2 * reach, 0.7, varying["effect"] - reach, color=colours)
    marks += [Patch(color=c, label=label) for c, label in _BANDS.items() if c in colours]
    ax.use_sticky_edges = False
    label_rows(ax, table.index, size="small")
    ax.set_xlabel(effect_label(fit))
    right = ax.secondary_yaxis("right")
    labels = [ASSUMED.lower() if np.isnan(sd) else f"{sd:.3g}" for sd in table["sd"]]
    right.set_yticks(range(len(table)), labels, size="small")
    right.set_ylabel(f"SD by {literal(fit.spec.groupings[k].name)}")
    legend(ax, marks, "above", ncols=2, fontsize="x-small")
    return finished(ax)
