"""How often subsamples selected each variable, and each gene."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from _modelkit.arguments import check_count
from _modelkit.plotting import COLOURS, finished, legend
from hetglmm.inference.fitted import MixedFit
from hetglmm.plots.common import label_rows

_KEY = {"In this fit": COLOURS[0], "Not in this fit": "0.75"}


def stability(fit: MixedFit, ax: Any, top: int) -> Figure:
    """A panel of variables, and one of genes if there are pairs."""
    check_count("top", top, least=1)
    own = fit.estimates.resampling
    if own is None or own.selections is None:
        raise ValueError(_why_not(fit))
    shown = set(fit.shown)
    panels = {"variables": _ranked(_frequency(own, fit.shown), shown, top)}
    if own.gene_frequency is not None:
        used = [column for column in fit.spec.fixed if column.name in shown]
        genes = {gene for column in used for gene in column.pair or ()}
        kind = "pairs" if all(">" in name for name in own.selections) else "variables"
        panels = {kind: panels["variables"], "genes": _ranked(own.gene_frequency, genes, top)}
    if ax is None:
        size = 2.2 + 3.2 * len(panels), 1.6 + 0.19 * max(len(t) for t, _ in panels.values())
        _, ax = pyplot.subplots(1, len(panels), figsize=size, layout="constrained")
    given = np.ravel(ax)
    for panel, (kind, (table, n_ever)) in zip(given, panels.items(), strict=False):
        _bars(panel, table)
        title = f"{(table['share'] > 0).sum()} of the {n_ever:,} {kind} ever selected"
        panel.set_title(title if n_ever else f"No {kind} were ever selected", fontsize="medium")
        panel.set_xlabel(f"Share of {len(own.selections):,} subsamples")
    legend(given[0], [Patch(color=c, label=label) for label, c in _KEY.items()], frameon=None)
    return finished(given[0])


def _why_not(fit: MixedFit) -> str:
    if not fit.selects:
        return "This fit selects nothing, so it has no stability to draw. Use penalized_glmm."
    if fit.estimates.replicates is not None:
        return "No subsample of the bootstrap could be fitted, so there are no selections to draw."
    return (
        "plot_stability needs the selections of a bootstrap, which returns new results: "
        "res.bootstrap().plot_stability()."
    )


def _frequency(own: Any, shown: list[str]) -> pd.Series:
    """With `A>B` and `B>A` as one, under the name that the fit or most subsamples gave it."""
    genes = () if own.gene_frequency is None else own.gene_frequency.index
    by_preference = dict.fromkeys([*shown, *own.selection_frequency.index])
    names: dict[str, str] = {}
    for name in by_preference:
        first, _, second = name.partition(">")
        is_pair = first in genes and second in genes
        names[name] = names.get(f"{second}>{first}", name) if is_pair else name
    return own.selections.T.groupby(names, sort=False).any().mean(axis=1)


def _ranked(shares: pd.Series, fitted: Collection[str], top: int) -> tuple[pd.DataFrame, int]:
    """The rows to draw, and how many were ever selected."""
    table = pd.DataFrame({"share": shares, "fitted": shares.index.isin(fitted)})
    table = table[(table["share"] > 0) | table["fitted"]]
    table = table.sort_values(["share", "fitted"], ascending=False)
    rest = table.iloc[top:]
    return pd.concat([table.head(top), rest[rest["fitted"]].head(top)]), int((shares > 0).sum())


def _bars(ax: Axes, table: pd.DataFrame) -> None:
    colours = np.where(table["fitted"], *_KEY.values())
    if len(table):
        ax.barh(range(len(table)), table["share"], 0.7, color=colours)
    label_rows(ax, table.index, size="small")
    for label, is_fitted in zip(ax.get_yticklabels(), table["fitted"], strict=True):
        label.set_color(COLOURS[0] if is_fitted else "0.25")  # A bar of no length has no colour.
    ax.set_xlim(0, 1)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.spines[["top", "right"]].set_visible(False)
