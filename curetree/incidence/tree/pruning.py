"""Parts of a tree that may no longer pay their charge."""

import numpy as np

from _modelkit.numerics.compiled import Bools, Floats, Ints
from curetree.incidence.tree.criterion import Charges
from curetree.incidence.tree.fitting import TreeRows, score_and_information
from curetree.incidence.tree.proposals import Proposal
from curetree.incidence.tree.structure import LEAF, Nodes, flow_through, subtree_ends
from curetree.likelihood.row import held_gain

_RECOVERY = 3.0  # a refit may shrink the loss from cutting out a gate by about this factor


def propose_cuts(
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
