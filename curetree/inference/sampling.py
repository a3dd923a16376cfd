"""A few of the patients, who stand for all in an average."""

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints


def spread_evenly(order: Ints, weight: Floats, most: int) -> tuple[Ints, Floats]:
    """All rows, or `most` patients at even steps through `order`; with the share of each."""
    if len(order) <= most:
        return order, weight[order] / weight.sum()
    reached = weight[order].cumsum()
    steps = (np.arange(most) + 0.5) / most * reached[-1]
    return order[reached.searchsorted(steps)], np.full(most, 1 / most)
