"""The likelihood of a Cox model at its own best baseline, and the information that this costs.

Given the baseline, the events are Poisson counts. Every fit maximises over the baseline's jumps, so
that the solvers see a profile likelihood, which without random effects is Cox's partial likelihood.
In the symbols of `kernels`, B holds the slopes of each row's log exposure in the log jumps.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from _modelkit.mixed.data import GroupedData, Layout
from _modelkit.mixed.grouped.likelihood import log_likelihood
from _modelkit.mixed.workspace import Workspace, workspace
from _modelkit.numerics.compiled import Floats, floats
from _modelkit.survival.hazard import RiskSets
from hetglmm.selection.kernels import working_model

# On the squared length of the last step in the log jumps, in standard errors. It is still taken.
_TOLERANCE = 1e-12
# Below this a step's gain is lost in rounding, and it needs no guard.
_NEARBY = 1e-6
_STEPS, _HALVINGS = 100, 20
# After so long a step in some log jump, the information is found afresh.
_FAR = 0.5
# Random effects can stand in for smooth changes of the baseline, and for the levels of its strata.
_DEGREE, _LEVELS = 3, 12


class Baseline(NamedTuple):
    """The jumps that go with a fit, and each row's sum of them."""

    risk_sets: RiskSets
    jumps: Floats
    exposure: Floats
    centre: float  # the linear predictor of the row whose hazard they are

    @classmethod
    def of(cls, risk_sets: RiskSets, linear: Floats) -> "Baseline":
        """Breslow's, for these log relative hazards."""
        centre = 0.5 * float(linear.max() + linear.min())
        jumps = risk_sets.jumps(risk_sets.weight * np.exp(linear - centre))
        return cls(risk_sets, jumps, risk_sets.exposure(jumps), centre)

    @property
    def log_exposure(self) -> Floats:
        """The offset of the counts."""
        return np.log(self.exposure) - self.centre

    def moved(self, step: Floats) -> "Baseline":
        """By a step in the log jumps."""
        jumps = self.jumps * np.exp(step)
        return self._replace(jumps=jumps, exposure=self.risk_sets.exposure(jumps))

    def by_step(self, columns: Floats) -> Floats:
        """Bᵀ times each of `columns`."""
        return self.risk_sets.sums(1.0 / self.exposure, columns.T)[:, 1:].T * self.jumps

    def by_row(self, changes: Floats) -> Floats:
        """B times each of `changes`."""
        moved = [self.risk_sets.exposure(own) for own in changes * self.jumps]
        return np.reshape(moved, (len(changes), len(self.exposure))) / self.exposure

    def total(self, values: Floats) -> Floats:
        """Bᵀ times one vector."""
        return self.risk_sets.sums(values / self.exposure)[:, 0] * self.jumps


class WorkingModel:
    """The Gaussian model of `working_model`, in which any baseline follows the effects.

    With the random effects held, the log jumps have a diagonal information. The random effects take
    from it a matrix with few large eigenvalues, for which Nyström's approximation stands. That
    never takes too much, and is exact without random effects.
    """

    def __init__(
        self, data: GroupedData, effects: Floats, weights: Floats, baseline: Baseline | None
    ) -> None:
        self._starts, self._effects, self._weights = data.starts, effects, weights
        self._baseline = baseline
        if baseline is None:
            return
        own = baseline.total(weights)
        self._scales = np.divide(1.0, np.sqrt(own.clip(min=0.0)), 0.0 * own, where=own > 1e-100)
        self._axes, self._stretches = np.empty((0, own.size)), np.empty(0)
        if len(effects):
            shapes = _smooth_shapes(baseline.risk_sets)
            moved = baseline.by_row(shapes)
            taken = baseline.by_step(moved * weights - self.held(moved))
            values, vectors = np.linalg.eigh(np.nan_to_num(taken @ shapes.T))
            kept = values > max(1e-10 * values[-1], 1e-10)
            root = (vectors[:, kept] / np.sqrt(values[kept])).T @ taken * self._scales
            shares, turn = np.linalg.eigh(root @ root.T)
            shares = shares.clip(1e-12, 1.0 - 1e-9)
            self._axes = (turn / np.sqrt(shares)).T @ root
            self._stretches = 1.0 / np.sqrt(1.0 - shares) - 1.0

    def held(self, columns: Floats) -> Floats:
        """V⁻¹x for each column, with the baseline held."""
        weights = self._weights
        return working_model(floats(columns), self._effects, weights, weights, self._starts)[0]

    def absorbed(self, held: Floats) -> Floats:
        """R, such that the baseline takes RRᵀ from the information of the columns behind `held`."""
        if self._baseline is None:
            return held[:, :0]
        return self._stretched(self._baseline.by_step(held) * self._scales)

    def information(self, columns: Floats, held: Floats) -> Floats:
        """That of the effects of `columns`, given what `held` makes of them."""
        information = held @ columns.T
        if self._baseline is not None:
            lost = self.absorbed(held)
            information -= lost @ lost.T
        return information

    def released(self, held: Floats) -> Floats:
        """`held`, less what the baseline takes over."""
        if self._baseline is None:
            return held
        changes = self._stretched(self.absorbed(held)) * self._scales
        return held - self.held(self._baseline.by_row(changes))

    def newton_step(self, gradient: Floats) -> Floats:
        """In the log jumps."""
        return self._stretched(self._stretched(gradient * self._scales)) * self._scales

    def _stretched(self, values: Floats) -> Floats:
        return values + (values @ self._axes.T * self._stretches) @ self._axes


def _smooth_shapes(risk_sets: RiskSets) -> Floats:
    """Of the log jumps: powers of the share of a stratum's events so far, and strata's levels."""
    mass, stratum = risk_sets.steps.mass, risk_sets.stratum_of_step
    totals = np.bincount(stratum, mass)
    so_far = mass.cumsum() - (totals.cumsum() - totals)[stratum]
    x = 2.0 * so_far / totals[stratum].clip(min=1e-100) - 1.0
    levels = np.arange(min(totals.size, _LEVELS))[:, None] == stratum % _LEVELS
    return np.vstack([levels, np.cumprod([x] * _DEGREE, axis=0)])


def row_information(weights: Floats, baseline: Baseline | None) -> float:
    """The information about the effect of a column of independent noise with variance 1."""
    if baseline is None:
        return float(weights.sum())
    risk_sets, jumps, exposure, _ = baseline
    squares = risk_sets.sums((weights / exposure) ** 2 / risk_sets.weight)[:, 0] * jumps**2
    # A row is itself a part of the mean that it is compared with: in a pair, half of it.
    own = np.nansum(squares[risk_sets.is_step] / risk_sets.steps.mass[risk_sets.is_step])
    return float(max(weights.sum() - own, 0.01 * weights.sum()))


def profile_likelihood(
    data: GroupedData,
    risk_sets: RiskSets | None,
    layout: Layout,
    params: Floats,
    work: Workspace,
    nearby: Baseline | None = None,
    tolerance: float = 0.0,
) -> tuple[float, Baseline | None]:
    """As `log_likelihood`, at the best baseline if there are `risk_sets`. η includes its exposure.

    The value and the gradient are exact. So is the Hessian if there are no random effects.
    The search starts from a `nearby` baseline, or else from Breslow's at the modes in `work`.
    """
    if risk_sets is None:
        return log_likelihood(data, layout, params, work), None
    p, loaded = len(layout.fixed), _loaded(data, layout, params)
    linear = data.offset + params[:p] @ data.Xt[layout.fixed]
    with np.errstate(all="ignore"):
        eta = linear + np.einsum("ti,it->i", loaded, _by_row(data, work.modes))
        baseline = nearby if nearby and layout.rank else Baseline.of(risk_sets, eta)
        if layout.rank:
            given = data._replace(Zt=loaded, offset=linear)
            found = _climb(given, baseline, work.modes, max(tolerance, _TOLERANCE))
            if found is None:
                return -math.inf, None
            baseline = found
        value = _given(data, baseline, layout, params, work)
        if math.isfinite(value) and len(work.hessian):
            model = WorkingModel(data, loaded, data.weights * np.exp(work.eta), baseline)
            lost = model.absorbed(model.held(_directions(data, layout, loaded, work)))
            work.hessian[:] += lost @ lost.T
    return (value, baseline) if math.isfinite(value) else (-math.inf, None)


def _loaded(data: GroupedData, layout: Layout, params: Floats) -> Floats:
    """(ZΓ)ᵀ."""
    gamma = np.zeros((layout.rank, len(layout.rows)))
    gamma[layout.cols, np.arange(len(layout.rows))] = params[len(layout.fixed) :]
    return floats(gamma @ data.Zt[layout.rows])


def _by_row(data: GroupedData, by_group: Floats) -> Floats:
    return by_group.repeat(data.starts[1:] - data.starts[:-1], axis=0)


def _directions(data: GroupedData, layout: Layout, loaded: Floats, work: Workspace) -> Floats:
    """For each parameter, a column x such that it moves the rows' means at the rate V⁻¹x."""
    Zt, residual = data.Zt[layout.rows], data.weights * (data.y - np.exp(work.eta))
    totals = np.zeros((len(residual) + 1, len(Zt)))
    np.cumsum((Zt * residual).T, axis=0, out=totals[1:])
    scores = _by_row(data, np.diff(totals[data.starts], axis=0)).T
    moved = Zt * _by_row(data, work.modes[:, layout.cols]).T + loaded[layout.cols] * scores
    return np.vstack([data.Xt[layout.fixed], moved])


def _given(
    data: GroupedData, baseline: Baseline, layout: Layout, params: Floats, work: Workspace
) -> float:
    """The log-likelihood at one baseline, on the scale of the partial one."""
    logs = baseline.log_exposure
    value = log_likelihood(data._replace(offset=data.offset + logs), layout, params, work)
    return value + baseline.risk_sets.to_partial(baseline.jumps, logs + baseline.centre)


def _climb(
    data: GroupedData, baseline: Baseline, modes: Floats, tolerance: float
) -> Baseline | None:
    """The best baseline, if the effects of Z are standard normal and X has none. Moves `modes`.

    Breslow's update alone would crawl wherever the random effects can stand in for the baseline.
    """
    risk_sets, effects = baseline.risk_sets, np.arange(len(data.Zt))
    layout, ones = Layout(effects[:0], effects, effects, effects.size), np.ones(effects.size)
    work = workspace(data, layout, hessian=False)._replace(modes=modes)
    value = _given(data, baseline, layout, ones, work)
    if not math.isfinite(value):
        return None
    step = gradient = np.full(baseline.jumps.size, np.inf)
    for _ in range(_STEPS):
        before = gradient
        gradient = risk_sets.steps.mass - baseline.total(risk_sets.events - work.residual)
        if np.abs(step).max() > _FAR:
            model = WorkingModel(data, data.Zt, data.weights * np.exp(work.eta), baseline)
            history: list[tuple[Floats, Floats]] = []
        elif step @ (fall := before - gradient) > 0.0:
            history.append((step, fall))
        step = _secant_step(model.newton_step, history, gradient)
        decrement = float(gradient @ step)
        step /= max(1.0, 0.5 * np.abs(step).max())
        for _ in range(_HALVINGS):
            trial = baseline.moved(step)
            if decrement < tolerance:
                return trial
            reached = _given(data, trial, layout, ones, work)
            if reached > value - _NEARBY * (decrement < _NEARBY):
                break
            step *= 0.3
        else:
            return None
        baseline, value = trial, reached
    return None


def _secant_step(
    solve: Callable[[Floats], Floats], history: list[tuple[Floats, Floats]], gradient: Floats
) -> Floats:
    """The BFGS step, from a first guess at Newton's and the gradient's fall over earlier steps."""
    if not history:
        return solve(gradient)
    step, fall = history[-1]
    curvature = step @ fall
    share = step @ gradient / curvature
    rest = _secant_step(solve, history[:-1], gradient - share * fall)
    return rest + (share - fall @ rest / curvature) * step
