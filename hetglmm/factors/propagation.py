"""Expectation propagation, corrected by quadrature over each level's effects.

It serves where no grid can: for crossed factors, and for many effects. docs/crossed-method.md
gives the formulas, in the symbols used here.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from _modelkit.compiled import Floats, Ints, floats, inlined
from _modelkit.interrupts import interruptibly
from hetglmm.engine.covariance import block_layout
from hetglmm.engine.data import GroupedData
from hetglmm.engine.families import (
    DISPERSED,
    GAUSSIAN,
    NEGATIVE_BINOMIAL,
    alpha_terms,
    family_terms,
    row_terms,
)
from hetglmm.engine.quadrature import Dispersion, Integrated
from hetglmm.engine.vectors import clear, lean_kernel
from hetglmm.factors.data import Levels
from hetglmm.factors.elimination import factorize, gather, invert, precision, scatter, solve
from hetglmm.factors.pattern import find_pattern, number_effects
from hetglmm.factors.point import SparseLaplace

# On the squared change of a sweep, in posterior standard deviations.
_TOLERANCE = 1e-7
# Below this, a change that no longer falls comes from nodes at the edges of the rules.
_SETTLED = 1e-5
_SWEEPS = 30
# A trapezoid rule is spaced by at most so much in η, and by so many SDs.
_SPACING_IN_ETA, _SPACING = 0.9, 1.25
_NEGLIGIBLE = 13.0  # a fall in the log density that ends its range
# Gauss's rules of three and of five nodes do as well below these SDs of η.
_TINY, _NARROW = 0.1, 0.3
_GAUSS = np.array(
    [np.pad(special.roots_hermitenorm(n), [(0, 0), (2 - n // 2,) * 2]) for n in (1, 3, 5)]
)
_GAUSS[:, 1] = np.log(_GAUSS[:, 1].clip(min=1e-300) / math.sqrt(2.0 * math.pi))
_MOST_NODES = 200  # to each side
# A row whose η varies less than this takes the derivatives at its mean.
_POINT_MASS = 1e-14


class Sites(NamedTuple):
    """Each row's stand-in: a log density s d − ½ τ d², with d the distance of η from `centre`."""

    centre: Floats
    s: Floats
    tau: Floats


class _Normal(NamedTuple):
    """The posterior of the effects, were the sites the truth."""

    sites: Sites  # centred at each row's mean
    modes: Floats
    V: Floats
    h: Floats
    value: float
    moved: float  # the squared length of the step in the modes


class _Rows(NamedTuple):
    """What the kernels read."""

    data: GroupedData
    dispersion: Dispersion
    sites: Sites
    spreads: Floats  # of η: its slopes along two directions, and the SD of the rest


class Propagation:
    """An `Integrator` that starts each time from its last sites."""

    def __init__(self, data: GroupedData, levels: Levels) -> None:
        self._data, self._owners = data, levels.owners
        numbering = number_effects(levels)
        self._H = precision(find_pattern(numbering, numbering.unknowns(levels.codes)))
        self._runs = [levels.runs(f) for f in range(len(levels.counts))]
        self._codes = levels.codes
        self._last: tuple[Sites, Floats] | None = None
        self.most_nodes = np.ones(len(levels.owners), dtype=np.int64)

    def __call__(
        self, offset: Floats, gamma: Floats, dispersion: Dispersion, points: tuple[int, ...]
    ) -> Integrated:
        """The levels place their own nodes, so `points` is not read."""
        U = floats(self._data.Zt.T @ gamma)
        if self._last and (found := self._settle(offset, U, dispersion, *self._last)):
            return found
        start = self._laplace_sites(offset, gamma, dispersion)
        found = start and self._settle(offset, U, dispersion, *start)
        return found or Integrated(np.array([-np.inf]), offset, U.T, offset)

    def _laplace_sites(
        self, offset: Floats, gamma: Floats, dispersion: Dispersion
    ) -> tuple[Sites, Floats] | None:
        data = self._data._replace(offset=offset, Xt=self._data.Xt[:0])
        layout = block_layout(0, [len(gamma)])
        last = [-0.5 * np.log(dispersion[1]) + dispersion[2]] * (data.family in DISPERSED)
        point = SparseLaplace(data, layout, self._H)
        if not math.isfinite(point(np.append(gamma[layout.rows, layout.cols], last))):
            return None
        return Sites(
            point.state.eta, point.state.s, point.state.w.clip(min=0.0)
        ), point.state.effects[0]

    def _settle(
        self, offset: Floats, U: Floats, dispersion: Dispersion, sites: Sites, modes: Floats
    ) -> Integrated | None:
        """Update all sites at once, with damping where that overshoots, until they stay."""
        cost = len(self._H.factor) ** 1.5 + 5000 * U.size
        normal = interruptibly(cost, self._normal, offset, U, sites, modes)
        damping, previous = 1.0, math.inf
        for _ in range(_SWEEPS):
            if normal is None:
                break
            value, found = interruptibly(cost, self._tilted, normal, dispersion)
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
                own = normal.modes[self._H.pattern.unknowns]
                T = s * own.T - (tau - found[1] + bend) * normal.V.T
                return Integrated(np.array([value]), s, T, found[2])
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

    def _tilted(self, normal: _Normal, dispersion: Dispersion) -> tuple[float, Floats]:
        """The correction of the value, and for each row what `_integrate_levels` finds."""
        n, tau = len(normal.h), normal.sites.tau
        rows = np.arange(n + 1)
        value, alone, _ = self._integrate(normal, dispersion, np.zeros((0, n)), rows[:-1], rows)
        total, changes = value, []
        for f, runs in enumerate(self._runs):
            own = np.flatnonzero(self._owners == f)
            if not normal.V[:, own].any():
                continue
            loadings = self._loadings(normal, f, own)
            for first in range(0, len(own), 2):
                pair = slice(first, first + 2)
                part, found, nodes = self._integrate(normal, dispersion, loadings[pair], *runs)
                total, self.most_nodes[own[pair]] = total + part - value, nodes[: len(own[pair])]
                changes.append(found - alone)
        # Where two levels each cut a row's expected count, the cuts multiply.
        curvature = tau - alone[1]
        cuts = [np.where(curvature > 0.0, -c[1] / curvature, 0.0).clip(-1.0, 1.0) for c in changes]
        halves = 1.0 + 0.5 * np.array(cuts)
        for change, half in zip(changes, halves, strict=True):
            alone += change * (halves.prod(axis=0) / half)
        return total, alone

    def _loadings(self, normal: _Normal, f: int, own: Ints) -> Floats:
        """The slope of each row's η along independent directions in its level's effects.

        They are the principal axes of the level's information, so no coding of Z changes them.
        """
        (order, starts), codes = self._runs[f], self._codes[f]
        high, low = np.maximum.outer(own, own), np.minimum.outer(own, own)
        slots = self._H.pattern.slots[order[starts[:-1].clip(max=len(order) - 1)]]
        covariance = self._H.inverse[slots[:, high * (high + 1) // 2 + low]]
        whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        loadings = np.einsum("ijk,ik->ij", whitening[codes], normal.V[:, own])
        if len(own) == 1:
            return loadings.T
        weighted, information = normal.sites.tau[:, None] * loadings, np.zeros_like(covariance)
        np.add.at(information, codes, weighted[:, :, None] * loadings[:, None])
        return np.einsum("ij,ijk->ki", loadings, np.linalg.eigh(information)[1][codes, :, ::-1])

    def _integrate(
        self, normal: _Normal, dispersion: Dispersion, loadings: Floats, order: Ints, starts: Ints
    ) -> tuple[float, Floats, Ints]:
        """Over no, one or two directions."""
        n, longest = len(order), int(np.diff(starts).max())
        spreads, found, nodes = np.zeros((3, n)), np.zeros((3, n)), np.ones(2, dtype=np.int64)
        spreads[: len(loadings)] = loadings
        spreads[2] = np.sqrt((normal.h - (loadings**2).sum(axis=0)).clip(min=0.0))
        rows = _Rows(self._data, dispersion, normal.sites, spreads)
        value = _integrate_levels(rows, order, starts, np.zeros((2, longest, 5)), found, nodes)
        return value, found, nodes


@lean_kernel
def _integrate_levels(
    rows: _Rows, order: Ints, starts: Ints, buffers: Floats, found: Floats, nodes: Ints
) -> float:
    """Put the true densities of each level's rows in place of their sites.

    `found` gets the regression on η of what each site misses of the score, and the mean slope in
    the dispersion. Returns the sum of the logs of the integrals.
    """
    total, sums, data = 0.0, buffers[1], rows.data
    for k in range(len(starts) - 1):
        members = order[starts[k] : starts[k + 1]]
        value, mass = _integrate_level(rows, members, buffers[0], sums, nodes)
        total += value
        for j, i in enumerate(members):
            mean, missed = sums[j, 0] / mass, sums[j, 2] / mass
            variance = sums[j, 1] / mass - mean * mean
            bend = (sums[j, 3] / mass - missed * mean) / variance
            if variance < _POINT_MASS:
                w = family_terms(data.family, data.y[i], rows.sites.centre[i], rows.dispersion[2])[
                    2
                ]
                bend = rows.sites.tau[i] - data.weights[i] * rows.dispersion[1] * w
            found[0, i], found[1, i], found[2, i] = missed - bend * mean, bend, sums[j, 4] / mass
    return total


@lean_kernel
def _integrate_level(
    rows: _Rows, members: Ints, at_node: Floats, sums: Floats, nodes: Ints
) -> tuple[float, float]:
    """By the trapezoid rule, outwards from the centre until nothing is left.

    Gauss's rule would need far more nodes where a level's rows all have one outcome. Returns the
    log of the integral, and the mass by which to divide `sums`.
    """
    first, second, wide, high = rows.spreads[0], rows.spreads[1], 0.0, 0.0
    for j, i in enumerate(members):
        wide, high = max(wide, abs(first[i])), max(high, abs(second[i]))
        clear(sums[j], 5)
    across, up = _rule(wide), _rule(high)
    top, mass, line, turn, ridge, lines = -math.inf, 0.0, 0, 1, 0, 0
    while turn:
        (y, lift), start, place = _node(up, line), ridge, ridge
        side, peak, count, lines = 1, -math.inf, 0, lines + 1
        while side:
            (x, height), count = _node(across, place), count + 1
            height += lift
            for j, i in enumerate(members):
                height += _integrate_row(rows, i, first[i] * x + second[i] * y, at_node[j])
            if height > top - 2.0 * _NEGLIGIBLE:
                old, new = math.exp(min(top - height, 0.0)), math.exp(min(height - top, 0.0))
                top, mass = max(top, height), old * mass + new
                for j in range(len(members)):
                    for c in range(5):
                        sums[j, c] = old * sums[j, c] + new * at_node[j, c]
            is_negligible = not height > min(peak, top - _NEGLIGIBLE)
            if height > peak:
                peak, ridge = height, place
            place, side = _walk(place, side, start, across[0], is_negligible)
        nodes[0], nodes[1] = max(nodes[0], count), max(nodes[1], lines)
        line, turn = _walk(line, turn, 0, up[0], not peak > top - _NEGLIGIBLE)
        ridge *= line != -1
    return top + math.log(mass), mass


@inlined
@lean_kernel
def _integrate_row(rows: _Rows, i: int, shift: float, out: Floats) -> float:
    """The log of the mean of density over site, with η normal about its centre plus `shift`.

    `out` gets the tilted means of d, d², the missed score r, r d, and the slope in the dispersion.
    """
    data, (is_scaled, precision, excess), sites, spreads = rows
    y, weight, s, tau = data.y[i], data.weights[i] * precision, sites.s[i], sites.tau[i]
    sd, place, side = spreads[2, i], 0, 1
    rule = _rule(sd * math.sqrt(max(tau, 1.0)) if sd < _NARROW else sd)
    top, scale, mass, d1, d2, r0, r1, last = -math.inf, -math.inf, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    while side:
        z, log_weight = _node(rule, place)
        d = shift + sd * z
        eta = sites.centre[i] + d
        if data.family <= GAUSSIAN:  # These are small enough for the compiler to inline.
            terms = row_terms(data.family, y, eta)
        else:
            terms = family_terms(data.family, y, eta, excess)
        level = weight * terms[0] - d * (s - 0.5 * tau * d) + log_weight
        if level > -math.inf:
            top, height = max(top, level), math.exp(level - scale)
            if height > 1e20:  # The sums are kept on the scale of one of their large terms.
                old, scale, height = 1.0 / height, level, 1.0
                mass, d1, d2, r0, r1 = old * mass, old * d1, old * d2, old * r0, old * r1
                last *= old
            missed = height * (weight * terms[1] - s + tau * d) if height else 0.0
            mass, d1, d2 = mass + height, d1 + height * d, d2 + height * d * d
            r0, r1 = r0 + missed, r1 + missed * d
            if is_scaled:
                last -= 2.0 * height * weight * terms[0]
            elif data.family == NEGATIVE_BINOMIAL and height:
                last += height * weight * alpha_terms(y, eta, excess)[0]
        place, side = _walk(place, side, 0, rule[0], not level > top - _NEGLIGIBLE)
    out[0], out[1], out[2], out[3], out[4] = d1 / mass, d2 / mass, r0 / mass, r1 / mass, last / mass
    return scale + math.log(mass)


@inlined
@lean_kernel
def _rule(sd: float) -> tuple[int, float, float]:
    """For a normal variable that moves η so much: the last place, the spacing, and its log weight.

    The trapezoid rule's spacing moves smoothly, so that gradients can be differenced.
    """
    if sd < _NARROW:
        return (sd > 0.0) + (sd > _TINY), 0.0, 0.0
    spacing = 1.0 / math.sqrt(_SPACING**-2 + (sd / _SPACING_IN_ETA) ** 2)
    return _MOST_NODES, spacing, math.log(spacing / math.sqrt(2.0 * math.pi))


@inlined
@lean_kernel
def _node(rule: tuple[int, float, float], place: int) -> tuple[float, float]:
    """The node so many places from the centre, and the log of its weight."""
    last, spacing, log_weight = rule
    if spacing == 0.0:
        return _GAUSS[last, 0, 2 + place], _GAUSS[last, 1, 2 + place]
    return place * spacing, log_weight - 0.5 * (place * spacing) ** 2


@inlined
@lean_kernel
def _walk(place: int, side: int, start: int, last: int, is_negligible: bool) -> tuple[int, int]:
    """The next place and side: upwards from `start`, then downwards. Side 0 is the end."""
    if not is_negligible and abs(place + side) <= last:
        return place + side, side
    return start - 1, -1 if side > 0 and start > -last else 0
