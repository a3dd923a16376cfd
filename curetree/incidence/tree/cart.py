"""One CART on known labels: grown by scikit-learn, pruned by cross-validation, Platt-scaled.

A tree is grown once for each fold, and then pruned at every complexity in one pass.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from _modelkit.numerics.compiled import Bools, Floats, Ints, floats, ints, kernel
from _modelkit.numerics.folds import by_group
from curetree.incidence.tree.covariates import Coding
from curetree.incidence.tree.structure import LEAF, STEP, Nodes

MIN_SPLITS = (25, 20, 11)  # a leaf holds a third as many
# The cost of a leaf in mean Gini impurity, largest first so that a tie goes to the smaller tree.
# Tuning at 0.001, 0.005 or 0.01 and then pruning further is a search from 0.001 upwards.
COMPLEXITIES = np.array([500, 100, 50, 30, 20, 15, 10, 7, 5, 3, 2, 1]) / 1000
TUNING_FOLDS, PLATT_FOLDS = 10, 3


class Labelled(NamedTuple):
    """Patients with a cure status. Copies of one row share a `group`, and so a fold."""

    values: Floats  # patients by columns: standardised, or the level's position
    uncured: Floats
    group: Ints

    def take(self, chosen: Bools) -> "Labelled":
        return Labelled(self.values[chosen], self.uncured[chosen], self.group[chosen])

    def folds(self, count: int, rng: np.random.Generator) -> list[Bools]:
        fold = by_group(self.group, count, rng)
        return [held for k in range(count) if (held := fold == k).any()]


class Tuning(NamedTuple):
    min_split: int
    complexity: int  # its position in COMPLEXITIES


class _Unpruned(NamedTuple):
    """An unpruned tree, which splits a categorical column on the `ranks` of its levels."""

    tree: Any
    ranks: dict[int, Ints]
    share: Floats  # of the uncured, by node
    stand_in: Ints  # by complexity and node: the leaf that holds the node after pruning

    def outputs(self, values: Floats) -> Floats:
        """The share of the uncured in each row's leaf, for every complexity."""
        return self.share[self.stand_in][:, self.tree.apply(_ranked(values, self.ranks))]


class Grower(NamedTuple):
    """What stays fixed from one tree to the next."""

    coding: Coding
    max_leaves: int | None
    rng: np.random.Generator

    def tune(self, data: Labelled) -> Tuning:
        """The settings that misclassify fewest held-out patients."""
        errors = np.zeros((len(COMPLEXITIES), len(MIN_SPLITS)))
        for held in data.folds(TUNING_FOLDS, self.rng):
            train, test = data.take(~held), data.take(held)
            for k, min_split in enumerate(MIN_SPLITS):
                called = self._grow(train, min_split).outputs(test.values) > 0.5
                errors[:, k] += (called != test.uncured).sum(axis=1)
        complexity, k = divmod(int(errors.argmin()), len(MIN_SPLITS))
        return Tuning(MIN_SPLITS[k], complexity)

    def fit(self, data: Labelled, tuning: Tuning) -> Nodes:
        """The pruned tree, with its leaves calibrated on held-out outputs."""
        outputs = np.empty(len(data.uncured))
        for held in data.folds(PLATT_FOLDS, self.rng):
            grown = self._grow(data.take(~held), tuning.min_split)
            outputs[held] = grown.outputs(data.values[held])[tuning.complexity]
        intercept, slope = platt_scaling(outputs, data.uncured)
        if slope == 0.0:  # the splits tell nothing about held-out patients
            return Nodes.leaf(intercept, len(self.coding.centre))
        grown = self._grow(data, tuning.min_split)
        return self._as_nodes(grown, tuning.complexity, intercept + slope * grown.share)

    def _grow(self, data: Labelled, min_split: int) -> _Unpruned:
        from sklearn import config_context
        from sklearn.tree import DecisionTreeRegressor

        ranks = {}
        for j in self.coding.n_levels.nonzero()[0].tolist():
            level, count = ints(data.values[:, j]), self.coding.n_levels[j]
            excess = np.bincount(level, data.uncured - data.uncured.mean(), count)
            means = excess / np.maximum(np.bincount(level, minlength=count), 1)
            ranks[j] = means.argsort(kind="stable").argsort()
        # On labels of 0 and 1 the Gini impurity is twice the variance, so this is the Gini tree,
        # without the classifier's slow checks of its labels.
        state = np.random.RandomState(self.rng.bit_generator)
        model = DecisionTreeRegressor(
            min_samples_split=min_split, min_samples_leaf=round(min_split / 3),
            max_leaf_nodes=self.max_leaves, random_state=state,
        )  # fmt: skip
        with config_context(skip_parameter_validation=True):
            tree = model.fit(_ranked(data.values, ranks), data.uncured, check_input=False).tree_
        risk = floats(2 * tree.impurity * tree.n_node_samples / len(data.uncured))
        stand_in = stand_ins(
            ints(tree.children_left), ints(tree.children_right), risk, COMPLEXITIES
        )
        return _Unpruned(tree, ranks, tree.value[:, 0, 0], stand_in)

    def _as_nodes(self, grown: _Unpruned, complexity: int, log_odds: Floats) -> Nodes:
        tree, stand_in = grown.tree, grown.stand_in[complexity]
        kinds, coefs, waiting = [], [], [0]
        while waiting:
            node = waiting.pop()
            left, j, cut = tree.children_left[node], tree.feature[node], tree.threshold[node]
            is_leaf = left < 0 or stand_in[left] != left
            coef = np.zeros(len(self.coding.centre))
            if is_leaf:
                coef[0] = log_odds[node]
            elif j in grown.ranks:
                signs = np.where(grown.ranks[j] > cut, 1.0, -1.0)
                coef[0], coef[self.coding.first[j] : self.coding.first[j + 1]] = signs.sum(), signs
            else:
                # A value at the cut goes with the lower ones, despite single-precision rounding.
                coef[0], coef[self.coding.first[j]] = -cut - 1e-6, 1.0
            waiting += [] if is_leaf else [tree.children_right[node], left]
            kinds.append(LEAF if is_leaf else STEP)
            coefs.append(coef)
        return Nodes(np.array(kinds), np.array(coefs), np.zeros(np.shape(coefs), bool))


def _ranked(values: Floats, ranks: dict[int, Ints]) -> np.ndarray:
    ranked = values.astype(np.float32)
    for j, rank in ranks.items():
        ranked[:, j] = rank[ints(values[:, j])]
    return ranked


@kernel
def stand_ins(left: Ints, right: Ints, risk: Floats, complexities: Floats) -> Ints:
    """Cost-complexity pruning. A node that survives stands for itself; children follow parents."""
    stand_in = np.empty((len(complexities), len(risk)), np.int64)
    cost = np.empty(len(risk))
    for k, complexity in enumerate(complexities):
        for node in range(len(risk) - 1, -1, -1):
            cost[node] = risk[node] + complexity
            if left[node] >= 0:
                cost[node] = min(cost[node], cost[left[node]] + cost[right[node]])
        stand_in[k, 0] = 0
        for node in range(len(risk)):
            if left[node] >= 0:
                holder = stand_in[k, node]
                splits = holder == node and cost[node] < risk[node] + complexity - 1e-12
                stand_in[k, left[node]] = left[node] if splits else holder
                stand_in[k, right[node]] = right[node] if splits else holder
    return stand_in


def platt_scaling(outputs: Floats, labels: Floats) -> tuple[float, float]:
    """The intercept and slope (not below 0) of a logistic fit to Platt's smoothed labels."""
    ones = labels.sum()
    target = np.where(labels > 0, (ones + 1) / (ones + 2), 1 / (len(labels) - ones + 2))
    design = np.column_stack((np.ones(len(outputs)), outputs - outputs.mean()))

    def loss(params: Floats) -> tuple[float, Floats]:
        eta = design @ params
        return np.logaddexp(0.0, eta).sum() - target @ eta, (expit(eta) - target) @ design

    bounds = [(None, None), (0.0, None)]
    level, slope = minimize(loss, np.array([0.0, 4.0]), jac=True, bounds=bounds).x
    return level - slope * outputs.mean(), slope
