"""Plots of how well a cure model predicts, and from what."""

import itertools
import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from _modelkit.plotting import COLOURS, DASHES, axes, finished, legend, literal
from curetree.diagnostics import ROC

_SQUARE = (4.4, 4.4)


def plot_brier(curves: pd.DataFrame, time_name: str, ax: Axes | None) -> Figure:
    """One curve for each column. Formulas are named without the response that they share."""
    ax = axes(ax)
    styles = zip(itertools.cycle(COLOURS), itertools.cycle(DASHES))
    for (name, brier), (colour, dashes) in zip(curves.items(), styles, strict=False):
        label = textwrap.fill(str(name).split("~")[-1].strip(), 70)
        ax.plot(brier, color=colour, linestyle=dashes, label=f"{label}  ({brier.mean():.4f})")
    legend(ax, ax.lines, title="Model (mean Brier score)", title_fontsize="small")
    ax.set(xlim=(0, curves.index[-1]), xlabel=f"Time ({literal(time_name)})")
    ax.set_ylabel("Held-out Brier score (lower is better)")
    return finished(ax)


def plot_roc(roc: ROC, ax: Axes | None) -> Figure:
    """The curve over the diagonal. Curves drawn on one `ax` get their own colours."""
    ax = axes(ax, _SQUARE)
    label = f"Cross-fitted AUC {roc.auc:.3f} (SE {roc.auc_se:.3f})"
    if roc.method == "paper":
        label = f"In-sample AUC {roc.auc:.3f}, imputed status"
    earlier = [line for line in ax.lines if "AUC" in str(line.get_label())]
    colour = COLOURS[len(earlier) % len(COLOURS)]
    _diagonal(ax, 1.0)
    drawn = ax.plot(roc.curve["fpr"], roc.curve["tpr"], color=colour, label=label, clip_on=False)
    legend(ax, earlier + drawn, loc="lower right")
    ax.set(xlabel="1 − specificity", ylabel="Sensitivity for being uncured")
    return finished(ax)


def plot_calibration(table: pd.DataFrame, horizon: float, ax: Axes | None) -> Figure:
    """Each group's observed risk, with its 95% interval, against its mean prediction."""
    ax = axes(ax, _SQUARE)
    _diagonal(ax, min(1.0, 1.1 * np.nanmax(table)))
    _, observed, upper, lower = table.to_numpy().T
    errors = observed - lower, upper - observed
    ax.errorbar(table["predicted"], observed, errors, fmt="o", color=COLOURS[0], capsize=3)
    ax.set_xlabel(f"Held-out predicted risk of an event by {horizon:g}")
    ax.set_ylabel("Observed risk (Kaplan–Meier, 95% interval)")
    return finished(ax)


def plot_importance(importance: pd.Series, ax: Axes | None) -> Figure:
    """Horizontal bars, with the largest on top."""
    if importance.empty:
        raise ValueError("The incidence has no covariates, so there is no importance to draw.")
    ax = axes(ax, (5.6, 1.0 + 0.32 * len(importance)))
    places = -np.arange(len(importance))
    bars = ax.barh(places, importance, height=0.65, color=COLOURS[0])
    ax.bar_label(bars, fmt="%.3f", padding=3, fontsize="small")
    ax.set_yticks(places, [literal(name) for name in importance.index])
    ax.tick_params(axis="y", length=0)
    ax.set_xlim(0, 1.15 * importance.max() or 1.0)
    ax.set_xlabel("Standard deviation of the probability of cure")
    return finished(ax)


def _diagonal(ax: Axes, top: float) -> None:
    ax.plot([0, top], [0, top], color="0.6", linestyle=":", linewidth=1)
    ax.set(xlim=(0, top), ylim=(0, top), aspect="equal")
