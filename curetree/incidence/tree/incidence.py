"""The tree as an incidence of the EM loop."""

from typing import NamedTuple, Self

import numpy as np

from _modelkit.numerics.compiled import Arrays, Floats, Ints, floats, lean_kernel
from _modelkit.survival.followup import FollowUp
from curetree.incidence.regression import scoring_step
from curetree.incidence.tree.covariates import Coding
from curetree.incidence.tree.fitting import TreeRows, fit_nodes, prior_precision
from curetree.incidence.tree.structure import BLOCK, Nodes, subtree_ends, trace, uncured_probability
from curetree.likelihood.parts import Derivatives
from curetree.likelihood.row import EStep, sure_events

_STRIDE = 2 * BLOCK


class SoftTree(NamedTuple):
    """A tree of fixed structure, whose log-odds the columns `always` add to.

    Its parameters are the free coefficients, node by node, and then the `slopes` of those columns.
    """

    nodes: Nodes
    coding: Coding
    features: Floats
    precision: Floats  # of each parameter's prior
    log_odds: Floats
    always: Floats
    slopes: Floats

    @classmethod
    def of(
        cls, nodes: Nodes, coding: Coding, features: Floats, always: Floats | None = None,
        slopes: Floats | None = None,
    ) -> Self:  # fmt: skip
        always = np.empty((features.shape[1], 0)) if always is None else always
        slopes = np.zeros(always.shape[1]) if slopes is None else slopes
        log_odds = _log_odds(nodes, features, always, slopes)
        return cls(nodes, coding, features, prior_precision(nodes), log_odds, always, slopes)

    @property
    def params(self) -> Floats:
        return np.append(self.nodes.params, self.slopes)

    @property
    def penalty(self) -> float:
        return float(0.5 * self.precision @ self.nodes.params**2)

    @property
    def used_columns(self) -> Ints:
        """The covariates that some gate reads."""
        return np.unique(self.coding.column_of[1:][self.nodes.coef[:, 1:].any(axis=0)])

    def held(self, rows: FollowUp, posterior: EStep, weight: Floats) -> TreeRows:
        """The rows as the nodes see them. What `always` adds acts as a hazard before entry does."""
        failed, missed = posterior.failed, posterior.missed
        event = sure_events(rows)
        if len(self.slopes):
            odds = np.exp((self.always @ self.slopes).clip(-20.0, 20.0))
            failed, missed = 1 - odds * (1 - failed), 1 - odds * (1 - missed)
        return TreeRows.whole(self.features, event, failed, weight, missed)

    def update(self, rows: FollowUp, posterior: EStep) -> Self:
        if len(self.slopes):
            return scoring_step(self, *posterior.with_unseen(rows.weight))
        held = self.held(rows, posterior, rows.weight)
        return self.at(fit_nodes(self.nodes, held, tolerance=1e-12, max_steps=5).nodes.params)

    def at(self, params: Floats) -> Self:
        size = len(self.precision)
        nodes, slopes = self.nodes.with_params(params[:size]), params[size:]
        log_odds = _log_odds(nodes, self.features, self.always, slopes)
        return self._replace(nodes=nodes, slopes=slopes, log_odds=log_odds)

    def derivatives(self, residual: Floats) -> Derivatives:
        nodes, features, n_rows = self.nodes, self.features, len(residual)
        where, ends = np.array(nodes.free.nonzero()), subtree_ends(nodes.kind)
        count, stride = len(self.precision), min(n_rows, _STRIDE)
        jacobian, curvature = np.empty((n_rows, count)), np.diag(self.precision)
        flow, work = np.empty((4, len(nodes.kind), stride)), np.empty((count + 3, stride))
        for start in range(0, n_rows, _STRIDE):
            own = floats(residual[start : start + _STRIDE])
            trace((nodes.kind, ends, nodes.coef), features, start, len(own), flow)
            _differentiate((ends, where, flow), features, start, own, work, curvature)
            jacobian[start : start + _STRIDE] = work[:count, : len(own)].T
        gradient = self.precision * nodes.params
        if more := len(self.slopes):
            jacobian = np.hstack((jacobian, self.always))
            gradient, curvature = np.pad(gradient, (0, more)), np.pad(curvature, (0, more))
        return Derivatives(jacobian, gradient, curvature)

    def without_rows(self) -> Self:
        always = np.empty((0, len(self.slopes)))
        return self._replace(features=np.empty((0, 0)), log_odds=np.empty(0), always=always)

    def predict(self, z: Floats) -> Floats:
        always = z[:, len(self.coding.n_levels) :]
        return _log_odds(self.nodes, self.coding.features(z), always, self.slopes)


@lean_kernel
def _differentiate(
    tree: Arrays, features: Floats, start: int, residual: Floats, first: Floats, curvature: Floats
) -> None:
    """Write the log-odds' derivatives to `first`, for a block of rows that begins at `start`.

    Their second derivatives, summed with the weights `residual`, are taken from `curvature`.
    The last three rows of `first` are scratch.
    """
    (ends, where, flow), size, count = tree, len(residual), len(curvature)
    opening, uncured, slope = flow[0], flow[2, 0], flow[3]
    inverse, weighted, skewed = first[count], first[count + 1], first[count + 2]
    for i in range(size):
        inverse[i] = 1.0 / (uncured[i] * (1.0 - uncured[i]))
    for a in range(count):
        node, j, own = where[0, a], where[1, a], first[a]
        for i in range(size):
            own[i] = slope[node, i] * features[j, np.uint64(start + i)] * inverse[i]
            weighted[i] = own[i] * residual[i]
            skewed[i] = weighted[i] * (1.0 - 2.0 * uncured[i])
        for b in range(a + 1):
            above, k, total = where[0, b], where[1, b], 0.0
            for i in range(size):
                total += skewed[i] * first[b, i]
            if node < ends[above]:
                # ∂²π/∂η_m ∂η_k is ∂π/∂η_m times 1 − s_k if m lies on the "yes" side of gate k,
                # times −s_k on its "no" side, and times 1 − 2 s_k if m is k; s_k = expit(η_k).
                level = 1.0 if node == above or node >= ends[above + 1] else 0.0
                times = 2.0 if node == above else 1.0
                for i in range(size):
                    side = level - times * opening[above, i]
                    total -= weighted[i] * features[k, np.uint64(start + i)] * side
            curvature[a, b] += total
            curvature[b, a] = curvature[a, b]


def _log_odds(nodes: Nodes, features: Floats, always: Floats, slopes: Floats) -> Floats:
    uncured = uncured_probability(nodes, features)
    log_odds = np.log(uncured / (1.0 - uncured))
    return log_odds + always @ slopes if len(slopes) else log_odds
