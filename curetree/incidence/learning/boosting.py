"""Gradient boosting that grows its trees in EM's first round, and afterwards refits their leaves.

New trees in every round would be nearly all of the cost, and would add noise and no accuracy.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from _modelkit.numerics.compiled import Floats, Ints
from curetree.incidence.learned import Predictor, bounded_logit
from curetree.incidence.learning.classifiers import Classified, Classifier
from curetree.incidence.learning.target import Target


class Boosted(NamedTuple):
    """The trees of scikit-learn's fitted `estimator`, with other values in their leaves."""

    estimator: Any
    level: float
    values: Floats  # trees by nodes

    def uncured(self, z: Floats) -> Floats:
        if not len(z):
            return np.empty(0)
        steps = np.take_along_axis(self.values, _leaves(self.estimator, z), axis=1)
        return expit(self.level + steps.sum(axis=0))


class Booster(NamedTuple):
    """The learner."""

    estimator: Any

    def fit(self, x: Floats, target: Target, seed: int, previous: Any) -> Predictor:
        if not isinstance(previous, Boosted):
            previous = Classifier(self.estimator).fit(x, target, seed, None)
            if not isinstance(previous, Classified):
                return previous
        return Boosted(previous.estimator, *_fit_leaves(previous.estimator, x, target))


def _leaves(estimator: Any, x: Floats) -> Ints:
    return estimator.apply(x)[:, :, 0].T.astype(np.int64)


def _fit_leaves(estimator: Any, x: Floats, target: Target) -> tuple[float, Floats]:
    """One shrunken Newton step in each leaf of each tree in turn, as when they were grown."""
    leaves, weight = _leaves(estimator, x), target.weight * target.multiple
    level = bounded_logit(np.average(target.uncured, weights=weight, keepdims=True)).item()
    size = 2 * estimator.max_leaf_nodes
    values, log_odds = np.empty((len(leaves), size)), np.full(len(x), level)
    for value, leaf in zip(values, leaves, strict=True):
        fitted = expit(log_odds)
        score = np.bincount(leaf, weight * (target.uncured - fitted), size)
        information = np.bincount(leaf, weight * fitted * (1 - fitted), size)
        value[:] = estimator.learning_rate * score / np.maximum(information, 1e-12)
        log_odds += value[leaf]
    return level, values
