"""Expectation propagation, corrected by quadrature over each level's effects.

It serves where no grid can: for crossed factors, and for many effects. docs/glmm-method.md
gives the formulas, in the symbols used here.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from _modelkit.mixed.covariance import block_layout
from _modelkit.mixed.data import GroupedData
from _modelkit.mixed.grouped.quadrature import Integrated
from _modelkit.mixed.sparse.cells import Cells
from _modelkit.mixed.sparse.data import Levels
from _modelkit.mixed.sparse.elimination import (
    factorize,
    gather,
    invert,
    precision_of,
    scatter,
    solve,
)
from _modelkit.mixed.sparse.point import SparseLaplace
from _modelkit.mixed.sparse.tilting import Sites, TiltedRows, integrate_levels
from _modelkit.mixed.terms import row_terms
from _modelkit.numerics.compiled import Floats, Ints, floats, ints
from _modelkit.numerics.interrupts import interruptibly

# On the squared change of a sweep, in posterior standard deviations.
_TOLERANCE = 1e-7
# Below this, a change that no longer falls comes from nodes at the edges of the rules.
_SETTLED = 1e-5
_SWEEPS = 30


class _Normal(NamedTuple):
    """The posterior of the effects, were the sites the truth."""

    sites: Sites  # centred at each row's mean
    modes: Floats
    V: Floats
    h: Floats
    value: float
    moved: float  # the squared length of the step in the modes


class _Directions(NamedTuple):
    """Independent standard normal combinations of each level's effects, the best known first."""

    own: Ints  # the factor's columns
    axes: Floats  # levels by effects by directions
    loadings: Floats  # the slope of η along each: directions by rows


class _Tilt(NamedTuple):
    """What putting back the densities of some rows together adds to putting back each alone."""

    value: float
    change: Floats  # in what `integrate_levels` finds


class Propagation:
    """An `Integrator` that starts each time from its last sites.

    Attributes
    ----------
    cells : sequence of Cells
        Of the factors whose levels are put back together.
    pull : ndarray
        An outside slope of the log density in each row's effects, as rows by columns of Z. It
        moves their posterior, but is left out of the value and the gradient.
    effects : ndarray
        Each row's posterior means of its α at the last call, in the same shape.
    """

    def __init__(self, data: GroupedData, levels: Levels, cells: Sequence[Cells]) -> None:
        self._data, self._owners = data, levels.owners
        self._H = precision_of(levels)
        self._runs = [levels.runs(f) for f in range(len(levels.counts))]
        self._codes, self.cells = levels.codes, cells
        self.pull, self.effects = np.zeros((2, *data.Zt.T.shape))
        self._last: tuple[Sites, Floats] | None = None
        self.most_nodes = np.ones(len(levels.owners), dtype=np.int64)

    def __call__(
        self, offset: Floats, gamma: Floats, extras: Floats, points: tuple[int, ...]
    ) -> Integrated:
        """The levels place their own nodes, so `points` is not read."""
        U, self._data = floats(self._data.Zt.T @ gamma), self._data.at(extras)
        if self._last and (found := self._settle(offset, U, extras, *self._last)):
            return found
        start = self._laplace_sites(offset, gamma, extras)
        found = start and self._settle(offset, U, extras, *start)
        return found or Integrated.blank(self._data)

    @property
    def curvatures(self) -> Floats:
        """Each row's τ at the last call that had a likelihood."""
        assert self._last is not None
        return self._last[0].tau

    def _laplace_sites(
        self, offset: Floats, gamma: Floats, extras: Floats
    ) -> tuple[Sites, Floats] | None:
        data = self._data._replace(offset=offset, Xt=self._data.Xt[:0])
        layout = block_layout(0, [len(gamma)])
        point = SparseLaplace(data, layout, self._H)
        if not math.isfinite(point(np.append(gamma[layout.rows, layout.cols], extras))):
            return None
        return Sites(
            point.state.eta, point.state.s, point.state.w.clip(min=0.0)
        ), point.state.effects[0]

    def _settle(
        self, offset: Floats, U: Floats, extras: Floats, sites: Sites, modes: Floats
    ) -> Integrated | None:
        """Update all sites at once, with damping where that overshoots, until they stay."""
        cost = len(self._H.factor) ** 1.5 + 5000 * U.size
        normal = interruptibly(cost, self._normal, offset, U, sites, modes)
        damping, previous = 1.0, math.inf
        for _ in range(_SWEEPS):
            if normal is None:
                break
            value, found = interruptibly(cost, self._tilted, normal, extras)
            (centre, s, tau), value = normal.sites, value + normal.value
            # A site that curved upwards could leave other rows without a proper integral.
            bend = np.minimum(found[1], tau)
            change = found[0] ** 2 @ normal.h + (bend * normal.h) @ (bend * normal.h)
            if not math.isfinite(value + change):
                break
            damping = max(0.6 * damping, 0.2) if change > previous else min(1.1 * damping, 1.0)
            sites = Sites(centre, s + damping * found[0], tau - damping * bend)
            normal = interruptibly(cost, self._normal, offset, U, sites, normal.modes)
            # Small changes in the many rows of a level add up, which only the modes show.
            limit = _SETTLED if change > previous else _TOLERANCE
            if normal and change + normal.moved < limit:
                self._last, (_, s, tau) = (normal.sites, normal.modes), normal.sites
                self.effects = normal.modes[self._H.pattern.unknowns]
                T = s * self.effects.T - (tau - found[1] + bend) * normal.V.T
                return Integrated(np.array([value]), s, T, found[2:])
            previous = change
        return None

    def _normal(self, offset: Floats, U: Floats, sites: Sites, modes: Floats) -> _Normal | None:
        """From a step at the last modes, since large counts would cancel in a fresh solution."""
        H, index, (centre, s, tau) = self._H, self._H.pattern.unknowns, sites
        if not factorize(H, U, tau):
            return None
        mean, score, V = np.zeros(len(U)), np.zeros(len(modes)), np.zeros_like(U)
        gather(U, index, modes, mean)
        scatter(U, index, s - tau * (offset + mean - centre), score)
        if self.pull.any():
            score += np.bincount(index.ravel(), self.pull.ravel(), len(score))
        step = score - modes
        score = step.copy()
        solve(H, step)
        modes = modes + step
        gather(U, index, modes, mean)
        invert(H, U, V)
        mean += offset
        value = -0.5 * modes @ modes - np.log(H.factor[H.pattern.starts[:-1]]).sum()
        centred = Sites(mean, s - tau * (mean - centre), tau)
        return _Normal(centred, modes, V, (U * V).sum(axis=1), value, float(step @ score))

    def _tilted(self, normal: _Normal, extras: Floats) -> tuple[float, Floats]:
        """The correction of the value, and for each row what `integrate_levels` finds."""
        data, n, precision = self._data, len(normal.h), self._data.precision(extras)
        given = data.density, data.y, precision * data.weights, data.sides, normal.sites
        rows = TiltedRows(*given, np.zeros((4, 0)), np.zeros(data.family.n_sides + 1))
        w = row_terms(data, normal.sites.centre, precision)[1][1]
        integrate, single = partial(self._integrate, rows, w, normal.h), np.arange(n + 1)
        value, alone, _ = integrate(np.zeros((0, n)), single[:-1], single)
        curvature = normal.sites.tau - alone[1]

        def tilt(loadings: Floats, *runs: Ints) -> tuple[_Tilt, Ints]:
            part, found, nodes = integrate(loadings, *runs)
            return _Tilt(part - value, found - alone), nodes

        directions, tilts = {}, {}
        for f, runs in enumerate(self._runs):
            own = np.flatnonzero(self._owners == f)
            if not normal.V[:, own].any():
                continue
            directions[f] = self._directions(normal, f, own)
            for first in range(0, len(own), 2):
                pair = slice(first, first + 2)
                tilts[f, first], nodes = tilt(directions[f].loadings[pair], *runs)
                self.most_nodes[own[pair]] = nodes[: len(own[pair])]

        def leading(f: int, runs: tuple[Ints, Ints]) -> _Tilt:
            """Along the first direction alone, which is often known already."""
            if len(directions[f].own) == 1 and len(runs[1]) == len(self._runs[f][1]):
                return tilts[f, 0]
            return tilt(directions[f].loadings[:1], *runs)[0]

        total, change = _combined(list(tilts.values()), curvature)
        for cells in self.cells:
            if cells.inner in directions and cells.outer in directions:
                runs = cells.order, cells.starts
                both = tilt(self._joint_loadings(cells, directions), *runs, cells.firsts)[0]
                each = [leading(cells.inner, runs), leading(cells.outer, self._runs[cells.outer])]
                apart = _combined(each, curvature)
                total += both.value - apart.value
                change += both.change - apart.change
        return value + total, alone + change

    def _covariance(self, rows: Ints, first: Ints, second: Ints) -> Floats:
        """Of the effects that these rows have for two sets of columns."""
        high, low = np.maximum.outer(first, second), np.minimum.outer(first, second)
        return self._H.inverse[self._H.pattern.slots[rows][:, high * (high + 1) // 2 + low]]

    def _directions(self, normal: _Normal, f: int, own: Ints) -> _Directions:
        """The principal axes of each level's information, so that no coding of Z changes them."""
        (order, starts), codes = self._runs[f], self._codes[f]
        covariance = self._covariance(order[starts[:-1].clip(max=len(order) - 1)], own, own)
        axes = np.linalg.inv(np.linalg.cholesky(covariance)).transpose(0, 2, 1)
        loadings = np.einsum("ij,ijk->ik", normal.V[:, own], axes[codes])
        if len(own) == 1:
            return _Directions(own, axes, loadings.T)
        weighted, information = normal.sites.tau[:, None] * loadings, np.zeros_like(covariance)
        np.add.at(information, codes, weighted[:, :, None] * loadings[:, None])
        turns = np.linalg.eigh(information)[1][:, :, ::-1]
        return _Directions(own, axes @ turns, np.einsum("ij,ijk->ki", loadings, turns[codes]))

    def _joint_loadings(self, cells: Cells, directions: dict[int, _Directions]) -> Floats:
        """Along what the outer level's first direction leaves of the inner's, then along that."""
        inner, outer = directions[cells.inner], directions[cells.outer]
        covariance = self._covariance(np.arange(len(cells.order)), inner.own, outer.own)
        a, b = (directions[f].axes[self._codes[f], :, 0] for f in (cells.inner, cells.outer))
        rho = np.einsum("ij,ijk,ik->i", a, covariance, b)
        rest = (inner.loadings[0] - rho * outer.loadings[0]) / np.sqrt(1.0 - rho**2)
        return np.array([rest, outer.loadings[0]])

    def _integrate(
        self,
        rows: TiltedRows,
        w: Floats,
        h: Floats,
        loadings: Floats,
        order: Ints,
        starts: Ints,
        firsts: Ints | None = None,
    ) -> tuple[float, Floats, Ints]:
        """Over no, one or two directions. With `firsts`, runs are cells that share the second."""
        n, limits = len(order), starts if firsts is None else starts[firsts]
        n_extra = self._data.family.n_sides + self._data.family.is_scaled
        spreads, found, nodes = np.zeros((4, n)), np.zeros((2 + n_extra, n)), ints([1, 1])
        spreads[slice(len(loadings)) if firsts is None else [0, 3]] = loadings
        spreads[2] = np.sqrt((h - (loadings**2).sum(axis=0)).clip(min=0.0))
        rows = rows._replace(spreads=spreads)
        firsts = np.arange(len(starts)) if firsts is None else firsts
        buffers = np.zeros((3, int(np.diff(limits).max()), 4 + n_extra))
        value = integrate_levels(rows, w, order, starts, firsts, buffers, found, nodes)
        return value, found, nodes


def _combined(tilts: list[_Tilt], curvature: Floats) -> _Tilt:
    """Where two levels each cut a row's expected count, the cuts multiply."""
    cuts = [np.where(curvature > 0.0, -t.change[1] / curvature, 0.0) for t in tilts]
    halves, change = 1.0 + 0.5 * np.clip(cuts, -1.0, 1.0), np.zeros(len(curvature))
    for tilt, half in zip(tilts, halves, strict=True):
        change = change + tilt.change * (halves.prod(axis=0) / half)
    return _Tilt(sum(tilt.value for tilt in tilts), change)
