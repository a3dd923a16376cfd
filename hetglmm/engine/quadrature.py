"""Adaptive Gauss–Hermite quadrature over one factor's effects, with its exact gradient.

docs/glmm-method.md derives the formulas, in the symbols used here.
"""

import functools
import itertools
import math
from numbers import Integral
from typing import NamedTuple

import numpy as np
from scipy import special

from _modelkit.compiled import Floats, floats
from _modelkit.linalg import cholesky_solve
from hetglmm.engine.data import GroupedData, Layout, Workspace
from hetglmm.engine.families import (
    GAUSSIAN,
    NEGATIVE_BINOMIAL,
    SCALED,
    alpha_terms,
    family_terms,
)
from hetglmm.engine.laplace import find_mode, load_group
from hetglmm.engine.vectors import add_scaled, clear, dot, lean_kernel, set_scaled, weighted_dot

MAX_POINTS = 100
MAX_NODES = 2500


class Sums(NamedTuple):
    """Buffers for one group, whose nodes lie at α + Rz. Means are over the posterior."""

    Rt: Floats  # Rᵀ = L⁻¹, where H = LLᵀ
    Q: Floats  # UR
    node: Floats
    scores: Floats  # for each row, the means of s·α and lastly of s
    moments: Floats  # with g the gradient at a node, the means of Rᵀg zᵀ and lastly of Rᵀg


def points_needed(n_quad: int, family: int, rank: int) -> int:
    """`n_quad` once checked, or 1 where Laplace's approximation is exact."""
    if isinstance(n_quad, bool) or not isinstance(n_quad, Integral) or not 0 < n_quad <= MAX_POINTS:
        raise ValueError(f"n_quad must be a whole number from 1 to {MAX_POINTS}, not {n_quad!r}.")
    if family == GAUSSIAN or rank == 0:
        return 1
    if int(n_quad) ** rank > MAX_NODES:
        raise ValueError(
            f"n_quad={n_quad} with {rank} random effects needs {n_quad}^{rank} nodes in a group, "
            f"and the limit is {MAX_NODES:,}. Use n_quad={int((MAX_NODES + 0.5) ** (1 / rank))}"
            " at most, or fewer random effects."
        )
    return int(n_quad)


@functools.lru_cache(maxsize=8)
def _product_rule(n_quad: int, rank: int) -> tuple[Floats, Floats]:
    """Nodes by dimensions, and the logs of their weights over the standard normal's kernel."""
    points, weights = special.roots_hermitenorm(n_quad)
    logs = np.log(weights / weights.sum()) + 0.5 * points**2
    picks = np.array(list(itertools.product(range(n_quad), repeat=rank)))
    return floats(points[picks]), floats(logs[picks].sum(axis=1))


def integrate(
    data: GroupedData, layout: Layout, params: Floats, work: Workspace, n_quad: int
) -> float:
    """As `laplace`, with the gradient alone."""
    rank, longest = layout.rank, len(work.scratch.s)
    shapes = (rank, rank), (rank, longest), rank, (rank + 1, longest), (rank, rank + 1)
    sums = Sums._make(map(np.zeros, shapes))
    is_scaled = data.family in SCALED
    log_sd = float(params[-1]) if is_scaled else 0.0
    excess = float(params[-1]) if data.family == NEGATIVE_BINOMIAL else 0.0
    dispersion = is_scaled, float(np.exp(-2.0 * log_sd)), excess
    work.gradient[:] = 0.0
    work.gradient[-1] -= data.nobs * is_scaled
    total = _integrate(data, layout, params, work, dispersion, _product_rule(n_quad, rank), sums)
    return data.constant - data.nobs * log_sd + total


@lean_kernel
def _integrate(
    data: GroupedData,
    layout: Layout,
    params: Floats,
    work: Workspace,
    dispersion: tuple[bool, float, float],
    rule: tuple[Floats, Floats],
    sums: Sums,
) -> float:
    """`dispersion` is whether the family has σ, then 1/σ², then the negative binomial's alpha."""
    rank, total = layout.rank, 0.0
    for k in range(len(data.starts) - 1):
        found = 0
        for _ in range(
            3
        ):  # A second search polishes the mode, so that gradients can be differenced.
            load_group(data, layout, params, work, k)
            peak = find_mode(data, rank, dispersion[1], dispersion[2], work, k)
            if math.isfinite(peak):
                add_scaled(work.modes[k], 1.0, work.scratch.step, rank)
                found += 1
            else:
                clear(work.modes[k], rank)
            if found == 2:
                break
        else:
            return -math.inf
        log_det = _place_nodes(data, work, k, sums)
        mass, slope = _sum_nodes(data, work, k, dispersion, peak, rule, sums)
        total += peak + math.log(mass) - 0.5 * log_det
        _follow_nodes(data, work, k, mass, sums)
        _add_gradient(data, layout, work, k, mass, sums)
        if dispersion[0] or data.family == NEGATIVE_BINOMIAL:
            work.gradient[-1] += slope / mass - _follow_dispersion(data, work, k, dispersion)
    return total


@lean_kernel
def _place_nodes(data: GroupedData, work: Workspace, k: int, sums: Sums) -> float:
    """Form R and Q, clear the sums, and return log det H."""
    n, b, rank = data.starts[k + 1] - data.starts[k], work.scratch, len(sums.Rt)
    log_det = 0.0
    clear(sums.scores[rank], n)
    for c in range(rank):
        log_det += 2.0 * math.log(b.factor[c, c])
        for d in range(rank):  # R = H⁻¹L
            sums.Rt[c, d] = b.factor[d, c] if d >= c else 0.0
        cholesky_solve(b.factor, sums.Rt[c], rank)
        clear(sums.Q[c], n)
        clear(sums.scores[c], n)
        clear(sums.moments[c], rank + 1)
        for d in range(rank):
            add_scaled(sums.Q[c], sums.Rt[c, d], b.U[d], n)
    return log_det


@lean_kernel
def _sum_nodes(
    data: GroupedData,
    work: Workspace,
    k: int,
    dispersion: tuple[bool, float, float],
    peak: float,
    rule: tuple[Floats, Floats],
    sums: Sums,
) -> tuple[float, float]:
    """The integral over its Laplace approximation, and the like sum of the slope in dispersion."""
    first, n = data.starts[k], data.starts[k + 1] - data.starts[k]
    y, weights, eta, s = (
        data.y[first:],
        data.weights[first:],
        work.scratch.spare,
        work.scratch.scaled,
    )
    (is_scaled, precision, excess), (nodes, logs) = dispersion, rule
    rank, node, mass, slope = len(sums.Rt), sums.node, 0.0, 0.0
    for q in range(len(nodes)):
        set_scaled(eta, 1.0, work.eta[first:], n)
        set_scaled(node, 1.0, work.modes[k], rank)
        for c in range(rank):
            add_scaled(eta, nodes[q, c], sums.Q[c], n)
            add_scaled(node, nodes[q, c], sums.Rt[c], rank)
        value = 0.0
        for i in range(n):
            terms, weight = family_terms(data.family, y[i], eta[i], excess), weights[i] * precision
            value, s[i] = value + weight * terms[0], weight * terms[1]
        height = math.exp(value - 0.5 * dot(node, node, rank) - peak + logs[q])
        if not height > 0.0:
            continue
        mass += height
        if is_scaled:
            slope -= 2.0 * height * value
        elif data.family == NEGATIVE_BINOMIAL:
            for i in range(n):
                slope += height * weights[i] * alpha_terms(y[i], eta[i], excess)[0]
        add_scaled(sums.scores[rank], height, s, n)
        for c in range(rank):
            add_scaled(sums.scores[c], height * node[c], s, n)
            pull = height * (dot(sums.Q[c], s, n) - dot(sums.Rt[c], node, rank))
            add_scaled(sums.moments[c], pull, nodes[q], rank)
            sums.moments[c, rank] += pull
    return mass, slope


@lean_kernel
def _follow_nodes(data: GroupedData, work: Workspace, k: int, mass: float, sums: Sums) -> None:
    """Form V, h, a and m, which carry the movement of the nodes into the gradient."""
    n, b, rank = data.starts[k + 1] - data.starts[k], work.scratch, len(sums.Rt)
    clear(b.h, n)
    clear(b.m, n)
    clear(b.a, rank)
    for c in range(rank):
        clear(b.V[c], n)
    for c in range(rank):
        set_scaled(b.spare, 1.0, sums.Q[c], n)
        for d in range(rank):
            add_scaled(b.spare, sums.moments[min(c, d), max(c, d)] / mass, sums.Q[d], n)
        for d in range(rank):
            add_scaled(b.V[d], sums.Rt[c, d], b.spare, n)
        for i in range(n):
            b.h[i] += sums.Q[c, i] * b.spare[i]
    for c in range(rank):
        pull = 0.5 * weighted_dot(b.w1, b.h, sums.Q[c], n) - sums.moments[c, rank] / mass
        add_scaled(b.a, pull, sums.Rt[c], rank)
        add_scaled(b.m, pull, sums.Q[c], n)


@lean_kernel
def _add_gradient(
    data: GroupedData, layout: Layout, work: Workspace, k: int, mass: float, sums: Sums
) -> None:
    first, n = data.starts[k], data.starts[k + 1] - data.starts[k]
    b, p, e = work.scratch, len(layout.fixed), work.residual[first:]
    for i in range(n):
        b.spare[i] = b.w[i] * b.m[i] - 0.5 * b.w1[i] * b.h[i]
        e[i] = sums.scores[layout.rank, i] / mass + b.spare[i]
    for j in range(p):
        work.gradient[j] += dot(data.Xt[layout.fixed[j]][first:], e, n)
    for j in range(len(layout.rows)):
        z, c = data.Zt[layout.rows[j]][first:], layout.cols[j]
        direct = dot(z, sums.scores[c], n) / mass + dot(z, b.spare, n) * work.modes[k, c]
        work.gradient[p + j] += direct - dot(z, b.s, n) * b.a[c] - weighted_dot(z, b.w, b.V[c], n)


@lean_kernel
def _follow_dispersion(
    data: GroupedData, work: Workspace, k: int, dispersion: tuple[bool, float, float]
) -> float:
    """Σ (½ h ∂w + m ∂s), with the derivatives in log σ or alpha."""
    first, n, b = data.starts[k], data.starts[k + 1] - data.starts[k], work.scratch
    if dispersion[0]:
        return -dot(b.h, b.w, n) - 2.0 * dot(b.m, b.s, n)
    total = 0.0
    for i in range(n):
        terms = alpha_terms(data.y[first + i], work.eta[first + i], dispersion[2])
        total += data.weights[first + i] * (0.5 * b.h[i] * terms[2] + b.m[i] * terms[1])
    return total
