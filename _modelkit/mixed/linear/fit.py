"""The fit of a linear model with correlated residuals, by Newton's method on exact derivatives."""

from typing import NamedTuple

import numpy as np

from _modelkit.mixed.covariance import triangulate
from _modelkit.mixed.estimate import FitRecord, invert_information
from _modelkit.mixed.linear.kenward_roger import KenwardRoger
from _modelkit.mixed.linear.likelihood import Evaluation, Surface
from _modelkit.mixed.linear.subjects import Subjects
from _modelkit.mixed.optimum import SAME_HEIGHT, SMALL_SD, TOLERANCE
from _modelkit.mixed.satterthwaite import FixedCovariance, Satterthwaite
from _modelkit.numerics.compiled import Bools, Floats
from _modelkit.numerics.trust_region import maximize

_ROUNDS, _ROUND_EVALUATIONS = 10, 15
_NO_LOSS = 1e-8
# With fewer subjects than this, random effects and residuals may share the variance in two ways.
_FEW_SUBJECTS = 200
# At each start: the random effects' share of the variance, and what is kept of the correlations.
_STARTS = (0.3, 0.7), (0.01, 1.0), (0.9, 0.0)
# A log SD with a larger error is on its way to minus infinity, where the likelihood is flat.
_VANISHING = 100.0
_SINGULAR = 1e-6  # for the least eigenvalue of the correlations, and a ratio of SDs
_NO_INFORMATION = 1e-9  # beside that of one subject


class RepeatedEstimate(NamedTuple):
    """On the data's own scale."""

    params: Floats  # β, the entries of Γ, and the structure's parameters
    gamma: Floats
    effects: Floats
    loglik: float
    cov_params: Floats
    converged: bool
    degenerate: bool  # whether the residual covariance tends to a singular one
    record: FitRecord
    satterthwaite: Satterthwaite
    fixed_covariance: FixedCovariance
    kenward_roger: KenwardRoger | None


class _Climb(NamedTuple):
    surface: Surface
    params: Floats
    found: Evaluation
    converged: bool
    evaluations: int


class _Round:
    """The likelihood about one point, in units where one subject's information is about one."""

    def __init__(self, surface: Surface, origin: Floats, found: Evaluation) -> None:
        self._surface, self._origin, self.best, self.params = surface, origin, found, origin
        information, k = found.derivatives.expected.copy(), surface.n_entries
        # That of an SD of zero is zero, and an effect of few groups must not take long strides.
        information[np.diag_indices(k)] += surface.data.n_subjects
        values, vectors = np.linalg.eigh(information / surface.data.n_subjects)
        self._units = vectors / np.sqrt(values.clip(min=1e-2))
        self.gradient, self.hessian = np.zeros(len(origin)), np.zeros(information.shape)
        self.modes, self.last = np.zeros(0), (origin, found)

    def __call__(self, step: Floats) -> float:
        params = self._origin + self._units @ step
        if (found := self._surface.evaluate(params) if step.any() else self.best) is None:
            return -np.inf
        self.gradient[:] = found.gradient @ self._units
        self.hessian[:] = self._units.T @ found.hessian @ self._units
        self.last = params, found
        if found.point.loglik > self.best.point.loglik:
            self.params, self.best = self.last
        return found.point.loglik


def fit_repeated(data: Subjects, reml: bool, kenward_roger: bool = False) -> RepeatedEstimate:
    """Maximise the likelihood, or the restricted one."""
    surface = Surface(data, reml, np.eye(data.frame.layout.rank))
    climbs = [_climb(surface, _start(surface, *_STARTS[0]))]
    if not climbs[0].converged or (surface.n_entries and data.n_subjects < _FEW_SUBJECTS):
        climbs += [_climb(surface, _start(surface, *start)) for start in _STARTS[1:]]
    best = max(climbs, key=lambda own: own.found.point.loglik + SAME_HEIGHT * own.converged)
    best = _to_boundary(best._replace(evaluations=sum(own.evaluations for own in climbs)))
    return _on_data_scale(best, len(climbs), kenward_roger)


def undetermined(data: Subjects) -> Bools:
    """The variance parameters in changes that no response could show, at an ordinary point."""
    structure, layout = data.structure, data.frame.layout
    uneven = 0.2 * np.sin(1.0 + np.arange(structure.n_sds))
    jitter = np.cos(np.arange(structure.size - structure.n_sds) ** 2) / structure.n_visits
    correlations = 0.4 + 0.2 * jitter
    params = np.r_[0.7 * (layout.rows == layout.cols), uneven, correlations]
    found = Surface(data, True, np.eye(layout.rank)).evaluate(params)
    assert found is not None
    sizes = np.sqrt(1.0 + found.derivatives.expected.diagonal())
    values, vectors = np.linalg.eigh(found.derivatives.expected / np.outer(sizes, sizes))
    return (vectors[:, values < _NO_INFORMATION] ** 2).sum(axis=1) > 1e-6


def _start(surface: Surface, share: float, kept: float) -> Floats:
    """From the moments of the least-squares residuals, which have a mean square of one."""
    data, structure = surface.data, surface.data.structure
    layout, (place, power) = data.frame.layout, structure.entries()
    if not layout.rank:
        share, kept = 0.0, min(kept / _STARTS[0][1], 1.0 - share / 4)
    residuals, seen = data.visits.table(data.response), data.visits.table(1.0)
    squares, counts = (np.bincount(structure.sd_of, (v * v).sum(axis=0)) for v in (residuals, seen))
    sds = np.sqrt((squares / counts.clip(min=1.0)).clip(min=1e-12))
    scores, direct = residuals / sds[structure.sd_of], (place >= 0) & (power == 1)
    sums, pairs = (
        np.bincount(place[direct], (v.T @ v)[direct], structure.size)[structure.n_sds :]
        for v in (scores, seen)
    )
    # A zero could be a stationary point: that of an autoregression seen at even lags only.
    correlations = np.where(pairs > 0, kept * (sums / pairs.clip(min=1.0)).clip(-1, 1), 0.3)
    while structure.smallest_share(np.append(sds, correlations)) < 0.01:
        correlations *= 0.9
    entries = np.sqrt(share / max(layout.rank, 1)) * (layout.rows == layout.cols)
    return np.r_[entries, np.log(sds * np.sqrt(1.0 - share)), correlations]


def _climb(surface: Surface, params: Floats) -> _Climb:
    found, total, constant = surface.evaluate(params), 0, surface.data.frame.data.constant
    assert found is not None
    for _ in range(_ROUNDS):
        own, step = _Round(surface, params, found), np.zeros(len(params))
        _, converged, used = maximize(own, step, own, TOLERANCE, _ROUND_EVALUATIONS, constant)
        total += used
        if converged:
            return _Climb(surface, *own.last, True, total)
        params, found = own.params, own.best
        if used < _ROUND_EVALUATIONS:
            break
        turned, moved = surface.on_principal_axes(params)
        if surface.n_entries and (there := turned.evaluate(moved)):
            surface, params, found = turned, moved, there
    return _Climb(surface, params, found, False, total)


def _is_singular(surface: Surface, params: Floats) -> bool:
    structure, own = surface.data.structure, surface.residual(params)
    sds = own[: structure.n_sds]
    return min(structure.smallest_share(own), sds.min() / sds.max()) < _SINGULAR


def _to_boundary(climb: _Climb) -> _Climb:
    """Set to zero each slight SD of the random effects that the likelihood cannot tell from it."""
    if not (climb.converged and climb.surface.n_entries):
        return climb
    surface, params = climb.surface.on_principal_axes(climb.params)
    sds, least = params[: surface.n_entries], climb.found.point.loglik - _NO_LOSS
    for place in np.flatnonzero((sds > 0.0) & (sds < SMALL_SD))[::-1]:
        trial = np.where(np.arange(len(params)) == place, 0.0, params)
        if (point := surface.point(trial)) and point.loglik > least:
            params = trial
    found = surface.evaluate(params)
    return climb._replace(surface=surface, params=params, found=found) if found else climb


def _on_data_scale(climb: _Climb, starts: int, kenward_roger: bool) -> RepeatedEstimate:
    surface, params, found = climb[:3]
    frame, structure, k = surface.data.frame, surface.data.structure, surface.n_entries
    layout, basis, p = frame.layout, frame.fixed_map, surface.data.n_fixed
    inner, sds = surface.gamma(params), slice(k, k + structure.n_sds)
    gamma, changes = frame.random_map @ inner, np.zeros((k, *inner.shape))
    changes[np.arange(k), :, layout.cols] = (frame.random_map @ surface.axes).T[layout.rows]
    for block in frame.blocks:
        own = triangulate(gamma[block, block], changes[:, block, block])
        gamma[block, block], changes[:, block, block] = own
    variances = np.append(gamma[layout.rows, layout.cols], surface.residual(params))
    variances[sds] *= frame.extra_map[-1, -1]
    jacobian, free = np.eye(len(params)), np.ones(len(params), dtype=bool)
    jacobian[:k, :k], jacobian[sds, sds] = (
        changes[:, layout.rows, layout.cols].T,
        np.diag(variances[sds]),
    )
    free[:k] = inner[:, layout.cols].any(axis=0)
    W, forms = invert_information(-found.hessian, free), found.derivatives.forms
    fixed, slopes = forms.fixed_covariance()
    satterthwaite = Satterthwaite(basis, fixed, W[np.ix_(free, free)], slopes[free])
    sizes = np.linalg.norm(jacobian, axis=1).clip(min=1e-300)
    back = np.linalg.pinv(jacobian[:, free] / sizes[:, None], rtol=1e-13) / sizes
    reported = basis @ np.tensordot(back.T, slopes[free], 1) @ basis.T
    cov_params = np.zeros((p + len(params),) * 2)
    cov_params[:p, :p], cov_params[p:, p:] = basis @ fixed @ basis.T, jacobian @ W @ jacobian.T
    is_vanishing = W.diagonal()[sds].max() > _VANISHING**2
    degenerate = is_vanishing or (not climb.converged and _is_singular(surface, params))
    decrement = float(found.gradient @ W @ found.gradient)
    return RepeatedEstimate(
        params=np.append(frame.origin + basis @ found.point.coefficients[:p], variances),
        gamma=gamma,
        effects=found.point.modes() @ frame.random_map.T,
        loglik=float(found.point.loglik),
        cov_params=cov_params,
        converged=bool(climb.converged and not degenerate),
        degenerate=bool(degenerate),
        record=FitRecord(climb.evaluations, starts, decrement, np.nan),
        satterthwaite=satterthwaite,
        fixed_covariance=FixedCovariance(cov_params[:p, :p].copy(), reported),
        kenward_roger=KenwardRoger(satterthwaite, forms.fixed_spread(W)) if kenward_roger else None,
    )
