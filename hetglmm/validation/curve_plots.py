"""ROC and calibration curves of held-out studies.

Studies are never pooled. Leaving out a study with many events lowers its own predictions, so even
the base rate would have a pooled AUC under 0.5 and a negative calibration slope.
"""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from _modelkit.numerics.compiled import Floats
from _modelkit.plotting import COLOURS, axes, finished, literal
from hetglmm.plots.captions import with_interval
from hetglmm.plots.common import legend_beside
from hetglmm.validation.held_out import HeldOutStudies
from hetglmm.validation.score_plots import GREY, MARKERS, method_colour

_SIZE = (7.6, 4.2)
_LINES = ("-", "--", "-.", ":")
_HUES = COLOURS[:-1]  # black is for the mean
_MOST_NAMED = 15  # studies in a legend


def roc_curves(
    validation: HeldOutStudies, points: dict[str, dict[Any, Any]], alpha: float, ax: Axes | None
) -> Figure:
    """The mean curve of each method, from `points` by method and study. One shows its studies."""
    auc, means = validation.scores["auc"], validation.intervals(alpha)
    ax, marks, names = axes(ax, _SIZE), [], []
    alone = len(points) == 1
    for j, (method, curves) in enumerate(points.items()):
        for k, (study, curve) in enumerate(curves.items() if alone else ()):
            colour, style = _HUES[k % len(_HUES)], _LINES[k // len(_HUES) % len(_LINES)]
            (line,) = ax.plot(*curve, color=colour, linestyle=style, linewidth=0.9)
            if len(curves) <= _MOST_NAMED:
                marks.append(line)
                names.append(f"{study}: {auc[method, study]:.2f}")
        # Just before and just after each corner, so that the steps stay upright.
        corners = np.unique(np.concatenate([x for x, _ in curves.values()]))
        grid = np.add.outer(corners, [-1e-12, 1e-12]).ravel()
        mean = np.mean([np.interp(grid, *curve) for curve in curves.values()], axis=0)
        colour = "black" if alone else method_colour(validation, method)
        marks += ax.plot(grid, mean, color=colour, linestyle=_LINES[j % len(_LINES)], linewidth=1.8)
        names.append(f"{'Mean' if alone else method}: {with_interval(means.loc[method, 'auc'], 2)}")
    _square(ax, 0.0, 1.0)
    ax.set(xlabel="1 − specificity", ylabel="Sensitivity")
    title = f"AUC of {next(iter(points))}" if alone else "Mean AUC"
    _legend(ax, marks, names, f"{title} ({100 * (1 - alpha):g}% CI)")
    return finished(ax)


def calibration_curves(
    validation: HeldOutStudies,
    method: str,
    points: dict[Any, Floats],
    alpha: float,
    ax: Axes | None,
) -> Figure:
    """Each study's mean response in groups of like predictions, with intervals."""
    each, means = (validation.calibration([method], alpha, by).loc[method] for by in (True, False))
    ax, marks, names, drawn = axes(ax, _SIZE), [], [], []
    is_binary = validation.family.is_binomial
    for k, (study, (x, y, lower, upper)) in enumerate(points.items()):
        colour, marker = _HUES[k % len(_HUES)], MARKERS[k % len(MARKERS)]
        ax.vlines(x, lower, upper, colour, linewidth=0.7, alpha=0.4)
        (line,) = ax.plot(x, y, color=colour, marker=marker, markersize=4, linewidth=1.0)
        drawn += [*x, *y, *lower, *upper]
        if len(points) <= _MOST_NAMED:
            rows = (each.loc[(name, study), ["estimate"]] for name in ("intercept", "slope"))
            marks.append(line)
            names.append(f"{study}: " + ", ".join(with_interval(row, 2) or "–" for row in rows))
    for name, row in means.iterrows():
        marks += ax.plot([], [], linestyle="")
        names.append(f"Mean {name}: {with_interval(row, 2) or 'undefined'}")
    _square(ax, *((0.0, 1.0) if is_binary else (np.nanmin(drawn), np.nanmax(drawn))))
    ax.set_xlabel("Predicted probability" if is_binary else "Predicted mean")
    observed = "Observed proportion" if is_binary else "Observed mean"
    ax.set_ylabel(f"{observed} ({100 * (1 - alpha):g}% CI)")
    _legend(ax, marks, names, f"Intercept and slope of {method}")
    return finished(ax)


def _square(ax: Axes, least: float, most: float) -> None:
    """Equal axes with their diagonal."""
    ax.plot([least, most], [least, most], color=GREY, linewidth=0.8, linestyle=":", zorder=0)
    limits = np.array([least, most]) + 0.02 * (most - least) * np.array([-1, 1])
    ax.set(xlim=limits, ylim=limits, aspect="equal")


def _legend(ax: Axes, marks: list, names: list[str], title: str) -> None:
    legend_beside(ax, marks, names)
    legend = ax.get_legend()
    assert legend is not None
    legend.set_title(literal(title), FontProperties(size="small", weight="bold"))
    legend.set_alignment("left")
