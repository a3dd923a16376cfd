"""The thresholds of yes/no splits on numeric covariates, which have no gradient to follow."""

import numpy as np

from _modelkit.numerics.compiled import Bools
from curetree.incidence.tree.fitting import Fitted, TreeRows, fit_nodes
from curetree.incidence.tree.lookahead import MIN_LEAF
from curetree.incidence.tree.structure import STEP, Nodes, flow_through, subtree_ends

_SWEEPS = 5
_TIE = 1e-6  # gains this close are equal, so that rounding never decides between thresholds


def fit_thresholds(nodes: Nodes, rows: TreeRows, numeric: Bools) -> Fitted:
    """Fit the leaves, and move each threshold in turn to its best place, until none moves."""
    fitted = fit_nodes(nodes, rows)
    steps = np.argwhere((nodes.kind == STEP)[:, None] & (nodes.coef != 0.0) & numeric)
    for _ in range(_SWEEPS):
        moved = fitted.nodes
        for gate, feature in steps.tolist():
            moved = _move_threshold(moved, gate, feature, rows)
        if np.array_equal(moved.coef, fitted.nodes.coef):
            break
        fitted = fit_nodes(moved, rows)
    return fitted


def _move_threshold(nodes: Nodes, gate: int, feature: int, rows: TreeRows) -> Nodes:
    """Try every gap between the values of the rows that reach the gate, with all else held."""
    flow = flow_through(nodes, rows.features)
    index = flow.reach[gate].nonzero()[0]
    index = index[rows.features[feature, index].argsort()]
    local = rows.take(index)
    sides = flow.value[[gate + 1, subtree_ends(nodes.kind)[gate + 1]]][:, index]
    no, yes = (np.log(local.terms(local.rest + local.share * side)[0]) for side in sides)
    values, below = local.features[feature], local.weight.cumsum()[:-1]
    smaller_side = np.minimum(below, local.weight.sum() - below)
    gaps = ((values[1:] > values[:-1]) & (smaller_side >= MIN_LEAF)).nonzero()[0]
    if len(gaps) == 0:
        return nodes
    gain = (local.weight * (no - yes)).cumsum()[gaps]
    best = gaps[(gain > gain.max() - _TIE).argmax()]
    coef = nodes.coef.copy()
    # Just above the middle, so that a new value exactly there goes with the lower ones.
    coef[gate, 0] = -(values[best] + 0.500001 * (values[best + 1] - values[best]))
    return nodes._replace(coef=coef)
