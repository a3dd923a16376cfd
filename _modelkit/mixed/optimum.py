"""The search for the highest maximum, with variances on the boundary set to exactly zero."""

from functools import partial
from typing import NamedTuple

import numpy as np

from _modelkit.families.densities import NEGATIVE_BINOMIAL, SCALED
from _modelkit.mixed.conditioning import Frame, diagonal_params, from_data_scale, principal_axes
from _modelkit.mixed.covariance import unpack_gamma
from _modelkit.mixed.data import Workspace, count_params, workspace
from _modelkit.mixed.grouped.likelihood import objective
from _modelkit.mixed.grouped.maximize import climb, climb_by, search_space
from _modelkit.mixed.grouped.next_order import grouped_error_slope
from _modelkit.mixed.integrals import Integral, Rule, grouped_integral
from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.interrupts import interruptibly
from _modelkit.numerics.linalg import cholesky

# On the squared distance to the maximum, in standard errors.
TOLERANCE = 1e-10
_MAX_EVALUATIONS = 300
# A climb returns to Python after this many evaluations, or multiplications, to turn the axes.
_ROUND_EVALUATIONS = 25
_ROUND_WORK = 3e9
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

    frame: Frame
    params: Floats
    work: Workspace
    loglik: float
    converged: bool
    evaluations: int


class Climber:
    """The likelihood of one grouping factor, and the way up it."""

    def workspace(self, frame: Frame) -> Workspace:
        return workspace(frame.data, frame.layout, hessian=True)

    def start(self, frame: Frame) -> Floats:
        """Where the first climb begins."""
        return cold_start(frame, 0.6)

    def height(self, frame: Frame, work: Workspace, params: Floats) -> float:
        """The log-likelihood, with its derivatives and modes left in `work`."""
        return objective(frame.data, frame.layout, work, params)

    def climb(
        self, frame: Frame, params: Floats, work: Workspace, budget: int, known: float
    ) -> tuple[float, bool, int]:
        """As `maximize.climb`. `budget` limits the evaluations that one kernel call makes.

        A climb that arrives at the height `known` is of no further use, and need not confirm it.
        """
        data, search = frame.data, search_space(work)
        if not data.tally.size:
            arguments = data, frame.layout, params, work, search, TOLERANCE, budget
            return interruptibly(budget * _cost(frame), climb, *arguments)
        height = partial(self.height, frame, work)
        return climb_by(height, params, work, search, TOLERANCE, _ROUND_EVALUATIONS, data.constant)

    def error_slope(self, optimum: Optimum) -> Floats:
        """The gradient of the first term that Laplace's approximation leaves out."""
        frame, params, work = optimum[:3]
        return grouped_error_slope(frame.data, frame.layout, params, work)

    def integral(self, frame: Frame, rule: Rule) -> Integral:
        """A more accurate likelihood of the same rows."""
        return grouped_integral(frame.data, frame.blocks, rule)


LAPLACE = Climber()


def _cost(frame: Frame) -> int:
    """Roughly the multiplications of one evaluation with its Hessian."""
    size = count_params(frame.data, frame.layout)
    return len(frame.data.y) * (100 + size * (size + frame.layout.rank**2))


def residual_sd(frame: Frame, params: Floats) -> float:
    """σ in the frame's units, or 1 for a family without it."""
    return float(np.exp(params[-1])) if frame.data.family in SCALED else 1.0


def ascend(
    frame: Frame, params: Floats, climber: Climber = LAPLACE, known: float = np.inf
) -> Optimum:
    """Climb to a local maximum. Near the boundary, confirm it on the principal axes.

    A climb that returns to the height of a `known` maximum stops there, as not converged.
    """
    layout, params = frame.layout, params.copy()
    work = climber.workspace(frame)
    budget = int(min(max(_ROUND_WORK / _cost(frame), 5), _ROUND_EVALUATIONS))
    total, turned = 0, False
    while True:
        loglik, converged, used = climber.climb(frame, params, work, budget, known)
        total += used
        if converged and abs(loglik - known) < SAME_HEIGHT:
            return Optimum(frame, params, work, known, False, total)
        gamma = unpack_gamma(layout, params)
        small = SMALL_SD * residual_sd(frame, params)
        if converged and _exceeds(gamma @ gamma.T, small * small):
            return _zero_small_alpha(Optimum(frame, params, work, loglik, True, total), climber)
        frame, sds = principal_axes(frame, gamma)
        params = diagonal_params(frame, params, sds)
        work.modes[:] = 0.0
        if (converged and turned) or total >= _MAX_EVALUATIONS or not np.isfinite(loglik):
            reached = Optimum(frame, params, work, loglik, converged, total)
            return _zero_small_alpha(_zero_small_sds(reached, sds, small, climber), climber)
        turned, budget = converged, min(budget + 1, _ROUND_EVALUATIONS)


def _zero_small_sds(optimum: Optimum, sds: Floats, small: float, climber: Climber) -> Optimum:
    """Set to zero every principal SD that the likelihood cannot tell from zero."""
    frame, params, work = optimum[:3]
    height = partial(climber.height, frame, work)
    for axis in np.argsort(sds):
        if sds[axis] < small:
            fewer = np.where(np.arange(len(sds)) == axis, 0.0, sds)
            trial = diagonal_params(frame, params, fewer)
            if height(trial) > optimum.loglik - _NO_LOSS:
                params, sds = trial, fewer
    return optimum._replace(params=params, loglik=height(params))


def _zero_small_alpha(optimum: Optimum, climber: Climber) -> Optimum:
    """Make a negative binomial exactly Poisson if the likelihood cannot tell them apart."""
    frame, params, work = optimum[:3]
    if frame.data.family != NEGATIVE_BINOMIAL or abs(params[-1]) >= SMALL_SD:
        return optimum
    height = partial(climber.height, frame, work)
    poisson = np.append(params[:-1], 0.0)
    if height(poisson) > optimum.loglik - _NO_LOSS:
        params = poisson
    return optimum._replace(params=params, loglik=height(params))


def cold_start(frame: Frame, sd: float) -> Floats:
    """The least-squares β, and independent effects of one SD."""
    params = np.zeros(count_params(frame.data, frame.layout))
    if frame.data.family == NEGATIVE_BINOMIAL:
        params[-1] = 0.6
    return diagonal_params(frame, params, np.full(frame.layout.rank, sd))


def highest_maximum(
    frame: Frame, start: Floats | None, climber: Climber = LAPLACE
) -> tuple[Optimum, int]:
    """The best maximum found, and the number of starts. `start` is on the data's scale."""
    if start is None:
        best = ascend(frame, climber.start(frame), climber)
    else:
        turned, params, sds = from_data_scale(frame, start)
        floor = SMALL_SD * residual_sd(turned, params)
        best = ascend(turned, diagonal_params(turned, params, sds.clip(min=floor)), climber)
    if not _may_have_rivals(best):
        return best, 1
    starts = [(frame, cold_start(frame, 0.1)), (frame, cold_start(frame, 3.0))]
    starts += _without_weakest_axis(best)
    evaluations = best.evaluations
    for place in starts:
        rival = ascend(*place, climber, best.loglik if best.converged else np.inf)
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


def _without_weakest_axis(optimum: Optimum) -> list[tuple[Frame, Floats]]:
    """A start on the nearest face of the boundary, unless every variance is zero already."""
    frame, sds = principal_axes(optimum.frame, unpack_gamma(optimum.frame.layout, optimum.params))
    if not sds.any():
        return []
    sds[np.where(sds > 0.0, sds, np.inf).argmin()] = 0.0
    return [(frame, diagonal_params(frame, optimum.params, sds))]
