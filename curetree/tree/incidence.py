"""The tree as an incidence of the EM loop, and the search that alternates with the latency."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple, Self

import numpy as np

from _modelkit.compiled import Floats
from curetree.solver.em import Estimate, evaluate, latency_step, maximize
from curetree.solver.followup import FollowUp
from curetree.solver.parts import Derivatives, Latency, Posterior
from curetree.tree.covariates import Coding, Variable, prepare_covariates
from curetree.tree.criterion import set_charges
from curetree.tree.fitting import Rows, fit_nodes, prior_precision
from curetree.tree.growth import TOLERANCE, Search, grow, prune
from curetree.tree.structure import Nodes, flow_through, subtree_ends, uncured_probability

LATENCY_STEPS = 2
FIRST_STEPS = 4
RESAMPLE_STRICTNESS = 1.5


@dataclass(frozen=True)
class TreeSettings:
    """The keywords of `tree(...)` in a formula."""

    max_leaves: int = 24
    oblique: bool = True
    splits: str = "soft"

    def __post_init__(self) -> None:
        count = self.max_leaves
        if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
            raise ValueError(f"max_leaves must be a whole number of at least 1, not {count!r}.")
        if not isinstance(self.oblique, bool | np.bool_):
            raise ValueError(f"oblique must be True or False, not {self.oblique!r}.")
        if self.splits != "soft":
            raise ValueError(f"splits must be 'soft', not {self.splits!r}.")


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
        held = Rows.whole(self.features, rows.event, posterior.detection, rows.weight)
        return self.at(fit_nodes(self.nodes, held, 1e-12, max_steps=5).nodes.params)

    def at(self, params: Floats) -> Self:
        nodes = self.nodes.with_params(params)
        return self._replace(nodes=nodes, log_odds=_log_odds(nodes, self.features))

    def derivatives(self, residual: Floats) -> Derivatives:
        flow = flow_through(self.nodes, self.features)
        node, feature = np.nonzero(self.nodes.free)
        uncured, inputs = flow.value[0], self.features[feature]
        jacobian = flow.slope[node] * inputs / (uncured * (1.0 - uncured))
        weighted = jacobian * residual
        # ∂²π/∂η_m ∂η_k is ∂π/∂η_m times 1 − s_k if m lies on the "yes" side of gate k, times
        # −s_k on its "no" side, and times 1 − 2 s_k if m is k, where s_k = expit(η_k).
        ends = np.append(subtree_ends(self.nodes.kind), 0)
        lower, same = node[:, None], node[:, None] == node
        under = (lower >= node) & (lower < ends[node])
        yes = under & ~same & (lower >= ends[node + 1])
        half = (yes + 0.5 * same) * (weighted @ inputs.T)
        half -= under * (weighted @ (flow.opening[node] * inputs).T)
        second = half + half.T - (weighted * (1.0 - 2.0 * uncured)) @ jacobian.T
        return Derivatives(
            jacobian.T, self.precision * self.params, np.diag(self.precision) - second
        )

    def predict(self, z: Floats) -> Floats:
        return _log_odds(self.nodes, self.coding.features(z))


def _log_odds(nodes: Nodes, features: Floats) -> Floats:
    uncured = uncured_probability(nodes, features)
    return np.log(uncured / (1.0 - uncured))


def fit_tree(
    rows: FollowUp,
    z: Floats,
    variables: Sequence[Variable],
    latency: Latency,
    settings: TreeSettings,
    resampled: bool = False,
) -> Estimate:
    """Choose a tree's structure, then fit it and the latency to convergence.

    `z` is in the order of `rows`, with a column for each variable. Set `resampled` if the weights
    are a bootstrap's counts: a resample repeats the sample's noise and adds its own, so the usual
    charges would grow a larger tree on it.
    """
    covariates = prepare_covariates(z, variables, rows.weight)
    coding, features = covariates.coding, covariates.features
    charges = set_charges(coding, RESAMPLE_STRICTNESS if resampled else 1.0)
    search = Search(covariates, charges, settings.max_leaves, settings.oblique)
    nodes = Nodes.leaf(0.0, len(features))
    fit = evaluate(rows, SoftTree.of(nodes, coding, features), latency)
    for _ in range(FIRST_STEPS):
        fit = latency_step(rows, fit)
        fit = evaluate(rows, fit.incidence.update(rows, fit.posterior), fit.latency)
    nodes = fit.incidence.nodes
    for _ in range(8 * settings.max_leaves):
        held = Rows.whole(features, rows.event, fit.posterior.detection, rows.weight)
        current = prune(fit_nodes(nodes, held, TOLERANCE), held, search)
        grown = grow(current, held, search)
        nodes = (grown or current).nodes
        fit = evaluate(rows, SoftTree.of(nodes, coding, features), fit.latency)
        if grown is None:
            break
        for _ in range(LATENCY_STEPS):
            fit = latency_step(rows, fit)
    return maximize(rows, fit)
