"""Maximum-likelihood estimates of a mixed model, on the data's scale."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from _modelkit.mixed.covariance import (
    gamma_entries,
    triangulate,
    unpack_gamma,
)
from _modelkit.mixed.data import GroupedData
from _modelkit.mixed.integrals import (
    Rule,
    log_odds_sd,
)
from _modelkit.mixed.optimum import Optimum
from _modelkit.mixed.separation import ordering_columns, separating_columns
from _modelkit.numerics.compiled import Bools, Floats

_VAST_SD = 10.0  # of the log odds: beyond it, Laplace's maximum is an artefact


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


def on_data_scale(
    data: GroupedData, optimum: Optimum, starts: int, errors: bool
) -> tuple[GLMMEstimate, Floats]:
    """With the inverse information of the conditioned parameters."""
    frame, layout = optimum.frame, optimum.frame.layout
    inner_gamma = unpack_gamma(layout, optimum.params)
    beta = frame.origin + frame.fixed_map @ optimum.params[: len(frame.origin)]
    gamma, gamma_jacobian = _gamma_on_data_scale(optimum, inner_gamma, errors)
    extras, extra_slopes = _reported_extras(optimum)
    inner_extras, extras = extras, frame.extra_map @ extras + frame.centres @ beta

    free = np.ones(len(optimum.params), dtype=bool)
    free[gamma_entries(layout)] = inner_gamma[:, layout.cols].any(axis=0)
    free[len(free) - len(extras) :] = extra_slopes != 0.0
    information, gradient = -optimum.work.hessian, optimum.work.gradient
    inverse = invert_information(information, free)
    cov_params = conditioned = None
    if errors:
        p, entries, jacobian = len(beta), gamma_entries(layout), np.zeros(inverse.shape)
        jacobian[:p, :p], jacobian[entries, entries] = frame.fixed_map, gamma_jacobian
        jacobian[entries.stop :, entries.stop :] = frame.extra_map * extra_slopes
        jacobian[entries.stop :, :p] = frame.centres @ frame.fixed_map
        inner = _given_variances(information, inverse, p) if data.family.is_linear else inverse
        cov_params, conditioned = jacobian @ inner @ jacobian.T, (jacobian, inner)
    if data.family.is_ordinal:
        separating = ordering_columns(data, beta, optimum.work.eta, inner_extras)
    else:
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
        extreme_variance=(data.family.is_binomial or data.family.is_ordinal)
        and log_odds_sd(data.family, inner_gamma) > _VAST_SD,
        record=FitRecord(optimum.evaluations, starts, float(gradient @ inverse @ gradient), np.nan),
        rule=Rule(),
        conditioned=conditioned,
    )
    return estimate, inverse


def _reported_extras(optimum: Optimum) -> Floats:
    """The conditioned extras, over their slopes on the scale of the search."""
    searched = optimum.params[gamma_entries(optimum.frame.layout).stop :].tolist()
    found = np.empty((2, len(searched)))
    for j, extra in enumerate(optimum.frame.data.family.extras):
        found[:, j] = extra.to_reported(searched[j])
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
