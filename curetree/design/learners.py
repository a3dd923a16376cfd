"""The learned kinds of incidence: which learners each one blends, and its settings."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from _modelkit.arguments import check_count
from _modelkit.design.collinearity import independent_columns
from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp
from curetree import limits
from curetree.design.columns import Columns
from curetree.design.method import IncidenceMethod
from curetree.incidence.learned import alternate
from curetree.incidence.learning.boosting import Booster
from curetree.incidence.learning.classifiers import (
    Classifier,
    Indicators,
    Network,
    check_classifier,
)
from curetree.incidence.learning.crossfit import FOLDS, CrossFit
from curetree.incidence.learning.forest import Trees
from curetree.incidence.learning.splines import Basis, Splines
from curetree.incidence.learning.target import Member
from curetree.incidence.regression import start_regression
from curetree.incidence.tree.covariates import Coding, SplitVariable, prepare_covariates
from curetree.incidence.tree.search import TreeSettings, fit_tree
from curetree.likelihood.em import Estimate, maximize
from curetree.likelihood.parts import CureFit, Latency

_DECISIVE = 10.0  # in log-likelihood, after a charge of 1 for each parameter
_MOST_FEATURES = 50
_NOISY_WINDOW = 3  # rounds of EM averaged for a classifier, whose fit jumps as the weights move


class LearnedMethod(IncidenceMethod):
    """A cross-fitted blend of one or more learners."""

    repeats = 1  # of the split into folds
    window = 1

    def __init__(self, columns: Columns) -> None:
        if not columns.names:
            raise ValueError(
                f"The incidence ({self.title}) needs covariates. For a single cure rate, write 1."
            )
        self.columns = columns
        self.variables = columns.variables

    @abstractmethod
    def members(self, coding: Coding, z: Floats, weight: Floats) -> list[Member]:
        """The learners, with inputs suited to these rows."""

    def fit(
        self, rows: FollowUp, z: Floats, latency: Latency, resampled: bool, seed: int = 0
    ) -> Estimate:
        if rows.weight.sum() < 2 * FOLDS:
            raise ValueError(
                f"The incidence ({self.title}) is cross-fitted, and needs at least {2 * FOLDS} "
                "patients. With so few, use logit()."
            )
        covariates = prepare_covariates(z, self.variables, rows.weight)
        tree = fit_tree(rows, z, self.variables, latency, TreeSettings(), resampled).fit
        start = _choose_start(linear_fit(rows, z, self.variables, latency), tree)
        members = self.members(covariates.coding, z, rows.weight)
        learn = CrossFit(members, rows, z, start, self.repeats, resampled, seed)
        return alternate(rows, start, learn, window=self.window)


class SplineMethod(LearnedMethod):
    """Additive penalized splines."""

    title = "additive splines"
    repeats = 2

    def members(self, coding: Coding, z: Floats, weight: Floats) -> list[Member]:
        basis = Basis.learn(coding, z, weight)
        return [Member(basis, Splines(basis.blocks(), interactions=False))]


class ForestMethod(LearnedMethod):
    """Bagged soft trees."""

    title = "forest of soft trees"
    settings: ClassVar[tuple[str, ...]] = ("n_trees", "max_leaves")

    def __init__(self, columns: Columns, n_trees: int = 20, max_leaves: int = 24) -> None:
        super().__init__(columns)
        check_count("n_trees", n_trees, 1)
        check_count("max_leaves", max_leaves, 1)
        limits.refuse_over(limits.FOREST_TREES, n_trees, "trees", "Lower n_trees.")
        self.repeats, self.max_leaves = math.ceil(n_trees / FOLDS), max_leaves

    def members(self, coding: Coding, z: Floats, weight: Floats) -> list[Member]:
        return [Member(np.asarray, Trees(self.variables, coding, self.max_leaves, products=False))]


class BoostMethod(LearnedMethod):
    title = "gradient boosting"
    settings: ClassVar[tuple[str, ...]] = ("n_trees", "max_leaves", "learning_rate")

    def __init__(
        self, columns: Columns, n_trees: int = 60, max_leaves: int = 6, learning_rate: float = 0.1
    ) -> None:
        super().__init__(columns)
        check_count("n_trees", n_trees, 1)
        check_count("max_leaves", max_leaves, 2)
        limits.refuse_over(limits.BOOSTED_TREES, n_trees, "trees", "Lower n_trees.")
        _check_positive("learning_rate", learning_rate)
        self.options = {
            "n_estimators": n_trees,
            "max_leaf_nodes": max_leaves,
            "learning_rate": learning_rate,
        }

    def members(self, coding: Coding, z: Floats, weight: Floats) -> list[Member]:
        from sklearn.ensemble import GradientBoostingClassifier

        least = min(10 / weight.sum(), 0.25)  # ten patients in a leaf
        booster = GradientBoostingClassifier(
            max_depth=None, min_weight_fraction_leaf=least, **self.options
        )
        return [Member(Indicators(coding, standardised=True), Booster(booster))]


class NetworkMethod(LearnedMethod):
    title = "neural network"
    settings: ClassVar[tuple[str, ...]] = ("layers", "alpha")
    window = _NOISY_WINDOW

    def __init__(
        self, columns: Columns, layers: Sequence[int] | int = (12, 24), alpha: float = 1.0
    ) -> None:
        super().__init__(columns)
        self.layers, self.alpha = tuple(np.ravel(layers).tolist()), alpha
        for size in self.layers:
            check_count("Each of layers", size, 1)
        limits.refuse_over(limits.HIDDEN_UNITS, sum(self.layers), "units", "Use smaller layers.")
        _check_positive("alpha", alpha)

    def members(self, coding: Coding, z: Floats, weight: Floats) -> list[Member]:
        from sklearn.neural_network import MLPClassifier

        network = MLPClassifier(self.layers, "tanh", solver="lbfgs", alpha=self.alpha, max_iter=150)
        return [Member(Indicators(coding, standardised=True), Network(network))]


class StackMethod(LearnedMethod):
    """Splines with interactions, and forests with and without products of covariates."""

    title = "stack of splines and forests"
    repeats = 3

    def members(self, coding: Coding, z: Floats, weight: Floats) -> list[Member]:
        basis, leaves = Basis.learn(coding, z, weight), TreeSettings().max_leaves
        return [
            Member(basis, Splines(basis.blocks(), interactions=True), share=0.6),
            Member(np.asarray, Trees(self.variables, coding, leaves, products=False), share=0.15),
            Member(np.asarray, Trees(self.variables, coding, leaves, products=True), share=0.25),
        ]


class ClassifierMethod(LearnedMethod):
    """The caller's scikit-learn classifier."""

    title = "scikit-learn classifier"
    settings: ClassVar[tuple[str, ...]] = ("estimator",)
    window = _NOISY_WINDOW

    def __init__(self, columns: Columns, estimator: Any = None) -> None:
        from sklearn.base import clone

        check_classifier(estimator)
        super().__init__(columns)
        self.estimator = clone(estimator)

    def members(self, coding: Coding, z: Floats, weight: Floats) -> list[Member]:
        return [Member(Indicators(coding, standardised=False), Classifier(self.estimator))]


def linear_fit(
    rows: FollowUp, z: Floats, variables: Sequence[SplitVariable], latency: Latency
) -> CureFit:
    """A rough logistic fit to a flexible incidence's features, or to those most like the events."""
    features = prepare_covariates(z, variables, rows.weight).features
    events = rows.weight * (rows.event - np.average(rows.event, weights=rows.weight))
    pull = np.append(np.inf, np.abs(features[1:] @ events).round(6))
    features = features[np.sort(np.argsort(-pull, kind="stable")[: 1 + _MOST_FEATURES])].T
    start = start_regression(rows, features[:, independent_columns(features)], latency)
    return maximize(rows, start, max_iterations=30, tolerance=0.01).fit


def _choose_start(linear: CureFit, tree: CureFit) -> CureFit:
    """The logistic fit, unless the tree is decisively better.

    Where hazards are low the data barely tell cure from a late event. A tree can settle on the
    wrong side there, with a slightly higher likelihood, and EM would stay on that side.
    """
    tree_merit, linear_merit = (
        fit.posterior.loglik - len(fit.incidence.params) for fit in (tree, linear)
    )
    return linear if linear_merit > tree_merit - _DECISIVE else tree


def _check_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}.")
