"""What all plots share. Import it on first use: matplotlib is slow to load."""

import functools
from collections.abc import Iterable
from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", "-.", ":")  # so that curves can be told apart in black and white
_PLACES: dict[str, dict[str, Any]] = {
    "beside": {"loc": "upper left", "bbox_to_anchor": (1, 1)},
    "above": {"loc": "lower center", "bbox_to_anchor": (0.5, 1)},
    "below": {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16)},
}


def axes(ax: Axes | None, size: tuple[float, float] = (6.4, 4.2)) -> Axes:
    """The caller's axes, or new ones of `size` inches with no top and right frame."""
    if ax is None:
        _, ax = pyplot.subplots(figsize=size, layout="constrained")
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def finished(ax: Axes) -> Figure:
    """The figure of `ax`, for a plot to return.

    A notebook shows a cell's last value, and then every figure that is still open. So showing this
    one as a value closes it, as the end of the cell would.
    """
    figure = ax.figure.figure
    figure._repr_mimebundle_ = functools.partial(_close_inline, figure)  # type: ignore[attr-defined]
    return figure


def _close_inline(figure: Figure, **formats: Any) -> None:
    if "inline" in pyplot.get_backend():
        pyplot.close(figure)


def legend(ax: Axes, marks: Iterable[Any], loc: str = "best", **options: Any) -> Legend:
    """The marks' labels as they are: matplotlib would hide one that starts with an underscore.

    `loc` is one of matplotlib's, or "beside", "above" or "below" the axes.
    """
    marks = list(marks)
    if loc in ("beside", "below") and ax.figure.figure.get_layout_engine() is None:
        # A caller's plain figure makes no room there, and would cut the legend off.
        loc, options = "best", {**options, "ncols": 1}
    style = {"frameon": False, "fontsize": "small", **_PLACES.get(loc, {"loc": loc}), **options}
    box = ax.legend(marks, [" "] * len(marks), **style)
    for text, mark in zip(box.get_texts(), marks, strict=True):
        text.set_text(literal(mark.get_label()))
    return box


def literal(text: Any) -> str:
    """A user's name as a label: matplotlib would read `$...$` as mathematics."""
    return str(text).replace("$", r"\$")
