"""Expectation propagation, corrected by quadrature over a chain of nested factors within it."""

import itertools
from collections.abc import Sequence

import numpy as np

from _modelkit.mixed.data import GroupedData
from _modelkit.mixed.grouped.quadrature import Integrated
from _modelkit.mixed.integrals import MAX_NODES
from _modelkit.mixed.nested import nested_integrator
from _modelkit.mixed.sparse.cells import Cells
from _modelkit.mixed.sparse.data import Levels
from _modelkit.mixed.sparse.propagation import Propagation
from _modelkit.numerics.compiled import Floats, floats

# Propagation joins two effects by itself, and a grid over more than five is too slow.
_EFFECTS = range(3, 6)
# On the squared movement of the other effects, in posterior standard deviations at most.
_TOLERANCE = 1e-5
_ROUNDS = 15


def long_chain(levels: Levels, cells: Sequence[Cells]) -> list[int]:
    """The nested factors with most effects that a grid can cover, innermost first; or none."""
    nested = {(own.inner, own.outer) for own in cells if own.is_nested}
    sizes = np.bincount(levels.owners, minlength=len(levels.counts))
    chains, longest = [], [[f] for f in np.flatnonzero(sizes).tolist()]
    while longest:
        longest = [
            [*links, outer]
            for links, outer in itertools.product(longest, np.flatnonzero(sizes).tolist())
            if (links[-1], outer) in nested and sizes[[*links, outer]].sum() <= _EFFECTS[-1]
        ]
        chains += [links for links in longest if sizes[links].sum() in _EFFECTS]

    def extent(links: list[int]) -> tuple[int, int]:
        return sizes[links].sum(), sum(levels.counts[f] for f in links)

    return max(chains, key=extent, default=[])


class Chained:
    """An `Integrator` that adds what propagation misses of the chain's own integral.

    The other effects are held at their posterior means for that. Its slope in them moves those
    means in turn, so the two are found alternately.
    """

    def __init__(
        self, data: GroupedData, levels: Levels, links: list[int], whole: Propagation
    ) -> None:
        self._whole, self._data, self._is_own = whole, data, np.isin(levels.owners, links)
        self._order, starts = levels.runs(links[0])
        order, factors = self._order, sorted(links)
        own = Levels(
            levels.codes[factors].take(order, axis=1),
            [levels.counts[f] for f in factors],
            np.searchsorted(factors, levels.owners[self._is_own]),
        )
        rows = data._replace(Xt=data.Xt[:0], Zt=data.Zt[self._is_own]).take(order, starts)
        self._exact = nested_integrator(rows, own, [factors.index(f) for f in links])
        self._rough = Propagation(rows, own, [])
        self.n_points = round(MAX_NODES ** (1 / len(own.owners)))
        self._pull = np.zeros(len(order))

    def __call__(
        self, offset: Floats, gamma: Floats, extras: Floats, points: tuple[int, ...]
    ) -> Integrated:
        """The chain has a rule of its own, so `points` is not read."""
        is_own, whole = self._is_own, self._whole
        own_gamma = gamma[np.ix_(is_own, is_own)]
        if is_own.all():
            return self._in_order(self._integrate(offset, own_gamma, extras))
        U, pull, held, missed = (self._data.Zt.T @ gamma) * ~is_own, self._pull, offset, None
        for _ in range(_ROUNDS):
            whole.pull = floats(U * pull[:, None])
            found = whole(offset, gamma, extras, points)
            if not np.isfinite(found.values).all():
                break
            now = offset + (U * whole.effects).sum(axis=1)
            if missed is not None and whole.curvatures @ (now - held) ** 2 < _TOLERANCE:
                self._pull, T = pull, found.T + pull * whole.effects.T * ~is_own[:, None]
                T[is_own] += missed.T
                value = found.values + missed.values + pull @ (now - held)
                return Integrated(value, found.e + pull, T, found.extra + missed.extra)
            held, missed = now, self._missed(now, own_gamma, extras)
            pull = missed.e
            if not np.isfinite(missed.values).all():
                break
        return Integrated.blank(self._data)

    def _missed(self, offset: Floats, gamma: Floats, extras: Floats) -> Integrated:
        exact = self._integrate(offset, gamma, extras)
        rough = self._rough(offset[self._order], gamma, extras, ())
        return self._in_order(Integrated._make(map(np.subtract, exact, rough)))

    def _integrate(self, offset: Floats, gamma: Floats, extras: Floats) -> Integrated:
        found = self._exact(offset[self._order], gamma, extras, (self.n_points,) * len(gamma))
        return found._replace(values=found.values.sum(keepdims=True))

    def _in_order(self, found: Integrated) -> Integrated:
        """From the chain's order of the rows, back to the model's."""
        back = np.argsort(self._order)
        return Integrated(found.values, found.e[back], found.T[:, back], found.extra[:, back])
