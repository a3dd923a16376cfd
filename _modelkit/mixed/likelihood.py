"""The log-likelihood as a function of the parameters that an estimate reports."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from _modelkit.mixed.choice import checked_rule, sparse_integral
from _modelkit.mixed.conditioning import white_axes
from _modelkit.mixed.covariance import block_layout, block_slices
from _modelkit.mixed.cox.profiled import ProfiledIntegrator, ProfiledLaplace, laplace_point
from _modelkit.mixed.data import GroupedData, Layout, count_params
from _modelkit.mixed.grouped.likelihood import log_likelihood
from _modelkit.mixed.integrals import (
    Integral,
    Rule,
    Slope,
)
from _modelkit.mixed.sparse.condensing import condensed
from _modelkit.mixed.sparse.curvature import difference_steps, differenced_hessian
from _modelkit.mixed.sparse.data import MixedData
from _modelkit.mixed.sparse.point import SparseLaplace
from _modelkit.mixed.workspace import workspace
from _modelkit.numerics.compiled import Floats, Ints, floats


class Likelihood:
    """Of fixed data with any number of factors, for many calls at nearby parameters.

    `order` rearranges the columns of Z within their blocks, and changes no value.
    """

    def __init__(
        self,
        data: MixedData,
        *,
        reml: bool = False,
        n_quad: int | Rule = 1,
        order: Ints | None = None,
    ) -> None:
        self._given, self._reml, self._order = data, reml, order
        self._rule = checked_rule(data, reml, n_quad) or Rule()
        if order is not None:
            data = data._replace(rows=data.rows._replace(Zt=floats(data.rows.Zt[order])))
        self.data, self._layout = condensed(data), block_layout(len(data.rows.Xt), data.blocks)

    def __reduce__(self) -> tuple[partial["Likelihood"], tuple[MixedData]]:
        """The buffers are views of each other, so a copy makes its own."""
        settings: dict = {"reml": self._reml, "n_quad": self._rule, "order": self._order}
        return partial(Likelihood, **settings), (self._given,)

    def __call__(self, params: ArrayLike, hessian: bool = False) -> tuple[float, Floats, Floats]:
        """As `evaluate`. The restricted likelihood does not depend on β."""
        params, size = np.array(params, dtype=float), count_params(self.data.rows, self._layout)
        if params.shape != (size,):  # Kernels check no bounds.
            raise ValueError(f"Expected a vector of {size} parameters, not shape {params.shape}.")
        if self._rule == Rule():
            return self._laplace(params, hessian)
        try:
            value, gradient = self._slope(self._integral, params)
            is_wanted = hessian and math.isfinite(value)
            return value, gradient, self._curvature(params) if is_wanted else _none(params, hessian)
        except KeyboardInterrupt:
            self.__dict__.pop("_integral", None)  # The abandoned call still writes to its buffers.
            raise

    def improve(self, params: Floats) -> bool:
        """Add nodes until the value here no longer changes. True if any were added."""
        point, size = self.data.rows.family.from_reported(params).params, len(params)
        return bool(self._integral.improve(point, self._integral(point), np.zeros((size, size))))

    @cached_property
    def _integral(self) -> Integral:
        rows, levels, blocks = self._given
        axes = white_axes(rows, blocks)
        white = rows._replace(Zt=floats(axes.T @ rows.Zt))
        integral = sparse_integral(white, levels, block_slices(blocks), self._rule)
        integral.to_own_axes = floats(
            np.linalg.inv(axes if self._order is None else axes[self._order])
        )
        return integral

    @cached_property
    def point(self) -> SparseLaplace:
        """What the last call found, if the likelihood is sparse."""
        return laplace_point(self.data.rows, self._layout, self.data.levels, reml=self._reml)

    def jumps(self, params: Floats) -> Floats:
        """Of a Cox model's best baseline, or NaN."""
        own = None if self._rule == Rule() else self._integral.integrator
        if isinstance(own, ProfiledIntegrator):
            value, search = self(params)[0], own.search
        else:
            assert isinstance(self.point, ProfiledLaplace)
            value, search = self.point(floats(params)), self.point.search
        return search.jumps if math.isfinite(value) else np.full(1, np.nan)

    def _laplace(self, params: Floats, hessian: bool) -> tuple[float, Floats, Floats]:
        rows = self.data.rows
        if not self.data.is_sparse(self._reml):
            return evaluate(rows, self._layout, params, hessian=hessian)
        slope = partial(self._slope, lambda own: (self.point(own), self.point.state.gradient))
        value, gradient = slope(params)
        if not (hessian and math.isfinite(value)):
            return value, gradient, _none(params, hessian)
        steps = difference_steps(self.point) / rows.family.from_reported(params).slopes
        steps[: len(rows.Xt) * self.point.state.profile] = 0.0
        return value, gradient, differenced_hessian(slope, params, gradient, steps)

    def _curvature(self, params: Floats) -> Floats:
        """Of the integral, by steps that are a small part of Laplace's standard errors."""
        laplace = np.abs(self._laplace(params, True)[2].diagonal()).clip(min=1e-300)
        steps, rows = 30.0 * np.sqrt(self._integral.tolerance / laplace), []
        for move in np.diag(np.minimum(steps, 1e-2 * np.abs(params).max())):
            back = move * self.data.rows.family.allows(params - move)
            above, below = (self._slope(self._integral, params + by)[1] for by in (move, -back))
            rows.append((above - below) / (move + back).sum())
        return 0.5 * (np.array(rows) + np.transpose(rows))

    def _slope(self, function: Callable[[Floats], Slope], params: Floats) -> Slope:
        """From a function of the kernels' parameters."""
        family = self.data.rows.family
        chain = family.from_reported(params)
        value, gradient = function(chain.params) if family.allows(params) else (-np.inf, params)
        if not math.isfinite(value):
            return -np.inf, params * np.nan
        return value, gradient * chain.slopes


def evaluate(
    data: GroupedData, layout: Layout, params: Floats, *, hessian: bool = False
) -> tuple[float, Floats, Floats]:
    """Laplace's log-likelihood of one factor, with its gradient and Hessian.

    The Hessian is empty unless asked for. Where the likelihood is zero, the derivatives are NaN.
    """
    work, chain = workspace(data, layout, hessian=hessian), data.family.from_reported(params)
    loglik = (
        log_likelihood(data, layout, chain.params, work) if data.family.allows(params) else -np.inf
    )
    if not math.isfinite(loglik):
        return -np.inf, params * np.nan, _none(params, hessian)
    chain.pull_back(work.gradient, work.hessian)
    return loglik, work.gradient, work.hessian


def _none(params: Floats, hessian: bool) -> Floats:
    return np.full((len(params) * hessian,) * 2, np.nan)
