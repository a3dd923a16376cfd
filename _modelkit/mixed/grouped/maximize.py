"""Newton's method in a trust region, on the exact Hessian of the Laplace log-likelihood."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from _modelkit.mixed.data import GroupedData, Layout, Workspace
from _modelkit.mixed.grouped.laplace import laplace
from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.linalg import cholesky, cholesky_solve
from _modelkit.numerics.vectors import add_scaled, dot, lean_kernel, set_scaled

# Curvature of either sign below this counts as none, so that a flat ridge can be a maximum.
_FLAT = 1e-8
_CLIMBING, _ARRIVED, _STUCK = 0, 1, 2


class Search(NamedTuple):
    """The derivatives and modes at the best point so far, and buffers for the next step."""

    gradient: Floats
    information: Floats
    modes: Floats
    factor: Floats
    step: Floats
    trial: Floats
    spare: Floats
    state: Floats  # the best value, the gain that the step promises, and the trust radius


def search_space(work: Workspace) -> Search:
    """Allocate for `climb`, beside a workspace that holds a Hessian."""
    vector, matrix = work.gradient, work.hessian
    likes = vector, matrix, work.modes, matrix, vector, vector, vector
    return Search._make([*(np.zeros(like.shape) for like in likes), np.zeros(3)])


@lean_kernel
def climb(
    data: GroupedData,
    layout: Layout,
    params: Floats,
    work: Workspace,
    search: Search,
    tolerance: float,
    max_evaluations: int,
) -> tuple[float, bool, int]:
    """Move `params` to a local maximum. Returns the log-likelihood, success and evaluations.

    Success means that no direction curves upwards, which rules out a zero standard deviation
    that is merely stationary, and that gᵀ(−Hessian)⁻¹g is below `tolerance`. Only then does
    `work` describe `params`. The columns should be of order one.
    """
    _begin(search, params)
    for evaluations in range(1, max_evaluations + 1):
        value = laplace(data, layout, search.trial, work)
        outcome = _advance(search, params, work, value, data.constant, tolerance)
        if outcome != _CLIMBING:
            return search.state[0], outcome == _ARRIVED, evaluations
    return search.state[0], False, max_evaluations


def climb_by(
    objective: Callable[[Floats], float],
    params: Floats,
    work: Workspace,
    search: Search,
    tolerance: float,
    max_evaluations: int,
    constant: float,
) -> tuple[float, bool, int]:
    """`climb` on any log-likelihood that leaves its derivatives in `work` and has this constant."""
    _begin(search, params)
    outcome, evaluations = _CLIMBING, 0
    while outcome == _CLIMBING and evaluations < max_evaluations:
        outcome = _advance(search, params, work, objective(search.trial), constant, tolerance)
        evaluations += 1
    return float(search.state[0]), outcome == _ARRIVED, evaluations


@lean_kernel
def _begin(search: Search, params: Floats) -> None:
    search.state[0], search.state[1], search.state[2] = -math.inf, 0.0, 1.0
    for j in range(len(params)):
        search.step[j], search.trial[j] = 0.0, params[j]


@lean_kernel
def _advance(
    search: Search, params: Floats, work: Workspace, value: float, constant: float, tolerance: float
) -> int:
    """Accept or reject the trial point, whose log-likelihood is `value`, and choose the next."""
    size, state = len(params), search.state
    best, predicted, radius = state[0], state[1], state[2]
    rounding = 1e-9 + 1e-14 * abs(value - constant)
    gain = value - best + rounding
    length = math.sqrt(dot(search.step, search.step, size))
    if gain > 0.0:
        state[0] = value
        set_scaled(params, 1.0, search.trial, size)
        _remember(work, search, size)
        if _solve(search, _FLAT, size) and dot(search.gradient, search.step, size) < tolerance:
            return _ARRIVED
    elif length < 1e-12:
        return _STUCK
    else:
        for k in range(len(work.modes)):
            set_scaled(work.modes[k], 1.0, search.modes[k], work.modes.shape[1])
    if not gain > 0.2 * predicted:
        radius = 0.3 * length
    elif gain > 0.7 * predicted:
        radius = max(radius, 2.5 * length)
    state[1], state[2] = _trust_step(search, radius, size), radius
    for j in range(size):
        search.trial[j] = params[j] + search.step[j]
    return _CLIMBING


@lean_kernel
def _remember(work: Workspace, search: Search, size: int) -> None:
    for j in range(size):
        search.gradient[j] = work.gradient[j]
        set_scaled(search.information[j], -1.0, work.hessian[j], size)
    for k in range(len(work.modes)):
        set_scaled(search.modes[k], 1.0, work.modes[k], work.modes.shape[1])


@lean_kernel
def _solve(search: Search, damping: float, size: int) -> bool:
    """Set the step to (information + damping)⁻¹ gradient, if that matrix is positive definite."""
    for j in range(size):
        set_scaled(search.factor[j], 1.0, search.information[j], j + 1)
        search.factor[j, j] += damping + 1e-14 * abs(search.factor[j, j])
        search.step[j] = search.gradient[j]
    if not cholesky(search.factor, size):
        return False
    cholesky_solve(search.factor, search.step, size)
    return True


@lean_kernel
def _trust_step(search: Search, radius: float, size: int) -> float:
    """Set the best step of about `radius` or less, and return the gain that it promises.

    The damping is found by Moré and Sorensen's safeguarded Newton iteration.
    """
    step, spare = search.step, search.spare
    low = damping = _FLAT
    high = math.sqrt(dot(search.gradient, search.gradient, size)) / radius + 2.0 * _FLAT
    for j in range(size):
        high += 1.01 * math.sqrt(dot(search.information[j], search.information[j], size))
    for _ in range(100):
        proposal = 0.0
        if _solve(search, damping, size):
            length = math.sqrt(dot(step, step, size))
            if length > 1.2 * radius:
                low = damping
            elif damping == _FLAT or length > 0.8 * radius:
                break
            elif damping < 1.02 * low:
                _leave_saddle(search, radius, size)
                break
            else:
                high = damping
            set_scaled(spare, 1.0, step, size)
            cholesky_solve(search.factor, spare, size)
            proposal = damping + (length / radius - 1.0) * length**2 / dot(step, spare, size)
        else:
            low = damping
        damping = proposal if low < proposal < high else max(math.sqrt(low * high), 0.01 * high)
    promise = dot(search.gradient, step, size)
    for j in range(size):
        promise -= 0.5 * step[j] * dot(search.information[j], step, size)
    return promise


@lean_kernel
def _leave_saddle(search: Search, radius: float, size: int) -> None:
    """Extend a short step along the direction that curves upwards most, by inverse iteration."""
    step, direction = search.step, search.spare
    for j in range(size):
        direction[j] = 1.0 / (j + math.pi)
    for _ in range(4):
        cholesky_solve(search.factor, direction, size)
        set_scaled(direction, 1.0 / math.sqrt(dot(direction, direction, size)), direction, size)
    along = dot(direction, step, size)
    reach = math.sqrt(along**2 + radius**2 - dot(step, step, size))
    add_scaled(step, (reach if along >= 0.0 else -reach) - along, direction, size)
