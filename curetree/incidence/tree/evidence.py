"""Limits for a leaf's cure rate, which allow for the search that found the leaf.

A split is made only if its z statistic passes a threshold, so one that barely passes is probably
exaggerated. Its limit is that of a truncated normal (Lee et al., 2016), and each leaf takes the
share of the widening that its correlation with the split calls for.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from _modelkit.numerics.compiled import Floats


class Evidence(NamedTuple):
    """What the data say of one leaf."""

    # A column for each account of the data: how far they are from supporting it, in standard
    # normal units; its cure rate; and the number of known outcomes that the leaf is then worth.
    accounts: Floats
    # A row for each split above the leaf: its z, positive if the leaf's side has more cured; the
    # threshold that it passed; and its squared correlation with the leaf's rate.
    splits: Floats
    kaplan_meier: float
    disagrees: bool

    def limits(self, alpha: float) -> tuple[float, float]:
        """Wilson's, which stay sound where all or none are cured."""
        critical = -special.ndtri(alpha / 2)
        squares = np.full(2, critical**2)
        for z, threshold, share in self.splits:
            margin = _margin(max(abs(z), threshold), threshold, alpha)
            squares[int(z < 0)] += share * max(margin**2 - critical**2, 0.0)
        distance, rate, size = self.accounts[:, ~(self.accounts[0] > critical)]
        room = (squares[:, None] - distance**2) / size
        half = np.sqrt(room * (rate * (1 - rate) + room / 4))
        lower, upper = (rate + room / 2 + half * [[-1], [1]]) / (1 + room)
        return float(lower.min().clip(0, 1)), float(upper.max().clip(0, 1))


def _margin(z: float, threshold: float, alpha: float) -> float:
    """From `z` down to the lower limit of its mean, given that its size passed the `threshold`."""

    def excess(mean: float) -> float:
        passed = np.logaddexp(
            special.log_ndtr(mean - threshold), special.log_ndtr(-mean - threshold)
        )
        return float(special.log_ndtr(mean - z) - passed - math.log(alpha / 2))

    return z - optimize.brentq(excess, -50.0, z + 1.0, xtol=1e-6)
