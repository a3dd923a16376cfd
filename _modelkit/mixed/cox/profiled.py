"""Laplace's approximation and the accurate integrals, each at its own best baseline."""

import math
from functools import cached_property

import numpy as np

from _modelkit.mixed.covariance import gamma_entries, unpack_gamma
from _modelkit.mixed.cox.baseline import BaselineSearch
from _modelkit.mixed.data import GroupedData, Layout
from _modelkit.mixed.grouped.quadrature import Integrated
from _modelkit.mixed.integrals import Integrator
from _modelkit.mixed.sparse.data import Levels
from _modelkit.mixed.sparse.elimination import precision_of
from _modelkit.mixed.sparse.point import SparseLaplace
from _modelkit.numerics.compiled import Floats, floats


def laplace_point(
    data: GroupedData, layout: Layout, levels: Levels, *, profile: bool = False, reml: bool = False
) -> SparseLaplace:
    """Of any model."""
    if levels.at_risk is not None:
        return ProfiledLaplace(data, layout, levels)
    return SparseLaplace(data, layout, precision_of(levels), profile=profile, reml=reml)


class ProfiledLaplace(SparseLaplace):
    """The gradient at the best baseline is that of the profile, whose Hessian allows for it."""

    can_be_rough = True
    difference = 5e-5  # Each gradient is only as exact as its baseline.

    def __init__(self, data: GroupedData, layout: Layout, levels: Levels) -> None:
        super().__init__(data, layout, precision_of(levels))
        self.search = BaselineSearch(data, levels, 1e-18 * float(data.weights @ data.y + 1e3))

    def __call__(self, params: Floats) -> float:
        data, layout, state = self.data, self.layout, self.state

        def counts(exposure: Floats) -> tuple[float, Floats]:
            return self.on(data._replace(offset=data.offset + exposure), params), state.fixed

        self._linear = data.offset + params[: len(data.Xt)] @ data.Xt
        U = data.Zt.T @ unpack_gamma(layout, params)
        value = self.search.maximize(counts, self._linear, U, self.is_rough)
        if math.isfinite(value):
            slopes = data.Zt @ self.search.levels.T.T
            state.slopes[:] += slopes
            state.gradient[gamma_entries(layout)] += slopes[layout.rows, layout.cols]
        return value

    @property
    def guide(self) -> GroupedData:
        return self.data._replace(Xt=self._centred)

    @cached_property
    def _centred(self) -> Floats:
        """X does not change between calls, and its means over the risk sets change little."""
        own = self.search.risk_sets
        return floats(own.centred(own.weight * np.exp(self._linear), self.data.Xt.T).T)


class ProfiledIntegrator:
    """`tolerance` is that of the integral."""

    def __init__(
        self, integrator: Integrator, data: GroupedData, levels: Levels, tolerance: float
    ) -> None:
        self._integrator, self._data = integrator, data
        self.search = BaselineSearch(data, levels, 0.1 * tolerance)

    def __call__(
        self, offset: Floats, gamma: Floats, extras: Floats, points: tuple[int, ...]
    ) -> Integrated:
        found = Integrated.blank(self._data)

        def counts(exposure: Floats) -> tuple[float, Floats]:
            nonlocal found
            found = self._integrator(offset + exposure, gamma, extras, points)
            return found.values.sum(), found.e

        value = self.search.maximize(counts, offset, self._data.Zt.T @ gamma)
        return found._replace(values=np.array([value]), T=found.T + self.search.levels.T)
