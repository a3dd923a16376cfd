"""Additions to a tree that are worth refitting: new branches, and new terms in gates."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints
from curetree.incidence.tree.corners import best_corner
from curetree.incidence.tree.covariates import Covariates
from curetree.incidence.tree.criterion import SMALL_TREE, Charges
from curetree.incidence.tree.fitting import (
    BIAS_SD,
    LEAF_SD,
    SLOPE_SD,
    Fitted,
    TreeRows,
    fit_nodes,
    score_and_information,
)
from curetree.incidence.tree.lookahead import MIN_LEAF, best_plans
from curetree.incidence.tree.structure import LEAF, SOFT, STEP, Flow, Nodes, flow_through
from curetree.incidence.tree.thresholds import fit_thresholds

START_SLOPE = 4.0
MIN_REACH = 0.02  # rows less likely than this to arrive at a leaf play no part in splitting it
PROMISE = 0.3  # the share of its charge that a proposal must seem to gain to be refitted
TESTED_TERMS = 8
CORNER = 2.0  # a gate on two features must seem to gain this many times a plain split's charge


class Proposal(NamedTuple):
    """A changed tree."""

    nodes: Nodes
    gain: float  # expected, in log-likelihood
    charge: float  # for what it adds; negative for a cut


class TreeSearch(NamedTuple):
    """What stays fixed while a tree grows."""

    covariates: Covariates
    weight: Floats  # by row; rows of weight 0 sit out
    charges: Charges
    max_leaves: int
    oblique: bool
    hard: bool = False

    def refit(self, nodes: Nodes, rows: TreeRows, floor: float = -math.inf) -> Fitted:
        if self.hard:
            return fit_thresholds(nodes, rows, self.covariates.coding.numeric)
        return fit_nodes(nodes, rows, floor)


class Standing(NamedTuple):
    """How the present tree fits each row."""

    flow: Flow
    derivative: Floats  # of the row's log-likelihood in π
    information: Floats  # Fisher's, about π
    residual: Floats  # the derivative in the log-odds
    loglik: Floats  # times the row's weight

    @classmethod
    def of(cls, nodes: Nodes, rows: TreeRows) -> "Standing":
        flow = flow_through(nodes, rows.features)
        uncured = flow.value[0]
        likelihood, derivative, information = rows.terms(uncured)
        residual = uncured * (1.0 - uncured) * derivative
        return cls(flow, derivative, information, residual, rows.weight * np.log(likelihood))


def propose_branches(
    nodes: Nodes, leaf: int, standing: Standing, rows: TreeRows, search: TreeSearch
) -> Iterator[Proposal]:
    """Subtrees for a leaf, each fitted with the other nodes held."""
    flow, covariates, charges = standing.flow, search.covariates, search.charges
    near = (flow.reach[leaf] > MIN_REACH).nonzero()[0]
    share, weight, centred = flow.reach[leaf][near], rows.weight[near], standing.residual[near]
    mass = weight * share
    if (total := mass.sum()) < 2 * MIN_LEAF:
        return
    centred -= mass.dot(centred) / total
    residual = mass * centred
    if (squares := residual.dot(centred)) < 0.5:  # less than one misjudged patient
        return
    bins, features = covariates.bins.take(near, 1), rows.features.take(near, 1)
    logit = float(nodes.coef[leaf, 0])
    # On the scale of squared error this is half the charge: the refit has the last word.
    lenient = squares / total * charges.split
    start, numeric = min(max(logit, -1.5), 1.5), covariates.coding.numeric
    plans = best_plans(bins, covariates.coding.n_levels, mass, total, residual, lenient)
    room = search.max_leaves - nodes.n_leaves
    branches = [_build(plan, order, search, start, room) for _, plan, order in plans]
    if search.oblique and not search.hard and nodes.n_leaves > SMALL_TREE + 1:
        corner = best_corner(features, numeric, mass, residual, CORNER * max(lenient.tolist()))
        branches += [_build_corner(*corner, start)] if corner else []
    if not branches:
        return
    local = TreeRows(
        features, rows.event[near], rows.failed[near], weight,
        flow.value[0][near] - share * flow.value[leaf, 0], share, rows.missed[near],
    )  # fmt: skip
    before = standing.loglik[near].sum() - 0.5 * (logit / LEAF_SD) ** 2
    for branch in branches:
        charge = charges.by_node(branch).sum() - charges.coefficient[0]
        floor = before + PROMISE * charge
        if search.hard:
            fitted = fit_thresholds(branch, local, numeric)
        else:
            fitted = fit_nodes(branch, local, floor, tolerance=0.1, max_steps=10)
        if fitted.objective > floor:
            yield Proposal(nodes.graft(leaf, fitted.nodes), fitted.objective - before, charge)


def _build_corner(used: list[int], gate: Floats, logit: float) -> Nodes:
    coef, free = np.zeros((3, len(gate))), np.zeros((3, len(gate)), bool)
    coef[0], coef[1:, 0] = START_SLOPE * gate, logit
    free[:, 0] = free[0, used] = True
    return Nodes(np.array([SOFT, LEAF, LEAF]), coef, free)


def _build(plan: Ints, order: Ints, search: TreeSearch, logit: float, room: int) -> Nodes:
    """The nodes of a plan, cut short to the gates that have room, with every leaf at `logit`."""
    coding, cuts = search.covariates.coding, search.covariates.cuts
    steps = plan.tolist()
    gates = [k for k in range(7) if steps[k][0] >= 0][:room]
    size = 2 * len(gates) + 1
    kind, coef = np.array([LEAF] * size), np.zeros((size, len(coding.centre)))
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
        elif search.hard:
            kind[node], coef[node, feature] = STEP, 1.0
            coef[node, 0] = -cuts[column, cut]
        else:
            kind[node], free[node, 0], free[node, feature] = SOFT, True, True
            coef[node, feature] = START_SLOPE
            coef[node, 0] = -START_SLOPE * cuts[column, cut]
    return Nodes(kind, coef, free)


def propose_terms(
    nodes: Nodes, standing: Standing, rows: TreeRows, charges: Charges
) -> Iterator[Proposal]:
    """Features that a score test, which allows for every coefficient, would add to soft gates."""
    gate, feature = _screen_terms(nodes, standing, rows, charges)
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
    for (node, j), gain in zip(np.argwhere(free & ~nodes.free).tolist(), gains, strict=True):
        if gain > PROMISE * charges.coefficient[j]:
            yield Proposal(nodes.with_term(node, j, True), gain, charges.coefficient[j])


def _screen_terms(
    nodes: Nodes, standing: Standing, rows: TreeRows, charges: Charges
) -> tuple[Ints, Ints]:
    """The gates and features with the best score tests that allow for the gate's bias only."""
    gates = (nodes.kind == SOFT).nonzero()[0]
    if len(gates) == 0:
        return gates, gates
    slope, features = standing.flow.slope[gates], rows.features
    fisher = slope**2 * (rows.weight * standing.information)
    score = (slope * (rows.weight * standing.derivative)) @ features.T
    first, second = fisher @ features.T, fisher @ (features**2).T
    variance = second - first**2 / (first[:, :1] + BIAS_SD**-2) + SLOPE_SD**-2
    promise = score**2 / variance / charges.coefficient
    promise[nodes.free[gates]] = 0.0
    best = (-promise).round(8).argsort(axis=None, kind="stable")[:TESTED_TERMS]
    gate, feature = np.divmod(best[promise.flat[best] > PROMISE], len(features))
    return gates[gate], feature
