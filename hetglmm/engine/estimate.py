"""Maximum-likelihood estimates of a mixed model, on the data's scale."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import lapack

from _modelkit.compiled import Bools, Floats
from hetglmm.engine.conditioning import Frame, condition
from hetglmm.engine.covariance import block_layout, gamma_entries, triangulate, unpack_gamma
from hetglmm.engine.data import GroupedData, Layout, Workspace, count_params, workspace
from hetglmm.engine.families import BINOMIAL, BINOMIALS, GAUSSIAN, NEGATIVE_BINOMIAL, SCALED
from hetglmm.engine.likelihood import change_last, difference_hessian, log_likelihood
from hetglmm.engine.optimum import (
    LAPLACE,
    Climber,
    Optimum,
    by_quadrature,
    highest_maximum,
    residual_sd,
)
from hetglmm.engine.quadrature import points_needed
from hetglmm.engine.separation import separating_columns

# Beyond this SD of the log odds, a maximum is an artefact of the Laplace approximation.
_VAST_SD = 10.0


class FitRecord(NamedTuple):
    """What the search took, and how close it came."""

    evaluations: int
    starts: int
    decrement: float  # the squared distance to the maximum, in standard errors


class GLMMEstimate(NamedTuple):
    """A fitted model, on the data's own scale."""

    params: Floats  # β, the entries of Γ in the order of `block_layout`, and σ or alpha if any
    beta: Floats
    gamma: Floats  # lower triangular; a singular block has columns of exact zeros
    covariance: Floats  # of the random effects: ΓΓᵀ
    dispersion: float  # σ², the negative binomial's alpha = 1/θ, or 1
    effects: Floats  # conditional modes, groups by columns of Z
    loglik: float
    cov_params: Floats | None  # zero for the parameters that lie on the boundary
    singular: bool
    converged: bool  # never under separation, where there is no maximum
    separating: tuple[int, ...]  # columns of X
    extreme_variance: bool  # the random effects all but separate a binomial response
    record: FitRecord


def fit_glmm(
    data: GroupedData,
    blocks: Sequence[int],
    start: GLMMEstimate | None = None,
    *,
    errors: bool = True,
    n_quad: int = 1,
    climber: Callable[[Frame], Climber] = lambda _: LAPLACE,
) -> GLMMEstimate:
    """Maximise the likelihood: Laplace's, or by quadrature with `n_quad` points for each effect.

    `blocks` are the sizes of the runs of correlated columns along Z. `start` is a fit of the same
    model to similar data. The columns of X must be linearly independent. `climber` can put
    another likelihood of the same rows in place of that of one factor.
    """
    n_quad = points_needed(n_quad, data.family, sum(blocks))
    frame = condition(data, blocks)
    present = None if frame.kept.all() else _present(data, blocks, frame.kept)
    warm = None if start is None else start.params if present is None else start.params[present]
    optimum, starts = highest_maximum(frame, warm, climber(frame))
    if n_quad > 1 and frame.layout.rank:
        optimum = by_quadrature(optimum, n_quad)
    estimate = _on_data_scale(data, optimum, starts, errors)
    return estimate if present is None else _pad(estimate, frame.kept, present)


def _present(data: GroupedData, blocks: Sequence[int], kept: Bools) -> Bools:
    """Which parameters remain when only these columns of Z are kept."""
    layout = block_layout(len(data.Xt), blocks)
    present = np.ones(count_params(data, layout), dtype=bool)
    present[gamma_entries(layout)] = kept[layout.rows] & kept[layout.cols]
    return present


def _pad(estimate: GLMMEstimate, kept: Bools, present: Bools) -> GLMMEstimate:
    """Put back, with no variance, the columns of Z that were redundant."""
    columns, entries = np.eye(len(kept))[:, kept], np.eye(len(present))[:, present]
    cov_params = estimate.cov_params
    return estimate._replace(
        params=entries @ estimate.params,
        gamma=columns @ estimate.gamma @ columns.T,
        covariance=columns @ estimate.covariance @ columns.T,
        effects=estimate.effects @ columns.T,
        cov_params=None if cov_params is None else entries @ cov_params @ entries.T,
        singular=True,
    )


def _on_data_scale(data: GroupedData, optimum: Optimum, starts: int, errors: bool) -> GLMMEstimate:
    frame, layout = optimum.frame, optimum.frame.layout
    inner_gamma = unpack_gamma(layout, optimum.params)
    beta = frame.origin + frame.fixed_map @ optimum.params[: len(frame.origin)]
    gamma, gamma_jacobian = _gamma_on_data_scale(optimum, inner_gamma, errors)
    dispersion, last, last_slope = _dispersion(optimum)

    free = np.ones(len(optimum.params), dtype=bool)
    free[gamma_entries(layout)] = inner_gamma[:, layout.cols].any(axis=0)
    free[-1:] &= dispersion > 0.0
    information, gradient = -optimum.work.hessian, optimum.work.gradient
    inverse = invert_information(information, free)
    cov_params = None
    if errors:
        p, entries, jacobian = len(beta), gamma_entries(layout), np.zeros(inverse.shape)
        jacobian[:p, :p], jacobian[entries, entries] = frame.fixed_map, gamma_jacobian
        jacobian[entries.stop :, entries.stop :] = last_slope
        is_linear = data.family == GAUSSIAN
        inner = _given_variances(information, inverse, p) if is_linear else inverse
        cov_params = jacobian @ inner @ jacobian.T
    separating = separating_columns(data, beta, optimum.work.eta)
    log_odds_sd = math.hypot(*inner_gamma.flat) * (1.0 if data.family == BINOMIAL else 1.7)
    return GLMMEstimate(
        params=np.concatenate([beta, gamma[layout.rows, layout.cols], last]),
        beta=beta,
        gamma=gamma,
        covariance=gamma @ gamma.T,
        dispersion=dispersion,
        effects=optimum.work.modes @ (frame.random_map @ inner_gamma).T,
        loglik=optimum.loglik,
        cov_params=cov_params,
        singular=not gamma.any(axis=0).all(),
        converged=optimum.converged and not separating,
        separating=separating,
        extreme_variance=data.family in BINOMIALS and log_odds_sd > _VAST_SD,
        record=FitRecord(optimum.evaluations, starts, float(gradient @ inverse @ gradient)),
    )


def _dispersion(optimum: Optimum) -> tuple[float, list[float], list[float]]:
    """The dispersion; its parameter, if any; and that one's slope in the conditioned parameter."""
    frame = optimum.frame
    if frame.data.family in SCALED:
        sigma = frame.sd_unit * residual_sd(frame, optimum.params)
        return sigma**2, [sigma], [sigma]
    if frame.data.family == NEGATIVE_BINOMIAL:
        root = float(optimum.params[-1])
        return root**2, [root**2], [2.0 * root]
    return 1.0, [], []


def _gamma_on_data_scale(optimum: Optimum, inner: Floats, errors: bool) -> tuple[Floats, Floats]:
    """Γ, and if errors are wanted the Jacobian of its entries in those of the conditioned Γ."""
    frame, layout = optimum.frame, optimum.frame.layout
    entries = np.arange(len(layout.rows) if errors else 0)
    changes = np.zeros((len(entries), *inner.shape))
    changes[entries, :, layout.cols[entries]] = frame.random_map.T[layout.rows[entries]]
    gamma = frame.random_map @ inner
    for block in frame.blocks:
        gamma[block, block], changes[:, block, block] = triangulate(
            gamma[block, block], changes[:, block, block]
        )
    return gamma, changes[:, layout.rows, layout.cols].T


def invert_information(information: Floats, free: Bools) -> Floats:
    """The inverse over the free parameters. A flat direction gets a vast variance, never a NaN."""
    if not free.all():
        inverse, part = np.zeros(information.shape), np.outer(free, free)
        inverse[part] = invert_information(information[free][:, free], free[free]).ravel()
        return inverse
    scale = 1.0 / np.sqrt(np.abs(information.diagonal()[:, None]) + 1e-8)
    values, vectors, _ = lapack.dsyevd(information * scale * scale.T, lower=True)
    root = scale * vectors / np.sqrt(np.maximum(np.abs(values), 1e-14))
    return root @ root.T


def _given_variances(information: Floats, inverse: Floats, p: int) -> Floats:
    """The covariance of a linear mixed model, where β is estimated apart from the variances."""
    apart = np.zeros(inverse.shape)
    apart[:p, :p] = invert_information(information[:p, :p], np.ones(p, dtype=bool))
    apart[p:, p:] = inverse[p:, p:]
    return apart


def evaluate(
    data: GroupedData,
    blocks: Sequence[int] | Layout,
    params: ArrayLike,
    *,
    hessian: bool = False,
    n_quad: int = 1,
) -> tuple[float, Floats, Floats]:
    """The log-likelihood, gradient and Hessian at a vector laid out as `GLMMEstimate.params`.

    In place of `blocks`, a layout can name any free entries of Γ.
    The Hessian is empty unless asked for. Where the likelihood is zero, the derivatives are NaN.
    """
    layout = blocks if isinstance(blocks, Layout) else block_layout(len(data.Xt), blocks)
    point, size = np.array(params, dtype=float), count_params(data, layout)
    if point.shape != (size,):
        raise ValueError(f"Expected a vector of {size} parameters, not shape {point.shape}.")
    work = workspace(data, layout, hessian=hessian)
    n_quad = points_needed(n_quad, data.family, layout.rank)
    height = partial(_natural_likelihood, data, layout, work)
    loglik = height(n_quad if not hessian else 1, point)
    if hessian and n_quad > 1 and np.isfinite(loglik):
        # A small part of a standard error, whatever the units.
        steps = 1e-4 / np.sqrt(np.abs(work.hessian.diagonal()).clip(min=1e-300))
        steps = np.minimum(steps, 1e-2 * np.abs(point).max())
        loglik = difference_hessian(partial(height, n_quad), point, steps, work)
    if not np.isfinite(loglik) or (data.family == NEGATIVE_BINOMIAL and point[-1] < 0.0):
        return -np.inf, np.full_like(work.gradient, np.nan), np.full_like(work.hessian, np.nan)
    return loglik, work.gradient, work.hessian


def _natural_likelihood(
    data: GroupedData, layout: Layout, work: Workspace, n_quad: int, params: Floats
) -> float:
    """`log_likelihood` in σ rather than its log."""
    if data.family not in SCALED:
        return log_likelihood(data, layout, params, work, n_quad)
    sigma = params[-1]
    if not sigma > 0.0:
        return -np.inf
    loglik = log_likelihood(data, layout, np.append(params[:-1], np.log(sigma)), work, n_quad)
    if np.isfinite(loglik):
        change_last(work, 1.0 / sigma, -1.0 / sigma**2)
    return loglik
