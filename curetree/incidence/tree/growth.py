"""The steps of the search for a tree's structure, with the latency held: additions and cuts."""

import math
from collections.abc import Iterator

import numpy as np

from _modelkit.numerics.compiled import Bools, Floats, Ints
from curetree.incidence.tree.criterion import Charges
from curetree.incidence.tree.fitting import Fitted, TreeRows, score_and_information
from curetree.incidence.tree.proposals import (
    Proposal,
    Standing,
    TreeSearch,
    propose_branches,
    propose_terms,
)
from curetree.incidence.tree.structure import LEAF, Nodes, flow_through, subtree_ends
from curetree.likelihood.row import held_gain

_RECOVERY = 3.0  # a refit may shrink the loss from cutting out a gate by about this factor
ADDITIONS, CUTS = 3, 2  # the proposals refitted in a round


def _merit(gain: float, charge: float) -> float:
    """Between the net gain, which favours large changes, and the gain for each unit charged."""
    return (gain - charge) / math.sqrt(charge)


def grow(current: Fitted, rows: TreeRows, search: TreeSearch) -> Fitted | None:
    """The tree after the best addition that pays for itself, if there is one."""
    nodes = current.nodes
    standing = Standing.of(nodes, rows)
    proposals: list[Proposal] = []
    if nodes.n_leaves < search.max_leaves:
        for leaf in np.flatnonzero(nodes.kind == LEAF).tolist():
            proposals += propose_branches(nodes, leaf, standing, rows, search)
    if search.oblique:
        proposals += propose_terms(nodes, standing, rows, search.charges)
    # Rounded, so that the order of the rows never decides between equal proposals.
    proposals.sort(key=lambda proposal: -round(_merit(proposal.gain, proposal.charge), 6))
    best, best_merit = None, 0.0
    for proposal in proposals[:ADDITIONS]:
        floor = current.objective + proposal.charge + best_merit * math.sqrt(proposal.charge)
        fitted = search.refit(proposal.nodes, rows, floor)
        if fitted.objective > floor + 1e-6:
            best = fitted
            best_merit = _merit(fitted.objective - current.objective, proposal.charge)
    return best


def cheap_cuts(
    current: Fitted, rows: TreeRows, search: TreeSearch, slack: float = 1.0, count: int = CUTS
) -> Iterator[Proposal]:
    """Cuts, refitted, that lose less than `slack` times the charge that they save."""
    if current.nodes.n_leaves == 1:
        return
    numeric = search.covariates.coding.numeric
    for cut in _propose_cuts(current.nodes, rows, search.charges, numeric, slack, count):
        floor = current.objective + slack * cut.charge
        fitted = search.refit(cut.nodes, rows, floor)
        if fitted.objective > floor:
            yield Proposal(fitted.nodes, fitted.objective - current.objective, cut.charge)


def prune(current: Fitted, rows: TreeRows, search: TreeSearch) -> Fitted:
    """The tree without the gates and terms that no longer pay."""
    while cut := next(cheap_cuts(current, rows, search), None):
        current = Fitted(cut.nodes, current.objective + cut.gain)
    return current


def _propose_cuts(
    nodes: Nodes, rows: TreeRows, charges: Charges, numeric: Bools, slack: float, count: int
) -> list[Proposal]:
    """The `count` cuts that seem to lose least for what they save, and under `slack` times it.

    A cut replaces a gate by one of its two subtrees, or takes a term out of an oblique gate.
    """
    gate, kept, gate_loss, gate_saving = _gate_cuts(nodes, rows, charges)
    node, feature, term_loss = _term_cuts(nodes, rows, numeric)
    loss = np.concatenate((gate_loss / _RECOVERY, term_loss))
    saving = np.concatenate((gate_saving, charges.coefficient[feature]))
    cuts = []
    for k in (loss / saving).round(6).argsort(kind="stable")[:count]:
        if loss[k] >= slack * saving[k]:
            break
        if k < len(gate):
            smaller = nodes.graft(gate[k], nodes.subtree(kept[k]))
        else:
            smaller = nodes.with_term(node[k - len(gate)], feature[k - len(gate)], False)
        cuts.append(Proposal(smaller, -loss[k], -saving[k]))
    return cuts


def _gate_cuts(nodes: Nodes, rows: TreeRows, charges: Charges) -> tuple[Ints, Ints, Floats, Floats]:
    """Each gate twice, with the child that replaces it, the loss before a refit, and the saving."""
    flow, ends = flow_through(nodes, rows.features), subtree_ends(nodes.kind)
    gates = (nodes.kind != LEAF).nonzero()[0]
    no, yes = gates + 1, ends[gates + 1]
    gate, kept, dropped = (np.concatenate(pair) for pair in ((gates, gates), (no, yes), (yes, no)))
    change, uncured = flow.value[kept] - flow.value[gate], flow.value[0]
    change *= flow.reach[gate]
    loss = -held_gain(uncured, change, rows.terms(uncured)[1], rows.missed) @ rows.weight
    own = charges.by_node(nodes)
    upto = own.cumsum()
    return gate, kept, loss, own[gate] + upto[ends[dropped] - 1] - upto[dropped - 1]


def _term_cuts(nodes: Nodes, rows: TreeRows, numeric: Bools) -> tuple[Ints, Ints, Floats]:
    """The terms whose gate would keep a numeric feature without them, with Wald's loss."""
    node, feature = nodes.free.nonzero()
    spare = (feature > 0) & ((nodes.free & numeric).sum(axis=1)[node] > numeric[feature])
    if not spare.any():
        return node[spare], feature[spare], np.empty(0)
    variance = np.linalg.inv(score_and_information(nodes, rows)[1]).diagonal()
    return node[spare], feature[spare], (nodes.params**2 / variance / 2)[spare]
