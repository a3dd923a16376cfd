"""What a tree must gain in log-likelihood to pay for its parts."""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.compiled import Floats
from curetree.tree.covariates import Coding
from curetree.tree.structure import STEP, Nodes

PER_PARAMETER = 1.5
PER_LEVEL = 0.5  # for choosing a set of levels, beyond the first two
PER_CHOICE = 1.0
PER_TERM = 0.5


class Charges(NamedTuple):
    """A charge for each coefficient, and the log of the number of columns for each choice of one.

    The second part keeps the chance of a split on noise the same however many columns there are.
    """

    coefficient: Floats  # by feature, where its coefficient is fitted
    step: Floats  # by feature, where a step gate reads it
    split: Floats  # by column, for a new gate and its leaf

    def of(self, nodes: Nodes) -> float:
        steps = nodes.coef[nodes.kind == STEP] != 0.0
        return float(nodes.free.sum(axis=0) @ self.coefficient + steps.sum(axis=0) @ self.step)


def set_charges(coding: Coding, strictness: float) -> Charges:
    choice = PER_TERM + PER_CHOICE * math.log(max(len(coding.n_levels), 1))
    widths = np.diff(coding.first)
    rule = choice + PER_LEVEL * np.maximum(widths - 2, 0)
    term = PER_PARAMETER + choice + np.log(np.where(widths > 2, widths, 1))
    coefficient = np.append(PER_PARAMETER, np.repeat(term, widths))
    step = np.append(0.0, np.repeat(rule / widths, widths))
    split = PER_PARAMETER + np.where(coding.discrete, rule, PER_PARAMETER + term)
    return Charges(strictness * coefficient, strictness * step, strictness * split)
