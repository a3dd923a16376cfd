"""The tree as an incidence of the EM loop."""

from typing import NamedTuple, Self

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints, floats, kernel
from _modelkit.survival.followup import FollowUp
from curetree.incidence.tree.covariates import Coding
from curetree.incidence.tree.fitting import TreeRows, fit_nodes, prior_precision
from curetree.incidence.tree.structure import BLOCK, Nodes, route, subtree_ends, uncured_probability
from curetree.likelihood.parts import Derivatives
from curetree.likelihood.row import EStep

_STRIDE = 2 * BLOCK


class SoftTree(NamedTuple):
    """A tree of fixed structure. Its parameters are the free coefficients, node by node."""

    nodes: Nodes
    coding: Coding
    features: Floats
    precision: Floats  # of each parameter's prior
    log_odds: Floats

    @classmethod
    def of(cls, nodes: Nodes, coding: Coding, features: Floats) -> Self:
        return cls(nodes, coding, features, prior_precision(nodes), _log_odds(nodes, features))

    @property
    def params(self) -> Floats:
        return self.nodes.params

    @property
    def penalty(self) -> float:
        return float(0.5 * self.precision @ self.params**2)

    @property
    def used_columns(self) -> Ints:
        """The covariates that some gate reads."""
        return np.unique(self.coding.column_of[1:][self.nodes.coef[:, 1:].any(axis=0)])

    def update(self, rows: FollowUp, posterior: EStep) -> Self:
        held = TreeRows.whole(
            self.features, rows.event, posterior.failed, rows.weight, posterior.missed
        )
        return self.at(fit_nodes(self.nodes, held, tolerance=1e-12, max_steps=5).nodes.params)

    def at(self, params: Floats) -> Self:
        nodes = self.nodes.with_params(params)
        return self._replace(nodes=nodes, log_odds=_log_odds(nodes, self.features))

    def derivatives(self, residual: Floats) -> Derivatives:
        nodes, features, n_rows = self.nodes, self.features, len(residual)
        where, ends = nodes.free.ravel().nonzero()[0], subtree_ends(nodes.kind)
        jacobian, curvature = np.empty((n_rows, len(where))), np.diag(self.precision)
        work = np.empty((4, len(nodes.kind), min(n_rows, _STRIDE)))
        for start in range(0, n_rows, _STRIDE):
            block = slice(start, start + _STRIDE)
            route(nodes.kind, nodes.coef, features, start, len(residual[block]), work)
            own = floats(residual[block])
            _differentiate(ends, where, features, start, work, own, jacobian[block], curvature)
        return Derivatives(jacobian, self.precision * self.params, curvature)

    def without_rows(self) -> Self:
        return self._replace(features=np.empty((0, 0)), log_odds=np.empty(0))

    def predict(self, z: Floats) -> Floats:
        return _log_odds(self.nodes, self.coding.features(z))


@kernel
def _differentiate(
    ends: Ints,
    where: Ints,
    features: Floats,
    start: int,
    flow: Floats,
    residual: Floats,
    jacobian: Floats,
    curvature: Floats,
) -> None:
    """Write the log-odds' first derivatives for a block of rows that begins at `start`.

    Their second derivatives, summed with the weights `residual`, are taken from `curvature`.
    """
    size, width, uncured = len(residual), len(features), flow[2, 0]
    first, scratch = np.empty((len(where), size)), np.empty((3, size))
    inverse, weighted, skewed = scratch[0], scratch[1], scratch[2]
    for i in range(size):
        inverse[i] = 1.0 / (uncured[i] * (1.0 - uncured[i]))
    for a in range(len(where)):
        node, own = where[a] // width, first[a]
        slope, column = flow[3, node], features[where[a] % width, start:]
        for i in range(size):
            own[i] = slope[i] * column[i] * inverse[i]
            weighted[i] = own[i] * residual[i]
            skewed[i] = weighted[i] * (1.0 - 2.0 * uncured[i])
        for b in range(a + 1):
            above, other, total = where[b] // width, first[b], 0.0
            for i in range(size):
                total += skewed[i] * other[i]
            if node < ends[above]:
                # ∂²π/∂η_m ∂η_k is ∂π/∂η_m times 1 − s_k if m lies on the "yes" side of gate k,
                # times −s_k on its "no" side, and times 1 − 2 s_k if m is k; s_k = expit(η_k).
                level = 1.0 if node == above or node >= ends[above + 1] else 0.0
                times = 2.0 if node == above else 1.0
                opening, column = flow[0, above], features[where[b] % width, start:]
                for i in range(size):
                    total -= weighted[i] * column[i] * (level - times * opening[i])
            curvature[a, b] += total
            curvature[b, a] = curvature[a, b]
    for i in range(size):
        for a in range(len(where)):
            jacobian[i, a] = first[a, i]


def _log_odds(nodes: Nodes, features: Floats) -> Floats:
    uncured = uncured_probability(nodes, features)
    return np.log(uncured / (1.0 - uncured))
