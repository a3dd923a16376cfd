"""Gehan's rank loss, Σᵢ Σⱼ δᵢ wⱼ max(eⱼ − eᵢ, 0) in the residuals e, and its minimiser.

One sort gives the loss and its slope, so no pairs are formed. The loss is convex and piecewise
linear. BFGS still converges on such a loss if its line search asks only for the weak Wolfe
conditions (Lewis and Overton, 2013); SciPy's asks for the strong ones, and stops at the first kink.
"""

from collections.abc import Callable

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints, floats, lean_kernel
from _modelkit.survival.followup import FollowUp

_STEPS_A_COEFFICIENT = 60
_BISECTIONS = 30
_SMALLEST_STEP = 1e-10

Loss = Callable[[Floats], tuple[float, Floats]]


@lean_kernel
def _pair_balance(order: Ints, events: Floats, weight: Floats, balance: Floats) -> Floats:
    """The loss's slope in each residual: its pairs as the larger, less those as the smaller."""
    below, above = 0.0, 0.0
    for position in range(len(order)):
        low, high = order[position], order[len(order) - 1 - position]
        balance[low] += weight[low] * below
        balance[high] -= events[high] * above
        below += events[low]
        above += weight[high]
    return balance


def minimize_gehan(rows: FollowUp, x: Floats, uncured: Floats, start: Floats) -> Floats:
    """The coefficients of log time on `x`, with each row at risk in proportion to `uncured`."""
    kept = (uncured > 0) & (rows.time > 0)
    x, log_time = x[kept], np.log(rows.time[kept])
    events, weight = floats((rows.weight * rows.event)[kept]), floats((rows.weight * uncured)[kept])
    events, weight = events / events.sum(), weight / weight.sum()
    log_time -= events @ log_time

    def loss(params: Floats) -> tuple[float, Floats]:
        residuals = log_time - x @ params
        balance = _pair_balance(residuals.argsort(), events, weight, np.zeros(len(x)))
        return float(balance @ residuals), -(balance @ x)

    return _bfgs(loss, start)


def _bfgs(loss: Loss, point: Floats) -> Floats:
    inverse, (value, slope) = np.eye(len(point)), loss(point)
    for _ in range(_STEPS_A_COEFFICIENT * len(point)):
        found = _weak_wolfe(loss, point, -inverse @ slope, value, slope)
        if found is None:
            break
        step, value, new_slope = found
        point, change, slope = point + step, new_slope - slope, new_slope
        if np.abs(step).max() < _SMALLEST_STEP:
            break
        projector = np.eye(len(point)) - np.outer(step, change) / (step @ change)
        inverse = projector @ inverse @ projector.T + np.outer(step, step) / (step @ change)
    return point


def _weak_wolfe(
    loss: Loss, point: Floats, direction: Floats, value: float, slope: Floats
) -> tuple[Floats, float, Floats] | None:
    """A step that lowers the loss and flattens its slope, with both. None at the minimum."""
    descent = slope @ direction
    short, long, length = 0.0, np.inf, 1.0
    for _ in range(_BISECTIONS if descent < -1e-18 else 0):
        new_value, new_slope = loss(point + length * direction)
        if not new_value < value + 1e-4 * length * descent:
            long = length
        elif new_slope @ direction < 0.5 * descent:
            short = length
        else:
            return length * direction, new_value, new_slope
        length = (short + long) / 2 if long < np.inf else 2 * length
    return None
