"""The Laplace log-likelihood with its exact gradient and Hessian.

docs/glmm-method.md derives the formulas, in the symbols used here.
"""

import math

from _modelkit.mixed.data import GroupedData, Layout
from _modelkit.mixed.terms import fill_side_terms, fill_terms
from _modelkit.mixed.workspace import SideScratch, Workspace
from _modelkit.numerics.compiled import Floats, inlined, lean_kernel
from _modelkit.numerics.linalg import cholesky, cholesky_inverse, cholesky_solve
from _modelkit.numerics.vectors import (
    add_scaled,
    clear,
    dot,
    multiply,
    row_dots,
    set_scaled,
    weighted_dot,
)

# On the squared length of the Newton step, in posterior standard deviations.
_MODE_TOLERANCE = 1e-14
# Below this the gain of a step is lost in the rounding of the objective, and no guard is needed.
_MODE_NEARBY = 1e-6
_MODE_EVALUATIONS = 200


@lean_kernel
def laplace(
    data: GroupedData, layout: Layout, params: Floats, work: Workspace, sides: SideScratch | None
) -> float:
    """The kernel of `log_likelihood`, which lacks the family's normalizer."""
    size = len(layout.fixed) + len(layout.rows) + len(data.Wt)
    second_order = len(work.hessian) > 0
    log_sd = params[size] if data.density.is_scaled else 0.0
    precision = math.exp(-2.0 * log_sd)
    clear(work.gradient, size)
    clear(work.scratch.joint_gradient, size)
    for j in range(len(work.hessian)):
        clear(work.hessian[j], size)

    joint = penalty = log_det = 0.0
    repeats = 1.0  # The derivatives are summed in units of the current group's repeats.
    for k in range(len(data.starts) - 1):
        if len(data.repeats):
            _scale_derivatives(work.gradient, work.hessian, repeats / data.repeats[k], size)
            repeats = data.repeats[k]
        for _ in range(2):  # from the warm start, and from zero if that fails
            load_group(data, layout, params, work, k)
            peak = find_mode(data, layout.rank, precision, work, k)
            if math.isfinite(peak):
                break
            clear(work.modes[k], layout.rank)
        else:
            return -math.inf
        joint += repeats * peak
        log_det += repeats * _add_gradient(data, layout, work, k)
        penalty += dot(work.modes[k], work.modes[k], layout.rank)
        if second_order:
            _differentiate_mode(data, layout, work, k)
            _add_hessian(data, layout, work, k)
        if sides is not None:
            _add_sides(data, layout, precision, work, sides, k)

    _scale_derivatives(work.gradient, work.hessian, repeats, size)
    if second_order:
        for j in range(size):
            for i in range(j + 1):
                work.hessian[i, j] = work.hessian[j, i] = work.hessian[i, j] + work.hessian[j, i]
    if data.density.is_scaled:
        _differentiate_scale(
            layout, params, size, work, -2.0 * joint - data.nobs, 4 * joint + 2 * penalty
        )
    return data.constant - data.nobs * log_sd + joint - 0.5 * log_det


@lean_kernel
def _scale_derivatives(gradient: Floats, hessian: Floats, scale: float, size: int) -> None:
    set_scaled(gradient, scale, gradient, size)
    for j in range(min(size, len(hessian))):
        set_scaled(hessian[j], scale, hessian[j], size)


@inlined
@lean_kernel
def load_group(data: GroupedData, layout: Layout, params: Floats, work: Workspace, k: int) -> None:
    """Form U = ZΓ, and η at the warm start."""
    first, n = data.starts[k], data.starts[k + 1] - data.starts[k]
    p, U, eta = len(layout.fixed), work.scratch.U, work.eta[first:]
    set_scaled(eta, 1.0, data.offset[first:], n)
    for j in range(p):
        add_scaled(eta, params[j], data.Xt[layout.fixed[j]][first:], n)
    for c in range(layout.rank):
        clear(U[c], n)
    for j in range(len(layout.rows)):
        add_scaled(U[layout.cols[j]], params[p + j], data.Zt[layout.rows[j]][first:], n)
    for c in range(layout.rank):
        add_scaled(eta, work.modes[k, c], U[c], n)


@inlined
@lean_kernel
def find_mode(data: GroupedData, rank: int, precision: float, work: Workspace, k: int) -> float:
    """Maximise Σ log f − ½‖α‖² by Newton steps, halved until they climb. Returns the maximum.

    Leaves the row terms, the factor of H, and a last tiny step that is yet to be taken.
    """
    first, n = data.starts[k], data.starts[k + 1] - data.starts[k]
    b, alpha, eta = work.scratch, work.modes[k], work.eta[first:]
    best, decrement = -math.inf, math.inf
    for _ in range(_MODE_EVALUATIONS):
        value = fill_terms(data, first, n, precision, eta, b.s, b.w, b.w1, b.w2)
        value -= 0.5 * dot(alpha, alpha, rank)
        direction = 1.0
        if value > best - 1e-14 * abs(best) or decrement < _MODE_NEARBY:
            for attempt in range(2):  # noqa: B007
                for c in range(rank):
                    b.a[c] = b.step[c] = dot(b.U[c], b.s, n) - alpha[c]
                    for d in range(c + 1):
                        b.factor[c, d] = weighted_dot(b.U[c], b.w, b.U[d], n)
                    b.factor[c, c] += 1.0
                if cholesky(b.factor, rank):
                    break
                for i in range(n):  # Away from the mode, some rows curve upwards.
                    b.w[i] = abs(b.w[i])
            else:
                break
            cholesky_solve(b.factor, b.step, rank)
            best, previous, decrement = value, decrement, dot(b.a, b.step, rank)
            if decrement < _MODE_TOLERANCE or 0.5 * previous < decrement < _MODE_NEARBY:
                return value + 0.5 * decrement if attempt == 0 else -math.inf
        elif best == -math.inf:
            break
        else:
            for c in range(rank):
                b.step[c] *= 0.5
            direction = -1.0
        for c in range(rank):
            alpha[c] += direction * b.step[c]
            add_scaled(eta, direction * b.step[c], b.U[c], n)
    return -math.inf


@inlined
@lean_kernel
def _add_gradient(data: GroupedData, layout: Layout, work: Workspace, k: int) -> float:
    """Add the group's gradient, and return log det H.

    The mode's last step is taken to first order, which saves a pass of exponentials.
    """
    first, n = data.starts[k], data.starts[k + 1] - data.starts[k]
    b, alpha, e = work.scratch, work.modes[k], work.residual[first:]
    p, rank = len(layout.fixed), layout.rank
    cholesky_inverse(b.factor, b.inverse, rank)
    log_det = 0.0
    clear(b.h, n)
    clear(b.m, n)
    clear(b.spare, n)
    for c in range(rank):
        log_det += 2.0 * math.log(b.factor[c, c])
        alpha[c] += b.step[c]
        add_scaled(b.spare, b.step[c], b.U[c], n)
        clear(b.V[c], n)
        for d in range(rank):
            add_scaled(b.V[c], b.inverse[c, d], b.U[d], n)
        for i in range(n):
            b.h[i] += b.U[c, i] * b.V[c, i]
    log_det += weighted_dot(b.w1, b.h, b.spare, n)
    for c in range(rank):
        b.a[c] = 0.5 * weighted_dot(b.w1, b.h, b.V[c], n)
        add_scaled(b.m, b.a[c], b.U[c], n)
    for i in range(n):
        b.s[i] -= b.w[i] * b.spare[i]
        e[i] = b.s[i] - 0.5 * b.w1[i] * b.h[i] + b.w[i] * b.m[i]

    for j in range(p):
        x = data.Xt[layout.fixed[j]][first:]
        work.gradient[j] += dot(x, e, n)
        if data.density.is_scaled:  # Only the derivatives in σ read it.
            b.joint_gradient[j] += dot(x, b.s, n)
    for j in range(len(layout.rows)):
        z, c = data.Zt[layout.rows[j]][first:], layout.cols[j]
        zs = dot(z, b.s, n)
        b.joint_gradient[p + j] += zs * alpha[c]
        work.gradient[p + j] += (
            dot(z, e, n) * alpha[c] - zs * b.a[c] - weighted_dot(z, b.w, b.V[c], n)
        )
    return log_det


@inlined
@lean_kernel
def _differentiate_mode(data: GroupedData, layout: Layout, work: Workspace, k: int) -> None:
    """Find how α, η and H move with each parameter."""
    first, n = data.starts[k], data.starts[k + 1] - data.starts[k]
    b, p, rank = work.scratch, len(layout.fixed), layout.rank
    for j in range(p + len(layout.rows)):
        D, slope, H_slope = b.D[j], b.mode_slopes[j], b.H_slopes[j]
        clear(slope, rank)
        if j < p:
            column, own = data.Xt[layout.fixed[j]][first:], -1
            set_scaled(D, 1.0, column, n)
        else:
            column, own = data.Zt[layout.rows[j - p]][first:], layout.cols[j - p]
            set_scaled(D, work.modes[k, own], column, n)
            slope[own] = dot(column, b.s, n)
        for c in range(rank):
            slope[c] -= weighted_dot(b.U[c], b.w, D, n)
        cholesky_solve(b.factor, slope, rank)
        for c in range(rank):
            add_scaled(D, slope[c], b.U[c], n)

        for i in range(n):
            b.spare[i] = b.w1[i] * D[i]
        for c in range(rank):
            for d in range(c + 1):
                H_slope[c, d] = H_slope[d, c] = weighted_dot(b.U[c], b.spare, b.U[d], n)
        if own >= 0:
            for c in range(rank):
                cross = weighted_dot(column, b.w, b.U[c], n)
                H_slope[own, c] += cross
                H_slope[c, own] += cross
        for c in range(rank):
            cholesky_solve(b.factor, H_slope[c], rank)


@inlined
@lean_kernel
def _add_hessian(data: GroupedData, layout: Layout, work: Workspace, k: int) -> None:
    """Add to `work.hessian` a matrix that, with its transpose, sums to the group's Hessian."""
    first, n = data.starts[k], data.starts[k + 1] - data.starts[k]
    b, p, rank = work.scratch, len(layout.fixed), layout.rank
    size = p + len(layout.rows)
    for i in range(n):
        b.spare[i] = b.m[i] * b.w1[i] - b.w[i] - 0.5 * b.w2[i] * b.h[i]
    for j in range(size):
        multiply(b.scaled, b.spare, b.D[j], n)
        row_dots(b.D, j + 1, b.scaled, n, b.products)
        for i in range(j + 1):
            term = b.products[i]
            for c in range(rank):
                term -= b.mode_slopes[j, c] * b.mode_slopes[i, c]
                for d in range(rank):
                    term += 0.5 * b.H_slopes[j, c, d] * b.H_slopes[i, d, c]
            if i >= p and b.inverse[layout.cols[j - p], layout.cols[i - p]] != 0.0:
                left, right = data.Zt[layout.rows[j - p]], data.Zt[layout.rows[i - p]]
                cross = weighted_dot(left[first:], b.w, right[first:], n)
                term -= b.inverse[layout.cols[j - p], layout.cols[i - p]] * cross
            work.hessian[j, i] += term if i < j else 0.5 * term

    for j in range(p, size):
        z, c = data.Zt[layout.rows[j - p]][first:], layout.cols[j - p]
        ze, a = dot(z, work.residual[first:], n), b.a[c]
        for i in range(n):
            b.spare[i] = z[i] * (b.w[i] * a - b.w1[i] * b.V[c, i])
        row_dots(b.D, size, b.spare, n, b.products)
        for i in range(size):
            work.hessian[j, i] += ze * b.mode_slopes[i, c] + b.products[i]


@inlined
@lean_kernel
def _add_sides(
    data: GroupedData, layout: Layout, precision: float, work: Workspace, sides: SideScratch, k: int
) -> None:
    """Add the derivatives in each coefficient of the side predictors, once all others are in."""
    first, n = data.starts[k], data.starts[k + 1] - data.starts[k]
    b, t, p, rank = work.scratch, sides.terms, len(layout.fixed), layout.rank
    size, second_order, eta = p + len(layout.rows), len(work.hessian) > 0, work.eta[first:]
    s_a, w_a = t[1], t[2]
    for a in range(len(sides.owners)):
        x, own, mixed = data.Wt[a][first:], size + a, sides.mixed[a]
        for other in range(max(a - sides.reach, 0) if second_order else a, a + 1):
            one, beside_one = sides.owners[a], sides.owners[other]
            if not (second_order and other and beside_one == sides.owners[other - 1]):
                fill_side_terms(data, first, n, precision, eta, one, beside_one, t)
            if second_order:
                curvature, beside = 0.0, data.Wt[other][first:]
                for i in range(n):
                    bend = t[4, i] - 0.5 * b.h[i] * t[6, i] - b.m[i] * t[5, i]
                    curvature += x[i] * bend * beside[i]
                work.hessian[own, size + other] += curvature if other < a else 0.5 * curvature
        direct = moved = 0.0
        for i in range(n):
            s_a[i], w_a[i] = x[i] * s_a[i], x[i] * w_a[i]
            mixed[i] = s_a[i] - 0.5 * b.h[i] * x[i] * t[3, i] + b.m[i] * w_a[i]
            direct, moved = direct + x[i] * t[0, i], moved + 0.5 * b.h[i] * w_a[i] + b.m[i] * s_a[i]
        b.joint_gradient[own] += direct
        work.gradient[own] += direct - moved
        if not second_order:
            continue

        D, slope, H_slope = b.D[own], b.mode_slopes[own], b.H_slopes[own]
        for c in range(rank):
            slope[c] = dot(b.U[c], s_a, n)
        cholesky_solve(b.factor, slope, rank)
        clear(D, n)
        for c in range(rank):
            add_scaled(D, slope[c], b.U[c], n)
        for i in range(n):
            b.scaled[i] = mixed[i] + (b.m[i] * b.w1[i] - b.w[i] - 0.5 * b.w2[i] * b.h[i]) * D[i]
            s_a[i] -= b.w[i] * D[i]
            w_a[i] += b.w1[i] * D[i]
        for c in range(rank):
            for d in range(rank):
                H_slope[c, d] = weighted_dot(b.U[c], w_a, b.V[d], n)
        for j in range(own + 1):
            term = dot(b.scaled, b.D[j], n)
            for c in range(rank):
                term -= slope[c] * b.mode_slopes[j, c]
                for d in range(rank):
                    term += 0.5 * H_slope[c, d] * b.H_slopes[j, d, c]
            if j >= size:
                term += dot(sides.mixed[j - size], D, n)
            elif j >= p:
                z, c = data.Zt[layout.rows[j - p]][first:], layout.cols[j - p]
                term += dot(z, work.residual[first:], n) * slope[c] - b.a[c] * dot(z, s_a, n)
                term -= weighted_dot(z, w_a, b.V[c], n)
            work.hessian[own, j] += term if j < own else 0.5 * term


@lean_kernel
def _differentiate_scale(
    layout: Layout, params: Floats, size: int, work: Workspace, slope: float, curvature: float
) -> None:
    """Fill in the derivatives in log σ, which is at `size`, from those in Γ.

    Scaling σ and Γ together leaves H and η as they are, and changes the log-likelihood at the
    rate `slope`. `curvature` is the derivative of that rate in log σ alone.
    """
    p, entries = len(layout.fixed), len(layout.rows)
    gamma = params[p:]
    work.gradient[size] = slope - dot(gamma, work.gradient[p:], entries)
    if len(work.hessian) == 0:
        return
    for j in range(size):
        mixed = -dot(gamma, work.hessian[j][p:], entries) - 2.0 * work.scratch.joint_gradient[j]
        if p <= j < p + entries:
            mixed -= work.gradient[j]
        work.hessian[j, size] = work.hessian[size, j] = mixed
    work.hessian[size, size] = curvature - dot(gamma, work.hessian[size][p:], entries)
