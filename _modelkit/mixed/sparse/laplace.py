"""The Laplace log-likelihood of several factors, with its exact gradient.

docs/glmm-method.md gives the formulas, in the symbols used here.
"""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.mixed.data import GroupedData, Layout, count_params
from _modelkit.mixed.sparse.elimination import Precision, factorize, gather, invert, scatter, solve
from _modelkit.mixed.terms import fill_terms
from _modelkit.numerics.compiled import Floats, lean_kernel
from _modelkit.numerics.lapack import row_products
from _modelkit.numerics.linalg import cholesky, cholesky_solve
from _modelkit.numerics.vectors import add_scaled, clear, dot, multiply, set_scaled

# On the squared length of the Newton step, in posterior standard deviations.
_MODE_TOLERANCE = 1e-18
# Below this the gain of a step is lost in the rounding of the objective, and no guard is needed.
_MODE_NEARBY = 1e-6
_MODE_EVALUATIONS = 200
# The last point's slopes and curvatures are trusted for a move of this much in any row's η.
_FORESEEABLE = 1.0
# A residual with less than this share of its squared length has lost digits, and is refined.
_CANCELLED = 1e-5


class State(NamedTuple):
    """What an evaluation leaves behind, and its buffers."""

    profile: bool
    reml: bool
    beta: Floats
    gradient: Floats
    slopes: Floats  # the gradient in every entry of Γ, free or not
    fixed_information: Floats  # XᵀV⁻¹X, if β is profiled
    U: Floats
    V: Floats
    T: Floats  # such that slopes = ZᵀT
    effects: Floats  # rows: the modes, their last step, and a spare
    fixed: Floats
    eta: Floats
    s: Floats
    w: Floats
    w1: Floats
    w2: Floats
    h: Floats
    move: Floats  # of η in the modes' last step, and later U a
    stack: Floats  # of columns, each followed by its modes
    products: Floats


def sparse_state(
    data: GroupedData, layout: Layout, H: Precision, profile: bool, reml: bool
) -> State:
    """Allocate, with all modes at zero."""
    (p, n), q, size = data.Xt.shape, layout.rank, count_params(data, layout)
    m = len(H.pattern.starts) - 1
    shapes = [p, size, (q, q), (p * profile,) * 2, (n, q), (n, q), (q, n), (3, m), *[n] * 8]
    return State(profile, reml, *map(np.zeros, [*shapes, (size, n + m), (size, size)]))


@lean_kernel
def linear_laplace(
    data: GroupedData, layout: Layout, H: Precision, b: State, params: Floats, precision: float
) -> float:
    """The log-likelihood of a linear model, or −inf."""
    _load(data, layout, b, params)
    fit = _solve_linear(data, H, b, precision)
    if not math.isfinite(fit):
        return -math.inf
    value = _leverages(H, b)
    clear(b.effects[2], b.effects.shape[1])
    value += _differentiate(data, H, b, params, fit)
    if b.reml:
        value += _restrict(H, b)
    return value if _gather_gradient(data, layout, b) else -math.inf


@lean_kernel
def curved_laplace(
    data: GroupedData,
    layout: Layout,
    H: Precision,
    b: State,
    params: Floats,
    precision: float,
    is_warm: bool,
) -> float:
    """That of any other, but for the normalizer and the slopes in the side predictors.

    `is_warm` says that H and the modes are those of an earlier point.
    """
    _load(data, layout, b, params)
    if is_warm:
        _foresee_modes(H, b)
    for attempt in range(0 if is_warm else 1, 2):  # from the last modes, then from zero
        clear(b.effects[0], attempt * b.effects.shape[1])
        fit = _find_modes(data, H, b, precision)
        if math.isfinite(fit):
            break
    else:
        return -math.inf
    value, a, bend = _leverages(H, b), b.effects[2], b.fixed
    value -= dot(bend, b.move, len(bend))
    scatter(b.U, H.pattern.unknowns, bend, a)
    solve(H, a)
    gather(b.U, H.pattern.unknowns, a, b.move)
    value += _differentiate(data, H, b, params, fit)
    return value if _gather_gradient(data, layout, b) else -math.inf


@lean_kernel
def _load(data: GroupedData, layout: Layout, b: State, params: Floats) -> None:
    """Form U, and η without the random effects."""
    p, n = len(data.Xt), len(data.y)
    set_scaled(b.fixed, 1.0, data.offset, n)
    clear(b.gradient, len(b.gradient))
    for j in range(0 if b.profile else p):
        b.beta[j] = params[j]
        add_scaled(b.fixed, params[j], data.Xt[j], n)
    for j in range(len(layout.rows)):
        z, c, entry = data.Zt[layout.rows[j]], layout.cols[j], params[p + j]
        for i in range(n):  # The diagonal entry of a column comes first.
            b.U[i, c] = entry * z[i] + (b.U[i, c] if layout.rows[j] > c else 0.0)


@lean_kernel
def regress(H: Precision, U: Floats, w: Floats, row: Floats, spare: Floats, step: Floats) -> None:
    """Turn a column c into √|W|(c − UB), followed by its modes B = H⁻¹UᵀWc.

    The inner products of such rows are those of the columns under V⁻¹.
    """
    n, m = len(U), len(step)
    modes, whole = row[n:], dot(row, row, n)
    clear(modes, m)
    for _ in range(2):
        multiply(spare, row, w, n)
        scatter(U, H.pattern.unknowns, spare, step)
        add_scaled(step, -1.0, modes, m)
        solve(H, step)
        gather(U, H.pattern.unknowns, step, spare)
        add_scaled(modes, 1.0, step, m)
        add_scaled(row, -1.0, spare, n)
        if dot(row, row, n) > _CANCELLED * whole:
            break
    for i in range(n):
        row[i] *= math.sqrt(abs(w[i]))


@lean_kernel
def _solve_linear(data: GroupedData, H: Precision, b: State, precision: float) -> float:
    """The modes of a linear model, which one solve finds. Returns Σ log f there."""
    n, p = len(data.y), len(b.fixed_information)
    set_scaled(b.w, precision, data.weights, n)
    if not factorize(H, b.U, b.w):
        return -math.inf
    target = b.stack[p]
    for j in range(p + 1):
        set_scaled(b.stack[j], 1.0, data.Xt[j] if j < p else data.y, n)
        add_scaled(b.stack[j], -1.0, b.fixed, n if j == p else 0)
        regress(H, b.U, b.w, b.stack[j], b.move, b.effects[1])
    row_products(b.stack, p + 1, b.products, H.sizes)
    for j in range(p):
        b.beta[j] = b.products[p, j]
        for k in range(j + 1):
            b.fixed_information[j, k] = b.fixed_information[k, j] = b.products[j, k]
    if not cholesky(b.products, p):
        return -math.inf
    cholesky_solve(b.products, b.beta, p)
    for j in range(p):
        add_scaled(target, -b.beta[j], b.stack[j], len(target))
    set_scaled(b.effects[0], 1.0, target[n:], len(target) - n)
    for i in range(n):
        b.s[i], b.move[i] = target[i] * math.sqrt(b.w[i]), 0.0
    return -0.5 * dot(target, target, n)


@lean_kernel
def _foresee_modes(H: Precision, b: State) -> None:
    """A Newton step from the last point's row terms and H, with no exponential or factoring."""
    modes, step, index = b.effects[0], b.effects[1], H.pattern.unknowns
    gather(b.U, index, modes, b.move)
    for i in range(len(b.move)):
        shift = b.fixed[i] + b.move[i] - b.eta[i]
        b.move[i] = b.s[i] - shift * (b.w[i] + 0.5 * b.w1[i] * shift)
    scatter(b.U, index, b.move, step)
    add_scaled(step, -1.0, modes, len(modes))
    solve(H, step)
    gather(b.U, index, step, b.move)
    for i in range(len(b.move)):
        if not abs(b.move[i]) < _FORESEEABLE:
            return
    add_scaled(modes, 1.0, step, len(modes))


@lean_kernel
def _find_modes(data: GroupedData, H: Precision, b: State, precision: float) -> float:
    """Newton steps, halved until they climb. Returns Σ log f at the maximum."""
    modes, step, score, index = b.effects[0], b.effects[1], b.effects[2], H.pattern.unknowns
    n, m, best, decrement = len(data.y), len(modes), -math.inf, math.inf
    for _ in range(_MODE_EVALUATIONS):
        gather(b.U, index, modes, b.eta)
        add_scaled(b.eta, 1.0, b.fixed, n)
        fit = fill_terms(data, 0, n, precision, b.eta, b.s, b.w, b.w1, b.w2)
        value = fit - 0.5 * dot(modes, modes, m)
        if not (value > best - 1e-14 * abs(best) or decrement < _MODE_NEARBY):
            if best == -math.inf:
                break
            set_scaled(step, 0.5, step, m)
            add_scaled(modes, -1.0, step, m)
            continue
        exact = factorize(H, b.U, b.w)
        if not exact:
            for i in range(n):  # Away from the mode, some links give rows a negative curvature.
                b.w[i] = abs(b.w[i])
            if not factorize(H, b.U, b.w):
                break
        scatter(b.U, index, b.s, score)
        for j in range(m):
            step[j] = score[j] = score[j] - modes[j]
        solve(H, step)
        best, previous = value, decrement
        decrement = dot(score, step, m) if exact else math.inf
        add_scaled(modes, 1.0, step, m)
        if decrement < _MODE_TOLERANCE or 0.5 * previous < decrement < _MODE_NEARBY:
            # The last step is taken to first order, which saves a pass of exponentials.
            gather(b.U, index, step, b.move)
            for i in range(n):
                fit += b.s[i] * b.move[i]
                b.s[i] -= b.w[i] * b.move[i]
                b.eta[i] += b.move[i]
            return fit
    return -math.inf


@lean_kernel
def _leverages(H: Precision, b: State) -> float:
    """Fill in V and h, and put ½ w′h in place of `fixed`. Returns −½ log det H."""
    (n, q), value = b.U.shape, 0.0
    for j in range(b.effects.shape[1]):
        value -= math.log(H.factor[H.pattern.starts[j]])
    invert(H, b.U, b.V)
    clear(b.h, n)
    for c in range(q):
        for i in range(n):
            b.h[i] += b.U[i, c] * b.V[i, c]
    for i in range(n):
        b.fixed[i] = 0.5 * b.w1[i] * b.h[i]
    return value


@lean_kernel
def _differentiate(data: GroupedData, H: Precision, b: State, params: Floats, fit: float) -> float:
    """Fill in T, and the gradient in β and log σ. Returns the value without its determinants."""
    (n, q), index = b.U.shape, H.pattern.unknowns
    modes, a, e = b.effects[0], b.effects[2], b.fixed
    for i in range(n):
        e[i] = b.s[i] - e[i] + b.w[i] * b.move[i]
    for c in range(q):
        for i in range(n):
            b.T[c, i] = e[i] * modes[index[i, c]] - b.s[i] * a[index[i, c]] - b.w[i] * b.V[i, c]
    for j in range(0 if b.profile else len(data.Xt)):
        b.gradient[j] = dot(data.Xt[j], e, n)
    value = data.constant + fit - 0.5 * dot(modes, modes, len(modes))
    if data.density.is_scaled:
        b.gradient[-1] = dot(b.h, b.w, n) + 2.0 * (dot(b.move, b.s, n) - fit) - data.nobs
        value -= data.nobs * params[-1]
    return value


@lean_kernel
def _gather_gradient(data: GroupedData, layout: Layout, b: State) -> bool:
    """Fill in the gradient in Γ. False if any slope is not finite."""
    p, n, total = len(data.Xt), len(data.y), 0.0
    for j in range(len(layout.rows)):
        r, c = layout.rows[j], layout.cols[j]
        b.slopes[c, r] = dot(data.Zt[c], b.T[r], n)
        b.gradient[p + j] = b.slopes[r, c] = dot(data.Zt[r], b.T[c], n)
    for j in range(len(b.gradient)):
        total += b.gradient[j]
    return math.isfinite(total)


@lean_kernel
def _restrict(H: Precision, b: State) -> float:
    """What integrating β out adds to the log-likelihood. Adds its derivatives too."""
    (n, q), index, lower, value = b.U.shape, H.pattern.unknowns, b.products, 0.0
    for j in range(len(b.beta)):
        row = b.stack[j]
        for k in range(j):
            add_scaled(row, -lower[j, k], b.stack[k], len(row))
        set_scaled(row, 1.0 / lower[j, j], row, len(row))
        value += math.log(math.sqrt(2.0 * math.pi) / lower[j, j])
        b.gradient[-1] += dot(row, row, n)
        modes = row[n:]
        for i in range(n):
            score = row[i] * math.sqrt(b.w[i])
            for c in range(q):
                b.T[c, i] += score * modes[index[i, c]]
    return value


@lean_kernel
def restrict_at_beta(
    data: GroupedData, layout: Layout, H: Precision, b: State, leverages: Floats
) -> float:
    """`_restrict` after `curved_laplace`, for normal rows whose σ is a side predictor.

    `leverages` gets its slope in each row's log σ.
    """
    p, n = data.Xt.shape
    for j in range(p):
        set_scaled(b.stack[j], 1.0, data.Xt[j], n)
        regress(H, b.U, b.w, b.stack[j], leverages, b.effects[1])
    row_products(b.stack, p, b.products, H.sizes)
    if not cholesky(b.products, p):
        return -math.inf
    value = _restrict(H, b)
    clear(leverages, n)
    for j in range(p):
        for i in range(n):
            leverages[i] += b.stack[j, i] * b.stack[j, i]
    return value if _gather_gradient(data, layout, b) else -math.inf
