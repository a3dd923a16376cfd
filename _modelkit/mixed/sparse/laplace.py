"""The Laplace log-likelihood of several factors, with its exact gradient.

docs/glmm-method.md gives the formulas, in the symbols used here.
"""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.families.densities import (
    GAUSSIAN,
    GAUSSIAN_LOG,
    NEGATIVE_BINOMIAL,
    alpha_terms,
    family_terms,
    row_terms,
)
from _modelkit.mixed.data import GroupedData, Layout, count_params
from _modelkit.mixed.sparse.elimination import Precision, factorize, gather, invert, scatter, solve
from _modelkit.numerics.compiled import Floats
from _modelkit.numerics.lapack import row_products
from _modelkit.numerics.linalg import cholesky, cholesky_solve
from _modelkit.numerics.vectors import add_scaled, clear, dot, lean_kernel, multiply, set_scaled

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
    shapes = [p, size, (q, q), (p * profile,) * 2, (n, q), (n, q), (q, n), (3, m), *[n] * 7]
    return State(profile, reml, *map(np.zeros, [*shapes, (size, n + m), (size, size)]))


@lean_kernel
def sparse_laplace(
    data: GroupedData, layout: Layout, H: Precision, b: State, params: Floats, is_warm: bool
) -> float:
    """The log-likelihood but for `likelihood.normalizer`, or −inf.

    `is_warm` says that H and the modes are those of an earlier point.
    """
    p, n, modes = len(data.Xt), len(data.y), b.effects[0]
    is_scaled = data.family == GAUSSIAN or data.family >= GAUSSIAN_LOG
    log_sd = params[-1] if is_scaled else 0.0
    excess = params[-1] if data.family == NEGATIVE_BINOMIAL else 0.0
    precision = math.exp(-2.0 * log_sd)
    set_scaled(b.fixed, 1.0, data.offset, n)
    for j in range(0 if b.profile else p):
        b.beta[j] = params[j]
        add_scaled(b.fixed, params[j], data.Xt[j], n)
    for j in range(len(layout.rows)):
        z, c, entry = data.Zt[layout.rows[j]], layout.cols[j], params[p + j]
        for i in range(n):  # The diagonal entry of a column comes first.
            b.U[i, c] = entry * z[i] + (b.U[i, c] if layout.rows[j] > c else 0.0)

    fit = -math.inf
    if data.family == GAUSSIAN:
        fit = _solve_linear(data, H, b, precision)
    else:
        if is_warm:
            _foresee_modes(H, b)
        for attempt in range(0 if is_warm else 1, 2):  # from the last modes, then from zero
            clear(modes, attempt * len(modes))
            fit = _find_modes(data, H, b, precision, excess)
            if math.isfinite(fit):
                break
    if not math.isfinite(fit):
        return -math.inf
    value = data.constant - data.nobs * log_sd + fit
    value -= 0.5 * (dot(modes, modes, len(modes)) + _differentiate(data, H, b, excess))
    if is_scaled:
        b.gradient[-1] = dot(b.h, b.w, n) + 2.0 * (dot(b.move, b.s, n) - fit) - data.nobs
    if b.reml:
        value += _restrict(H, b)
    for j in range(len(layout.rows)):
        r, c = layout.rows[j], layout.cols[j]
        b.slopes[c, r] = dot(data.Zt[c], b.T[r], n)
        b.gradient[p + j] = b.slopes[r, c] = dot(data.Zt[r], b.T[c], n)
    for slope in b.gradient:
        if not math.isfinite(slope):
            return -math.inf
    return value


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
def _find_modes(
    data: GroupedData, H: Precision, b: State, precision: float, excess: float
) -> float:
    """Newton steps, halved until they climb. Returns Σ log f at the maximum."""
    modes, step, score, index = b.effects[0], b.effects[1], b.effects[2], H.pattern.unknowns
    n, m, best, decrement = len(data.y), len(modes), -math.inf, math.inf
    for _ in range(_MODE_EVALUATIONS):
        gather(b.U, index, modes, b.eta)
        fit = 0.0
        for i in range(n):
            eta = b.eta[i] = b.eta[i] + b.fixed[i]
            if data.family <= GAUSSIAN:  # These are small enough for the compiler to inline.
                terms = row_terms(data.family, data.y[i], eta)
            else:
                terms = family_terms(data.family, data.y[i], eta, excess)
            weight = data.weights[i] * precision
            fit += weight * terms[0]
            b.s[i], b.w[i], b.w1[i] = weight * terms[1], weight * terms[2], weight * terms[3]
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
def _differentiate(data: GroupedData, H: Precision, b: State, excess: float) -> float:
    """Fill in T, and the gradient in β and alpha. Returns log det H."""
    (n, q), index = b.U.shape, H.pattern.unknowns
    modes, a, e = b.effects[0], b.effects[2], b.fixed
    log_det = 0.0
    for j in range(len(modes)):
        log_det += 2.0 * math.log(H.factor[H.pattern.starts[j]])
    invert(H, b.U, b.V)
    clear(b.h, n)
    for c in range(q):
        for i in range(n):
            b.h[i] += b.U[i, c] * b.V[i, c]
    for i in range(n):
        e[i] = 0.5 * b.w1[i] * b.h[i]
    if data.family == GAUSSIAN:
        clear(a, len(a))
    else:
        log_det += 2.0 * dot(e, b.move, n)
        scatter(b.U, index, e, a)
        solve(H, a)
        gather(b.U, index, a, b.move)
    for i in range(n):
        e[i] = b.s[i] - e[i] + b.w[i] * b.move[i]
    for c in range(q):
        for i in range(n):
            b.T[c, i] = e[i] * modes[index[i, c]] - b.s[i] * a[index[i, c]] - b.w[i] * b.V[i, c]
    for j in range(0 if b.profile else len(data.Xt)):
        b.gradient[j] = dot(data.Xt[j], e, n)
    if data.family == NEGATIVE_BINOMIAL:
        slope = 0.0
        for i in range(n):
            terms = alpha_terms(data.y[i], b.eta[i], excess)
            slope += data.weights[i] * (terms[0] - b.move[i] * terms[1] - 0.5 * b.h[i] * terms[2])
        b.gradient[-1] = slope
    return log_det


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
