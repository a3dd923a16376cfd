"""Adaptive Gauss–Hermite quadrature over one factor's effects, with its exact gradient.

docs/glmm-method.md derives the formulas, in the symbols used here.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import special

from _modelkit.mixed.covariance import block_layout
from _modelkit.mixed.data import GroupedData, Layout
from _modelkit.mixed.grouped.laplace import find_mode, load_group
from _modelkit.mixed.terms import fill_side_terms, row_slopes
from _modelkit.mixed.workspace import Workspace, workspace
from _modelkit.numerics.compiled import Floats, Ints, floats, inlined, ints, lean_kernel
from _modelkit.numerics.interrupts import interruptibly
from _modelkit.numerics.linalg import cholesky_solve
from _modelkit.numerics.vectors import add_scaled, clear, dot, set_scaled, weighted_dot

_NEGLIGIBLE = 30.0  # a fall in the log density from its peak


class Integrated(NamedTuple):
    """Log-likelihoods without their constants, and each row's share of the gradient."""

    values: Floats  # of each group; −inf where there is none
    e: Floats  # ∇β = Xᵀe
    T: Floats  # columns of Z by rows: ∇Γ = ZᵀTᵀ
    extra: Floats  # side predictors, then any log σ, by rows: see `GroupedData.extra_slopes`

    @classmethod
    def blank(cls, data: GroupedData, n_groups: int = 1) -> "Integrated":
        """With no likelihood."""
        n, n_extra = len(data.y), data.family.n_sides + data.family.is_scaled
        return cls(np.full(n_groups, -np.inf), *map(np.zeros, [(n,), data.Zt.shape, (n_extra, n)]))


class Sums(NamedTuple):
    """Buffers for one group, whose nodes lie at α + Rz. Means are over the posterior."""

    Rt: Floats  # Rᵀ = L⁻¹, where H = LLᵀ
    Q: Floats  # UR
    node: Floats
    scores: Floats  # for each row, the means of s·z and lastly of s
    moments: Floats  # with g the gradient at a node, the means of Rᵀg zᵀ and lastly of Rᵀg
    slopes: Floats  # of each row at a node
    terms: Floats


class Grid(NamedTuple):
    """A product rule, as half-lines that run outwards along the first effect."""

    nodes: Floats  # by effects
    logs: Floats  # of their weights over the standard normal's kernel
    starts: Ints  # of the half-lines


@functools.lru_cache(maxsize=32)
def product_rule(points: tuple[int, ...]) -> Grid:
    """Gauss and Hermite's, with so many points along each effect."""
    rules = [np.array(special.roots_hermitenorm(n)) for n in points]
    half = points[0] // 2
    rules[0] = np.hstack([rules[0][:, :half][:, ::-1], rules[0][:, half:]])
    picks = np.indices(points).reshape(len(points), -1, order="F")
    z, weights = np.stack([rule[:, own] for rule, own in zip(rules, picks, strict=True)], axis=-1)
    logs = np.log(weights / math.sqrt(2.0 * math.pi)) + 0.5 * z**2
    starts = np.append(np.flatnonzero(np.isin(picks[0], (0, half))), len(z))
    return Grid(floats(z), floats(logs.sum(axis=1)), ints(starts))


class Groups:
    """The integrals over the effects of the factor that the rows are sorted by."""

    def __init__(self, data: GroupedData) -> None:
        self._data, self._layout = data, block_layout(0, [len(data.Zt)])
        self._work = workspace(data, self._layout, hessian=False)
        rank, longest = len(data.Zt), len(self._work.scratch.s)
        shapes = (rank, rank), (rank, longest), rank, (rank + 1, longest), (rank, rank + 1)
        self._sums = Sums._make(
            map(np.zeros, (*shapes, (longest, data.family.n_sides + 1), (7, longest)))
        )

    def __call__(
        self, offset: Floats, gamma: Floats, extras: Floats, points: tuple[int, ...]
    ) -> Integrated:
        """`offset` is all of η but these effects, and `points` the nodes along each of them."""
        data, layout, n = self._data._replace(offset=offset).at(extras), self._layout, len(offset)
        found = Integrated.blank(data, len(data.starts) - 1)
        entries, rule = gamma[layout.rows, layout.cols], product_rule(points)
        arguments = (
            data,
            layout,
            entries,
            self._work,
            data.precision(extras),
            rule,
            self._sums,
            found,
        )
        interruptibly(50 * n * math.prod(points), _integrate, *arguments)
        return found


@lean_kernel
def _integrate(
    data: GroupedData,
    layout: Layout,
    params: Floats,
    work: Workspace,
    precision: float,
    rule: Grid,
    sums: Sums,
    found: Integrated,
) -> None:
    rank = layout.rank
    for k in range(len(data.starts) - 1):
        searches = 0
        # A second search polishes the mode, so that gradients can be differenced.
        for _ in range(3):
            load_group(data, layout, params, work, k)
            peak = find_mode(data, rank, precision, work, k)
            if math.isfinite(peak):
                add_scaled(work.modes[k], 1.0, work.scratch.step, rank)
                searches += 1
            else:
                clear(work.modes[k], rank)
            if searches == 2:
                break
        if searches < 2:
            continue
        log_det = _place_nodes(data, work, k, sums)
        mass = _sum_nodes(data, work, k, precision, peak, rule, sums, found.extra)
        if not 0.0 < mass < math.inf:
            continue
        found.values[k] = peak + math.log(mass) - 0.5 * log_det
        _follow_nodes(data, work, k, mass, sums)
        _share_gradient(data, work, k, mass, sums, found)
        _follow_extras(data, work, k, precision, mass, sums.terms, found.extra)


@inlined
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


@inlined
@lean_kernel
def _sum_nodes(
    data: GroupedData,
    work: Workspace,
    k: int,
    precision: float,
    peak: float,
    rule: Grid,
    sums: Sums,
    extra: Floats,
) -> float:
    """The integral over its Laplace approximation. `extra` gets like sums of the rows' slopes."""
    first, n = data.starts[k], data.starts[k + 1] - data.starts[k]
    y, weights, sides = data.y[first:], data.weights[first:], data.sides[first:]
    at_mode, s, slopes = work.eta[first:], work.scratch.scaled, sums.slopes
    nodes, logs, starts = rule
    rank, node, mass = len(sums.Rt), sums.node, 0.0
    q, line, previous = -1, 0, -math.inf
    while (q := q + 1) < len(nodes):
        if q == starts[line]:
            line, previous = line + 1, -math.inf
        value = 0.0
        for c in range(rank):
            total = work.modes[k, c]
            for d in range(rank):
                total += nodes[q, d] * sums.Rt[d, c]
            node[c] = total
        for i in range(n):
            eta = at_mode[i]
            for c in range(rank):
                eta += nodes[q, c] * sums.Q[c, i]
            density = row_slopes(data.density, y[i], eta, sides[i], slopes[i])
            weight = weights[i] * precision
            value, s[i] = value + weight * density, weight * slopes[i, 0]
        fall = value - 0.5 * dot(node, node, rank) - peak
        if not fall > -_NEGLIGIBLE:
            # A log-concave density that falls here goes on falling.
            q, previous = starts[line] - 1 if fall < previous else q, fall
            continue
        height, previous = math.exp(fall + logs[q]), fall
        mass += height
        for side in range(data.sides.shape[1]):
            for i in range(n):
                extra[side, first + i] += height * precision * weights[i] * slopes[i, 1 + side]
        if data.density.is_scaled and n:  # All rows share σ, so the first stands for its group.
            extra[-1, first] -= 2.0 * height * value
        add_scaled(sums.scores[rank], height, s, n)
        for c in range(rank):
            add_scaled(sums.scores[c], height * nodes[q, c], s, n)
            sums.moments[c, rank] -= height * node[c]
            for d in range(rank):
                sums.moments[c, d] -= height * node[c] * nodes[q, d]
    for c in range(rank - 1, -1, -1):  # Rᵀg = Qᵀs − Rᵀα, and Rᵀ is lower triangular.
        for d in range(rank + 1):
            total = dot(sums.Q[c], sums.scores[d], n)
            for e in range(c + 1):
                total += sums.Rt[c, e] * sums.moments[e, d]
            sums.moments[c, d] = total
    return mass


@inlined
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


@inlined
@lean_kernel
def _share_gradient(
    data: GroupedData, work: Workspace, k: int, mass: float, sums: Sums, found: Integrated
) -> None:
    first, b, rank = data.starts[k], work.scratch, len(sums.Rt)
    for i in range(data.starts[k + 1] - first):
        moved = b.w[i] * b.m[i] - 0.5 * b.w1[i] * b.h[i]
        found.e[first + i] = sums.scores[rank, i] / mass + moved
        for c in range(rank):
            direct = found.e[first + i] * work.modes[k, c]
            for d in range(c, rank):
                direct += sums.Rt[d, c] * sums.scores[d, i] / mass
            found.T[c, first + i] = direct - b.s[i] * b.a[c] - b.w[i] * b.V[c, i]


@inlined
@lean_kernel
def _follow_extras(
    data: GroupedData,
    work: Workspace,
    k: int,
    precision: float,
    mass: float,
    t: Floats,
    extra: Floats,
) -> None:
    """Turn the sums into means, less ½ h ∂w + m ∂s for the movement of the nodes."""
    first, n, b = data.starts[k], data.starts[k + 1] - data.starts[k], work.scratch
    for side in range(data.sides.shape[1]):
        fill_side_terms(data, first, n, precision, work.eta[first:], side, side, t)
        for i in range(n):
            moved = 0.5 * b.h[i] * t[2, i] + b.m[i] * t[1, i]
            extra[side, first + i] = extra[side, first + i] / mass - moved
    if data.density.is_scaled and n:
        extra[-1, first] = extra[-1, first] / mass + dot(b.h, b.w, n) + 2.0 * dot(b.m, b.s, n)
