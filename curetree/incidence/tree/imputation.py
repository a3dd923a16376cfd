"""The algorithm of Aselisewine and Pal (2023): stochastic EM, with CARTs on imputed cure labels."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats, ints
from _modelkit.survival.followup import FollowUp
from curetree.incidence.learned import Average, Learned, Predictor, alternate
from curetree.incidence.tree.cart import Grower, Labelled
from curetree.incidence.tree.covariates import Coding, SplitVariable, prepare_covariates
from curetree.incidence.tree.incidence import SoftTree
from curetree.incidence.tree.structure import Nodes, uncured_probability
from curetree.likelihood.em import Estimate, evaluate
from curetree.likelihood.parts import Latency
from curetree.likelihood.row import EStep

IMPUTATIONS = 5  # in each round
WINDOW = 5  # the rounds that are averaged


class Cart(NamedTuple):
    """One calibrated tree."""

    nodes: Nodes
    coding: Coding

    def uncured(self, z: Floats) -> Floats:
        return uncured_probability(self.nodes, self.coding.features(z))


def fit_cart(
    rows: FollowUp, z: Floats, variables: Sequence[SplitVariable], latency: Latency,
    max_leaves: int | None, seed: int,
) -> Estimate:  # fmt: skip
    """Start with every censored patient cured, and alternate trees with the latency.

    Each round is tuned on the first of its imputations.
    """
    covariates = prepare_covariates(z, variables, rows.weight)
    coding, rng = covariates.coding, np.random.default_rng(seed)
    values = np.where(coding.n_levels > 0, z, covariates.features[coding.first[:-1]].T)
    order = np.lexsort((*z.T, rows.event, rows.time))  # so that tied rows draw alike in any order
    grower, counts = Grower(coding, max_leaves, rng), ints(rows.weight[order])

    def impute(posterior: EStep) -> Labelled:
        uncured = rng.binomial(counts, posterior.uncured[order])
        cured = counts - uncured
        uncured += rng.poisson((posterior.with_unseen(rows.weight)[0] - rows.weight)[order])
        group, label = np.divmod(np.arange(2 * len(z)).repeat(np.c_[cured, uncured].ravel()), 2)
        return Labelled(values[order[group]], label.astype(float), group)

    def learn(posterior: EStep) -> Learned:
        imputed = [impute(posterior) for _ in range(IMPUTATIONS)]
        tuning = grower.tune(imputed[0])
        mean = Average(tuple(Cart(grower.fit(data, tuning), coding) for data in imputed))
        return Learned.of(mean, mean.uncured(z))

    even = Cart(Nodes.leaf(0.0, len(coding.centre)), coding)
    start = evaluate(rows, Learned.of(even, even.uncured(z)), latency.update(rows, rows.event))
    start = start._replace(posterior=start.posterior._replace(uncured=rows.event))
    return alternate(rows, start, learn, window=WINDOW)


def typical_tree(incidence: Learned, rows: FollowUp, z: Floats) -> SoftTree:
    """Of the trees that are averaged, the one nearest to their average."""
    mean = incidence.predictor.uncured(z)
    cart = min(_carts(incidence.predictor), key=lambda c: rows.weight @ (c.uncured(z) - mean) ** 2)
    return SoftTree.of(cart.nodes, cart.coding, cart.coding.features(z))


def _carts(predictor: Predictor) -> Iterator[Cart]:
    if isinstance(predictor, Average):
        for member in predictor.members:
            yield from _carts(member)
    else:
        assert isinstance(predictor, Cart)
        yield predictor
