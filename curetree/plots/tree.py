"""Draw a tree sideways, one leaf to a row, so that long rules and many leaves stay legible."""

import math
import textwrap
from collections.abc import Sequence
from itertools import chain
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from _modelkit.plotting import COLOURS, finished
from curetree.incidence.tree.rules import Branch, Tree

# Lengths are in points, at full size.
_FONT, _LINE, _PAD = 9.0, 11.0, 5.0
_SMALLEST_FONT = 6.0
_BAR, _HEADER, _FOOTER = 90.0, 24.0, 30.0
_INK, _FAINT, _FILL = "#222222", "#b0b0b0", COLOURS[0]
_WITHIN = "Within the leaf"


class _Layout:
    """Where everything goes, in points at full size."""

    def __init__(self, branches: Sequence[Branch], tree: Tree) -> None:
        self.branches, self.parents = branches, _parents(branches)
        pairs = zip(tree.leaves, tree.evidence, strict=False)
        self.limits = {leaf.node: evidence.limits(0.05) for leaf, evidence in pairs}
        self.labels = [_label(branch) for branch in branches]
        self.within = [_within(branch) for branch in branches]
        row = _LINE * max(map(len, self.labels + self.within)) + 2 * _PAD
        self.x, self.y = _positions(branches, self.labels, self.parents, row)
        self.sizes_end = max(self.x) + 3 * _PAD + _width(["Patients"])
        self.bars = self.sizes_end + 3 * _PAD
        self.aside, depth = (
            self.bars + _BAR + (22 if self.limits else 8) * _PAD,
            _LINE * max(map(len, self.within)) / 2,
        )
        asides = _width([_WITHIN, *chain(*self.within)]) * 1.04 + 2 * _PAD if depth else 0.0
        self.bottom = max(self.y) + max(2 * _PAD, depth)
        self.heading = -max(_HEADER - _LINE + 2, depth + _LINE)
        self.top = min(self.heading - _LINE, -row)
        self.width, self.height = self.aside + asides, self.bottom + _FOOTER - self.top

    def scale(self, ax: Axes) -> float:
        """How far text and lines must shrink to fit `ax`."""
        box = ax.get_window_extent()
        return min(1.0, 72 / ax.figure.dpi * min(box.width / self.width, box.height / self.height))


def _legible(tree: Tree, ax: Axes) -> _Layout:
    """As much of the tree as can be read on `ax`: leaves' details go first, then deep splits."""
    layout = _Layout(tree.branches, tree)
    for depth in range(max(branch.depth for branch in tree.branches), 0, -1):
        if layout.scale(ax) * _FONT >= _SMALLEST_FONT:
            break
        kept = (branch._replace(within=()) for branch in tree.branches if branch.depth <= depth)
        layout = _Layout([b._replace(limit=b.cure) if b.depth == depth else b for b in kept], tree)
    return layout


def draw_tree(tree: Tree, ax: Axes | None = None) -> Figure:
    """Each branch with its condition, and each leaf with its size and average cure rate."""
    layout = _Layout(tree.branches, tree) if ax is None else _legible(tree, ax)
    if ax is None:
        ax = plt.figure(figsize=(layout.width / 72, layout.height / 72)).add_axes((0, 0, 1, 1))
    ax.set(xlim=(-_PAD, layout.width - _PAD), ylim=(layout.bottom + _FOOTER, layout.top))
    ax.set_axis_off()
    pen = _Pen(ax, layout.scale(ax))
    _draw_branches(pen, layout)
    _draw_headings(pen, layout)
    if (shown := sum(branch.is_leaf for branch in layout.branches)) < tree.n_leaves:
        pen.text(0.0, layout.bottom + 2 * _LINE, f"{tree.n_leaves} leaves, shown as {shown}")
    return finished(ax)


def _draw_branches(pen: "_Pen", layout: _Layout) -> None:
    branches, x, y = layout.branches, layout.x, layout.y
    for k, (branch, parent) in enumerate(zip(branches, layout.parents, strict=True)):
        left, above = (x[parent], y[parent]) if k else (0.0, y[k])
        pen.line([left, left, x[k]], [above, y[k], y[k]])
        pen.text(left + _PAD, y[k] - 2.0, "\n".join(layout.labels[k]), va="bottom")
        if branch.is_leaf:
            pen.line([x[k], max(x) + 2 * _PAD], [y[k], y[k]], color=_FAINT, linestyle=":")
            pen.text(layout.sizes_end, y[k], f"{branch.size:,.0f}", ha="right")
            _draw_rate(pen, layout.bars, y[k], branch.cure, layout.limits.get(branch.node))
            if branch.within:
                pen.text(layout.aside, y[k], "\n".join(layout.within[k]), va="center")
        elif branches[k + 1].blend > 0:
            pen.line([x[k]], [y[k]], marker="o", markersize=4 * pen.scale, mfc="white", zorder=3)


def _draw_headings(pen: "_Pen", layout: _Layout) -> None:
    """With the bars' axis, and the key."""
    bars, heading, bottom = layout.bars, layout.heading, layout.bottom
    pen.text(layout.sizes_end, heading, "Patients", ha="right")
    pen.text(bars, heading, "Average cure rate" + " (95% interval)" * bool(layout.limits))
    if any(layout.within):
        pen.text(layout.aside, heading, _WITHIN)
    pen.line([bars, bars + _BAR], [bottom, bottom])
    for tick in 0.0, 0.5, 1.0:
        pen.line([bars + _BAR * tick] * 2, [bottom, bottom + 3.0])
        pen.text(bars + _BAR * tick, bottom + _PAD, f"{tick:g}", ha="center", va="top")
    if any(branch.blend > 0 for branch in layout.branches):
        pen.line([_PAD], [bottom + _LINE], marker="o", markersize=4 * pen.scale, mfc="white")
        pen.text(2.5 * _PAD, bottom + _LINE, "gradual split")


class _Pen:
    """Draws in the layout's points, shrinking text and lines to fit the axes."""

    def __init__(self, ax: Axes, scale: float) -> None:
        self.ax, self.scale = ax, scale

    def line(self, x: Sequence[float], y: Sequence[float], **style: Any) -> None:
        self.ax.plot(x, y, linewidth=0.8 * self.scale, color=style.pop("color", _INK), **style)

    def text(self, x: float, y: float, text: str, **style: Any) -> None:
        style |= {"parse_math": False, "usetex": False}  # a user's `$` or `_` stays text
        style.setdefault("va", "center_baseline")
        self.ax.text(x, y, text, fontsize=_FONT * self.scale, color=_INK, **style)


def _draw_rate(
    pen: _Pen, left: float, y: float, rate: float, limits: Sequence[float] | None
) -> None:
    pen.ax.barh(y, _BAR, 9.0, left, color="#ececec")
    pen.ax.barh(y, _BAR * rate, 9.0, left, color=_FILL)
    text = f"{rate:.2f}"
    if limits is not None and not math.isnan(sum(limits)):
        pen.line([left + _BAR * limit for limit in limits], [y, y], marker="|", ms=4 * pen.scale)
        text += " ({:.2f} to {:.2f})".format(*limits)
    pen.text(left + _BAR + _PAD, y, text)


def _label(branch: Branch) -> list[str]:
    text = branch.condition
    # No-break spaces keep each sign with its number.
    for plain, typeset in (" <= ", " ≤~"), (" > ", " >~"), (" * ", "~×~"), (" + ", " +~"):
        text = text.replace(plain, typeset.replace("~", "\N{NO-BREAK SPACE}"))
    return textwrap.wrap(text, max(40, len(text) // 3 + 5), break_on_hyphens=False)


def _within(branch: Branch) -> list[str]:
    return [line for trend in branch.within for line in textwrap.wrap(trend, 64)]


def _width(lines: Sequence[str]) -> float:
    font = FontProperties(size=_FONT)
    return max(text_to_path.get_text_width_height_descent(s, font, False)[0] for s in lines)


def _parents(branches: Sequence[Branch]) -> list[int]:
    latest: dict[int, int] = {-1: -1}  # the last branch seen at each depth
    parents = []
    for k, branch in enumerate(branches):
        parents.append(latest[branch.depth - 1])
        latest[branch.depth] = k
    return parents


def _positions(
    branches: Sequence[Branch], labels: list[list[str]], parents: list[int], row: float
) -> tuple[list[float], list[float]]:
    """Where each branch ends. Siblings are as long as the longer of their labels."""
    children = {p: [k for k, parent in enumerate(parents) if parent == p] for p in parents}
    x: list[float] = []
    for parent in parents:
        length = max(_width(labels[k]) for k in children[parent]) * 1.04 + 2 * _PAD
        x.append((x[parent] if parent >= 0 else 0.0) + length)
    leaves = [k for k, branch in enumerate(branches) if branch.is_leaf]
    y = [0.0] * len(branches)
    for k in reversed(range(len(branches))):
        y[k] = row * leaves.index(k) if k in leaves else sum(y[c] for c in children[k]) / 2
    return x, y
