"""Changes to a tree that are worth refitting: new branches, new terms in gates, and cuts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from _modelkit.compiled import Bools, Floats, Ints
from curetree.tree.covariates import Covariates
from curetree.tree.criterion import Charges
from curetree.tree.fitting import Rows, fit_nodes, score_and_information
from curetree.tree.lookahead import MIN_LEAF, best_stump, best_subtree
from curetree.tree.structure import LEAF, SOFT, STEP, Flow, Nodes, subtree_ends

START_SLOPE = 4.0
MIN_REACH = 0.02  # rows less likely than this to arrive at a leaf play no part in splitting it
DEEP_WEIGHT = 100.0  # of a leaf, to look three splits ahead
PAIR_COLUMNS, TRIPLE_COLUMNS = 64, 6  # the most columns searched two and three splits ahead
KAPPA = 1.0
SLACK = 3.0
MODE = 0


class Proposal(NamedTuple):
    nodes: Nodes
    gain: float  # expected, in log-likelihood
    charge: float  # for what it adds


def propose_branches(
    nodes: Nodes, leaf: int, flow: Flow, rows: Rows, covariates: Covariates, charges: Charges,
    room: int,
) -> Iterator[Proposal]:  # fmt: skip
    """Subtrees for a leaf, adding `room` leaves at most, each fitted with the other nodes held."""
    near = np.flatnonzero(flow.reach[leaf] > MIN_REACH)
    share, uncured, value = flow.reach[leaf, near], flow.value[0, near], flow.value[leaf, 0]
    event, failed, weight = rows.event[near], rows.failed[near], rows.weight[near]
    if weight @ share < 2 * MIN_LEAF:
        return
    local = Rows(rows.features.take(near, 1), event, failed, weight, uncured - share * value, share)
    likelihood = local.likelihood(uncured)
    if MODE == 0:
        in_leaf = local.likelihood(np.full(len(near), value))
        mass = weight * share * in_leaf / likelihood
        target = value * (event + 1.0 - failed) / in_leaf
    else:
        mass = weight * share
        target = uncured * (event + 1.0 - failed) / likelihood - uncured
    target -= mass @ target / mass.sum()
    variance = mass @ target**2 / mass.sum()
    if variance * mass.sum() < 0.5:
        return
    before = weight @ np.log(likelihood) - nodes.coef[leaf, 0] ** 2 / 50
    logit = min(max(nodes.coef[leaf, 0], -1.5), 1.5)
    bins = covariates.bins.take(near, 1)
    charge = KAPPA * variance * charges.split
    for plan, order in _plans(bins, covariates.coding.n_levels, mass, mass * target, charge):
        branch = _build(plan, order, covariates, logit, room)
        cost = charges.of(branch) - charges.coefficient[0]
        fit = fit_nodes(branch, local, 0.1, 10, before + 0.3 * cost)
        yield Proposal(nodes.graft(leaf, fit.nodes), fit.objective - before, cost)


def _plans(
    bins: Ints, n_levels: Ints, mass: Floats, residual: Floats, charge: Floats
) -> Iterator[tuple[Ints, Ints]]:
    """The best plan of each depth that beats the shallower ones, with the order of the bins."""
    shape = len(bins), max(64, n_levels.max())
    order, below, merit = np.empty(shape, np.int64), np.empty(shape), np.empty(len(bins))
    plan = np.full((7, 2), -1)
    best = best_stump(bins, n_levels, mass, residual, charge, order, below, merit, plan)
    if best > -np.inf and best > -0.5 * charge[plan[0, 0]]:
        yield plan, order
    for depth, count, needed in (2, PAIR_COLUMNS, 3 * MIN_LEAF), (3, TRIPLE_COLUMNS, DEEP_WEIGHT):
        if mass.sum() < needed:
            return
        columns = np.sort(np.argsort(-merit.round(8), kind="stable")[:count])
        plan = np.full((7, 2), -1)
        gain = best_subtree(bins, columns, mass, residual, charge, below, merit, plan, depth)
        if gain > max(best, 0.0) + 1e-6 and (plan[2 ** (depth - 1) - 1 :, 0] >= 0).any():
            best = gain
            yield plan, order


def _build(plan: Ints, order: Ints, covariates: Covariates, logit: float, room: int) -> Nodes:
    """The nodes of a plan, cut short to its first `room` gates, with every leaf at `logit`."""
    coding = covariates.coding
    steps = plan.tolist()
    gates = [k for k in range(7) if steps[k][0] >= 0][:room]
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
        else:
            kind[node], free[node, 0], free[node, feature] = SOFT, True, True
            coef[node, feature] = START_SLOPE
            coef[node, 0] = -START_SLOPE * covariates.cuts[column, cut]
    return Nodes(kind, coef, free)


def propose_terms(nodes: Nodes, flow: Flow, rows: Rows, charges: Charges) -> Iterator[Proposal]:
    """For the soft gates, the features that a score test most favours adding."""
    gates = np.flatnonzero(nodes.kind == SOFT)
    if len(gates) == 0:
        return
    uncured = np.clip(flow.value[0], 1e-12, 1 - 1e-12)
    slope, features = flow.slope[gates], rows.features
    fisher = slope**2 * (rows.weight * rows.failed / (uncured * (1.0 - uncured * rows.failed)))
    score = (slope * (rows.weight * rows.derivative(uncured))) @ features.T
    first, second = fisher @ features.T, fisher @ (features**2).T
    # This screen allows for the gate's bias only. The test below allows for every coefficient.
    screen = score**2 / (second - first**2 / (first[:, :1] + 1e-3) + 0.01) / charges.coefficient
    screen[nodes.free[gates]] = 0.0
    best = np.argsort(-screen.round(8), axis=None, kind="stable")[:8]
    gate, feature = np.divmod(best[screen.flat[best] > 0.3], len(features))
    if len(gate) == 0:
        return
    free = nodes.free.copy()
    free[gates[gate], feature] = True
    score, information = score_and_information(Nodes(nodes.kind, nodes.coef, free), rows)
    new = ~nodes.free[free]
    cross = information[~new][:, new]
    explained = np.linalg.solve(information[~new][:, ~new], cross)
    efficient = score[new] - score[~new] @ explained
    gains = efficient**2 / (information.diagonal()[new] - (cross * explained).sum(axis=0)) / 2
    for (node, j), gain in zip(np.argwhere(free & ~nodes.free), gains, strict=True):
        if gain > 0.4 * charges.coefficient[j]:
            yield Proposal(nodes.with_term(node, j, True), gain, charges.coefficient[j])


def propose_cuts(
    nodes: Nodes, flow: Flow, rows: Rows, charges: Charges, numeric: Bools
) -> Iterator[Proposal]:
    """Gates replaced by one of their two subtrees, and terms taken out of oblique gates."""
    uncured = flow.value[0]
    ends = subtree_ends(nodes.kind)
    gates = np.flatnonzero(nodes.kind != LEAF)
    parent, kept = np.tile(gates, 2), np.append(gates + 1, ends[gates + 1])
    dropped = np.roll(kept, len(gates))
    without = uncured + flow.reach[parent] * (flow.value[kept] - flow.value[parent])
    ratio = rows.likelihood(without) / rows.likelihood(uncured)
    gains = np.log(np.maximum(ratio, 1e-12)) @ rows.weight
    own = nodes.free @ charges.coefficient
    own += (nodes.kind == STEP) * ((nodes.coef != 0.0) @ charges.step)
    upto = np.append(0.0, np.cumsum(own))
    savings = own[parent] + upto[ends[dropped]] - upto[dropped]
    for k in np.flatnonzero(-gains < SLACK * savings):
        yield Proposal(nodes.graft(parent[k], nodes.subtree(kept[k])), gains[k], -savings[k])
    oblique = nodes.free.sum(axis=1) > 2
    if oblique.any():
        variance = np.linalg.inv(score_and_information(nodes, rows)[1]).diagonal()
        losses = nodes.params**2 / variance / 2
        for (node, j), loss in zip(np.argwhere(nodes.free), losses, strict=True):
            # A soft gate keeps a numeric feature.
            if (
                j > 0
                and loss < charges.coefficient[j]
                and numeric[nodes.free[node]].sum() > numeric[j]
            ):
                gain = -SLACK * loss
                yield Proposal(nodes.with_term(node, j, False), gain, -charges.coefficient[j])
