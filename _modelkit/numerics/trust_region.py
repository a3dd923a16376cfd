"""Newton's method in a trust region."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from _modelkit.numerics.compiled import Floats, lean_kernel
from _modelkit.numerics.linalg import cholesky, cholesky_solve
from _modelkit.numerics.vectors import add_scaled, dot, set_scaled

# Curvature of either sign below this counts as none, so that a flat ridge can be a maximum.
_FLAT = 1e-8
_ACCEPTED, _REJECTED, _ARRIVED, _STUCK = range(4)


class Derivatives(Protocol):
    """Where an objective leaves them, with the state that its next call starts from."""

    @property
    def gradient(self) -> Floats: ...
    @property
    def hessian(self) -> Floats: ...
    @property
    def modes(self) -> Floats: ...


class _Search(NamedTuple):
    """What the objective found at the best point so far, and buffers for the next step."""

    gradient: Floats
    information: Floats
    factor: Floats
    step: Floats
    trial: Floats
    spare: Floats
    state: Floats  # the best value, the gain that the step promises, and the trust radius


def maximize(
    objective: Callable[[Floats], float],
    params: Floats,
    found: Derivatives,
    tolerance: float,
    max_evaluations: int,
    constant: float,
) -> tuple[float, bool, int]:
    """Move `params` to a local maximum. Returns the value, success and evaluations.

    Success means that no direction curves upwards, which rules out a zero standard deviation
    that is merely stationary, and that gᵀ(−Hessian)⁻¹g is below `tolerance`. Only then does
    `found` describe `params`. The parameters should be of order one. `constant` is the part of the
    value that they do not enter, and so has no rounding.
    """
    vectors, squares = np.zeros((3, len(params))), np.zeros((2, len(params), len(params)))
    trial, state = params.copy(), np.array([-math.inf, 0.0, 1.0])
    search = _Search(vectors[0], squares[0], squares[1], vectors[1], trial, vectors[2], state)
    outcome, evaluations, modes = _ACCEPTED, 0, np.zeros(found.modes.shape)
    while outcome <= _REJECTED and evaluations < max_evaluations:
        value, evaluations = objective(trial), evaluations + 1
        outcome = _advance(
            search, params, found.gradient, found.hessian, value, constant, tolerance
        )
        if outcome == _ACCEPTED:
            modes = found.modes.copy()
        elif outcome == _REJECTED:
            found.modes[:] = modes
    return float(state[0]), outcome == _ARRIVED, evaluations


@lean_kernel
def _advance(
    search: _Search,
    params: Floats,
    gradient: Floats,
    hessian: Floats,
    value: float,
    constant: float,
    tolerance: float,
) -> int:
    """Accept or reject the trial point, from what was found there, and choose the next."""
    size, state = len(params), search.state
    best, predicted, radius = state[0], state[1], state[2]
    rounding = 1e-9 + 1e-14 * abs(value - constant)
    gain = value - best + rounding
    length = math.sqrt(dot(search.step, search.step, size))
    if gain > 0.0:
        state[0] = value
        for j in range(size):
            params[j], search.gradient[j] = search.trial[j], gradient[j]
            set_scaled(search.information[j], -1.0, hessian[j], size)
        if _solve(search, _FLAT, size) and dot(search.gradient, search.step, size) < tolerance:
            return _ARRIVED
    elif length < 1e-12:
        return _STUCK
    if not gain > 0.2 * predicted:
        radius = 0.3 * length
    elif gain > 0.7 * predicted:
        radius = max(radius, 2.5 * length)
    state[1], state[2] = _trust_step(search, radius, size), radius
    for j in range(size):
        search.trial[j] = params[j] + search.step[j]
    return _ACCEPTED if gain > 0.0 else _REJECTED


@lean_kernel
def _solve(search: _Search, damping: float, size: int) -> bool:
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
def _trust_step(search: _Search, radius: float, size: int) -> float:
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
def _leave_saddle(search: _Search, radius: float, size: int) -> None:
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
