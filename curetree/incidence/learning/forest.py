"""One soft tree of a forest, grown on randomly reweighted rows with the latency held."""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

from _modelkit.numerics.compiled import Floats, floats
from curetree.incidence.learning.products import Product, find_products
from curetree.incidence.learning.target import Target
from curetree.incidence.tree.covariates import Coding, SplitVariable, prepare_covariates
from curetree.incidence.tree.criterion import set_charges
from curetree.incidence.tree.fitting import TreeRows, fit_nodes
from curetree.incidence.tree.growth import grow, prune
from curetree.incidence.tree.proposals import TreeSearch
from curetree.incidence.tree.search import LARGE_SAMPLE, ROUNDS_PER_LEAF
from curetree.incidence.tree.structure import Nodes, uncured_probability

STRICTNESS = 0.8  # the mean of many trees can afford splits that one tree could not
EVENNESS = 2.0  # the shape of a patient's random weight; 1 would be the Bayesian bootstrap


class Widening(NamedTuple):
    """The columns, followed by products of their standardised features."""

    coding: Coding
    products: list[Product]

    def __call__(self, z: Floats) -> Floats:
        features = self.coding.features(z)[1:].T
        return np.column_stack((z, *(product.at(features) for product in self.products)))


class ForestTree(NamedTuple):
    nodes: Nodes
    coding: Coding
    widening: Widening

    def features(self, z: Floats) -> Floats:
        return self.coding.features(self.widening(z))

    def uncured(self, z: Floats) -> Floats:
        return uncured_probability(self.nodes, self.features(z))


class Trees(NamedTuple):
    """The learner. After the first round of EM a tree keeps its structure."""

    variables: list[SplitVariable]
    coding: Coding
    max_leaves: int
    products: bool

    def fit(self, x: Floats, target: Target, seed: int, previous: ForestTree | None) -> ForestTree:
        weight = np.random.default_rng(seed).gamma(EVENNESS * target.weight) / EVENNESS
        if previous is not None:
            rows = TreeRows.whole(
                previous.features(x), target.event, target.failed, weight, target.missed
            )
            return previous._replace(nodes=fit_nodes(previous.nodes, rows).nodes)
        products = []
        if self.products:
            products = find_products(self.coding.features(x)[1:].T, target.uncured, target.weight)
        widening = Widening(self.coding, products)
        variables = self.variables + [SplitVariable("product")] * len(products)
        covariates = prepare_covariates(floats(widening(x)), variables, target.weight)
        strictness = STRICTNESS * max(weight.sum() / LARGE_SAMPLE, 1.0) ** 0.5
        charges = set_charges(covariates.coding, strictness)
        search = TreeSearch(covariates, weight, charges, self.max_leaves, True)
        rows = TreeRows.whole(
            covariates.features, target.event, target.failed, weight, target.missed
        )
        level = np.clip(logit(np.average(target.uncured, weights=weight)), -4.0, 4.0)
        tree = fit_nodes(Nodes.leaf(level, len(covariates.features)), rows)
        for _ in range(ROUNDS_PER_LEAF * self.max_leaves):
            if (larger := grow(tree, rows, search)) is None:
                break
            tree = larger
        return ForestTree(prune(tree, rows, search).nodes, covariates.coding, widening)
