"""Quadrature level by level, for factors that each lie within the next."""

import itertools
from collections.abc import Callable

import numpy as np

from _modelkit.mixed.cox.partial import PartialLikelihoods, groups_of_strata
from _modelkit.mixed.data import GroupedData
from _modelkit.mixed.grouped.quadrature import Groups, Integrated, product_rule
from _modelkit.mixed.integrals import Integrator
from _modelkit.mixed.sparse.data import Levels
from _modelkit.numerics.compiled import Floats, Ints, floats

# On the squared length of the Newton step, in posterior standard deviations.
_MODE_TOLERANCE = 1e-8
_MODE_STEPS = 30
# What the rules inside may lose over a step that truly climbs.
_ROUGHNESS = 1e-3
_DIFFERENCE = 1e-5


def chain(levels: Levels) -> list[int] | None:
    """The factors from the innermost outwards, or None if some are crossed."""
    order = sorted(range(len(levels.counts)), key=levels.counts.__getitem__)[::-1]
    for inner, outer in itertools.pairwise(order):
        parents = _parents(levels, inner, outer)
        if (parents[levels.codes[inner]] != levels.codes[outer]).any():
            return None
    return order if set(order) == set(levels.owners.tolist()) else None


def nested_integrator(data: GroupedData, levels: Levels, order: list[int]) -> Integrator:
    """Given a group's effects, the groups within it are independent, and so on inwards."""
    columns = [np.flatnonzero(levels.owners == f) for f in order]
    inside: Integrator
    if (groups := groups_of_strata(levels, first := order[0])) is None:
        inside = Groups(data._replace(Zt=floats(data.Zt[columns[0]])))
    else:
        innermost = data.Zt[columns[0]], levels.codes[first], groups, levels.counts[first]
        inside = _Level(PartialLikelihoods(data, levels), *innermost)
    for (inner, outer), own in zip(itertools.pairwise(order), columns[1:], strict=True):
        parents = _parents(levels, inner, outer)
        inside = _Level(inside, data.Zt[own], levels.codes[outer], parents, levels.counts[outer])
    outwards = np.concatenate(columns)

    def integrate(
        offset: Floats, gamma: Floats, extras: Floats, points: tuple[int, ...]
    ) -> Integrated:
        in_order = tuple(points[c] for c in outwards)
        found = inside(offset, gamma[np.ix_(outwards, outwards)], extras, in_order)
        return found._replace(T=found.T[np.argsort(outwards)])

    return integrate


def _parents(levels: Levels, inner: int, outer: int) -> Ints:
    parents = np.zeros(levels.counts[inner], dtype=np.int64)
    parents[levels.codes[inner]] = levels.codes[outer]
    return parents


class _Level:
    """Adaptive quadrature over one factor, whose columns follow those of the levels `inside`.

    The gradient is the posterior mean of the score, and leaves out the movement of the nodes. So
    it is as accurate as the rule, but no more.
    """

    def __init__(
        self, inside: Integrator, Zt: Floats, codes: Ints, parents: Ints, count: int
    ) -> None:
        self._inside, self._Zt, self._codes, self._parents = inside, Zt, codes, parents
        self._modes = np.zeros((count, len(Zt)))

    def __call__(
        self, offset: Floats, gamma: Floats, extras: Floats, points: tuple[int, ...]
    ) -> Integrated:
        (count, rank), codes = self._modes.shape, self._codes
        U = gamma[-rank:, -rank:].T @ self._Zt

        def given(effects: Floats) -> Integrated:
            own = effects.T[:, codes]
            shifted = offset + (U * own).sum(axis=0)
            found = self._inside(shifted, gamma[:-rank, :-rank], extras, points[:-rank])
            values = np.bincount(self._parents, found.values, count) - 0.5 * (effects**2).sum(1)
            return found._replace(values=values, T=np.vstack([found.T, found.e * own]))

        def slope(effects: Floats) -> tuple[Floats, Floats]:
            found = given(effects)
            scores = [np.bincount(codes, u * found.e, count) for u in U]
            return found.values, np.transpose(scores) - effects

        peaks, root = self._find_modes(slope)
        mass, sums = np.zeros(count), np.zeros(())
        for node, log_weight in zip(*product_rule(points[-rank:])[:2], strict=True):
            found = given(self._modes + root @ node)
            heights = np.nan_to_num(np.exp(found.values - peaks + log_weight))
            mass += heights
            sums = sums + heights[codes] * np.nan_to_num(np.vstack(found[1:]))
        sums /= mass[codes]
        values = peaks + np.log(mass * root.diagonal(axis1=1, axis2=2).prod(axis=1))
        return Integrated(values, sums[0], sums[1 : len(gamma) + 1], sums[len(gamma) + 1 :])

    def _find_modes(
        self, slope: Callable[[Floats], tuple[Floats, Floats]]
    ) -> tuple[Floats, Floats]:
        """Newton steps, each halved until it climbs. Returns the peaks, and each group's R.

        The joint mode will not do: with many sparse groups inside, it lies far from this one.
        """
        modes, axes = self._modes, np.eye(self._modes.shape[1])
        peaks, precision = np.full(len(modes), -np.inf), np.tile(axes, (len(modes), 1, 1))
        # A warm start that has no likelihood retreats towards zero.
        step, modes[:] = modes.copy(), 0.0
        for _ in range(_MODE_STEPS):
            values, scores = slope(trial := modes + step)
            falls = [scores - slope(trial + _DIFFERENCE * axis)[1] for axis in axes]
            bends, turns = np.linalg.eigh(np.nan_to_num(np.stack(falls, axis=-1)) / _DIFFERENCE)
            found = (turns * bends.clip(1.0, 1e12)[:, None]) @ turns.transpose(0, 2, 1)
            rose = values > peaks - _ROUGHNESS
            modes[rose], peaks[rose], precision[rose] = trial[rose], values[rose], found[rose]
            step *= 0.5
            step[rose] = np.linalg.solve(found[rose], scores[rose, :, None])[:, :, 0]
            if np.einsum("ki,kij,kj->k", step, precision, step).max() < _MODE_TOLERANCE:
                modes += step
                break
        return peaks, np.linalg.inv(np.linalg.cholesky(precision)).transpose(0, 2, 1)
