"""The maximum of the integrated likelihood, with as many nodes as it needs."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np
from scipy import linalg

from _modelkit.numerics.compiled import Bools, Floats, Ints
from _modelkit.numerics.newton import ascent_direction
from _modelkit.survival.followup import FollowUp
from curetree.centres.latency import Centred, Effects
from curetree.centres.nodes import Terms
from curetree.likelihood.em import Estimate, evaluate, maximize
from curetree.likelihood.information import expand
from curetree.likelihood.parts import CureFit, Latency, Parts

LADDER = (3, 4, 6, 9, 14, 22, 35, 56)
MOST_WORK = 20_000_000  # nodes times rows
# Accuracy is bought while it is cheap: a rule may be off by so much for each node of each row, in
# standard errors and in the log-likelihood, up to `LARGEST_ERROR`.
_ERROR_PER_WORK, LARGEST_ERROR = 6e-7, 0.05
_START = 0.4  # each effect's standard deviation
_NONE = 2e-3  # a standard deviation below this is on its way to zero
ROUGH = 0.05  # a tolerance within which the rule can be judged
PROFILE_ERROR = 0.1  # in the log-likelihood, and nearly the same all along a profile
ITERATIONS = 100


def free_entries(blocks: Ints) -> Floats:
    """The basis of a lower-triangular Γ, for effects that are correlated within each block."""
    return _basis(np.tril(blocks[:, None] == blocks))


def _basis(is_free: Bools) -> Floats:
    return np.eye(is_free.size)[is_free.ravel()].reshape(-1, *is_free.shape)


def start_centres(inner: Latency, kinds: tuple[str, str], terms: Terms, blocks: Ints) -> Centred:
    rank = len(blocks)
    effects = Effects(np.zeros((len(terms.repeats), rank)), terms.repeats > 0)
    points = (LADDER[int(rank < 3)],) * rank
    gamma, basis = _START * np.eye(rank), free_entries(blocks)
    return Centred(inner, kinds, terms.split, gamma, basis, points, effects, terms)


def centred(fit: CureFit | Parts) -> Centred:
    return cast(Centred, fit.latency)


def with_variances_held(estimate: Estimate) -> Estimate:
    fit = estimate.fit._replace(latency=centred(estimate.fit).held())
    own = slice(len(fit.params))
    return estimate._replace(
        fit=fit, score=estimate.score[own], information=estimate.information[own, own]
    )


def described(rows: FollowUp, fit: CureFit) -> tuple[CureFit, float]:
    """As `Centred.described`. A fit without random effects stays as it is."""
    if not isinstance(fit.latency, Centred):
        return fit, 0.0
    jacobian, _, curvature = fit.incidence.derivatives(rows.weight * fit.posterior.residual)
    with np.errstate(all="ignore"):
        latency, left = fit.latency.described(jacobian, curvature)
    return fit._replace(latency=latency), left


def settle(rows: FollowUp, fit: CureFit, climb: Callable[..., Estimate] = maximize) -> Estimate:
    """Climb, adding nodes until more would change nothing, and set vanishing variances to zero."""
    objectives: list[float] = []
    # Zero is stationary, so no climb would leave it.
    if (is_zero := np.linalg.norm(centred(fit).gamma, axis=0) < _NONE).any():
        gamma = centred(fit).gamma + np.diag(is_zero * _START / 4)
        fit = evaluate(rows, fit.incidence, centred(fit).but(gamma=gamma))
    for _ in LADDER:
        rough = climb(rows, fit, tolerance=ROUGH, max_iterations=20)
        fit, objectives = refined(rows, rough.fit), objectives + rough.objectives[:-1]
        if fit is rough.fit:
            break
    estimate = climb(rows, fit, max_iterations=ITERATIONS)
    if not estimate.converged and (turned := _pivoted(centred(estimate.fit))) is not None:
        fit = evaluate(rows, estimate.fit.incidence, turned)
        estimate = climb(rows, fit, max_iterations=ITERATIONS)
    if not estimate.converged and (finer := refined(rows, estimate.fit, 1e-3)) is not estimate.fit:
        estimate = climb(rows, finer, max_iterations=ITERATIONS)
    gamma = centred(estimate.fit).gamma
    lost = (np.linalg.norm(gamma, axis=0) < _NONE) | (np.linalg.norm(gamma, axis=1) < _NONE)[
        :, None
    ]
    if estimate.converged and gamma[lost].any():
        latency = centred(estimate.fit).but(gamma=np.where(lost, 0.0, gamma))
        exact = climb(rows, evaluate(rows, estimate.fit.incidence, latency), max_iterations=3)
        estimate = exact._replace(objectives=estimate.objectives) if exact.converged else estimate
    return estimate._replace(objectives=objectives + estimate.objectives)


def _pivoted(latency: Centred) -> Centred | None:
    """The same covariance, with Γ triangular in the order of its largest pivots, if that is new.

    Below a pivot near zero, the entries can turn along a ridge on which no climb comes to rest.
    """
    was_free = np.asarray(latency.basis.any(axis=0))
    is_free, spin = was_free.copy(), np.eye(len(was_free))
    for block in np.unique(was_free | was_free.T, axis=0):
        if len(own := np.flatnonzero(block)) > 1:
            turn, _, order = linalg.qr(latency.gamma[np.ix_(own, own)].T, pivoting=True)
            spin[np.ix_(own, own[order])] = turn
            is_free[np.ix_(own[order], own[order])] = np.tri(len(own), dtype=bool)
    if np.array_equal(is_free, was_free):
        return None
    return latency.but(
        gamma=latency.gamma @ spin * is_free,
        basis=_basis(is_free),
        effects=latency.effects._replace(modes=latency.effects.modes @ spin),
    )


def refined(rows: FollowUp, fit: CureFit, error: float | None = None) -> CureFit:
    """Under a rule that a finer one would not change; `fit` itself if its own is one.

    `error` is what counts as a change, in place of the default for a rule of that cost.
    """
    with np.errstate(all="ignore"):
        here = expand(rows, fit)
        for axis in np.flatnonzero(centred(fit).gamma.any(axis=0)).tolist():
            while here is not None and (points := _finer(centred(fit), axis, len(rows.time))):
                trial = evaluate(rows, fit.incidence, centred(fit).but(points=points))
                if (there := expand(rows, trial)) is None:
                    break
                change = there.score - here.score
                distance = math.sqrt(abs(change @ ascent_direction(here.information, change)[0]))
                work = math.prod(centred(fit).points) * len(rows.time)
                aim = error or min(_ERROR_PER_WORK * work, LARGEST_ERROR)
                if max(distance, abs(trial.objective - fit.objective)) < aim:
                    break
                fit, here = trial, there
    return fit


def coarsened(rows: FollowUp, fit: CureFit) -> CureFit:
    """Under the next coarser rule, if that is close enough to trace a profile."""
    points = tuple(LADDER[max(LADDER.index(count) - 1, 0)] for count in centred(fit).points)
    trial = evaluate(rows, fit.incidence, centred(fit).but(points=points))
    return trial if abs(trial.objective - fit.objective) < PROFILE_ERROR else fit


def _finer(latency: Centred, axis: int, n_rows: int) -> tuple[int, ...]:
    """The next rule along one effect. Empty at the limits."""
    points, rung = list(latency.points), LADDER.index(latency.points[axis]) + 1
    points[axis] = LADDER[min(rung, len(LADDER) - 1)]
    return tuple(points) if rung < len(LADDER) and math.prod(points) * n_rows <= MOST_WORK else ()
