"""What the plots of cure models share."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from _modelkit.numerics.compiled import Floats
from _modelkit.plotting import literal
from _modelkit.survival.followup import FollowUp

DASHES = ("-", "--", "-.", ":")  # so that curves can be told apart in black and white
MOST_CURVES = 12
_GRID = 200


def legend(ax: Axes, handles: Iterable[Artist], below: bool = False, **options: Any) -> None:
    """Show every label as it is: matplotlib would hide one that starts with an underscore."""
    handles = list(handles)
    if below:  # wide bands leave no clear corner
        short = max(len(str(handle.get_label())) for handle in handles) <= 40
        options |= {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16), "ncols": 1 + short}
    box = ax.legend(handles, [" "] * len(handles), frameon=False, fontsize="small", **options)
    box.get_title().set_fontsize("small")
    for text, handle in zip(box.get_texts(), handles, strict=True):
        text.set_text(literal(handle.get_label()))


def time_grid(rows: FollowUp) -> Floats:
    """Times over all of follow-up, dense where the rows end."""
    steep = np.quantile(rows.time, np.linspace(0, 1, _GRID), method="nearest")
    return np.union1d(np.linspace(0, rows.time[-1], _GRID), steep)
