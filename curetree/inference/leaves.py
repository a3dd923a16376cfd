"""What the data say of each leaf of a tree, by the model and by the patients' own curve."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
from scipy import special

from _modelkit.numerics.compiled import Bools, Floats
from _modelkit.survival.kaplan_meier import kaplan_meier
from curetree.design.incidences import TreeMethod
from curetree.fitting.problem import Problem
from curetree.incidence.tree.evidence import Evidence
from curetree.incidence.tree.rules import Subgroup, subgroups
from curetree.incidence.tree.search import charges_for
from curetree.inference.clusters import Sandwich
from curetree.inference.request import Request, read
from curetree.inference.sensitivity import Sensitivity, along
from curetree.likelihood.parts import CureFit, Parts
from curetree.likelihood.row import held_rows, sure_events
from curetree.likelihood.uncertainty import Spread

_VISIBLE = 0.05  # a gap from a leaf's own curve that is worth naming, if it is beyond chance
_LEVEL = 0.05  # of that test, over all the leaves
_FARTHEST = 4.0  # in z, of the accounts that are kept


def leaf_groups(problem: Problem, fit: CureFit) -> list[Subgroup]:
    """Every node of the printed tree, on the sorted rows."""
    method, rows = cast(TreeMethod, problem.incidence), problem.rows
    z = problem.z[rows.source]
    return list(subgroups(method.structure(fit.incidence, rows, z), rows, z, method.variables))


def weigh_leaves(
    problem: Problem,
    fit: CureFit,
    converged: bool,
    spread: Spread,
    sandwich: Sandwich | None,
    lines: Sequence[Sensitivity],
) -> tuple[Evidence, ...]:
    rows, groups = problem.rows, leaf_groups(problem, fit)
    weights = np.array([rows.weight * group.meets for group in groups])
    shares = weights / weights.sum(axis=1, keepdims=True)
    rate = shares @ (1 - fit.posterior.prior)
    own, size = _by_themselves(problem, fit, weights, shares)
    variance = _variance(fit, spread, shares, sandwich)
    size = np.fmin(size, rate * (1 - rate) / (variance + 1e-300))
    # The tree's own rate may be blurred by its neighbours', so the leaf's alone counts too.
    accounts = [np.array([0 * rate, centre, size]) for centre in (rate, own)]
    for line in lines:
        points = [*line.parts] if line.parts else [Parts(*line.typical[:2])]
        rates = np.array([shares @ _cure(problem, one) for one in points])
        if isinstance(typical := line.typical, CureFit):
            middle = shares @ (1 - typical.posterior.prior)
            variance = _variance(typical, line.spread, shares, None)
            worth = np.fmin(size, middle * (1 - middle) / (variance + 1e-300))
            distances = line.z if line.parts else line.z[1:2]
            accounts += [
                np.array([z + 0 * rate, centre, worth])
                for z, centre in along(distances, False, rates, within=_FARTHEST)
            ]
    table = np.stack(accounts, axis=2) + (0.0 if converged else np.nan)
    table[2] = table[2].clip(min=1e-3)
    thresholds, leaves = _thresholds(problem, fit), [k for k, g in enumerate(groups) if g.is_leaf]
    return tuple(
        Evidence(
            table[:, leaf],
            _splits(groups, leaf, own, table[2, :, 0], weights.sum(axis=1), thresholds),
            *_own_curve(problem, fit, groups[leaf].meets, _LEVEL / len(leaves)),
        )
        for leaf in leaves
    )


def _cure(problem: Problem, fit: CureFit | Parts) -> Floats:
    return special.expit(-fit.incidence.predict(problem.z[problem.rows.source]))


def _by_themselves(
    problem: Problem, fit: CureFit, weights: Floats, shares: Floats
) -> tuple[Floats, Floats]:
    """Each group's rate after one step of a shift of its own, and the outcomes that it is worth.

    The latency is held. The sampling of the group's covariates counts.
    """
    rows, posterior = problem.rows, fit.posterior
    uncured = posterior.prior.clip(1e-12, 1 - 1e-12)
    slope, held = uncured * (1 - uncured), (sure_events(rows), posterior.failed, posterior.missed)
    each = held_rows(uncured, 1 - uncured, *held, np.empty((3, len(uncured))))[2] * slope**2
    information, rate, moved = weights @ each + 1e-300, shares @ (1 - uncured), shares @ slope
    own = (rate - moved * (weights @ posterior.residual) / information).clip(0, 1)
    sampling = (shares @ (1 - uncured) ** 2 - rate**2).clip(min=0.0) / weights.sum(axis=1)
    size = rate * (1 - rate) / (moved**2 / information + sampling)
    if rows.case is not None:  # Kish's effective size within the group, over its weight
        size /= shares @ rows.case
    return own, size


def _variance(fit: CureFit, spread: Spread, shares: Floats, sandwich: Sandwich | None) -> Floats:
    """Of the rates by the delta method, which allows for the latency and for any centres."""
    if not spread.has_errors:
        return np.full(len(shares), np.nan)
    prior = fit.posterior.prior
    slopes = (shares * prior * (1 - prior)) @ fit.incidence.derivatives(0 * prior).jacobian
    if sandwich is None:
        return np.sum((slopes @ spread.root[: slopes.shape[1]]) ** 2, axis=1)
    slopes = slopes @ sandwich.axes[: slopes.shape[1]]
    widening = special.stdtrit(sandwich.df_along(slopes), 0.975) / special.ndtri(0.975)
    return np.sum((slopes @ sandwich.meat) ** 2, axis=1) * widening**2


def _splits(
    groups: list[Subgroup], leaf: int, rate: Floats, size: Floats, total: Floats, thresholds: Floats
) -> Floats:
    """As `Evidence` holds them."""
    found, side = [], leaf
    while depth := groups[side].depth:
        parent = max(k for k in range(side) if groups[k].depth < depth)
        first, second = [k for k in range(parent, len(groups)) if groups[k].depth == depth][:2]
        other = second if side == first else first
        spread, pooled = 1 / size[side] + 1 / size[other], rate[parent].clip(1e-6, 1 - 1e-6)
        z = (rate[side] - rate[other]) / math.sqrt(pooled * (1 - pooled) * spread)
        share = (total[leaf] / total[side]) ** 2 / size[leaf] / spread
        found.append([z, thresholds[groups[parent].node], min(share, 1.0)])
        side = parent
    return np.nan_to_num(np.reshape(found, (-1, 3)))


def _thresholds(problem: Problem, fit: CureFit) -> Floats:
    """For each node, the z at which its gain would just pay its charge."""
    rows = problem.rows
    tree = cast(TreeMethod, problem.incidence).structure(
        fit.incidence, rows, problem.z[rows.source]
    )
    charges = charges_for(tree.coding, rows)
    return np.sqrt(2 * (charges.by_node(tree.nodes) + charges.coefficient[0]))


def _own_curve(problem: Problem, fit: CureFit, meets: Bools, alpha: float) -> tuple[float, bool]:
    """Where the Kaplan–Meier curve ends, and whether the cure rate is clearly elsewhere.

    With a life table it is taken over the expected survival, when a tenth are still followed.
    """
    rows, spec = problem.rows, problem.spec
    if spec.background is not None and spec.population is None:
        return math.nan, False
    weight, cure = rows.weight * meets, 1 - fit.posterior.prior
    curve = kaplan_meier(rows.reweighted(rows.by_caller(weight)), alpha)
    end, expected = np.inf, np.ones(len(weight))
    if spec.population is not None:
        end = float(np.quantile(rows.time, 0.9, weights=weight, method="inverted_cdf"))
        query = read(spec, problem, Request(None, None, "survival", [end], None))
        expected = np.exp(-cast(Floats, query.ingredients(fit).expected))[rows.source, 0]
    step, scale = curve.time.searchsorted(end, "right"), np.average(expected, weights=weight)
    plateau, lower, upper = (np.append(1.0, own)[step] / scale for own in curve[1:])
    rate = np.average(cure, weights=weight * expected)
    # A curve at 0 or 1 has no limits, and a median centre's rate is not that of all.
    is_outside = lower < upper and (rate < lower or rate > upper) and not spec.random
    return float(plateau), bool(is_outside and abs(rate - plateau) > _VISIBLE)
