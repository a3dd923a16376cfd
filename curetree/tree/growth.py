"""One round of the search for a tree's structure, with the latency held."""

import math
from typing import NamedTuple

import numpy as np

from curetree.tree.covariates import Covariates
from curetree.tree.criterion import Charges
from curetree.tree.fitting import Fit, Rows, fit_nodes
from curetree.tree.proposals import Proposal, propose_branches, propose_cuts, propose_terms
from curetree.tree.structure import LEAF, flow_through

REFITS = 3
CUTS = 2
TOLERANCE = 0.03


class Search(NamedTuple):
    covariates: Covariates
    charges: Charges
    max_leaves: int
    oblique: bool


def _merit(gain: float, charge: float) -> float:
    """Between the net gain, which favours large changes, and the gain for each unit charged."""
    return (gain - charge) / math.sqrt(charge)


def grow(current: Fit, rows: Rows, search: Search) -> Fit | None:
    """The tree after the best addition that pays for itself, if there is one."""
    nodes = current.nodes
    flow = flow_through(nodes, rows.features)
    proposals: list[Proposal] = []
    if room := search.max_leaves - nodes.n_leaves:
        for leaf in np.flatnonzero(nodes.kind == LEAF):
            proposals += propose_branches(
                nodes, leaf, flow, rows, search.covariates, search.charges, room
            )
    if search.oblique:
        proposals += propose_terms(nodes, flow, rows, search.charges)
    proposals = [p for p in proposals if p.gain > 0.3 * p.charge]
    proposals.sort(key=lambda p: -round(_merit(p.gain, p.charge), 6))
    best, best_merit = None, 0.0
    for proposal in proposals[:REFITS]:
        floor = current.objective + proposal.charge + best_merit * math.sqrt(proposal.charge)
        fit = fit_nodes(proposal.nodes, rows, TOLERANCE, floor=floor)
        if fit.objective > floor + 1e-6:
            best, best_merit = fit, _merit(fit.objective - current.objective, proposal.charge)
    return best


def prune(current: Fit, rows: Rows, search: Search) -> Fit:
    """The tree without the gates and terms that no longer pay."""
    while current.nodes.n_leaves > 1:
        flow = flow_through(current.nodes, rows.features)
        proposals = list(
            propose_cuts(
                current.nodes, flow, rows, search.charges, search.covariates.coding.numeric
            )
        )
        proposals.sort(key=lambda p: round(p.gain / p.charge, 6))
        for proposal in proposals[:CUTS]:
            floor = current.objective + proposal.charge
            fit = fit_nodes(proposal.nodes, rows, TOLERANCE, floor=floor)
            if fit.objective > floor:
                current = fit
                break
        else:
            break
    return current
