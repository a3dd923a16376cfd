"""Second derivatives of the sparse likelihood: a cheap guess to climb by, and the Hessian."""

from collections.abc import Callable

import numpy as np

from _modelkit.compiled import Floats
from hetglmm.engine.covariance import gamma_entries
from hetglmm.engine.families import GAUSSIAN, NEGATIVE_BINOMIAL, SCALED
from hetglmm.factors.laplace import SparseLaplace

# The step of a forward difference, in each parameter's natural unit.
_DIFFERENCE = 2e-6


def average_information(point: SparseLaplace) -> Floats:
    """Gilmour, Thompson and Cullis's stand-in for minus the Hessian, on the working model.

    It needs solves with H, but no entry of its inverse. The entry of alpha is that of √alpha.
    """
    data, layout, H, w = point.data, point.layout, point.H, np.abs(point.w)
    p, entries, index = len(data.Xt), gamma_entries(layout), H.pattern.unknowns.T
    variates = np.empty((entries.stop + (data.family == GAUSSIAN), len(w)))
    variates[:p] = data.Xt
    scores = H.scatter(np.ascontiguousarray(data.Zt.T), point.s)
    for j, (r, c) in enumerate(zip(layout.rows, layout.cols, strict=True)):
        variates[p + j] = data.Zt[r] * point.modes.take(index[c])
        variates[p + j] += point.U[:, c] * scores.take(index[r])
    if data.family == GAUSSIAN:
        variates[-1] = 2.0 * point.s / w
    products = point.regress(variates, w)[2]
    information = np.zeros((len(point.gradient),) * 2)
    information[:p, :p] = products[:p, :p]
    information[p : len(products), p : len(products)] = 0.5 * products[p:, p:]
    information[entries, entries] += _pull_to_boundary(point)
    if data.family == NEGATIVE_BINOMIAL:
        damped = w / data.weights * (1.0 - w * point.h)
        information[-1, -1] = 2.0 * point.alpha * (data.weights @ damped**2)
        information[-1, -1] += max(-2.0 * point.gradient[-1], 0.0)
    elif data.family in SCALED and data.family != GAUSSIAN:
        information[-1, -1] = 2.0 * (data.nobs - w @ point.h)
    return information


def _pull_to_boundary(point: SparseLaplace) -> Floats:
    """The curvature that Σ = ΓΓᵀ adds where the likelihood falls with Σ. At zero it is all."""
    rows, cols = point.layout.rows, point.layout.cols
    slopes = np.zeros_like(point.slopes)
    slopes[rows, cols], slopes[cols, rows] = point.slopes[rows, cols], point.slopes[cols, rows]
    twice = slopes @ np.linalg.pinv(point.gamma)
    values, vectors = np.linalg.eigh(-0.5 * (twice + twice.T))
    falling = (vectors * values.clip(min=0.0)) @ vectors.T
    return falling[rows[:, None], rows] * (cols[:, None] == cols)


def difference_steps(point: SparseLaplace) -> Floats:
    """A step for each parameter that moves η by the same small share of its spread."""
    data = point.data
    noise = data.nobs / np.abs(point.w).sum() if data.family in SCALED else 1.0
    spread = np.sqrt(noise + np.vdot(point.U, point.U) / len(point.U))
    squares = [np.einsum("ji,ji->j", columns, columns) for columns in (data.Xt, data.Zt)]
    sizes = np.sqrt(np.append(squares[0], squares[1][point.layout.rows]) / len(data.y))
    units = np.ones(len(point.gradient))
    units[: len(sizes)] = spread / np.where(sizes > 0.0, sizes, 1.0)
    return _DIFFERENCE * units


def differenced_hessian(
    height: Callable[[Floats], tuple[float, Floats]],
    params: Floats,
    gradient: Floats,
    steps: Floats,
) -> Floats:
    """Forward differences of the gradient. A parameter whose step is zero is left out."""
    hessian = np.zeros((len(params), len(params)))
    moved = np.flatnonzero(steps)
    for j in moved:
        value, slope = height(params + steps * (np.arange(len(params)) == j))
        hessian[j, moved] = (slope - gradient)[moved] / steps[j] if np.isfinite(value) else np.nan
    return 0.5 * (hessian + hessian.T)
