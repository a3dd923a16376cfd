"""Plots that check a mixed model's assumptions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special
from statsmodels.nonparametric.smoothers_lowess import lowess

from _modelkit.numerics.compiled import Floats
from _modelkit.plotting import COLOURS, finished, legend
from hetglmm.inference.fitted import MixedFit
from hetglmm.inference.posterior import error_tables
from hetglmm.inference.standardised import standardised_residuals

_MEAN_ROOT = 0.8222  # of the root of a standard normal's size


def diagnostics(fit: MixedFit, ax: Any, rng: np.random.Generator) -> Figure:
    """Up to four panels, as many as there are axes."""
    scores = _effect_scores(fit)
    if ax is None:
        shape, size = ((2, 2), (7.2, 6.0)) if scores else ((1, 3), (9.6, 3.2))
        _, ax = pyplot.subplots(*shape, figsize=size, layout="constrained")
        for panel in ax.flat:
            panel.spines[["top", "right"]].set_visible(False)
    panels: Sequence[Axes] = list(np.ravel(ax))
    if not 1 <= len(panels) <= 4:
        raise ValueError(f"plot_diagnostics draws on one to four axes, not {len(panels)}.")
    _, eta, residuals = standardised_residuals(fit, rng)
    family = fit.spec.family
    is_normal = family.name == "gaussian"
    name = "Standardised residual" if is_normal else "Quantile residual"
    name = "Normalised residual" if fit.spec.residual else name
    fitted = "Fitted value" if family.is_linear else f"Linear predictor ({family.link})"
    fitted = fitted if fit.spec.survival is None else "Log relative hazard"
    drawings = {
        "Residuals against the fit": lambda on: _trend(on, eta, residuals, 0.0, fitted, name),
        "Normality of residuals": lambda on: _quantiles(on, {name: residuals}, name),
        "Spread against the fit": lambda on: _trend(
            on, eta, np.sqrt(np.abs(residuals)), _MEAN_ROOT, fitted, f"√|{name.lower()}|"
        ),
    }
    if scores:
        drawings["Normality of random effects"] = lambda on: _effects(on, scores)
    for panel, (title, draw) in zip(panels, drawings.items(), strict=False):
        draw(panel)
        panel.set_title(title, loc="left", fontsize="medium")
    return finished(panels[0])


def uniformity(residuals: Floats, predicted: Floats, ax: Any) -> Figure:
    """Residuals that should be uniform: their quantiles, and their quartiles along the fit."""
    if ax is None:
        _, ax = pyplot.subplots(1, 2, figsize=(8.4, 3.8), layout="constrained")
        for panel in ax:
            panel.spines[["top", "right"]].set_visible(False)
    panels, n = list(np.ravel(ax)), len(residuals)
    if not 1 <= len(panels) <= 2:
        raise ValueError(f"This plot draws on one or two axes, not {len(panels)}.")
    ranks, band = _uniform_band(n)
    panels[0].fill_between(ranks / (n + 1), *band, color="0.9", linewidth=0)
    panels[0].axline((0, 0), slope=1, color="0.4", linewidth=0.8, linestyle="--")
    _dots(panels[0], np.arange(1, n + 1) / (n + 1), np.sort(residuals))
    panels[0].set(xlabel="Uniform quantile", ylabel="Quantile residual")
    panels[0].set_title("Uniformity of residuals", loc="left", fontsize="medium")
    for panel in panels[1:]:
        table = pd.DataFrame({"x": pd.Series(predicted).rank(pct=True), "y": residuals})
        bins = table.groupby(np.ceil(table["x"] * np.clip(n // 50, 1, 10)))
        _dots(panel, table["x"].to_numpy(), residuals)
        for share in 0.25, 0.5, 0.75:
            panel.axhline(share, color="0.4", linewidth=0.8, linestyle="--")
            panel.plot(bins["x"].mean(), bins["y"].quantile(share), "o-", color=COLOURS[1], ms=3)
        panel.set(xlabel="Rank of the prediction", ylabel="Quantile residual")
        panel.set_title("Quartiles against the fit", loc="left", fontsize="medium")
    return finished(panels[0])


def _uniform_band(n: int) -> tuple[Floats, Floats]:
    """Some ranks among `n` uniform values, with their pointwise 95% limits."""
    low = np.unique(np.geomspace(1, (n + 1) / 2, 100))
    ranks = np.r_[low, n + 1 - low[::-1]]
    return ranks, special.betaincinv(ranks, n + 1 - ranks, [[0.025], [0.975]])


def _effect_scores(fit: MixedFit) -> dict[str, Floats]:
    """Each varying effect's modes, over the spread that shrinkage leaves them."""
    tables = error_tables(fit.spec, fit.posterior())
    scores, modes = {}, fit.random_effects
    for (factor, errors), own in zip(tables.items(), fit.spec.factor_columns, strict=True):
        for (name, error), prior in zip(errors.items(), fit.sds[own] ** 2, strict=True):
            spread = prior - error**2
            if (informed := spread > 1e-8 * prior).any():
                values = modes[factor][name][informed] / np.sqrt(spread[informed])
                scores[f"{name} | {factor}"] = values.to_numpy()
    if len(scores) >= len(COLOURS):
        return {f"All {len(scores)} effects": np.concatenate(list(scores.values()))}
    return scores


def _dots(ax: Axes, x: Floats, y: Floats, colour: str = COLOURS[0], label: str = "") -> Any:
    many = len(x) > 2000
    style: dict[str, Any] = {"ms": 1.5 if many else 3.5, "mew": 0, "alpha": 0.3 if many else 0.7}
    return ax.plot(x, y, "o", color=colour, rasterized=many, label=label, **style)[0]


def _trend(ax: Axes, x: Floats, y: Floats, level: float, xlabel: str, ylabel: str) -> None:
    """A scatter with its smooth, which should follow the line at `level`."""
    _dots(ax, x, y)
    ax.axhline(level, color="0.4", linewidth=0.8, linestyle="--")
    if len(np.unique(x)) > 5:
        with np.errstate(invalid="ignore", divide="ignore"):
            smooth = lowess(y, x, it=0, delta=0.01 * np.ptp(x))
        ax.plot(*smooth.T, color=COLOURS[1], linewidth=1.5)
    ax.set(xlabel=xlabel, ylabel=ylabel)


def _quantiles(ax: Axes, samples: dict[str, Floats], ylabel: str) -> list[Any]:
    """Normal quantile plots, in the pointwise 95% band of the smallest sample."""
    marks = []
    for (name, values), colour in zip(samples.items(), COLOURS, strict=False):
        expected = _expected(np.arange(len(values)) + 1, len(values))
        marks.append(_dots(ax, expected, np.sort(values), colour, name))
    n = min(map(len, samples.values()))
    ranks, band = _uniform_band(n)
    ax.fill_between(_expected(ranks, n), *special.ndtri(band), color="0.9", linewidth=0, zorder=0)
    ax.axline((0, 0), slope=1, color="0.4", linewidth=0.8, linestyle="--")
    ax.set(xlabel="Normal quantile", ylabel=ylabel)
    return marks


def _expected(ranks: Any, n: int) -> Floats:
    """Blom's approximation to the normal order statistics."""
    return special.ndtri((ranks - 0.375) / (n + 0.25))


def _effects(ax: Axes, scores: dict[str, Floats]) -> None:
    legend(ax, _quantiles(ax, scores, "Standardised random effect"), "upper left", handletextpad=0)
