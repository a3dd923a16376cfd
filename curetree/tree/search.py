"""Choose a tree's structure in turn with the latency, and fit both.

The two parts can stand in for each other. A latency fitted beside too small a tree explains a cured
group as one that fails very slowly; its rows then say nothing about cure, and the split that would
find them is never made. So the tree first grows beside a latency that starts from the events alone
and adapts slowly. That errs towards too many splits, and those are cut once both parts move freely.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from _modelkit.compiled import Floats
from curetree.solver.em import Estimate, evaluate, latency_step, maximize
from curetree.solver.followup import FollowUp
from curetree.solver.parts import Fit, Latency
from curetree.tree.covariates import Variable, prepare_covariates
from curetree.tree.criterion import set_charges
from curetree.tree.fitting import Rows, fit_nodes
from curetree.tree.growth import Search, cheap_cuts, grow, prune
from curetree.tree.incidence import SoftTree
from curetree.tree.structure import Nodes

RESAMPLE_STRICTNESS = 1.5
LATENCY_STEPS = 2  # EM steps after each early addition
DOUBT, DOUBTFUL_CUTS = 4.0, 3  # so many cuts that lose under so many charges get a joint refit
ROUNDS_PER_LEAF = 6  # bounds the search, were additions and cuts to undo each other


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
    charges = set_charges(covariates.coding, RESAMPLE_STRICTNESS if resampled else 1.0)
    search = Search(covariates, charges, settings.max_leaves, settings.oblique)
    for _ in range(2):
        latency = latency.update(rows, rows.event)
    fit = _join(rows, Nodes.leaf(0.0, len(covariates.features)), latency, search)
    rounds = ROUNDS_PER_LEAF * (settings.max_leaves + len(variables))
    for _ in range(rounds):
        fit, changed = _revise(rows, fit, search)
        for _ in range(LATENCY_STEPS):
            fit = latency_step(rows, fit)
        if not changed:
            break
    fit = _settle(rows, fit)
    for _ in range(rounds):
        revised, changed = _revise(rows, fit, search)
        if (
            better := _settle(rows, revised) if changed else _cut_jointly(rows, fit, search)
        ) is None:
            break
        fit = better
    return maximize(rows, fit)


def _join(rows: FollowUp, nodes: Nodes, latency: Latency, search: Search) -> Fit:
    covariates = search.covariates
    return evaluate(rows, SoftTree.of(nodes, covariates.coding, covariates.features), latency)


def _hold_latency(rows: FollowUp, fit: Fit) -> tuple[Nodes, Rows]:
    tree = fit.incidence
    assert isinstance(tree, SoftTree)
    return tree.nodes, Rows.whole(tree.features, rows.event, fit.posterior.detection, rows.weight)


def _settle(rows: FollowUp, fit: Fit) -> Fit:
    """Fit both parts together, closely enough to compare structures."""
    return maximize(rows, fit, max_iterations=8, tolerance=0.1).fit


def _revise(rows: FollowUp, fit: Fit, search: Search) -> tuple[Fit, bool]:
    """Prune, then make one addition, with the latency held. Also: did the structure change?"""
    nodes, held = _hold_latency(rows, fit)
    pruned = prune(fit_nodes(nodes, held), held, search)
    grown = grow(pruned, held, search)
    changed = grown is not None or len(pruned.nodes.params) < len(nodes.params)
    return _join(rows, (grown or pruned).nodes, fit.latency, search), changed


def _cut_jointly(rows: FollowUp, fit: Fit, search: Search) -> Fit | None:
    """The fit after a cut that pays once the latency takes over the work of what was cut."""
    nodes, held = _hold_latency(rows, fit)
    for cut in cheap_cuts(fit_nodes(nodes, held), held, search, DOUBT, DOUBTFUL_CUTS):
        trial = _settle(rows, _join(rows, cut.nodes, fit.latency, search))
        if trial.objective > fit.objective + cut.charge:
            return trial
    return None
