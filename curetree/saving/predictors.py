"""Trees and learned incidences as records of plain numbers, and back.

Only the caller's own classifier goes through skops. Boosted trees are kept as their nodes, which
mean the same under any later scikit-learn.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from _modelkit.numerics.compiled import Floats, Ints
from _modelkit.saving.checks import check_children, numbers, positions, require
from _modelkit.saving.learners import Learner, without_rows
from _modelkit.saving.values import Record
from curetree.incidence.learned import Average, Predictor
from curetree.incidence.learning.boosting import Boosted
from curetree.incidence.learning.classifiers import Classified, Constant, Indicators, Layers
from curetree.incidence.learning.crossfit import Blend
from curetree.incidence.learning.forest import ForestTree, Widening
from curetree.incidence.learning.products import Product
from curetree.incidence.learning.splines import Basis, Curves, Surface, cubic_splines
from curetree.incidence.tree.covariates import Coding
from curetree.incidence.tree.imputation import Cart
from curetree.incidence.tree.structure import LEAF, SOFT, STEP, Nodes

_NODE_KINDS = {"leaf": LEAF, "soft": SOFT, "step": STEP}


class Splits(NamedTuple):
    """One boosted tree. A leaf has −1 on its left."""

    left: Ints
    right: Ints
    feature: Ints
    threshold: Floats
    value: Floats

    def at(self, x: np.ndarray) -> Floats:
        node, moving = np.zeros(len(x), dtype=np.int64), np.arange(len(x))
        while len(moving := moving[self.left[node[moving]] >= 0]):
            here = node[moving]
            is_left = x[moving, self.feature[here]] <= self.threshold[here]
            node[moving] = np.where(is_left, self.left[here], self.right[here])
        return self.value[node]


class TreeSum(NamedTuple):
    """Boosted trees, which compare in single precision as scikit-learn does."""

    level: float
    trees: list[Splits]

    def uncured(self, z: Floats) -> Floats:
        x = z.astype(np.float32)
        return expit(self.level + sum(tree.at(x) for tree in self.trees))


class Describer(NamedTuple):
    """Turns predictors into records."""

    keeps_rows: bool
    z: Floats | None  # the fitted rows, if they are at hand

    def __call__(self, predictor: Any) -> Record:
        match predictor:
            case Average(members):
                return {"kind": "mean", "members": [self(member) for member in members]}
            case Blend(inputs, members, weights, shift):
                parts = list(map(self._member, inputs, members))
                return {"kind": "blend", "members": parts, "weights": weights, "shift": shift}
            case Constant(level):
                return {"kind": "constant", "uncured": level}
            case Cart(nodes, coding):
                return {"kind": "tree", **tree_record(nodes, coding), "products": None}
            case ForestTree(nodes, coding, widening):
                factors = [{"of": [*p.columns], "centres": [*p.centres]} for p in widening.products]
                products = {"coding": _coding_record(widening.coding), "factors": factors}
                return {"kind": "tree", **tree_record(nodes, coding), "products": products}
            case Surface(terms, _, coef):
                return {"kind": "surface", "terms": list(map(list, terms)), "coef": coef}
            case Boosted(estimator, level, values):
                return self(TreeSum(level, list(map(_splits, estimator.estimators_[:, 0], values))))
            case TreeSum(level, trees):
                return {"kind": "boosted", "level": level, "trees": [t._asdict() for t in trees]}
            case Layers(weights, biases):
                return {"kind": "network", "weights": weights, "biases": biases}
            case Classified(estimator):
                kept = estimator if self.keeps_rows else without_rows(estimator, self.z)
                return {"kind": "classifier", "estimator": Learner(kept)}
        raise NotImplementedError(f"The format has no record for a {type(predictor).__name__}.")

    def _member(self, inputs: Callable[[Floats], Floats], member: Predictor) -> Record:
        own = self._replace(z=None if self.z is None or self.keeps_rows else inputs(self.z))
        return {"inputs": _inputs_record(inputs), "predictor": own(member)}


def read_predictor(record: Record) -> Predictor:
    match record["kind"]:
        case "mean":
            return Average(tuple(map(read_predictor, record["members"])))
        case "blend":
            inputs = tuple(_read_inputs(member["inputs"]) for member in record["members"])
            members = tuple(read_predictor(member["predictor"]) for member in record["members"])
            return Blend(inputs, members, record["weights"], record["shift"])
        case "constant":
            return Constant(record["uncured"])
        case "tree" if record["products"] is None:
            return Cart(*read_tree(record))
        case "tree":
            coding, factors = record["products"]["coding"], record["products"]["factors"]
            products = [Product(tuple(one["of"]), tuple(one["centres"])) for one in factors]
            return ForestTree(*read_tree(record), Widening(_read_coding(coding), products))
        case "surface":
            terms = list(map(tuple, record["terms"]))
            return Surface(terms, np.full(len(terms), np.nan), record["coef"])
        case "boosted":
            return TreeSum(record["level"], list(map(_read_splits, record["trees"])))
        case "network":
            return Layers(record["weights"], record["biases"])
        case "classifier":
            return Classified(record["estimator"].estimator)
    raise KeyError(record["kind"])


def tree_record(nodes: Nodes, coding: Coding) -> Record:
    names = {kind: name for name, kind in _NODE_KINDS.items()}
    return {
        "nodes": [names[kind] for kind in nodes.kind],
        "coef": nodes.coef,
        "free": nodes.free,
        "coding": _coding_record(coding),
    }


def read_tree(record: Record) -> tuple[Nodes, Coding]:
    coding = _read_coding(record["coding"])
    kind = np.array([_NODE_KINDS[name] for name in record["nodes"]], dtype=np.int64)
    # In preorder, the last node is the first to leave no branch open.
    still_open = 1 + np.cumsum(np.where(kind == LEAF, -1, 1))
    require(len(kind) and still_open[-1] == 0 and (still_open[:-1] > 0).all(), "a tree")
    shape = len(kind), len(coding.centre)
    free = numbers(record["free"], *shape) > 0
    return Nodes(kind, numbers(record["coef"], *shape), free), coding


def _coding_record(coding: Coding) -> Record:
    """The other fields follow from these."""
    return {name: getattr(coding, name) for name in ("n_levels", "discrete", "centre", "scale")}


def _read_coding(record: Record) -> Coding:
    centre = numbers(record["centre"], None)
    n_levels = positions(record["n_levels"], len(centre), None)
    first = np.cumsum(np.append(1, np.maximum(n_levels, 1)))
    require(first[-1] == len(centre), "the number of features")
    discrete = numbers(record["discrete"], len(n_levels)) > 0
    numeric = np.append(False, np.repeat(~discrete, np.diff(first)))
    return Coding(n_levels, discrete, first, centre, numbers(record["scale"], len(centre)), numeric)


def _inputs_record(inputs: Callable[[Floats], Floats]) -> Record:
    if isinstance(inputs, Indicators):
        kind = "standardised" if inputs.standardised else "indicators"
        return {"kind": kind, "coding": _coding_record(inputs.coding)}
    if isinstance(inputs, Basis):
        curves = [
            {"feature": one.feature, "knots": one.splines.knots[:, 0], "mixing": one.mixing}
            for one in inputs.curves
        ]
        return {"kind": "splines", "coding": _coding_record(inputs.coding), "curves": curves}
    assert inputs is np.asarray
    return {"kind": "columns"}


def _read_inputs(record: Record) -> Callable[[Floats], Floats]:
    if record["kind"] == "columns":
        return np.asarray
    coding = _read_coding(record["coding"])
    if record["kind"] != "splines":
        return Indicators(coding, {"standardised": True, "indicators": False}[record["kind"]])
    curves = [
        Curves(one["feature"], cubic_splines(numbers(one["knots"], None)), one["mixing"])
        for one in record["curves"]
    ]
    return Basis(coding, tuple(curves))


def _splits(regressor: Any, values: Floats) -> Splits:
    tree = regressor.tree_
    arrays = tree.children_left, tree.children_right, tree.feature, tree.threshold
    return Splits(*arrays, values[: tree.node_count])


def _read_splits(record: Record) -> Splits:
    tree, most = Splits(**record), np.iinfo(np.int64).max  # NumPy checks the features.
    check_children(tree.left, tree.right, tree.feature, most)
    return tree
