"""The variances of a ridge model, from the likelihood with the coefficients integrated out.

Ridge is the prior β ~ N(0, τ²). A vector of variances holds τ², then the variance of each random
effect, then the dispersion. In the working Gaussian model, V is the covariance of the response
given β, and P is its precision once β is integrated out.

The likelihood alone often peaks at τ² = 0 when few studies disagree, which would claim that every
effect is known to be zero. So it is multiplied by √(τ² / (τ² + dispersion)): near zero, that is the
boundary-avoiding prior of Chung, Rabe-Hesketh, Dorie, Gelman and Liu (2013).
"""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.mixed.data import GroupedData, Layout
from _modelkit.mixed.terms import row_terms, working_weights
from _modelkit.mixed.workspace import workspace
from _modelkit.numerics.compiled import Bools, Floats, floats
from _modelkit.survival.hazard import RiskSets
from hetglmm.selection.baseline import Baseline, WorkingModel, profile_likelihood
from hetglmm.selection.kernels import newton_target, secant_update, working_model
from hetglmm.selection.objective import NEARBY
from hetglmm.selection.problem import null_intercept
from hetglmm.selection.thresholds import Thresholds, starting_thresholds

# On the squared length of a Newton step, in standard errors.
_TOLERANCE, _ROUGH = 1e-10, 1e-2
# Below this, steps that stop shrinking are rounding error, as when a dispersion vanishes.
_ROUNDING = 1e-4
_STEPS = 200
# The precision of an unpenalized coefficient, which matters only under separation or collinearity.
_FLAT = 1e-9
# A variance of the linear predictor between groups at which the Laplace approximation is useless.
_RUNAWAY = 400.0
_Start = tuple[Floats, Floats, Baseline | None]  # β, α and any baseline


class Components(NamedTuple):
    """A ridge model. Its variances are `held + ties @ free`, with `free` between its bounds."""

    data: GroupedData
    penalized: Bools  # for each column of X, then for any thresholds, with which β ends
    held: Floats
    ties: Floats
    lowest: Floats
    highest: Floats
    charges: Floats  # the penalty is `charges @ variances`, over the dispersion
    risk_sets: RiskSets | None = None

    def variances(self, free: Floats) -> Floats:
        return self.held + self.ties @ free

    def precisions(self, variances: Floats) -> Floats:
        return np.where(self.penalized, 1.0 / variances[0], _FLAT)


class RidgeMode(NamedTuple):
    """The most probable coefficients at given variances, and the working model there."""

    beta: Floats
    variances: Floats
    loglik: float
    alpha: Floats  # groups by columns of Z
    eta: Floats
    residual: Floats  # the engine's: the score of a column x is xᵀ residual
    weights: Floats
    working: WorkingModel
    columns: Floats  # for each entry of β
    held: Floats  # V⁻¹x for each of them
    covariance: Floats  # of β
    stationary: bool
    baseline: Baseline | None

    @property
    def start(self) -> _Start:
        return self.beta, self.alpha, self.baseline


def maximise_evidence(model: Components, free: Floats, roughly: bool = False) -> RidgeMode:
    """Newton's method on the variances from `free`, with the average information.

    `roughly` is enough for the evidence itself.
    """
    data = model.data
    beta = np.append(np.zeros(len(data.Xt)), starting_thresholds(data))
    for j in np.flatnonzero(~model.penalized[: len(data.Xt)] & (data.Xt == 1.0).all(axis=1))[:1]:
        beta[j] = null_intercept(data)
    alpha = np.zeros((len(data.starts) - 1, len(data.Zt)))
    tolerance = 1e-3 if free.size or roughly else 0.0
    mode = _find_mode(model, model.variances(free), (beta, alpha, None), tolerance)
    if free.size == 0:
        return mode
    (gradient, information), promise = _score(model, mode), math.inf
    for _ in range(_STEPS):
        # Near separation the variances run away, and each further step is slower than the last.
        if not data.family.is_linear and mode.variances[1:-1].sum() > _RUNAWAY:
            break
        if _is_ordered(model, mode.beta, mode.loglik):
            break
        step = _step(model, free, gradient, information)
        previous, promise = promise, float(gradient @ step)
        if promise < (_ROUGH if roughly else _TOLERANCE) or previous <= promise < _ROUNDING:
            mode = _find_mode(model, mode.variances, mode.start, 0.0)
            return mode._replace(stationary=mode.stationary and bool((free < model.highest).all()))
        for _ in range(8):
            trial = np.clip(free + step, model.lowest, model.highest)
            # With many columns, a slightly inexact mode sends the gradient far astray.
            tolerance = 1e-3 * min(promise, 1.0) ** 2 * (not data.family.is_linear)
            mode = _find_mode(model, model.variances(trial), mode.start, tolerance)
            slope = float(gradient @ step)
            arrival = _score(model, mode)
            overshoot = -float(arrival[0] @ step) / slope
            if overshoot < 0.5:
                break
            step *= max(1.0 / (1.0 + overshoot), 0.2)
        moved, fall = trial - free, gradient - arrival[0]
        free, (gradient, information) = trial, arrival
        if model.risk_sets or data.family.is_ordinal:
            # With the residuals of events or levels, the average information can be far too large.
            expected = information @ moved
            shortfall = 0.25 - float(moved @ fall) / max(float(moved @ expected), 1e-300)
            information = secant_update(information, moved, fall + max(shortfall, 0.0) * expected)
    return mode._replace(stationary=False)


def _step(model: Components, free: Floats, gradient: Floats, information: Floats) -> Floats:
    """A Newton step within the bounds, on which no variance grows or collapses abruptly."""
    floor = model.lowest.copy()
    is_positive = model.ties[0] + model.ties[-1] > 0.0
    floor[is_positive] = np.maximum(floor, 0.1 * free)[is_positive]
    moving = np.where(gradient > 0.0, free < model.highest, free > floor)
    block = floats(information[np.ix_(moving, moving)])
    room, size = (free - floor)[moving], np.count_nonzero(moving)
    bend = 1e-9 * block.diagonal() + 1e-12
    step = np.zeros(free.size)
    step[moving] = newton_target(block, bend, -gradient[moving], room, np.ones(size)) - room
    return step / max(1.0, (step / (4.0 * free + 0.25)).max())


def _find_mode(model: Components, variances: Floats, start: _Start, tolerance: float) -> RidgeMode:
    """Maximise the Laplace likelihood times the prior over β, by guarded Newton steps."""
    data, precisions, (beta, alpha, baseline) = model.data, model.precisions(variances), start
    effects = np.flatnonzero(variances[1:-1])
    sds, p = np.sqrt(variances[1 + effects]), len(data.Xt)
    layout = Layout(np.arange(p), effects, np.arange(effects.size), effects.size)
    rest = np.append(sds, [0.5 * math.log(variances[-1])] * (data.family.is_linear))
    places = np.append(np.arange(p), np.arange(p, beta.size) + rest.size)
    loaded = data.Zt[effects] * sds[:, None]
    work = workspace(data, layout, hessian=False)
    work.modes[:] = alpha[:, effects]

    def likelihood(beta: Floats, nearby: Baseline | None) -> tuple[float, Baseline | None]:
        params = np.concatenate([beta[:p], rest, beta[p:]])
        rough = 0.1 * tolerance
        return profile_likelihood(data, model.risk_sets, layout, params, work, nearby, rough)

    (loglik, baseline), stationary = likelihood(beta, baseline), False
    decrement = previous = math.inf
    for _ in range(_STEPS):
        # Close to the mode the information hardly changes, and it is the costly part.
        if decrement > 1e-4 or decrement > 0.2 * previous:
            weights = working_weights(data.at(beta), work.eta, variances[-1])
            working = WorkingModel(data, loaded, weights, baseline)
            thresholds = Thresholds.of(data.at(beta), work.eta, weights)
            held = working.held(columns := thresholds.after(data.Xt))
            information = thresholds.completed(working.information(columns, held))
            covariance = _inverse(information + np.diag(precisions))
        gradient = work.gradient[places] - precisions * beta
        step = covariance @ gradient
        previous, decrement = decrement, float(gradient @ step)
        if decrement < max(tolerance, 1e-16) or 0.9 * previous < decrement < _TOLERANCE:
            stationary = True
            break
        if _is_ordered(model, beta, loglik):
            break
        value = loglik - 0.5 * precisions @ beta**2
        for _ in range(40):
            loglik, baseline = likelihood(beta + step, baseline if decrement < NEARBY else None)
            gain = loglik - 0.5 * precisions @ (beta + step) ** 2 - value
            if gain > 0.1 * gradient @ step or (decrement < 1e-7 and math.isfinite(gain)):
                break
            step *= 0.5
        beta = beta + step
    alpha = np.zeros(alpha.shape)
    alpha[:, effects] = work.modes
    return RidgeMode(
        beta, variances, loglik, alpha, work.eta, work.residual, weights, working, columns, held,
        covariance, stationary, baseline,
    )  # fmt: skip


def _is_ordered(model: Components, beta: Floats, loglik: float) -> bool:
    """Whether a Cox model's predictors all but give the order of the times, so that β runs away."""
    if model.risk_sets is None:
        return False
    return not math.isfinite(loglik) or np.abs(beta).max(initial=0.0) ** 2 > _RUNAWAY


def _inverse(matrix: Floats) -> Floats:
    matrix.flat[:: len(matrix) + 1] *= 1.0 + 1e-13
    return floats(np.linalg.inv(matrix))


def degrees_of_freedom(model: Components, mode: RidgeMode) -> Floats:
    """For each coefficient, the share of its precision that comes from the data."""
    return 1.0 - model.precisions(mode.variances) * mode.covariance.diagonal()


def _score(model: Components, mode: RidgeMode) -> tuple[Floats, Floats]:
    """The gradient of the evidence in the free variances, and their average information.

    The Laplace likelihood is differentiated exactly. The determinant that comes of integrating β
    out is differentiated with the working weights held, which is exact for a Gaussian response.
    """
    data, variances = model.data, mode.variances
    dispersion, sizes = variances[-1], np.diff(data.starts)
    residual = row_terms(data.at(mode.beta), mode.eta, 1.0 / dispersion)[1][0]
    raw = residual * dispersion / data.weights
    effects = np.flatnonzero(variances[1:-1])
    loaded = data.Zt[effects] * np.sqrt(variances[1 + effects, None])
    _, scores, informations = working_model(data.Zt, loaded, mode.weights, residual, data.starts)

    # Twice the gradient is a quadratic form less a trace, tr(P ∂V).
    quadratic, traces = np.zeros(variances.size), np.zeros(variances.size)
    traces[1:-1] = informations.sum(axis=1)
    released = mode.working.released(mode.held)
    explained = mode.covariance @ released
    for k in np.flatnonzero(sizes):
        rows = slice(data.starts[k], data.starts[k + 1])
        Z, precise = data.Zt[:, rows], released[:, rows]
        spread = np.linalg.multi_dot([Z, precise.T, explained[:, rows]])
        traces[1:-1] -= np.einsum("ti,ti->t", spread, Z)
        exact = data.Zt[:, rows] @ mode.residual[rows]
        quadratic[1:-1] += scores[:, k] * (2.0 * exact - scores[:, k])
    shares = degrees_of_freedom(model, mode)
    pull = (data.Xt @ mode.residual) * model.penalized[: len(data.Xt)]
    quadratic[0], traces[0] = pull @ pull, shares[model.penalized].sum() / variances[0]
    quadratic[-1] = residual @ raw / dispersion
    traces[-1] = (data.nobs - shares[~model.penalized].sum() - variances @ traces) / dispersion
    gradient = 0.5 * (quadratic - traces) - model.charges / dispersion
    gradient[-1] += model.charges @ variances / dispersion**2

    moved = np.vstack(
        [pull @ data.Xt, data.Zt * np.repeat(scores, sizes, axis=1), raw / dispersion]
    )
    prior = np.array([dispersion / variances[0], -1.0]) @ model.ties[[0, -1]]
    prior *= 0.5 / (variances[0] + dispersion)
    gradient = gradient @ model.ties + prior
    # A variance that stays at zero needs no information, and among many slopes most do.
    active = (gradient > 0.0) | (variances @ model.ties > 0.0)
    moved = floats(model.ties.T[active] @ moved)
    precise = mode.working.released(mode.working.held(moved))
    cross = precise @ mode.columns.T
    information = 2.0 * np.outer(prior, prior)
    information[np.ix_(active, active)] += 0.5 * (
        precise @ moved.T - cross @ mode.covariance @ cross.T
    )
    return gradient, information
