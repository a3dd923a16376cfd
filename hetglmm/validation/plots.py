"""The errors, scores, ROC curves and calibration of each held-out study.

Studies are never pooled. Leaving out a study with many events lowers its own predictions, so even
the base rate would have a pooled AUC under 0.5 and a negative calibration slope.
"""

import functools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from _modelkit.numerics.compiled import Floats
from _modelkit.plotting import COLOURS, DASHES, axes, finished, legend, literal
from _modelkit.survival.kaplan_meier import kaplan_meier
from _modelkit.survival.scoring import Censoring
from hetglmm.validation.comparators import NULL
from hetglmm.validation.estimates import Estimate, proportion, student
from hetglmm.validation.held_out import HeldOutStudies
from hetglmm.validation.samples import HeldOut
from hetglmm.validation.scores import HORIZON_AUC, tallies
from hetglmm.validation.summary import capitalised, with_interval

_GREY = "0.55"
_MARKERS = "osD^vP<X>*h"  # so that series can be told apart without colour
_SIZE = (7.6, 4.2)
_HUES = COLOURS[:-1]  # black is for the mean
_MOST_NAMED = 15  # studies in a legend
_BIN_SIZE, _MOST_BINS = 20, 5
_CHANCE = {"auc": 0.5, "concordance": 0.5, "correlation": 0.0}


def held_out_errors(validation: HeldOutStudies, ax: Axes | None) -> Figure:
    """A box for each study and method."""
    methods, samples = validation.methods, validation.samples
    ax = axes(ax, (min(max(6.4, 1.5 + 0.3 * len(samples) * len(methods)), 16.0), 4.2))
    width, places, marks = 0.8 / len(methods), np.arange(len(samples)), []
    for j, method in enumerate(methods):
        colour = _colour(validation, method)
        drawn = ax.boxplot(
            [
                np.abs(s.y - s.predicted[method]).repeat(s.counts.astype(int))
                for s in samples.values()
            ],
            positions=places + width * (j - (len(methods) - 1) / 2),
            widths=0.8 * width,
            patch_artist=True,
            manage_ticks=False,
            boxprops={"facecolor": colour, "linewidth": 0.6, "label": method},
            medianprops={"color": "black"},
            whiskerprops={"linewidth": 0.6},
            flierprops={"marker": ".", "markersize": 2, "markeredgecolor": colour},
        )
        marks.append(drawn["boxes"][0])
    ax.set_xticks(places, list(map(literal, samples)), rotation=90 * (len(samples) > 8))
    ax.set(xlabel="Held-out study", ylabel="Absolute error")
    if validation.family.is_ordinal:
        ax.set(ylabel="Absolute error of the mean level")
    if validation.family.is_binomial:
        ax.set(ylabel="Absolute error of the probability", ylim=(-0.02, 1.02))
    legend(ax, marks, "above", ncols=3 if len(samples) < 4 else 6, fontsize=None)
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
        colour, marker = _colour(validation, method), _MARKERS[j % len(_MARKERS)]
        heights = places + step * (j - (len(methods) - 1) / 2)
        own, mean = each.loc[method, score], means.loc[method, score]
        ax.hlines(heights[:-1], own["ci_lower"], own["ci_upper"], colour, linewidth=1.2)
        marks += ax.plot(own["estimate"], heights[:-1], marker, color=colour, ms=4.5, label=method)
        corners = mean[["ci_lower", "estimate", "ci_upper", "estimate"]].fillna(mean["estimate"])
        ax.fill(
            corners, heights[-1] + min(0.4 * step, 0.22) * np.array([0, 1, 0, -1]), color=colour
        )
        for height, row in zip(heights, [*(row for _, row in own.iterrows()), mean], strict=True):
            ax.text(1.02, height, with_interval(row), transform=beside, va="center", size="small")
    label = capitalised(validation.scoring.scores[score].label)
    if reference is not None:
        label = f"{label} less that of {literal(reference)}"
    chance = 0.0 if reference is not None else _CHANCE.get(score)
    if chance is not None:
        ax.axvline(chance, color=_GREY, linewidth=0.8, linestyle="--", zorder=0)
    ax.axhline(len(samples) - 0.35, color="0.85", linewidth=0.8)
    names = [f"{literal(study)} ({_size(sample)})" for study, sample in samples.items()]
    ax.set_yticks(places, [*names, "Mean"])
    ax.tick_params(axis="y", length=0)
    ax.set(xlabel=f"{label} ({100 * (1 - alpha):g}% CI)", ylim=(places[-1] + 0.6, -0.6))
    legend(ax, marks, "above", ncols=3, fontsize=None)
    return finished(ax)


def roc_curves(
    validation: HeldOutStudies, methods: list[str], alpha: float, ax: Axes | None
) -> Figure:
    """The mean curve of each method. One alone shows its studies too."""
    score, samples = validation.scoring.scores.get("auc", HORIZON_AUC), validation.samples
    means, by = validation.intervals_of({"auc": score}, alpha, False), _by_horizon(validation)
    auc = {study: score.value(sample, methods[0]) for study, sample in samples.items()}
    studies = [study for study in samples if np.isfinite(auc[study])]
    if not studies:
        raise ValueError(f"No study has both outcomes{by}, so none has a ROC curve.")
    sizes = score.weight and [score.weight(samples[study]) for study in studies]
    ax, marks, alone = axes(ax, _SIZE), [], len(methods) == 1
    for j, method in enumerate(methods):
        curves = {study: _roc(samples[study], method) for study in studies}
        for k, (study, curve) in enumerate(curves.items() if alone else ()):
            colour, dashes = _HUES[k % len(_HUES)], DASHES[k // len(_HUES) % len(DASHES)]
            label = f"{study}: {auc[study]:.2f}"
            lines = ax.plot(*curve, color=colour, linestyle=dashes, linewidth=0.9, label=label)
            marks += lines if len(curves) <= _MOST_NAMED else []
        # Just before and just after each corner, so that the steps stay upright.
        corners = np.unique(np.concatenate([x for x, _ in curves.values()]))
        grid = np.add.outer(corners, [-1e-12, 1e-12]).ravel()
        mean = np.average([np.interp(grid, *curve) for curve in curves.values()], 0, sizes)
        colour = "black" if alone else _colour(validation, method)
        label = f"{'Mean' if alone else method}: {with_interval(means.loc[method, 'auc'], 2)}"
        marks += ax.plot(grid, mean, color=colour, ls=DASHES[j % len(DASHES)], lw=1.8, label=label)
    _square(ax, 0.0, 1.0)
    ax.set(xlabel="1 − specificity", ylabel="Sensitivity" + f" for an event{by}" * bool(by))
    title = f"AUC of {methods[0]}" if alone else "Mean AUC"
    _titled_legend(ax, marks, f"{title} ({100 * (1 - alpha):g}% CI)")
    return finished(ax)


def calibration_curves(
    validation: HeldOutStudies, method: str, alpha: float, ax: Axes | None
) -> Figure:
    """Each study's mean response in groups of like predictions, with intervals."""
    each = validation.calibration_of([method], alpha, by_study=True).loc[method]
    means = validation.calibration_of([method], alpha, by_study=False).loc[method]
    samples, by = validation.samples, _by_horizon(validation)
    if by and not (samples := {k: own for k, own in samples.items() if own.has_risks(method)}):
        raise ValueError(
            f"{method!r} has no predicted risks{by} in any study that was followed so long. The "
            "notes of summary() say why."
        )
    ax, marks, drawn, is_binary = axes(ax, _SIZE), [], [], validation.family.is_binomial
    for k, (study, sample) in enumerate(samples.items()):
        x, y, lower, upper = _binned(sample, method, is_binary, alpha)
        colour, marker = _HUES[k % len(_HUES)], _MARKERS[k % len(_MARKERS)]
        rows = (each.loc[(name, study), ["estimate"]] for name in ("intercept", "slope"))
        label = f"{study}: " + ", ".join(with_interval(row, 2) or "–" for row in rows)
        ax.vlines(x, lower, upper, colour, linewidth=0.7, alpha=0.4)
        lines = ax.plot(x, y, color=colour, marker=marker, markersize=4, linewidth=1.0, label=label)
        marks += lines if len(samples) <= _MOST_NAMED else []
        drawn += [*x, *y, *lower, *upper]
    for name, row in means.iterrows():
        label = f"Mean {name}: {with_interval(row, 2) or 'undefined'}"
        marks += ax.plot([], [], linestyle="", label=label)
    _square(ax, *((0.0, 1.0) if is_binary or by else (np.nanmin(drawn), np.nanmax(drawn))))
    predicted, observed = ("probability", "proportion") if is_binary else ("mean", "mean")
    if by:
        predicted, observed = f"risk{by}", "risk, by Kaplan–Meier"
    ax.set(
        xlabel=f"Predicted {predicted}", ylabel=f"Observed {observed} ({100 * (1 - alpha):g}% CI)"
    )
    _titled_legend(ax, marks, f"Intercept and slope of {method}")
    return finished(ax)


def _roc(sample: HeldOut, method: str) -> tuple[Floats, Floats]:
    """The false and the true positive rates, as the cut-off falls."""
    rows = sample.y, sample.counts, sample.predicted[method]
    failures, successes, _ = tallies(
        *(sample.at_horizon(sample.counts, method) if sample.followed else rows)
    )
    x, y = (np.append(0.0, n[::-1].cumsum() / n.sum()) for n in (failures, successes))
    return x, y


def _binned(sample: HeldOut, method: str, is_binary: bool, alpha: float) -> Floats:
    """The mean prediction, and the mean response with its limits. Tied rows stay together."""
    predicted, total = sample.predicted[method], sample.counts.sum()
    failures, successes, places = tallies(sample.y, sample.counts, predicted)
    sizes, n_bins = failures + successes, np.clip(total // _BIN_SIZE, 2, _MOST_BINS)
    bins = ((sizes.cumsum() - sizes / 2.0) * n_bins // max(total, 1.0))[places]
    points = []
    for number in np.unique(bins[sample.counts > 0]):
        counts = sample.counts * (bins == number)
        n = counts.sum()
        found = Estimate(counts @ sample.y / n)
        if sample.followed:
            found = _observed_risk(sample, counts, alpha)
        elif is_binary:
            found = proportion(counts @ sample.y, n, alpha)
        elif n > 1:
            variance = counts @ (sample.y - found.value) ** 2 / (n * (n - 1.0))
            found = student(found.value, variance, n - 1.0, alpha)
        points.append([counts @ predicted / n, *found[:3]])
    return np.reshape(points, (-1, 4)).T


def _observed_risk(sample: HeldOut, counts: Floats, alpha: float) -> Estimate:
    """By the horizon. Without events or survivors, Greenwood's limits give way to Wilson's."""
    rows, horizon = sample.rows(counts).reweighted(counts), sample.survival.horizon
    case, control = Censoring(rows).status(horizon)
    if not rows.weight @ (case + control) > 1.0 - 1e-9:
        return Estimate()
    if not (case.any() and control.any()):
        return proportion(rows.weight[case > 0].sum(), rows.weight[case + control > 0].sum(), alpha)
    curve = kaplan_meier(rows, alpha)
    _, survival, lower, upper = np.array(curve)[:, curve.time.searchsorted(horizon, "right") - 1]
    return Estimate(1.0 - survival, 1.0 - upper, 1.0 - lower)


def _by_horizon(validation: HeldOutStudies) -> str:
    horizon = validation.horizon
    return "" if horizon is None else f" by {literal(validation.time_name)} = {horizon:g}"


def _size(sample: HeldOut) -> str:
    return f"n = {sample.size:,.0f}" + f", events = {sample.events:,.0f}" * bool(sample.followed)


def _colour(validation: HeldOutStudies, method: str) -> str:
    """A method has one colour in every plot."""
    return _GREY if method == NULL else COLOURS[validation.methods.index(method) % len(COLOURS)]


def _square(ax: Axes, least: float, most: float) -> None:
    """Equal axes with their diagonal."""
    ax.plot([least, most], [least, most], color=_GREY, linewidth=0.8, linestyle=":", zorder=0)
    limits = np.array([least, most]) + 0.02 * (most - least) * np.array([-1, 1])
    ax.set(xlim=limits, ylim=limits, aspect="equal")


def _titled_legend(ax: Axes, marks: list, title: str) -> None:
    box = legend(ax, marks, "beside", alignment="left")
    box.set_title(literal(title), FontProperties(size="small", weight="bold"))
