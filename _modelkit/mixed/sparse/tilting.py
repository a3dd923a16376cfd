"""The kernels of expectation propagation: integrals with rows' true densities put back."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from _modelkit.families.density import Density
from _modelkit.mixed.terms import row_slopes
from _modelkit.numerics.compiled import Floats, Ints, inlined, lean_kernel

# A trapezoid rule is spaced by at most so much in η, and by so many SDs.
_SPACING_IN_ETA, _SPACING = 0.9, 1.25
_NEGLIGIBLE = 13.0  # a fall in the log density that ends its range
# Gauss's rules of three and of five nodes do as well below these SDs of η.
_TINY, _NARROW = 0.1, 0.3
_GAUSS = np.array(
    [np.pad(special.roots_hermitenorm(n), [(0, 0), (2 - n // 2,) * 2]) for n in (1, 3, 5)]
)
_GAUSS[:, 1] = np.log(_GAUSS[:, 1].clip(min=1e-300) / math.sqrt(2.0 * math.pi))
_VAST = math.log(1e20)
_MOST_NODES = 200  # to each side
# A row whose η varies less than this takes the derivatives at its mean.
_POINT_MASS = 1e-14


class Sites(NamedTuple):
    """Each row's stand-in: a log density s d − ½ τ d², with d the distance of η from `centre`."""

    centre: Floats
    s: Floats
    tau: Floats


class TiltedRows(NamedTuple):
    """What the kernels read."""

    density: Density
    y: Floats
    weights: Floats  # over σ²
    sides: Floats
    sites: Sites
    # Of η: its slopes along two directions, the SD of the rest, and its slope along an outer one.
    spreads: Floats
    slopes: Floats  # of one row, at one node


@lean_kernel
def integrate_levels(
    rows: TiltedRows,
    curvatures: Floats,
    order: Ints,
    starts: Ints,
    firsts: Ints,
    buffers: Floats,
    found: Floats,
    nodes: Ints,
) -> float:
    """Put the true densities of each level's rows in place of their sites.

    Level k has the cells from `firsts[k]` on, and cell c the rows from `starts[c]` on in `order`.
    `curvatures` are the rows' w at their centres.
    `found` gets the regression on η of what each site misses of the score, and the mean slopes in
    the side predictors and in log σ. Returns the sum of the logs of the integrals.
    """
    total, sums = 0.0, buffers[2]
    for k in range(len(firsts) - 1):
        cells = starts[firsts[k] : firsts[k + 1] + 1]
        value, mass = _integrate_level(rows, order, cells, buffers, nodes)
        total += value
        for j, i in enumerate(order[cells[0] : cells[-1]]):
            mean, missed = sums[j, 0] / mass, sums[j, 2] / mass
            variance = sums[j, 1] / mass - mean * mean
            bend = (sums[j, 3] / mass - missed * mean) / variance
            if variance < _POINT_MASS:
                bend = rows.sites.tau[i] - curvatures[i]
            found[0, i], found[1, i] = missed - bend * mean, bend
            for c in range(2, len(found)):
                found[c, i] = sums[j, c + 2] / mass
    return total


@lean_kernel
def _integrate_level(
    rows: TiltedRows, order: Ints, cells: Ints, buffers: Floats, nodes: Ints
) -> tuple[float, float]:
    """Over the outer direction, if there is one. At each of its nodes the cells are independent.

    Returns the log of the integral, and the mass by which to divide the sums in `buffers[2]`.
    """
    means, sums, size, wide = buffers[1], buffers[2], cells[-1] - cells[0], 0.0
    for j in range(size):
        wide = max(wide, abs(rows.spreads[3, order[cells[0] + j]]))
    _clear(sums, size)
    rule, top, mass, place, side = _rule(wide), -math.inf, 0.0, 0, 1
    while side:
        held, height = _node(rule, place)
        for k in range(len(cells) - 1):
            members, own = order[cells[k] : cells[k + 1]], means[cells[k] - cells[0] :]
            value, own_mass = _integrate_cell(rows, members, held, buffers[0], own, nodes)
            height += value
            _blend(own, 1.0 / own_mass, own, 0.0, len(members))
        if height > top - 2.0 * _NEGLIGIBLE:
            top, mass = _add_node(height, means, size, top, mass, sums)
        place, side = _walk(place, side, 0, rule[0], not height > top - _NEGLIGIBLE)
    return top + math.log(mass), mass


@inlined
@lean_kernel
def _add_node(
    height: float, terms: Floats, size: int, top: float, mass: float, sums: Floats
) -> tuple[float, float]:
    """Add to sums that are on the scale of the highest node. Returns its height, and their mass."""
    lesser = math.exp(-abs(top - height)) if mass else 0.0
    old, new = (lesser, 1.0) if height > top else (1.0, lesser)
    _blend(sums, old, terms, new, size)
    return max(top, height), old * mass + new


@inlined
@lean_kernel
def _blend(sums: Floats, old: float, terms: Floats, new: float, size: int) -> None:
    """For the first `size` rows, which lie end to end."""
    for c in range(size * sums.shape[1]):
        sums.flat[c] = old * sums.flat[c] + new * terms.flat[c]


@inlined
@lean_kernel
def _clear(sums: Floats, size: int) -> None:
    for c in range(size * sums.shape[1]):
        sums.flat[c] = 0.0


@lean_kernel
def _integrate_cell(
    rows: TiltedRows, members: Ints, held: float, at_node: Floats, sums: Floats, nodes: Ints
) -> tuple[float, float]:
    """By the trapezoid rule, outwards from the centre until nothing is left.

    Gauss's rule would need far more nodes where the rows all have one outcome. The outer direction
    is `held`. Returns the log of the integral, and the mass by which to divide `sums`.
    """
    first, second, wide, high = rows.spreads[0], rows.spreads[1], 0.0, 0.0
    for i in members:
        wide, high = max(wide, abs(first[i])), max(high, abs(second[i]))
    _clear(sums, len(members))
    across, up = _rule(wide), _rule(high)
    top, mass, line, turn, ridge, lines = -math.inf, 0.0, 0, 1, 0, 0
    while turn:
        (y, lift), start, place = _node(up, line), ridge, ridge
        side, peak, count, lines = 1, -math.inf, 0, lines + 1
        while side:
            (x, height), count = _node(across, place), count + 1
            height += lift
            for j, i in enumerate(members):
                shift = first[i] * x + second[i] * y + rows.spreads[3, i] * held
                height += _integrate_row(rows, i, shift, at_node[j])
            if height > top - 2.0 * _NEGLIGIBLE:
                top, mass = _add_node(height, at_node, len(members), top, mass, sums)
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
def _integrate_row(rows: TiltedRows, i: int, shift: float, out: Floats) -> float:
    """The log of the mean of density over site, with η normal about its centre plus `shift`.

    `out` gets the tilted means of d, d², the missed score r, r d, and the slopes in the extras.
    """
    density, y, weights, sides, sites, spreads, slopes = rows
    weight, s, tau = weights[i], sites.s[i], sites.tau[i]
    for c in range(4, len(out)):
        out[c] = 0.0
    sd, place, side = spreads[2, i], 0, 1
    rule = _rule(sd * math.sqrt(max(tau, 1.0)) if sd < _NARROW else sd)
    top, scale, mass, d1, d2, r0, r1 = -math.inf, -math.inf, 0.0, 0.0, 0.0, 0.0, 0.0
    while side:
        z, log_weight = _node(rule, place)
        d = shift + sd * z
        value = weight * row_slopes(density, y[i], sites.centre[i] + d, sides[i], slopes)
        level = value - d * (s - 0.5 * tau * d) + log_weight
        if level > -math.inf:
            top = max(top, level)
            if level - scale < _VAST:
                height = math.exp(level - scale)
            else:  # The sums are kept on the scale of one of their large terms.
                old, scale, height = math.exp(scale - level) if mass else 0.0, level, 1.0
                mass, d1, d2, r0, r1 = old * mass, old * d1, old * d2, old * r0, old * r1
                for c in range(4, len(out)):
                    out[c] *= old
            missed = height * (weight * slopes[0] - s + tau * d) if height else 0.0
            mass, d1, d2 = mass + height, d1 + height * d, d2 + height * d * d
            r0, r1 = r0 + missed, r1 + missed * d
            for one in range(sides.shape[1] if height else 0):
                out[4 + one] += height * weight * slopes[1 + one]
            if density.is_scaled:
                out[-1] -= 2.0 * height * value
        place, side = _walk(place, side, 0, rule[0], not level > top - _NEGLIGIBLE)
    out[0], out[1], out[2], out[3] = d1 / mass, d2 / mass, r0 / mass, r1 / mass
    for c in range(4, len(out)):
        out[c] /= mass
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
