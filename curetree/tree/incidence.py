"""The tree as an incidence of the EM loop."""

from typing import NamedTuple, Self

import numpy as np

from _modelkit.compiled import Floats
from curetree.solver.followup import FollowUp
from curetree.solver.parts import Derivatives, Posterior
from curetree.tree.covariates import Coding
from curetree.tree.fitting import Rows, fit_nodes, prior_precision
from curetree.tree.structure import Nodes, flow_through, subtree_ends, uncured_probability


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

    def update(self, rows: FollowUp, posterior: Posterior) -> Self:
        held = Rows.whole(
            self.features, rows.event, posterior.detection, rows.weight, posterior.missed
        )
        return self.at(fit_nodes(self.nodes, held, tolerance=1e-12, max_steps=5).nodes.params)

    def at(self, params: Floats) -> Self:
        nodes = self.nodes.with_params(params)
        return self._replace(nodes=nodes, log_odds=_log_odds(nodes, self.features))

    def derivatives(self, residual: Floats) -> Derivatives:
        flow = flow_through(self.nodes, self.features)
        node, feature = np.nonzero(self.nodes.free)
        uncured, inputs = flow.value[0], self.features[feature]
        jacobian = flow.slope[node]
        jacobian *= inputs
        jacobian /= uncured * (1.0 - uncured)
        weighted = jacobian * residual
        # ∂²π/∂η_m ∂η_k is ∂π/∂η_m times 1 − s_k if m lies on the "yes" side of gate k, times
        # −s_k on its "no" side, and times 1 − 2 s_k if m is k, where s_k = expit(η_k).
        ends = np.append(subtree_ends(self.nodes.kind), 0)
        lower, same = node[:, None], node[:, None] == node
        under = (lower >= node) & (lower < ends[node])
        yes = under & ~same & (lower >= ends[node + 1])
        half = (yes + 0.5 * same) * (weighted @ inputs.T)
        inputs *= flow.opening[node]
        half -= under * (weighted @ inputs.T)
        weighted *= 1.0 - 2.0 * uncured
        second = half + half.T - weighted @ jacobian.T
        return Derivatives(
            jacobian.T, self.precision * self.params, np.diag(self.precision) - second
        )

    def without_rows(self) -> Self:
        return self._replace(features=np.empty((0, 0)), log_odds=np.empty(0))

    def predict(self, z: Floats) -> Floats:
        return _log_odds(self.nodes, self.coding.features(z))


def _log_odds(nodes: Nodes, features: Floats) -> Floats:
    uncured = uncured_probability(nodes, features)
    return np.log(uncured / (1.0 - uncured))
