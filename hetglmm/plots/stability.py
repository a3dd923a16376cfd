"""How often subsamples selected each variable, and each gene."""

from collections.abc import Collection, Sequence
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
from hetglmm.design.matrices import Column
from hetglmm.design.pairs import pair_name
from hetglmm.inference.fitted import MixedFit
from hetglmm.plots.common import label_rows

_KEY = {"In this fit": COLOURS[0], "Not in this fit": "0.75"}


def stability(fit: MixedFit, ax: Any, top: int) -> Figure:
    """A panel of variables, and one of genes if there are pairs."""
    check_count("top", top, least=1)
    own = fit.estimates.resampling
    if own is None or own.selections is None:
        raise ValueError(_why_not(fit))
    shown, others = set(fit.shown), {c.name for c in fit.spec.fixed if not c.pair}
    only_pairs = fit.spec.pairs is not None and others.isdisjoint(own.selections)
    kind = "pairs" if only_pairs else "variables"
    panels = {kind: _ranked(_frequency(own.selections, fit.spec.fixed), shown, top)}
    if own.gene_frequency is not None:
        genes = {gene for c in fit.spec.fixed if c.name in shown for gene in c.pair or ()}
        panels["genes"] = _ranked(own.gene_frequency, genes, top)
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


def _frequency(selections: pd.DataFrame, fixed: Sequence[Column]) -> pd.Series:
    """A file of format 1 may list a pair of the model turned round too. The two count as one."""
    pairs = [c.pair for c in fixed if c.pair]
    turned = {pair_name((b, a)): pair_name((a, b)) for a, b in pairs if (b, a) not in pairs}
    return selections.rename(columns=turned).T.groupby(level=0, sort=False).any().mean(axis=1)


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
