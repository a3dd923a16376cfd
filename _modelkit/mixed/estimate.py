"""Maximum-likelihood estimates of a mixed model, on the data's scale."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import lapack

from _modelkit.families import Family
from _modelkit.mixed.conditioning import Conditioned, condition, from_data_scale, white_axes
from _modelkit.mixed.covariance import (
    block_layout,
    block_slices,
    gamma_entries,
    triangulate,
    unpack_gamma,
)
from _modelkit.mixed.data import GroupedData, Layout, count_params
from _modelkit.mixed.grouped.likelihood import log_likelihood
from _modelkit.mixed.integrals import (
    NEAR,
    QUADRATURE,
    Integral,
    Rule,
    Slope,
    grouped_integral,
    log_odds_sd,
    requested_rule,
)
from _modelkit.mixed.optimum import LAPLACE, Optimizer, Optimum, highest_maximum
from _modelkit.mixed.refining import LARGEST_ERROR, refine
from _modelkit.mixed.separation import separating_columns
from _modelkit.mixed.workspace import workspace
from _modelkit.numerics.compiled import Bools, Floats, floats

# Beyond these SDs of the log odds, Laplace's maximum may be an artefact, and is one.
_SUSPECT_SD, _VAST_SD = 6.0, 10.0
# Laplace's maximum stands if no contrast of the parameters is off by more standard errors. That
# takes a tenth of a percentage point from the coverage of a 95% interval.
_CLOSE_ENOUGH = 0.1


class FitRecord(NamedTuple):
    """What the search took, and how close it came."""

    evaluations: int
    starts: int
    decrement: float  # the squared distance to the maximum, in standard errors
    integration_error: float  # how far a better integral would move it; NaN if not measured


class GLMMEstimate(NamedTuple):
    """A fitted model, on the data's own scale."""

    params: Floats  # β, the entries of Γ in the order of `block_layout`, and the extras
    beta: Floats
    gamma: Floats  # lower triangular; a singular block has columns of exact zeros
    covariance: Floats  # of the random effects: ΓΓᵀ
    extras: Floats  # the family's, as they are reported
    effects: Floats  # conditional modes, groups by columns of Z
    loglik: float
    cov_params: Floats | None  # zero for the parameters that lie on the boundary
    singular: bool
    converged: bool  # never under separation, where there is no maximum
    separating: tuple[int, ...]  # columns of X
    extreme_variance: bool  # the random effects all but separate a binomial response
    record: FitRecord
    rule: Rule
    # J and C with `cov_params` = JCJᵀ, where C is that of the conditioned parameters.
    conditioned: tuple[Floats, Floats] | None = None


def fit_glmm(
    data: GroupedData,
    blocks: Sequence[int],
    start: GLMMEstimate | None = None,
    *,
    errors: bool = True,
    n_quad: int | str | Rule = 1,
    optimizer: Callable[[Conditioned], Optimizer] = lambda _: LAPLACE,
) -> GLMMEstimate:
    """Maximise the likelihood: Laplace's, or by quadrature with `n_quad` points for each effect.

    Under "auto" Laplace's maximum stands if it is close enough, and otherwise the rule is chosen.
    `blocks` are the sizes of the runs of correlated columns along Z. `start` is a fit of the same
    model to similar data. The columns of X must be linearly independent. `optimizer` can put
    another likelihood of the same rows in place of that of one factor.
    """
    frame = condition(data, blocks)
    rule = requested_rule(n_quad, data.family, frame.layout.rank)
    present = None if frame.kept.all() else _present(data, blocks, frame.kept)
    warm = None if start is None else start.params if present is None else start.params[present]
    laplace = optimizer(frame)
    optimum, starts = highest_maximum(frame, warm, laplace)
    estimate, inverse = _on_data_scale(data, optimum, starts, errors)
    if rule is None and optimum.converged and not estimate.extreme_variance:
        slope = laplace.error_slope(optimum)
        record = estimate.record._replace(integration_error=math.sqrt(abs(slope @ inverse @ slope)))
        estimate = estimate._replace(record=record)
    error, chooses = estimate.record.integration_error, not (rule and rule.points)
    # No rule can be chosen without a maximum, which Laplace loses only for a discrete response.
    has_none = estimate.separating or not (data.family.is_discrete or optimum.converged)
    if not (rule == Rule() or error <= _CLOSE_ENOUGH or (chooses and has_none)):
        if warm is not None and start is not None and start.rule != Rule():
            turned, params, _ = from_data_scale(frame, warm)
            optimum = optimum._replace(frame=turned, params=params)
        elif not error < NEAR:
            optimum = _moderated(optimum)
        integral = laplace.integral(frame, rule or Rule(QUADRATURE))
        optimum = refine(optimum, laplace, integral, frame, chooses)
        # The measure of Laplace's error can be short by half.
        if optimum.converged or not error < 0.5 * LARGEST_ERROR:
            estimate = _on_data_scale(data, optimum, starts, errors)[0]
            left = integral.error if optimum.converged else max(integral.error, error)
            estimate = estimate._replace(
                rule=integral.rule,
                record=estimate.record._replace(integration_error=left if chooses else np.nan),
                extreme_variance=estimate.extreme_variance and not (chooses and estimate.converged),
            )
    return estimate if present is None else _pad(estimate, frame.kept, present)


def _moderated(optimum: Optimum) -> Optimum:
    """A start nearer the likelihood's maximum, where Laplace's may be an artefact.

    With few events in a group, the approximation can peak at several times the true SD, and at
    effects to match. Accurate integrals are slow to compute there, and to leave.
    """
    entries = gamma_entries(optimum.frame.layout)
    sd = log_odds_sd(optimum.frame.data.family, optimum.params[entries])
    if sd < _SUSPECT_SD:
        return optimum
    params = optimum.params.copy()
    params[: entries.stop] *= 0.5 * _SUSPECT_SD / sd
    return optimum._replace(params=params)


def _present(data: GroupedData, blocks: Sequence[int], kept: Bools) -> Bools:
    """Which parameters remain when only these columns of Z are kept."""
    layout = block_layout(len(data.Xt), blocks)
    present = np.ones(count_params(data, layout), dtype=bool)
    present[gamma_entries(layout)] = kept[layout.rows] & kept[layout.cols]
    return present


def _pad(estimate: GLMMEstimate, kept: Bools, present: Bools) -> GLMMEstimate:
    """Put back, with no variance, the columns of Z that were redundant."""
    columns, entries = np.eye(len(kept))[:, kept], np.eye(len(present))[:, present]
    cov_params, inner = estimate.cov_params, estimate.conditioned
    return estimate._replace(
        params=entries @ estimate.params,
        gamma=columns @ estimate.gamma @ columns.T,
        covariance=columns @ estimate.covariance @ columns.T,
        effects=estimate.effects @ columns.T,
        cov_params=None if cov_params is None else entries @ cov_params @ entries.T,
        singular=True,
        conditioned=inner and (entries @ inner[0], inner[1]),
    )


def _on_data_scale(
    data: GroupedData, optimum: Optimum, starts: int, errors: bool
) -> tuple[GLMMEstimate, Floats]:
    """With the inverse information of the conditioned parameters."""
    frame, layout = optimum.frame, optimum.frame.layout
    inner_gamma = unpack_gamma(layout, optimum.params)
    beta = frame.origin + frame.fixed_map @ optimum.params[: len(frame.origin)]
    gamma, gamma_jacobian = _gamma_on_data_scale(optimum, inner_gamma, errors)
    extras, extra_slopes = _extras_on_data_scale(optimum)

    free = np.ones(len(optimum.params), dtype=bool)
    free[gamma_entries(layout)] = inner_gamma[:, layout.cols].any(axis=0)
    free[len(free) - len(extras) :] = extra_slopes != 0.0
    information, gradient = -optimum.work.hessian, optimum.work.gradient
    inverse = invert_information(information, free)
    cov_params = conditioned = None
    if errors:
        p, entries, jacobian = len(beta), gamma_entries(layout), np.zeros(inverse.shape)
        jacobian[:p, :p], jacobian[entries, entries] = frame.fixed_map, gamma_jacobian
        jacobian[entries.stop :, entries.stop :] = np.diag(extra_slopes)
        inner = _given_variances(information, inverse, p) if data.family.is_linear else inverse
        cov_params, conditioned = jacobian @ inner @ jacobian.T, (jacobian, inner)
    separating = separating_columns(data, beta, optimum.work.eta)
    estimate = GLMMEstimate(
        params=np.concatenate([beta, gamma[layout.rows, layout.cols], extras]),
        beta=beta,
        gamma=gamma,
        covariance=gamma @ gamma.T,
        extras=extras,
        effects=optimum.work.modes @ (frame.random_map @ inner_gamma).T,
        loglik=optimum.loglik,
        cov_params=cov_params,
        singular=not gamma.any(axis=0).all(),
        converged=optimum.converged and not separating,
        separating=separating,
        extreme_variance=data.family.is_binomial
        and log_odds_sd(data.family, inner_gamma) > _VAST_SD,
        record=FitRecord(optimum.evaluations, starts, float(gradient @ inverse @ gradient), np.nan),
        rule=Rule(),
        conditioned=conditioned,
    )
    return estimate, inverse


def _extras_on_data_scale(optimum: Optimum) -> Floats:
    """The extras, over their slopes in the conditioned parameters."""
    searched = optimum.params[gamma_entries(optimum.frame.layout).stop :].tolist()
    found = np.empty((2, len(searched)))
    for j, (extra, unit) in enumerate(optimum.frame.extras):
        found[:, j] = [unit * part for part in extra.to_reported(searched[j])]
    return found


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
    if (rule := requested_rule(n_quad, data.family, layout.rank)) not in (None, Rule()):
        assert rule is not None and not isinstance(blocks, Layout)
        axes = white_axes(data, blocks)
        white = data._replace(Zt=floats(axes.T @ data.Zt))
        integral = grouped_integral(white, block_slices(blocks), rule)
        integral.to_own_axes = floats(np.linalg.inv(axes))
        laplace = evaluate(data, layout, point, hessian=True)[2] if hessian else None
        return evaluate_integral(integral, data.family, point, laplace)
    work, loglik = workspace(data, layout, hessian=hessian), -np.inf
    chain = data.family.from_reported(point)
    if data.family.allows(point):
        loglik = log_likelihood(data, layout, chain.params, work)
    if not np.isfinite(loglik):
        return -np.inf, np.full_like(work.gradient, np.nan), np.full_like(work.hessian, np.nan)
    chain.pull_back(work.gradient, work.hessian)
    return loglik, work.gradient, work.hessian


def evaluate_integral(
    integral: Integral, family: Family, params: Floats, laplace: Floats | None
) -> tuple[float, Floats, Floats]:
    """As `evaluate`. For a Hessian give that of `laplace`, which sets the steps of differences."""

    slope = partial(as_reported, integral, family)
    value, gradient = slope(params)
    if laplace is None or not np.isfinite(value):
        return value, gradient, np.full((len(params) * (laplace is not None),) * 2, np.nan)
    # A small part of a standard error, whatever the units.
    steps = 30.0 * np.sqrt(integral.tolerance / np.abs(laplace.diagonal()).clip(min=1e-300))
    rows = []
    for move in np.diag(np.minimum(steps, 1e-2 * np.abs(params).max())):
        back = move * family.allows(params - move)
        rows.append((slope(params + move)[1] - slope(params - back)[1]) / (move + back).sum())
    return value, gradient, 0.5 * (np.array(rows) + np.transpose(rows))


def as_reported(function: Callable[[Floats], Slope], family: Family, params: Floats) -> Slope:
    """A value and gradient in the kernels' parameters, as those in an estimate's."""
    chain = family.from_reported(params)
    value, gradient = function(chain.params) if family.allows(params) else (-np.inf, params)
    if not math.isfinite(value):
        return -np.inf, np.full(len(params), np.nan)
    gradient = gradient.copy()
    chain.pull_back(gradient)
    return value, gradient
