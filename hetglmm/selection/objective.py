"""The penalized Laplace objective, and its minimum over a given set of effects."""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.mixed.data import Layout
from _modelkit.mixed.terms import working_weights
from _modelkit.mixed.workspace import workspace
from _modelkit.numerics.compiled import Bools, Floats, Ints
from _modelkit.numerics.penalties import Penalty
from hetglmm.selection.baseline import Baseline, profile_likelihood
from hetglmm.selection.kernels import newton_target, penalty_table, secant_update
from hetglmm.selection.problem import Problem
from hetglmm.selection.thresholds import Thresholds

# On each gradient of the penalized log-likelihood, in its own standard deviations.
TOLERANCE = 1e-6
# What a random effect must add to the log-likelihood to count as more than rounding.
SMALLEST_GAIN = 1e-5
# The log residual SD of a standardised Gaussian response that is fitted exactly.
_EXACT_FIT = -12.0
# The log-likelihood lost at twice a bound. So little holds a coefficient only under separation.
# An SD needs more, as near separation the Laplace approximation rewards absurdly large ones.
_WALL, _SD_WALL = 0.005, 50.0
_NEWTON_STEPS = 100
# A step that promises less log-likelihood than this changes the information little.
NEARBY = 0.3
# When a step promises less than the first, a lead of the second is safe. Both are log-likelihoods.
_ROUGH, _CLEAR_LEAD = 1e-3, 0.05
_FREE, _FIXED, _RANDOM, _RIDGE = range(4)


class Submodel(NamedTuple):
    """The effects in a model, in increasing order, and the engine's parameters for them."""

    fixed: Ints
    random: Ints
    params: Floats  # standardised coefficients, standard deviations, then the family's `extras`
    is_ordinal: bool = False

    @property
    def coefficients(self) -> Floats:
        return self.params[: self.fixed.size]

    @property
    def sds(self) -> Floats:
        return self.params[self.fixed.size : self.fixed.size + self.random.size]

    @property
    def extras(self) -> Floats:
        """The log residual SD, the thresholds, or nothing."""
        return self.params[self.fixed.size + self.random.size :]

    @property
    def thresholds(self) -> Floats:
        return self.extras if self.is_ordinal else self.params[:0]

    @property
    def linear_places(self) -> Ints:
        """Where the coefficients and any thresholds are among the parameters."""
        places = np.arange(self.fixed.size + self.thresholds.size)
        places[self.fixed.size :] += self.random.size
        return places

    @property
    def dispersion(self) -> float:
        return 1.0 if self.is_ordinal else math.exp(2.0 * self.extras.sum())

    @property
    def fits_exactly(self) -> bool:
        """Whether a Gaussian response has no noise left."""
        return self.dispersion < math.exp(2.0 * _EXACT_FIT)

    def columns(self, problem: Problem) -> Floats:
        """(ZΓ)ᵀ, for independent effects."""
        return problem.data.Zt[self.random] * self.sds[:, None]

    def params_with(self, entries: Floats) -> Floats:
        """The parameters, with other `entries` of Γ."""
        return np.concatenate([self.coefficients, entries, self.extras])

    def modest_length(self, step: Floats) -> float:
        """The share of `step` that moves nothing by over 2, or by over the largest coefficient."""
        reach = max(2.0, np.abs(self.params[self.linear_places]).max(initial=0.0))
        return reach / max(reach, np.abs(step).max(initial=0.0))

    @property
    def layout(self) -> Layout:
        return Layout(self.fixed, self.random, np.arange(self.random.size), self.random.size)

    @property
    def support(self) -> tuple[bytes, bytes]:
        return self.fixed.tobytes(), self.random.tobytes()


class LaplaceFit(NamedTuple):
    """A state with its likelihood. Nothing here depends on the penalty."""

    state: Submodel
    loglik: float
    score: Floats
    information: Floats
    modes: Floats
    eta: Floats
    residual: Floats  # the score of any column x, in the model or not, is xᵀ residual
    loss: float  # what the penalty is added to
    strength: float  # units of log-likelihood to one unit of loss
    baseline: Baseline | None = None  # the best for this state, in a Cox model

    def weights(self, problem: Problem) -> Floats:
        """Those of the working Gaussian model."""
        return working_weights(problem.data.at(self.state.params), self.eta, self.state.dispersion)

    def working_thresholds(self, problem: Problem, weights: Floats) -> Thresholds:
        return Thresholds.of(problem.data.at(self.state.params), self.eta, weights)

    def is_stationary(self, gradient: Floats, bend: Floats) -> bool:
        """Given an objective's gradient here, and the curvature that its penalty adds."""
        spread = np.abs(self.information.diagonal()) + np.abs(bend)
        return bool((gradient * gradient <= TOLERANCE**2 * spread).all())


def evaluate(
    problem: Problem,
    state: Submodel,
    modes: Floats | None = None,
    nearby: LaplaceFit | Floats | None = None,
) -> LaplaceFit:
    """The Laplace likelihood at `state`, searching for the random effects from `modes`.

    The information costs several gradients, so it is updated from that of the fit `nearby`.
    `nearby` may also be a guess at the information itself.
    """
    data, layout = problem.data, state.layout
    work = workspace(data, layout, hessian=nearby is None)
    if modes is not None:
        work.modes[:] = modes
    loglik, baseline = profile_likelihood(data, problem.risk_sets, layout, state.params, work)
    loss, strength, information = -loglik / data.nobs, data.nobs, -work.hessian
    if data.family.is_linear:
        # An increasing function of −ℓ that is RSS / 2N when there are no random effects.
        loss = 0.5 * math.exp(min(2.0 * (data.constant - loglik) / data.nobs - 1.0, 600.0))
        strength = data.nobs / (2.0 * loss)
        if nearby is None and math.isfinite(loglik):
            information += np.outer(work.gradient, work.gradient * (2.0 / data.nobs))
    if isinstance(nearby, np.ndarray):
        information = nearby
    elif nearby is not None:
        fall = nearby.score * (strength / nearby.strength) - work.gradient
        information = secant_update(nearby.information, state.params - nearby.state.params, fall)
    return LaplaceFit(
        state, loglik, work.gradient, information, work.modes, work.eta, work.residual, loss,
        strength, baseline,
    )  # fmt: skip


class Settled(NamedTuple):
    """Where Newton's method stopped."""

    fit: LaplaceFit
    value: float
    stationary: bool


class Roles(NamedTuple):
    """How the objective treats each parameter of a state."""

    kinds: Ints
    signs: Floats  # 0 for a parameter that may cross zero
    bounds: Floats
    entry_costs: float


class Objective:
    """Loss plus penalties at one pair of λ, on the standardised scale.

    A variable with a random slope keeps its fixed effect unshrunk. Under MCP and SCAD it pays
    their ceiling, or else a vanishing slope would buy any coefficient its freedom.
    """

    def __init__(self, problem: Problem, lam: tuple[float, float]) -> None:
        self.problem = problem
        self.fixed = problem.shape.at(lam[0], problem.curvature)
        self.random = problem.shape.at(lam[1], problem.curvature)
        # A predictor that puts the times in order gains without end, and needs a firm wall.
        self.wall = _WALL if problem.risk_sets is None else problem.sample_size
        self.convex = math.isinf(self.fixed.end)
        free = Penalty(0.0, 0.0, 0.0, 0.0)
        self.table = np.array([free, self.fixed, self.random, (*free[:3], self.fixed.ridge)])

    def fixed_penalties(self, coefficients: Floats) -> Floats:
        return penalty_table(self.table, np.full(coefficients.size, _FIXED), coefficients)[0]

    def random_penalties(self, sds: Floats) -> Floats:
        kinds = np.full(sds.size, _RANDOM)
        return penalty_table(self.table, kinds, sds.ravel())[0].reshape(sds.shape)

    def row_ridges(self, effects: Ints, gamma: Floats) -> Floats:
        """For each row of Γ, the ridge that touches its penalty from above at its length."""
        lengths = np.linalg.norm(gamma, axis=1)
        slopes = penalty_table(self.table, np.full(lengths.size, _RANDOM), lengths)[1]
        is_charged = self.problem.penalized_random[effects] & (lengths > 0.0)
        return np.divide(slopes, lengths, np.zeros(lengths.size), where=is_charged)

    def settle(self, fit: LaplaceFit, rival: float = math.nan) -> Settled:
        """Descend by guarded Newton steps. Effects that reach zero leave, and none enter.

        Given the value of a `rival`, it stops short once it is clear which of the two is lower.
        """
        roles = self.roles(fit)
        value, gradient, bend = self.expand(fit, roles)
        previous = -math.inf
        for _ in range(_NEWTON_STEPS):
            if fit.is_stationary(gradient, bend) and not _has_zeros(fit, roles):
                return Settled(fit, value, True)
            if fit.state.fits_exactly:
                break
            params = fit.state.params
            step = self._newton_step(fit, bend, gradient, roles.signs)
            slope = float(gradient @ step) / fit.strength
            lead, promised = abs(value - rival) * fit.strength, -slope * fit.strength
            if promised < _ROUGH and lead > _CLEAR_LEAD and not _has_zeros(fit, roles):
                break
            rounding = 1e-13 * abs(value) + 1e-10 / fit.strength
            length = self._longest_step(fit, step)
            closing_in = promised < NEARBY and slope > 0.1 * previous
            nearby, previous = fit if closing_in else None, slope
            for _ in range(30):
                state = fit.state._replace(params=params + length * step)
                trial = evaluate(self.problem, state, fit.modes, nearby)
                if math.isfinite(trial.loglik):
                    expansion = self.expand(trial, roles)
                    if expansion[0] <= value + 1e-4 * length * slope + rounding:
                        break
                length *= 0.4
            else:
                break
            fit, (value, gradient, bend) = trial, expansion
            if _has_zeros(fit, roles):
                fit = _without(fit, (fit.state.params == 0.0) & (roles.signs != 0.0))
                roles = self.roles(fit)
                value, gradient, bend = self.expand(fit, roles)
        return Settled(fit, value, False)

    def held_finite(self, fit: LaplaceFit) -> Ints:
        """The fixed effects that only their bound keeps from growing without limit."""
        roles, size = self.roles(fit), fit.state.fixed.size
        beyond = (np.abs(fit.state.params) > roles.bounds)[:size]
        if not beyond.any():
            return fit.state.fixed[beyond]
        hessian = fit.information + np.diag(self.expand(fit, roles)[2])
        variances = np.linalg.pinv(hessian, hermitian=True).diagonal()
        share = (2.0 * self.wall / roles.bounds**2 * variances)[:size]
        return fit.state.fixed[beyond & (share > 0.02)]

    def _newton_step(
        self, fit: LaplaceFit, bend: Floats, gradient: Floats, signs: Floats
    ) -> Floats:
        params = fit.state.params
        return newton_target(fit.information, bend, gradient, params, signs) - params

    def roles(self, fit: LaplaceFit) -> Roles:
        problem, (fixed, random, params, _) = self.problem, fit.state
        columns = problem.random_columns[random]
        has_slope = np.zeros(len(problem.design), dtype=bool)
        has_slope[columns] = True
        sds = slice(fixed.size, fixed.size + random.size)

        kinds = np.zeros(params.size, dtype=np.int64)
        kinds[: fixed.size] = problem.penalized[fixed] * np.where(has_slope[fixed], _RIDGE, _FIXED)
        kinds[sds] = _RANDOM * problem.penalized_random[random]
        signs = np.zeros(params.size)
        if self.fixed.slope > 0.0:
            # A coefficient that enters at zero leaves it in the direction of its score.
            signs = np.copysign(kinds == _FIXED, np.where(params == 0.0, fit.score, params))
        signs[sds] = 1.0
        bounds = np.full(params.size, np.inf)
        bounds[: fixed.size], bounds[sds] = problem.bounds[fixed], problem.bounds[columns]
        bounds[: fixed.size][fixed == problem.intercept] = np.inf
        ceiling = 0.0 if self.convex else self.fixed.ceiling
        return Roles(kinds, signs, bounds, ceiling * np.count_nonzero(kinds == _RIDGE))

    def expand(self, fit: LaplaceFit, roles: Roles) -> tuple[float, Floats, Floats]:
        """The value; and the gradient and the penalty's curvature, in units of log-likelihood."""
        params = fit.state.params
        table = penalty_table(self.table, roles.kinds, params)
        directions = np.where(params == 0.0, roles.signs, np.sign(params))
        value = fit.loss + float(table[0].sum()) + roles.entry_costs
        gradient = fit.strength * table[1] * directions - fit.score
        bend = fit.strength * table[2]
        excess = np.maximum(np.abs(params) / roles.bounds - 1.0, 0.0)
        if excess.any():
            walls = np.where(np.arange(params.size) < fit.state.fixed.size, self.wall, _SD_WALL)
            value += float(walls @ excess**2) / fit.strength
            gradient += 2.0 * walls * excess * directions / roles.bounds
            bend += 2.0 * walls * (excess > 0.0) / roles.bounds**2
        return value, gradient, bend

    def _longest_step(self, fit: LaplaceFit, step: Floats) -> float:
        """Keep a step modest, and a sizeable SD from leaping over its optimum to zero."""
        state = fit.state
        length = state.modest_length(step)
        falls = -state._replace(params=step).sds / state.sds
        if falls.max(initial=0.0) > 0.7:
            sizeable = (fit.modes**2).mean(axis=0) > 0.02
            length = min(length, 0.7 / falls[sizeable].max(initial=0.7))
        return length


def _has_zeros(fit: LaplaceFit, roles: Roles) -> bool:
    params = fit.state.params
    return not params.all() and bool(roles.signs[params == 0.0].any())


def _without(fit: LaplaceFit, zeros: Bools) -> LaplaceFit:
    """The same fit, with parameters that are zero left out of its state."""
    kept, (fixed, random, params, is_ordinal) = ~zeros, fit.state
    kept_random = kept[fixed.size : fixed.size + random.size]
    return fit._replace(
        state=Submodel(fixed[kept[: fixed.size]], random[kept_random], params[kept], is_ordinal),
        score=fit.score[kept],
        information=np.ascontiguousarray(fit.information[np.ix_(kept, kept)]),
        modes=fit.modes[:, kept_random],
    )
