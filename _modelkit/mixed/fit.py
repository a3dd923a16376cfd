"""The one way in: the fit and the likelihood of a mixed model with any number of factors."""

from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from _modelkit.mixed.choice import best_method, sparse_integral
from _modelkit.mixed.conditioning import white_axes
from _modelkit.mixed.covariance import block_layout, block_slices
from _modelkit.mixed.data import count_params
from _modelkit.mixed.estimate import (
    GLMMEstimate,
    Start,
    as_reported,
    evaluate,
    evaluate_integral,
    fit_glmm,
)
from _modelkit.mixed.integrals import PROPAGATION, QUADRATURE, Integral, Rule, requested_rule
from _modelkit.mixed.nested import chain
from _modelkit.mixed.optimizer import GroupedOptimizer, SparseOptimizer
from _modelkit.mixed.sparse.condensing import condensed, distinct_groups
from _modelkit.mixed.sparse.curvature import difference_steps, differenced_hessian
from _modelkit.mixed.sparse.data import MixedData
from _modelkit.mixed.sparse.elimination import precision
from _modelkit.mixed.sparse.pattern import find_pattern, number_effects
from _modelkit.mixed.sparse.point import SparseLaplace
from _modelkit.numerics.compiled import Floats, Ints, floats


def fit_mixed(
    data: MixedData,
    start: GLMMEstimate | Start | None = None,
    *,
    errors: bool = True,
    reml: bool = False,
    n_quad: int | str | Rule = 1,
) -> GLMMEstimate:
    """Maximise the likelihood. `start` is a fit of the same model to similar data.

    The estimate's effects list the levels of one factor after another: see `MixedData.split`.
    """
    data, rule = condensed(data), checked_rule(data, reml, n_quad)
    if not is_sparse(data, reml):
        is_propagated = rule != Rule() and best_method(data.levels, rule) == PROPAGATION
        rows, copies = (data.rows, slice(None)) if is_propagated else distinct_groups(data.rows)
        optimizer = partial(GroupedOptimizer, data.levels)
        estimate = fit_glmm(
            rows, data.blocks, start, errors=errors, n_quad=n_quad, optimizer=optimizer
        )
        return estimate._replace(effects=estimate.effects[copies])
    sparse = partial(SparseOptimizer, data.levels, reml)
    return fit_glmm(data.rows, data.blocks, start, errors=errors, n_quad=n_quad, optimizer=sparse)


def checked_rule(data: MixedData, reml: bool, n_quad: int | str | Rule) -> Rule | None:
    """As `requested_rule`, or an error if the model cannot be fitted so."""
    if reml and not data.rows.family.is_linear:
        raise ValueError(
            "REML is defined only for the Gaussian family with the identity link. Use reml=False."
        )
    rule = requested_rule(n_quad, data.rows.family, min(len(data.rows.Zt), 1))
    if rule and rule.method == QUADRATURE and rule.points and not chain(data.levels):
        raise ValueError(
            f"Quadrature needs one grouping factor or nested ones, so n_quad={n_quad!r} cannot be "
            "used. Use n_quad='auto', which corrects Laplace's approximation for crossed factors."
        )
    return requested_rule(n_quad, data.rows.family, len(data.rows.Zt))


def is_sparse(data: MixedData, reml: bool) -> bool:
    """Whether the likelihood does not fall apart into a sum over groups."""
    return reml or len(data.levels.counts) > 1


class Likelihood:
    """The log-likelihood of fixed data, for many calls at nearby parameters.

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
        self.data, self._is_sparse = condensed(data), is_sparse(data, reml)
        self._point: SparseLaplace | None = None

    def __reduce__(self) -> tuple[partial["Likelihood"], tuple[MixedData]]:
        """The buffers are views of each other, so a copy makes its own."""
        settings: dict = {"reml": self._reml, "n_quad": self._rule, "order": self._order}
        return partial(Likelihood, **settings), (self._given,)

    def __call__(self, params: ArrayLike, hessian: bool = False) -> tuple[float, Floats, Floats]:
        """As `estimate.evaluate`. The restricted likelihood does not depend on β."""
        rows, params = self.data.rows, np.array(params, dtype=float)
        size = count_params(rows, block_layout(len(rows.Xt), self.data.blocks))
        if params.shape != (size,):
            raise ValueError(f"Expected a vector of {size} parameters, not shape {params.shape}.")
        if self._rule == Rule():
            return self._laplace(params, hessian)
        laplace = self._laplace(params, hessian)[2] if hessian else None
        try:
            return evaluate_integral(self._integral, rows.family, params, laplace)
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

    def _laplace(self, params: Floats, hessian: bool) -> tuple[float, Floats, Floats]:
        rows = self.data.rows
        if not self._is_sparse:
            return evaluate(rows, self.data.blocks, params, hessian=hessian)
        value, gradient = self._slope(params)
        if not (hessian and np.isfinite(value)):
            return value, gradient, np.full((len(params) * hessian,) * 2, np.nan)
        steps = difference_steps(self.point)
        steps[: len(rows.Xt) * self._reml] = 0.0
        steps /= rows.family.from_reported(params).slopes
        return value, gradient, differenced_hessian(self._slope, params, gradient, steps)

    @property
    def point(self) -> SparseLaplace:
        """What the last call found, if the likelihood is sparse."""
        if self._point is None:
            rows, levels, blocks = self.data
            numbering = number_effects(levels)
            H = precision(find_pattern(numbering, numbering.unknowns(levels.codes)))
            self._point = SparseLaplace(
                rows, block_layout(len(rows.Xt), blocks), H, reml=self._reml
            )
        return self._point

    def _slope(self, params: Floats) -> tuple[float, Floats]:
        def slope(own: Floats) -> tuple[float, Floats]:
            return self.point(own), self.point.state.gradient

        return as_reported(slope, self.data.rows.family, params)
