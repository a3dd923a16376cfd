"""The Hessian of the sparse likelihood, from differences of its exact gradient."""

import math
from collections.abc import Callable

import numpy as np

from _modelkit.mixed.sparse.point import SparseLaplace
from _modelkit.numerics.compiled import Floats


def difference_steps(point: SparseLaplace) -> Floats:
    """A step for each parameter that moves η by the same small share of its spread."""
    data, U = point.data, point.state.U
    noise = data.nobs / np.abs(point.state.w).sum() if data.family.plain.is_scaled else 1.0
    spread = np.sqrt(noise + np.vdot(U, U) / len(U))
    squares = [np.einsum("ji,ji->j", columns, columns) for columns in (data.Xt, data.Zt)]
    sizes = np.sqrt(np.append(squares[0], squares[1][point.layout.rows]) / len(data.y))
    units = np.ones(len(point.state.gradient))
    units[: len(sizes)] = spread / np.where(sizes > 0.0, sizes, 1.0)
    return point.difference * units


def differenced_hessian(
    height: Callable[[Floats], tuple[float, Floats]],
    params: Floats,
    gradient: Floats,
    steps: Floats,
    beside_last: bool = False,
) -> Floats:
    """Forward differences of the gradient. A parameter whose step is zero is left out.

    With `beside_last`, the last is such a parameter, but only its own curvature is left out.
    """
    hessian, moved = np.zeros((len(params), len(params))), steps != 0.0
    for j in moved.nonzero()[0].tolist():
        point = params.copy()
        point[j] += steps[j]
        value, slope = height(point)
        hessian[j] = (slope - gradient) / steps[j] if math.isfinite(value) else np.nan
    if beside_last:
        hessian[-1], moved[-1] = hessian[:, -1], True
    hessian[:, ~moved] = 0.0
    return 0.5 * (hessian + hessian.T)
