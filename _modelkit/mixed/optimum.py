"""The search for the highest maximum, with variances on the boundary set to exactly zero."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from _modelkit.mixed.choice import sparse_integral
from _modelkit.mixed.conditioning import (
    Conditioned,
    diagonal_params,
    from_data_scale,
    principal_axes,
)
from _modelkit.mixed.covariance import gamma_entries, unpack_gamma
from _modelkit.mixed.data import count_params
from _modelkit.mixed.grouped.likelihood import log_likelihood
from _modelkit.mixed.grouped.next_order import grouped_error_slope
from _modelkit.mixed.integrals import Integral, Rule
from _modelkit.mixed.sparse.data import Levels
from _modelkit.mixed.workspace import Workspace, workspace
from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.linalg import cholesky
from _modelkit.numerics.trust_region import maximize

# On the squared distance to the maximum, in standard errors.
TOLERANCE = 1e-10
_MAX_EVALUATIONS, _ROUGH_EVALUATIONS = 300, 100
# A search that has not arrived after so many evaluations turns to the principal axes.
_ROUND_EVALUATIONS = 25
# An SD below this, in units of η or of σ, is set to zero if that costs no more than `_NO_LOSS`.
SMALL_SD = 0.03
_NO_LOSS = 1e-8
# Other starts are tried if few groups inform a variance, or one is zero without many groups.
_FEW_GROUPS = 4.0
_MANY_GROUPS = 50
SAME_HEIGHT = 1e-6
# A climb that gets this far is heading for infinity, and other starts would follow it.
_RUNAWAY = 1e3


class Optimum(NamedTuple):
    """Where a climb ended. `work` holds the derivatives and modes there."""

    frame: Conditioned
    params: Floats
    work: Workspace
    loglik: float
    converged: bool
    evaluations: int


class Optimizer:
    """The likelihood of one grouping factor, and the way up it."""

    def __init__(self, levels: Levels, frame: Conditioned) -> None:
        self._levels = levels._replace(owners=levels.owners[frame.kept])

    def workspace(self, frame: Conditioned) -> Workspace:
        return workspace(frame.data, frame.layout, hessian=True)

    def start(self, frame: Conditioned) -> Floats:
        """Where the first climb begins."""
        return cold_start(frame, 0.6)

    def height(self, frame: Conditioned, work: Workspace, params: Floats) -> float:
        """The log-likelihood, with its derivatives and modes left in `work`."""
        chain = frame.data.family.from_searched(params)
        value = log_likelihood(frame.data, frame.layout, chain.params, work)
        if math.isfinite(value):
            chain.pull_back(work.gradient, work.hessian)
        return value

    def value(self, frame: Conditioned, work: Workspace, params: Floats) -> float:
        """The log-likelihood alone. `work` may be left in any state."""
        return self.height(frame, work, params)

    def maximize(
        self, frame: Conditioned, params: Floats, work: Workspace, known: float
    ) -> tuple[float, bool, int]:
        """One round of `trust_region.maximize`.

        A climb that arrives at the height `known` is of no further use, and need not confirm it.
        """
        height = partial(self.height, frame, work)
        return maximize(height, params, work, TOLERANCE, _ROUND_EVALUATIONS, frame.data.constant)

    def error_slope(self, optimum: Optimum) -> Floats:
        """The gradient of the first term that Laplace's approximation leaves out."""
        frame, params, work = optimum[:3]
        return grouped_error_slope(frame.data, frame.layout, params, work)

    def integral(self, frame: Conditioned, rule: Rule) -> Integral:
        """A more accurate likelihood of the same rows."""
        return sparse_integral(frame.data, self._levels, frame.blocks, rule)


def bounded_extras(frame: Conditioned) -> list[int]:
    """The places of the extras that can be exactly zero, and are even about it as an SD is."""
    first = gamma_entries(frame.layout).stop
    return [first + j for j, extra in enumerate(frame.data.family.extras) if extra.reaches_zero]


def residual_sd(frame: Conditioned, params: Floats) -> float:
    """σ in the frame's units, or 1 for a family without it."""
    return float(np.exp(params[-1])) if frame.data.family.is_scaled else 1.0


def ascend(
    frame: Conditioned,
    params: Floats,
    optimizer: Optimizer,
    known: float = np.inf,
    most: int = _MAX_EVALUATIONS,
) -> Optimum:
    """Climb to a local maximum. Near the boundary, confirm it on the principal axes.

    A climb that returns to the height of a `known` maximum stops there, as not converged.
    """
    layout, params = frame.layout, params.copy()
    work = optimizer.workspace(frame)
    total, turned = 0, False
    while True:
        loglik, converged, used = optimizer.maximize(frame, params, work, known)
        total += used
        if converged and abs(loglik - known) < SAME_HEIGHT:
            return Optimum(frame, params, work, known, False, total)
        gamma = unpack_gamma(layout, params)
        small = SMALL_SD * residual_sd(frame, params)
        extras = [place for place in bounded_extras(frame) if abs(params[place]) < SMALL_SD]
        if converged and _exceeds(gamma @ gamma.T, small * small):
            reached = Optimum(frame, params, work, loglik, True, total)
            return _to_boundary(reached, extras, optimizer) if extras else reached
        frame, sds = principal_axes(frame, gamma)
        params = diagonal_params(frame, params, sds)
        work.modes[:] = 0.0
        if (converged and turned) or total >= most or not np.isfinite(loglik):
            reached = Optimum(frame, params, work, loglik, converged, total)
            diagonal = len(layout.fixed) + np.flatnonzero(layout.rows == layout.cols)
            slight = diagonal[np.argsort(sds)[: np.count_nonzero(sds < small)]].tolist()
            return _to_boundary(reached, slight + extras, optimizer)
        turned = converged


def _to_boundary(optimum: Optimum, places: list[int], optimizer: Optimizer) -> Optimum:
    """Set to zero each of these parameters in turn, if the likelihood cannot tell it from zero."""
    frame, params, work = optimum[:3]
    for place in places:
        trial = np.where(np.arange(len(params)) == place, 0.0, params)
        if optimizer.value(frame, work, trial) > optimum.loglik - _NO_LOSS:
            params = trial
    return optimum._replace(params=params, loglik=optimizer.height(frame, work, params))


def cold_start(frame: Conditioned, sd: float) -> Floats:
    """The least-squares β, and independent effects of one SD."""
    params = np.zeros(count_params(frame.data, frame.layout))
    data, first = frame.data, gamma_entries(frame.layout).stop
    if len(data.Wt):
        start = data.family.starting_sides(data.y, data.family.mean(data.offset), data.weights)
        # That is each side predictor's constant, as its white columns add up to it.
        params[first : first + len(start)] = start * np.average(data.Wt, 1, data.weights)
    return diagonal_params(frame, params, np.full(frame.layout.rank, sd))


def highest_maximum(
    frame: Conditioned,
    start: Floats | None,
    optimizer: Optimizer,
    has_maximum: bool = True,
    is_rough: bool = False,
) -> tuple[Optimum, int]:
    """The best maximum found, and the number of starts. `start` is on the data's scale.

    A search that `is_rough` only starts another, so it gives up early and is not tried again.
    """
    climb = partial(
        ascend, optimizer=optimizer, most=_ROUGH_EVALUATIONS if is_rough else _MAX_EVALUATIONS
    )
    if start is None:
        best = climb(frame, optimizer.start(frame))
    else:
        turned, params, sds = from_data_scale(frame, start)
        floor = SMALL_SD * residual_sd(turned, params)
        best = climb(turned, diagonal_params(turned, params, sds.clip(min=floor)))
    if not (has_maximum and _may_have_rivals(best)) or (is_rough and not best.converged):
        return best, 1
    starts = [(frame, cold_start(frame, 0.1)), (frame, cold_start(frame, 3.0))]
    starts += _without_weakest_axis(best)
    evaluations = best.evaluations
    for place in starts:
        rival = climb(*place, known=best.loglik if best.converged else np.inf)
        evaluations += rival.evaluations
        # Between equals, keep the earlier unless only the later passed the test.
        margin = -SAME_HEIGHT if rival.converged > best.converged else SAME_HEIGHT
        if rival.loglik > best.loglik + margin:
            best = rival
    return best._replace(evaluations=evaluations), 1 + len(starts)


def _may_have_rivals(optimum: Optimum) -> bool:
    """Whether some variance rests on so few groups that the likelihood may have other peaks."""
    if not optimum.converged:
        return bool(np.all(np.abs(optimum.params) < _RUNAWAY))
    # At a maximum, the eigenvalues of Σααᵀ count the groups that inform each direction.
    modes, repeats = optimum.work.modes, optimum.frame.data.repeats
    if len(repeats):
        modes = modes * np.sqrt(repeats)[:, None]
    if max(len(modes), repeats.sum()) >= _MANY_GROUPS:
        modes = modes[:, unpack_gamma(optimum.frame.layout, optimum.params).any(axis=0)]
    return not _exceeds(modes.T @ modes, _FEW_GROUPS)


def _exceeds(symmetric: Floats, least: float) -> bool:
    """Whether every eigenvalue is above `least`."""
    return cholesky(symmetric - least * np.eye(len(symmetric)), len(symmetric))


def _without_weakest_axis(optimum: Optimum) -> list[tuple[Conditioned, Floats]]:
    """A start on the nearest face of the boundary, unless every variance is zero already."""
    frame, sds = principal_axes(optimum.frame, unpack_gamma(optimum.frame.layout, optimum.params))
    if not sds.any():
        return []
    sds[np.where(sds > 0.0, sds, np.inf).argmin()] = 0.0
    return [(frame, diagonal_params(frame, optimum.params, sds))]
