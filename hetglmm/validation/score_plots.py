"""The errors and scores of a leave-one-study-out validation, by held-out study."""

import functools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from _modelkit.plotting import COLOURS, axes, finished, literal
from hetglmm.plots.captions import capitalised, with_interval
from hetglmm.validation.held_out import HeldOutStudies

GREY = "0.55"
MARKERS = "osD^vP<X>*h"  # so that series can be told apart without colour


def method_colour(validation: HeldOutStudies, method: str) -> str:
    """A method has one colour in every plot."""
    return GREY if method == "null" else COLOURS[validation.methods.index(method) % len(COLOURS)]


def _legend_above(ax: Axes, marks: list, methods: list[str], most: int) -> None:
    labels, columns = list(map(literal, methods)), min(len(methods), most)
    ax.legend(
        marks, labels, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns, frameon=False
    )


def held_out_errors(validation: HeldOutStudies, ax: Axes | None) -> Figure:
    """A box for each study and method."""
    methods, samples = validation.methods, validation.samples
    ax = axes(ax, (min(max(6.4, 1.5 + 0.3 * len(samples) * len(methods)), 16.0), 4.2))
    width, places, marks = 0.8 / len(methods), np.arange(len(samples)), []
    for j, method in enumerate(methods):
        colour = method_colour(validation, method)
        drawn = ax.boxplot(
            [
                np.abs(s.y - s.predicted[method]).repeat(s.counts.astype(int))
                for s in samples.values()
            ],
            positions=places + width * (j - (len(methods) - 1) / 2),
            widths=0.8 * width,
            patch_artist=True,
            manage_ticks=False,
            boxprops={"facecolor": colour, "linewidth": 0.6},
            medianprops={"color": "black"},
            whiskerprops={"linewidth": 0.6},
            flierprops={"marker": ".", "markersize": 2, "markeredgecolor": colour},
        )
        marks.append(drawn["boxes"][0])
    ax.set_xticks(places, list(map(literal, samples)), rotation=90 * (len(samples) > 8))
    ax.set(xlabel="Held-out study", ylabel="Absolute error")
    if validation.family.is_binomial:
        ax.set(ylabel="Absolute error of the probability", ylim=(-0.02, 1.02))
    _legend_above(ax, marks, methods, 3 if len(samples) < 4 else 6)
    return finished(ax)


def score_forest(
    validation: HeldOutStudies,
    score: str,
    methods: list[str],
    reference: str | None,
    alpha: float,
    ax: Axes | None,
) -> Figure:
    """A line for each study and method, and a diamond for each method's mean."""
    find = validation.intervals
    if reference is not None:
        find = functools.partial(validation.differences, reference)
    each, means, samples = find(alpha, by_study=True), find(alpha), validation.samples
    n_rows, step = len(samples) + 1, 0.8 / len(methods)
    ax = axes(ax, (7.2, min(1.3 + n_rows * (0.14 + 0.17 * len(methods)), 24.0)))
    places = np.append(np.arange(len(samples)), len(samples) + 0.3)
    marks, beside = [], ax.get_yaxis_transform()
    for j, method in enumerate(methods):
        colour, heights = (
            method_colour(validation, method),
            places + step * (j - (len(methods) - 1) / 2),
        )
        own, mean = each.loc[method, score], means.loc[method, score]
        ax.hlines(heights[:-1], own["ci_lower"], own["ci_upper"], colour, linewidth=1.2)
        marker = MARKERS[j % len(MARKERS)]
        marks += ax.plot(own["estimate"], heights[:-1], marker, color=colour, markersize=4.5)
        corners = mean[["ci_lower", "estimate", "ci_upper", "estimate"]].fillna(mean["estimate"])
        ax.fill(
            corners, heights[-1] + min(0.4 * step, 0.22) * np.array([0, 1, 0, -1]), color=colour
        )
        for height, row in zip(heights, [*(row for _, row in own.iterrows()), mean], strict=True):
            ax.text(1.02, height, with_interval(row), transform=beside, va="center", size="small")
    label = capitalised(validation.scoring.scores[score].label)
    if reference is not None:
        label = f"{label} less that of {literal(reference)}"
    chance = 0.0 if reference is not None else {"auc": 0.5, "correlation": 0.0}.get(score)
    if chance is not None:
        ax.axvline(chance, color=GREY, linewidth=0.8, linestyle="--", zorder=0)
    ax.axhline(len(samples) - 0.35, color="0.85", linewidth=0.8)
    names = [f"{literal(study)} (n = {s.counts.sum():,.0f})" for study, s in samples.items()]
    ax.set_yticks(places, [*names, "Mean"])
    ax.tick_params(axis="y", length=0)
    ax.set(xlabel=f"{label} ({100 * (1 - alpha):g}% CI)", ylim=(places[-1] + 0.6, -0.6))
    _legend_above(ax, marks, methods, 3)
    return finished(ax)
