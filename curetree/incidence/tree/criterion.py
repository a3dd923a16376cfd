"""What a tree must gain in log-likelihood to pay for its parts."""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats
from curetree.incidence.tree.covariates import Coding
from curetree.incidence.tree.structure import STEP, Nodes

PER_PARAMETER = 1.5
PER_CHOICE = 0.5  # of a column, on top of the log of the number of columns
PER_LEVEL = 0.5  # for choosing a set of levels, beyond the first two
PER_THRESHOLD = 1.0  # of a hard split, which fits noise a little better than a soft gate can
SMALL_TREE, LARGE_TREE = 3, 7  # leaves, between which the discount sets in
LEAST_SHARE = 0.3  # of the charges, whatever the discount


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


def discount(n_leaves: int, uncured: Floats, weight: Floats) -> float:
    """The share of the charges that a tree must still pay, given what it has found.

    Full charges guard against noise. But a tree that needed many leaves, and with them tells cure
    almost for certain, has a rugged surface and little noise to guard against: the patients whom it
    still misjudges more likely mark a region that it has missed.
    """
    mean = weight @ uncured / weight.sum()
    explained = weight @ (uncured - mean) ** 2 / (weight.sum() * mean * (1.0 - mean) + 1e-12)
    size = min(max(n_leaves - SMALL_TREE, 0) / (LARGE_TREE - SMALL_TREE), 1.0)
    return max(1.0 - size * float(explained) ** 2, LEAST_SHARE)


def set_charges(coding: Coding, strictness: float) -> Charges:
    """The charges for these columns, all multiplied by `strictness`."""
    choice = PER_CHOICE + math.log(max(len(coding.n_levels), 1))
    widths = np.diff(coding.first)
    rule = choice + PER_LEVEL * np.maximum(widths - 2, 0)
    term = PER_PARAMETER + choice + np.log(np.where(widths > 2, widths, 1))
    coefficient = np.append(PER_PARAMETER, np.repeat(term, widths))
    gate = np.where(coding.discrete, rule, PER_PARAMETER + term)
    step = np.append(0.0, np.repeat((gate + PER_THRESHOLD * ~coding.discrete) / widths, widths))
    split = PER_PARAMETER + gate
    return Charges(coefficient, step, split).times(strictness)
