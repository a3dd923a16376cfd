"""Additions to a tree that are worth refitting: new branches, and new terms in gates."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from _modelkit.compiled import Bools, Floats, Ints
from curetree.tree.covariates import N_BINS, Covariates
from curetree.tree.criterion import SMALL_TREE, Charges
from curetree.tree.fitting import BIAS_SD, LEAF_SD, SLOPE_SD, Rows, fit_nodes, score_and_information
from curetree.tree.lookahead import MIN_LEAF, best_stump, best_subtree
from curetree.tree.structure import LEAF, SOFT, STEP, Flow, Nodes
from curetree.tree.thresholds import fit_thresholds

START_SLOPE = 4.0
MIN_REACH = 0.02  # rows less likely than this to arrive at a leaf play no part in splitting it
DEEP_WEIGHT = 100.0  # of a leaf, to look three splits ahead
PAIR_COLUMNS, TRIPLE_COLUMNS = 64, 6  # the most columns searched two and three splits ahead
PROMISE = 0.3  # the share of its charge that a proposal must seem to gain to be refitted
TESTED_TERMS = 8
CORNER = 2.0  # a gate on two features must seem to gain this many times a plain split's charge
MIN_CORNER = 2.0  # patients beyond a proposed oblique gate, which the refit is free to move


class Proposal(NamedTuple):
    """A changed tree."""

    nodes: Nodes
    gain: float  # expected, in log-likelihood
    charge: float  # for what it adds; negative for a cut


class Shape(NamedTuple):
    """What a new branch may look like."""

    room: int  # for more leaves
    hard: bool
    oblique: bool


def propose_branches(
    nodes: Nodes, leaf: int, flow: Flow, rows: Rows, covariates: Covariates, charges: Charges,
    shape: Shape,
) -> Iterator[Proposal]:  # fmt: skip
    """Subtrees for a leaf, each fitted with the other nodes held."""
    near = (flow.reach[leaf] > MIN_REACH).nonzero()[0]
    share, weight = flow.reach[leaf][near], rows.weight[near]
    mass = weight * share
    total = mass.sum()
    if total < 2 * MIN_LEAF:
        return
    uncured = flow.value[0][near]
    local = Rows(
        rows.features.take(near, 1), rows.event[near], rows.failed[near], weight,
        uncured - share * flow.value[leaf, 0], share, rows.missed[near],
    )  # fmt: skip
    residual = uncured * (1.0 - uncured) * local.derivative(uncured)  # w − π
    residual -= mass @ residual / total
    squares = mass @ residual**2
    if squares < 0.5:  # less than one misjudged patient
        return
    logit = nodes.coef[leaf, 0]
    before = weight @ np.log(local.likelihood(uncured)) - 0.5 * (logit / LEAF_SD) ** 2
    bins, n_levels = covariates.bins.take(near, 1), covariates.coding.n_levels
    # On the scale of squared error this is half the charge: the refit has the last word.
    lenient = squares / total * charges.split
    start, numeric = min(max(logit, -1.5), 1.5), covariates.coding.numeric
    plans = _plans(bins, n_levels, mass, mass * residual, lenient)
    branches = [_build(plan, order, covariates, start, shape) for plan, order in plans]
    if shape.oblique and not shape.hard and nodes.n_leaves > SMALL_TREE + 1:
        branches += _corner(
            local.features, numeric, mass, mass * residual, start, CORNER * lenient.max()
        )
    for branch in branches:
        charge = charges.by_node(branch).sum() - charges.coefficient[0]
        floor = before + PROMISE * charge
        if shape.hard:
            fitted = fit_thresholds(branch, local, numeric)
        else:
            fitted = fit_nodes(branch, local, floor, tolerance=0.1, max_steps=10)
        if fitted.objective > floor:
            yield Proposal(nodes.graft(leaf, fitted.nodes), fitted.objective - before, charge)


def _plans(
    bins: Ints, n_levels: Ints, mass: Floats, residual: Floats, charge: Floats
) -> Iterator[tuple[Ints, Ints]]:
    """The best plan of each depth that beats the shallower ones, with the order of the bins."""
    shape = len(bins), max(N_BINS, n_levels.max())
    order, below, merit = np.empty(shape, np.int64), np.empty(shape), np.empty(len(bins))
    plan = np.full((7, 2), -1)
    best = best_stump(bins, n_levels, mass, residual, charge, order, below, merit, plan)
    if best > -0.5 * charge[plan[0, 0]]:
        yield plan, order
    for depth, count, needed in (2, PAIR_COLUMNS, 3 * MIN_LEAF), (3, TRIPLE_COLUMNS, DEEP_WEIGHT):
        if mass.sum() < needed:
            return
        columns = np.arange(len(bins))
        if len(bins) > count:
            columns = np.sort((-merit).round(8).argsort(kind="stable")[:count])
        plan = np.full((7, 2), -1)
        gain = best_subtree(bins, columns, mass, residual, charge, below, merit, plan, depth)
        if gain > max(best, 0.0) + 1e-6 and (plan[2 ** (depth - 1) - 1 :, 0] >= 0).any():
            best = gain
            yield plan, order


def _corner(
    features: Floats, numeric: Bools, mass: Floats, residual: Floats, logit: float, least: float
) -> Iterator[Nodes]:
    """A gate on the two features that lean most with the residuals, if it gains over `least`.

    It finds a corner of the leaf that no split on one feature sets apart.
    """
    if numeric.sum() < 2:
        return
    total, sums = mass.sum(), features @ mass
    score, spread = features @ residual, features**2 @ mass - sums**2 / total + 1.0
    pair = np.where(numeric, -(score**2) / spread, 1.0).round(9).argsort(kind="stable")[:2]
    slopes = score[pair] / spread[pair]
    slopes *= START_SLOPE / (np.hypot(*slopes) + 1e-300)
    position = slopes @ features[pair]
    order = position.argsort()
    position, below = position[order], mass[order].cumsum()[:-1]
    gaps = (np.diff(position) > 1e-9) & (np.minimum(below, total - below) > MIN_CORNER - 1e-9)
    gains = gaps * residual[order].cumsum()[:-1] ** 2 * total / (below * (total - below))
    if len(gains) == 0 or gains.max() <= least:
        return
    best = gains.round(9).argmax()
    coef, free = np.zeros((3, len(features))), np.zeros((3, len(features)), bool)
    coef[:, 0], coef[0, pair] = (-position[best : best + 2].mean(), logit, logit), slopes
    free[:, 0] = free[0, pair] = True
    yield Nodes(np.array([SOFT, LEAF, LEAF]), coef, free)


def _build(plan: Ints, order: Ints, covariates: Covariates, logit: float, shape: Shape) -> Nodes:
    """The nodes of a plan, cut short to the gates that have room, with every leaf at `logit`."""
    coding = covariates.coding
    steps = plan.tolist()
    gates = [k for k in range(7) if steps[k][0] >= 0][: shape.room]
    size = 2 * len(gates) + 1
    kind, coef = np.full(size, LEAF), np.zeros((size, len(coding.centre)))
    free = np.zeros(coef.shape, bool)
    waiting = [0]
    for node in range(size):
        k = waiting.pop()
        if k not in gates:
            coef[node, 0], free[node, 0] = logit, True
            continue
        waiting += [2 * k + 2, 2 * k + 1]
        column, cut = steps[k]
        feature, count = coding.first[column], coding.n_levels[column]
        if count:
            signs = np.where(np.arange(count) > cut, 1.0, -1.0)
            kind[node], coef[node, 0] = STEP, signs.sum()
            coef[node, feature + order[column, :count]] = signs
        elif coding.discrete[column]:
            kind[node], coef[node, feature] = STEP, 1.0
        elif shape.hard:
            kind[node], coef[node, feature] = STEP, 1.0
            coef[node, 0] = -covariates.cuts[column, cut]
        else:
            kind[node], free[node, 0], free[node, feature] = SOFT, True, True
            coef[node, feature] = START_SLOPE
            coef[node, 0] = -START_SLOPE * covariates.cuts[column, cut]
    return Nodes(kind, coef, free)


def propose_terms(nodes: Nodes, flow: Flow, rows: Rows, charges: Charges) -> Iterator[Proposal]:
    """Features that a score test, which allows for every coefficient, would add to soft gates."""
    gate, feature = _screen_terms(nodes, flow, rows, charges)
    if len(gate) == 0:
        return
    free = nodes.free.copy()
    free[gate, feature] = True
    score, information = score_and_information(Nodes(nodes.kind, nodes.coef, free), rows)
    old = nodes.free[free]
    cross = information[old][:, ~old]
    explained = np.linalg.solve(information[old][:, old], cross)
    efficient = score[~old] - score[old] @ explained
    gains = efficient**2 / (information.diagonal()[~old] - (cross * explained).sum(axis=0)) / 2
    for (node, j), gain in zip(np.argwhere(free & ~nodes.free), gains, strict=True):
        if gain > PROMISE * charges.coefficient[j]:
            yield Proposal(nodes.with_term(node, j, True), gain, charges.coefficient[j])


def _screen_terms(nodes: Nodes, flow: Flow, rows: Rows, charges: Charges) -> tuple[Ints, Ints]:
    """The gates and features with the best score tests that allow for the gate's bias only."""
    gates = (nodes.kind == SOFT).nonzero()[0]
    if len(gates) == 0:
        return gates, gates
    uncured, slope, features = flow.value[0], flow.slope[gates], rows.features
    fisher = slope**2 * (rows.weight * rows.information(uncured))
    score = (slope * (rows.weight * rows.derivative(uncured))) @ features.T
    first, second = fisher @ features.T, fisher @ (features**2).T
    variance = second - first**2 / (first[:, :1] + BIAS_SD**-2) + SLOPE_SD**-2
    promise = score**2 / variance / charges.coefficient
    promise[nodes.free[gates]] = 0.0
    best = (-promise).round(8).argsort(axis=None, kind="stable")[:TESTED_TERMS]
    gate, feature = np.divmod(best[promise.flat[best] > PROMISE], len(features))
    return gates[gate], feature
