"""Choose a tree's structure in turn with the latency, and fit both.

The two parts can stand in for each other. A latency fitted beside too small a tree explains a cured
group as one that fails very slowly; its rows then say nothing about cure, and the split that would
find them is never made. So the tree first grows beside a latency that starts from the events alone
and adapts slowly. That errs towards too many splits, and those are cut once both parts move freely.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from _modelkit.arguments import check_count
from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp
from curetree.incidence.tree.covariates import Coding, SplitVariable, prepare_covariates
from curetree.incidence.tree.criterion import Charges, discount, set_charges
from curetree.incidence.tree.fitting import Fitted, TreeRows, group_by_leaf
from curetree.incidence.tree.growth import cheap_cuts, grow, prune
from curetree.incidence.tree.incidence import SoftTree
from curetree.incidence.tree.proposals import TreeSearch
from curetree.incidence.tree.structure import BLOCK, Nodes
from curetree.likelihood.em import Estimate, evaluate, latency_step, maximize
from curetree.likelihood.parts import CureFit, Integrated, Latency, plain

RESAMPLE_STRICTNESS = 1.5  # grows trees of about the same size on resamples as on the sample
# A larger sample's first growth uses this many patients, and its charges rise as √n, which keeps
# trifling effects out of the tree.
LARGE_SAMPLE = 10_000
LARGE_ROUNDS = 3  # of pruning and addition on all its rows, for what those patients did not show
LATENCY_STEPS = 2  # EM steps after each addition
DOUBT, DOUBTFUL_CUTS = 4.0, 3  # so many cuts that lose under so many charges get a joint refit
MOST_BETWEEN = 4  # additions that are judged together, beside random effects
ROUNDS_PER_LEAF, MAX_PASSES = 3, 20  # bound the search, were additions and cuts to undo each other


@dataclass(frozen=True)
class TreeSettings:
    """The keywords of `tree(...)` in a formula."""

    max_leaves: int = 24
    oblique: bool = True
    splits: str = "soft"

    def __post_init__(self) -> None:
        check_count("max_leaves", self.max_leaves, least=1)
        if not isinstance(self.oblique, bool | np.bool_):
            raise ValueError(f"oblique must be True or False, not {self.oblique!r}.")
        if self.splits not in ("soft", "hard", "cart"):
            raise ValueError(f"splits must be 'soft', 'hard' or 'cart', not {self.splits!r}.")


def fit_tree(
    rows: FollowUp,
    z: Floats,
    variables: Sequence[SplitVariable],
    latency: Latency,
    settings: TreeSettings,
    resampled: bool = False,
) -> Estimate:
    """Choose a tree's structure, then fit it and the latency to convergence.

    `z` is in the order of `rows`, with a column for each variable and then any that always act.
    Set `resampled` if the weights are a bootstrap's counts: a resample repeats the sample's noise
    and adds its own, so the usual charges would grow a larger tree on it.
    """
    covariates = prepare_covariates(z[:, : len(variables)], variables, rows.weight)
    coding, size = covariates.coding, rows.weight.sum() / LARGE_SAMPLE
    strictness = RESAMPLE_STRICTNESS if resampled else 1.0
    charges = charges_for(coding, rows, strictness)
    hard = settings.splits == "hard"
    early = search = TreeSearch(
        covariates, rows.weight, charges, settings.max_leaves, settings.oblique, hard
    )
    if is_large := size > 2.0:
        early = search._replace(weight=_thin(rows, z), charges=set_charges(coding, strictness))
    for _ in range(2):
        latency = latency.update(rows, rows.event)
    root, always = Nodes.leaf(0.0, len(covariates.features)), z[:, len(variables) :]
    fit = evaluate(rows, SoftTree.of(root, coding, covariates.features, always), latency)
    fit = _slopes_step(rows, _slopes_step(rows, fit))
    fit = _settle(rows, _revise(rows, fit, early) or fit)
    if is_large:
        fit = _revise(rows, fit, search, LARGE_ROUNDS) or fit
        return maximize(rows, _grow_between(rows, fit, search))
    for _ in range(MAX_PASSES):
        revised = _revise(rows, fit, search)
        better = _settle(rows, revised) if revised else _cut_jointly(rows, fit, search)
        if better is None:
            break
        fit = better
    return maximize(rows, _grow_between(rows, fit, search))


def charges_for(coding: Coding, rows: FollowUp, strictness: float = 1.0) -> Charges:
    return set_charges(coding, strictness * math.sqrt(max(rows.weight.sum() / LARGE_SAMPLE, 1.0)))


def _thin(rows: FollowUp, z: Floats) -> Floats:
    """Counts for an evenly spaced sample of the patients, whatever the order of tied rows."""
    order = np.lexsort((*z.T, rows.event, rows.time))
    passed = rows.weight[order].cumsum()
    counts = np.empty(len(order))
    counts[order] = np.diff(np.round(passed * (LARGE_SAMPLE / passed[-1])), prepend=0.0)
    return counts


def _join(rows: FollowUp, nodes: Nodes, old: CureFit, latency: Latency | None = None) -> CureFit:
    """`old` with other nodes."""
    tree = old.incidence
    assert isinstance(tree, SoftTree)
    tree = SoftTree.of(nodes, tree.coding, tree.features, tree.always, tree.slopes)
    return evaluate(rows, tree, latency or old.latency)


def _slopes_step(rows: FollowUp, fit: CureFit) -> CureFit:
    """Let any terms that always act follow the tree, with the latency held."""
    if not len(cast(SoftTree, fit.incidence).slopes):
        return fit
    return evaluate(rows, fit.incidence.update(rows, fit.posterior), fit.latency)


def _hold_latency(
    rows: FollowUp, fit: CureFit, search: TreeSearch
) -> tuple[Nodes, TreeRows, TreeSearch]:
    """The tree, its rows in whichever order is quickest, and the search at its present charges."""
    tree, covariates = fit.incidence, search.covariates
    assert isinstance(tree, SoftTree)
    held = tree.held(rows, fit.posterior, search.weight)
    if len(rows.event) > 8 * BLOCK or not search.weight.all():
        index = search.weight.nonzero()[0]
        index = index[group_by_leaf(tree.nodes, tree.features.take(index, 1))]
        held, bins = held.take(index), covariates.bins.take(index, 1)
        search = search._replace(covariates=covariates._replace(features=held.features, bins=bins))
    share = discount(tree.nodes.n_leaves, fit.posterior.prior, rows.weight)
    return tree.nodes, held, search._replace(charges=search.charges.times(share))


def _settle(rows: FollowUp, fit: CureFit) -> CureFit:
    """Fit both parts together, closely enough to compare structures."""
    return maximize(rows, fit, max_iterations=8, tolerance=0.1).fit


def _revise(
    rows: FollowUp, fit: CureFit, search: TreeSearch, rounds: int | None = None
) -> CureFit | None:
    """Prune, make one addition and nudge the latency, while that changes the structure.

    None if the structure needed no change.
    """
    revised = None
    for _ in range(rounds or ROUNDS_PER_LEAF * (search.max_leaves + len(search.covariates.bins))):
        nodes, held, local = _hold_latency(rows, fit, search)
        pruned = prune(local.refit(nodes, held), held, local)
        grown = grow(pruned, held, local)
        if grown is None and len(pruned.nodes.params) == len(nodes.params):
            break
        fit = _join(rows, (grown or pruned).nodes, fit)
        for _ in range(LATENCY_STEPS):
            fit = _slopes_step(rows, latency_step(rows, fit))
        revised = fit
        if grown is None:
            break
    return revised


def _cut_jointly(rows: FollowUp, fit: CureFit, search: TreeSearch) -> CureFit | None:
    """The fit after a cut that pays once the latency takes over the work of what was cut."""
    nodes, held, local = _hold_latency(rows, fit, search)
    for cut in cheap_cuts(local.refit(nodes, held), held, local, DOUBT, DOUBTFUL_CUTS):
        trial = _settle(rows, _join(rows, cut.nodes, fit))
        if trial.objective > fit.objective + cut.charge:
            return trial
    return None


def _grow_between(rows: FollowUp, fit: CureFit, search: TreeSearch) -> CureFit:
    """Add what tells centres apart, which their random effects have so far taken up.

    It is proposed without them, and must pay under the variances that the smaller tree needs. Like
    a score test, that cannot be passed by sorting a few centres into better and worse.
    """
    for _ in range(MAX_PASSES):
        if (better := _add_between(rows, fit, search)) is None:
            break
        fit = better
    return fit


def _add_between(rows: FollowUp, fit: CureFit, search: TreeSearch) -> CureFit | None:
    if not isinstance(latency := fit.latency, Integrated):
        return None
    nodes, held, local = _hold_latency(rows, evaluate(rows, fit.incidence, latency.inner), search)
    grown: Fitted | None = local.refit(nodes, held)
    # An effect on all of a centre's patients pays only once it has reached every leaf.
    for _ in range(min(nodes.n_leaves, MOST_BETWEEN) + 1):
        if grown is None or (grown := grow(grown, held, local)) is None:
            break
        charge = local.charges.by_node(grown.nodes).sum() - local.charges.by_node(nodes).sum()
        trial = _settle(rows, _join(rows, grown.nodes, fit, latency.held()))
        if trial.objective > fit.objective + charge:
            freed = latency.around(plain(trial.latency))
            return _settle(rows, evaluate(rows, trial.incidence, freed))
    return None
