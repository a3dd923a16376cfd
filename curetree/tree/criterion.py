"""What a tree must gain in log-likelihood to pay for its parts."""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.compiled import Floats
from curetree.tree.covariates import Coding
from curetree.tree.structure import STEP, Nodes

PER_PARAMETER = 1.5
PER_CHOICE = 0.5  # of a column, on top of the log of the number of columns
PER_LEVEL = 0.5  # for choosing a set of levels, beyond the first two


class Charges(NamedTuple):
    """A charge for each coefficient, and another for each choice of a column.

    The second keeps the chance of a split on noise about the same however many columns there are.
    """

    coefficient: Floats  # by feature, where its coefficient is fitted
    step: Floats  # by feature, where a step gate reads it
    split: Floats  # by column, for a new gate and the leaf that it adds

    def times(self, factor: float) -> "Charges":
        return Charges(*[factor * charge for charge in self])

    def by_node(self, nodes: Nodes) -> Floats:
        steps = (nodes.kind == STEP) * ((nodes.coef != 0.0) @ self.step)
        return nodes.free @ self.coefficient + steps


def set_charges(coding: Coding, strictness: float) -> Charges:
    """The charges for these columns, all multiplied by `strictness`."""
    choice = PER_CHOICE + math.log(max(len(coding.n_levels), 1))
    widths = np.diff(coding.first)
    rule = choice + PER_LEVEL * np.maximum(widths - 2, 0)
    term = PER_PARAMETER + choice + np.log(np.where(widths > 2, widths, 1))
    coefficient = np.append(PER_PARAMETER, np.repeat(term, widths))
    # A threshold that is searched for fits noise about as well as a soft gate's two coefficients.
    gate = np.where(coding.discrete, rule, PER_PARAMETER + term)
    step = np.append(0.0, np.repeat(gate / widths, widths))
    split = PER_PARAMETER + gate
    return Charges(coefficient, step, split).times(strictness)
