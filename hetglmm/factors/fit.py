"""The one way in: the fit and the likelihood of a mixed model with any number of factors."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from _modelkit.compiled import Floats
from hetglmm.engine.covariance import block_layout
from hetglmm.engine.data import count_params
from hetglmm.engine.estimate import GLMMEstimate, evaluate, fit_glmm
from hetglmm.engine.families import GAUSSIAN, NEGATIVE_BINOMIAL, SCALED
from hetglmm.factors.climber import SparseClimber
from hetglmm.factors.condensing import condensed, distinct_groups
from hetglmm.factors.curvature import difference_steps, differenced_hessian
from hetglmm.factors.data import MixedData
from hetglmm.factors.elimination import precision
from hetglmm.factors.pattern import find_pattern, number_effects
from hetglmm.factors.point import SparseLaplace


def fit_mixed(
    data: MixedData,
    start: GLMMEstimate | None = None,
    *,
    errors: bool = True,
    reml: bool = False,
    n_quad: int = 1,
) -> GLMMEstimate:
    """Maximise the likelihood. `start` is a fit of the same model to similar data.

    The estimate's effects list the levels of one factor after another: see `MixedData.split`.
    """
    data = condensed(data)
    if not is_sparse(data, reml, n_quad):
        rows, copies = distinct_groups(data.rows) if n_quad == 1 else (data.rows, slice(None))
        estimate = fit_glmm(rows, data.blocks, start, errors=errors, n_quad=n_quad)
        return estimate._replace(effects=estimate.effects[copies])
    climber = partial(SparseClimber, data.levels, reml)
    return fit_glmm(data.rows, data.blocks, start, errors=errors, climber=climber)


def is_sparse(data: MixedData, reml: bool, n_quad: int) -> bool:
    """Whether the likelihood does not fall apart into a sum over groups."""
    if reml and data.rows.family != GAUSSIAN:
        raise ValueError(
            "REML is defined only for the Gaussian family with the identity link. Use reml=False."
        )
    is_joint = reml or len(data.levels.counts) > 1
    if is_joint and n_quad != 1:
        cause = "REML is exact" if reml else "Quadrature needs a single grouping factor"
        raise ValueError(f"{cause}, so n_quad={n_quad!r} cannot be used. Use n_quad=1.")
    return is_joint


class Likelihood:
    """The log-likelihood of fixed data, for many calls at nearby parameters."""

    def __init__(self, data: MixedData, *, reml: bool = False, n_quad: int = 1) -> None:
        self.data, self._n_quad = condensed(data), n_quad
        self._is_sparse, self._reml = is_sparse(data, reml, n_quad), reml
        self._point: SparseLaplace | None = None

    def __reduce__(self) -> tuple[partial["Likelihood"], tuple[MixedData]]:
        """The buffers are views of each other, so a copy makes its own."""
        return partial(Likelihood, reml=self._reml, n_quad=self._n_quad), (self.data,)

    def __call__(self, params: ArrayLike, hessian: bool = False) -> tuple[float, Floats, Floats]:
        """As `engine.estimate.evaluate`. The restricted likelihood does not depend on β."""
        rows, blocks = self.data.rows, self.data.blocks
        if not self._is_sparse:
            return evaluate(rows, blocks, params, hessian=hessian, n_quad=self._n_quad)
        params = np.array(params, dtype=float)
        size = count_params(rows, block_layout(len(rows.Xt), blocks))
        if params.shape != (size,):
            raise ValueError(f"Expected a vector of {size} parameters, not shape {params.shape}.")
        value, gradient = self._slope(params)
        if not (hessian and np.isfinite(value)):
            return value, gradient, np.full((size * hessian,) * 2, np.nan)
        steps = difference_steps(self.point)
        steps[: len(rows.Xt) * self._reml] = 0.0
        if rows.family in SCALED:
            steps[-1] *= params[-1]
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
        family, last = self.data.rows.family, params[-1]
        outside = last <= 0.0 if family in SCALED else family == NEGATIVE_BINOMIAL and last < 0.0
        value = -np.inf if outside else self.point(with_log_sd(family, params))
        if not np.isfinite(value):
            return value, np.full(len(params), np.nan)
        gradient = self.point.state.gradient.copy()
        if family in SCALED:
            gradient[-1] /= last
        return value, gradient


def with_log_sd(family: int, params: Floats) -> Floats:
    """An estimate's parameters as `SparseLaplace` takes them."""
    return np.append(params[:-1], np.log(params[-1])) if family in SCALED else params
