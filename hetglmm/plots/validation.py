"""The plot of a leave-one-study-out validation."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from _modelkit.plotting import COLOURS, axes, finished, literal


def held_out_errors(errors: pd.DataFrame, studies: list, ax: Axes | None) -> Figure:
    """A box for each study and method. `errors` is indexed by study, with a column a method."""
    n_methods = errors.shape[1]
    ax = axes(ax, (min(max(6.4, 1.5 + 0.3 * len(studies) * n_methods), 16.0), 4.2))
    width, places = 0.8 / n_methods, np.arange(len(studies))
    for j, (method, colour) in enumerate(zip(errors, COLOURS, strict=False)):
        drawn = ax.boxplot(
            [errors.loc[errors.index == study, method] for study in studies],
            positions=places + width * (j - (n_methods - 1) / 2),
            widths=0.8 * width,
            patch_artist=True,
            manage_ticks=False,
            boxprops={"facecolor": colour, "linewidth": 0.6},
            medianprops={"color": "black"},
            whiskerprops={"linewidth": 0.6},
            flierprops={"marker": ".", "markersize": 2, "markeredgecolor": colour},
        )
        drawn["boxes"][0].set_label(method)
    ax.set_xticks(places, list(map(literal, studies)), rotation=90 * (len(studies) > 8))
    ax.set(xlabel="Held-out study", ylabel="Absolute error of the probability", ylim=(-0.02, 1.02))
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1.0), ncols=n_methods, frameon=False)
    return finished(ax)
