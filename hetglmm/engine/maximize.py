"""Newton's method in a trust region, on the exact Hessian of the Laplace log-likelihood."""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.compiled import Floats
from _modelkit.linalg import cholesky, cholesky_solve
from hetglmm.engine.data import GroupedData, Layout, Workspace
from hetglmm.engine.laplace import laplace
from hetglmm.engine.vectors import add_scaled, clear, dot, lean_kernel, set_scaled

# Curvature of either sign below this counts as none, so that a flat ridge can be a maximum.
_FLAT = 1e-8


class Search(NamedTuple):
    """The derivatives and modes at the best point so far, and buffers for the next step."""

    gradient: Floats
    information: Floats
    modes: Floats
    factor: Floats
    step: Floats
    trial: Floats
    spare: Floats


def search_space(work: Workspace) -> Search:
    """Allocate for `climb`, beside a workspace that holds a Hessian."""
    vector, matrix = work.gradient, work.hessian
    return Search._make(
        np.zeros_like(like) for like in (vector, matrix, work.modes, matrix, vector, vector, vector)
    )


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
    size = len(params)
    best, predicted, radius = -math.inf, 0.0, 1.0
    clear(search.step, size)
    for evaluations in range(1, max_evaluations + 1):
        for j in range(size):
            search.trial[j] = params[j] + search.step[j]
        value = laplace(data, layout, search.trial, work)
        rounding = 1e-9 + 1e-14 * abs(value - data.constant)
        gain = value - best + rounding
        length = math.sqrt(dot(search.step, search.step, size))
        if gain > 0.0:
            best = value
            set_scaled(params, 1.0, search.trial, size)
            _remember(work, search, size)
            if _solve(search, _FLAT, size) and dot(search.gradient, search.step, size) < tolerance:
                return best, True, evaluations
        elif evaluations == 1 or length < 1e-12:
            return best, False, evaluations
        else:
            for k in range(len(work.modes)):
                set_scaled(work.modes[k], 1.0, search.modes[k], layout.rank)
        if not gain > 0.2 * predicted:
            radius = 0.3 * length
        elif gain > 0.7 * predicted:
            radius = max(radius, 2.5 * length)
        predicted = _trust_step(search, radius, size)
    return best, False, max_evaluations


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
