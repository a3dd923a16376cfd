"""The score and observed information of a cure model, with its baseline profiled out."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dposv

from _modelkit.numerics.compiled import Floats
from _modelkit.survival.followup import FollowUp
from curetree.likelihood.entry import uncured_at_entry
from curetree.likelihood.parts import Entrants, Fit, Latency, Profiled

# Shares of the missing information to count. The first is Newton's method; the last has the
# complete-data information, as EM does, which is concave in the baseline.
_MISSING_SHARES = (1.0, 0.9, 0.5, 0.0)
_HALVINGS = 20

# Information below this, on covariates of unit spread, is none: the standard error is over 1,000.
FLAT = 1e-6


class Quadratic(NamedTuple):
    """The objective to second order, in the incidence's parameters and then the latency's."""

    profiled: Profiled
    exact: bool  # False if the information was inflated to make the baseline's part definite


def expand(rows: FollowUp, fit: Fit) -> Quadratic | None:
    """Expand the penalized log-likelihood about `fit`. None if its derivatives overflow."""
    uncured, prior = fit.posterior.uncured, fit.posterior.prior
    entrants = _entrants(rows, fit)
    residual = rows.weight * uncured - (entrants.uncured if entrants else rows.weight * prior)
    jacobian, penalty_gradient, curvature = fit.incidence.derivatives(residual)
    quadratic = _profile(rows, fit, jacobian, entrants)
    if quadratic is None:
        return None
    profiled, split = quadratic.profiled, jacobian.shape[1]
    profiled.score[:split] += residual @ jacobian - penalty_gradient
    profiled.information[:split, :split] += curvature
    if entrants is None:  # Otherwise the variance at entry stands in its place.
        complete = (jacobian.T * (rows.weight * prior * (1 - prior))) @ jacobian
        profiled.information[:split, :split] += complete
    return quadratic if np.isfinite(profiled.information).all() else None


def latency_proposals(rows: FollowUp, fit: Fit) -> Iterator[Latency]:
    """Ever shorter Newton steps with the incidence held, for delayed entry has no plain M-step."""
    quadratic = _profile(rows, fit, np.empty((len(rows.time), 0)), _entrants(rows, fit))
    if quadratic is not None and np.isfinite(quadratic.profiled.information).all():
        profiled = quadratic.profiled
        step, _ = ascent_direction(profiled.information, profiled.score)
        for halvings in range(_HALVINGS):
            yield profiled.move(step, 0.5**halvings)


def _entrants(rows: FollowUp, fit: Fit) -> Entrants | None:
    if rows.entry is None:
        return None
    uncured = uncured_at_entry(fit.incidence.log_odds, fit.latency)
    return Entrants(rows.weight * uncured, rows.weight * uncured * (1 - uncured))


def _profile(
    rows: FollowUp, fit: Fit, jacobian: Floats, entrants: Entrants | None
) -> Quadratic | None:
    uncured = fit.posterior.uncured
    variance = rows.weight * uncured * (1 - uncured)
    for share in _MISSING_SHARES:
        profiled = fit.latency.profile(rows, uncured, share * variance, jacobian, entrants)
        if profiled is not None:
            return Quadratic(profiled, share == 1.0)
    return None


def ascent_direction(
    information: Floats, score: Floats, root: Floats | None = None
) -> tuple[Floats, bool]:
    """Newton's step, and whether the information is positive definite.

    If it is not, its eigenvalues count by their size, so that the step still leads uphill. They
    are taken on the scale of `root`, the root of a covariance, which makes the step the same under
    any coding of the covariates; by default, on that of the diagonal.
    """
    if not len(score):
        return score, True
    _, step, failed = dposv(information, score)
    if not failed:
        return step, True
    if root is None:
        root = np.diag(1 / np.sqrt(np.maximum(np.abs(information.diagonal()), 1e-100)))
    values, vectors = np.linalg.eigh(root.T @ information @ root)
    return root @ (vectors @ (score @ root @ vectors / np.maximum(np.abs(values), 1e-8))), False
