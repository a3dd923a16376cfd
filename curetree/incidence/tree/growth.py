"""Steps of the search for a tree's structure, with the latency held."""

import math
from collections.abc import Iterator

import numpy as np

from curetree.incidence.tree.fitting import Fitted, TreeRows
from curetree.incidence.tree.proposals import (
    Proposal,
    Standing,
    TreeSearch,
    propose_branches,
    propose_terms,
)
from curetree.incidence.tree.pruning import propose_cuts
from curetree.incidence.tree.structure import LEAF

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
    for cut in propose_cuts(current.nodes, rows, search.charges, numeric, slack, count):
        floor = current.objective + slack * cut.charge
        fitted = search.refit(cut.nodes, rows, floor)
        if fitted.objective > floor:
            yield Proposal(fitted.nodes, fitted.objective - current.objective, cut.charge)


def prune(current: Fitted, rows: TreeRows, search: TreeSearch) -> Fitted:
    """The tree without the gates and terms that no longer pay."""
    while cut := next(cheap_cuts(current, rows, search), None):
        current = Fitted(cut.nodes, current.objective + cut.gain)
    return current
