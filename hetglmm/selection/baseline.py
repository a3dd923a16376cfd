"""The likelihood of a Cox model at its own best baseline, and the information that this costs.

Given the baseline, the events are Poisson counts. Every fit maximises over the baseline's jumps, so
that the solvers see a profile likelihood, which without random effects is Cox's partial likelihood.
In the symbols of `kernels`, B holds the slopes of each row's log exposure in the log jumps,
at the steps that have events.
"""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.mixed.cox.baseline import BaselineAscent
from _modelkit.mixed.data import GroupedData, Layout
from _modelkit.mixed.grouped.likelihood import log_likelihood
from _modelkit.mixed.workspace import Workspace
from _modelkit.numerics.compiled import Floats, floats
from _modelkit.survival.hazard import RiskSets
from hetglmm.selection.kernels import working_model

# On the squared distance from the best log jumps, in standard errors.
_TOLERANCE = 1e-14
# Over this range of log relative hazards, the square of a risk or of a jump is still finite.
_WIDEST = 600.0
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

    def expected(self, linear: Floats) -> Floats:
        """Each row's events."""
        return self.risk_sets.weight * np.exp(linear + self.log_exposure)

    def at(self, logs: Floats) -> "Baseline":
        """With other log jumps, for the steps that have events."""
        jumps = np.zeros(self.jumps.size)
        jumps[self.risk_sets.is_step] = np.exp(logs)
        return self._replace(jumps=jumps, exposure=self.risk_sets.exposure(jumps))

    def by_step(self, columns: Floats) -> Floats:
        """Bᵀ times each of `columns`."""
        steps = self.risk_sets.is_step
        return self.risk_sets.sums(1.0 / self.exposure, columns.T)[steps, 1:].T * self.jumps[steps]

    def by_row(self, changes: Floats) -> Floats:
        """B times each of `changes`."""
        jumps = np.zeros((len(changes), self.jumps.size))
        jumps[:, self.risk_sets.is_step] = changes
        moved = [self.risk_sets.exposure(own) for own in jumps * self.jumps]
        return np.reshape(moved, (len(changes), len(self.exposure))) / self.exposure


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
        (own,) = baseline.by_step(weights[None])
        self._scales = np.divide(1.0, np.sqrt(own.clip(min=0.0)), 0.0 * own, where=own > 1e-100)
        self._axes, self._stretches = np.empty((0, own.size)), np.empty(0)
        if len(effects):
            shapes = _smooth_shapes(baseline.risk_sets)
            moved = baseline.by_row(shapes)
            taken = baseline.by_step(moved * weights - self.held(moved))
            if not np.isfinite(taken).all():  # at a trial step that overflows
                return
            values, vectors = np.linalg.eigh(taken @ shapes.T)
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

    def taken_over(self, held: Floats) -> tuple[Floats, Floats]:
        """The baseline's part of each column behind `held`, and the information in those parts.

        That is the information which the rows' weights do not show, as exposures are sums.
        """
        assert self._baseline is not None
        scaled = self._stretched(self.absorbed(held))
        parts = self._baseline.by_row(scaled * self._scales)
        return parts, scaled @ scaled.T - parts * self._weights @ parts.T

    def released(self, held: Floats) -> Floats:
        """`held`, less what the baseline takes over."""
        if self._baseline is None:
            return held
        changes = self._stretched(self.absorbed(held)) * self._scales
        return held - self.held(self._baseline.by_row(changes))

    def newton_step(self, score: Floats) -> Floats:
        """In the log jumps."""
        return self._stretched(self._stretched(score * self._scales)) * self._scales

    def _stretched(self, values: Floats) -> Floats:
        return values + (values @ self._axes.T * self._stretches) @ self._axes


def _smooth_shapes(risk_sets: RiskSets) -> Floats:
    """Of the log jumps: powers of the share of a stratum's events so far, and strata's levels."""
    steps = risk_sets.is_step
    mass, stratum = risk_sets.steps.mass[steps], risk_sets.stratum_of_step[steps]
    totals = np.bincount(stratum, mass)
    so_far = mass.cumsum() - (totals.cumsum() - totals)[stratum]
    x = 2.0 * so_far / totals[stratum] - 1.0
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


@np.errstate(all="ignore")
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
    loaded, steps = _loaded(data, layout, params), risk_sets.is_step
    eta = data.offset + params[: len(layout.fixed)] @ data.Xt[layout.fixed]
    eta += np.einsum("ti,it->i", loaded, _by_row(data, work.modes))
    baseline = nearby if nearby and layout.rank else Baseline.of(risk_sets, eta)
    if not np.ptp(eta) < _WIDEST:
        return -math.inf, None
    offset, first_order = data.offset - baseline.centre, work._replace(hessian=np.zeros((0, 0)))

    def counts(logs: Floats) -> tuple[float, Floats]:
        given = data._replace(offset=offset + logs)
        return log_likelihood(given, layout, params, first_order), work.residual

    if layout.rank:
        # Breslow's step alone would crawl wherever the random effects can stand in for it.
        model = WorkingModel(data, loaded, baseline.expected(eta), baseline)
        ascent = BaselineAscent(risk_sets, model.newton_step, max(tolerance, _TOLERANCE))
        if (top := ascent.climb(counts, np.log(baseline.jumps[steps]))) is None:
            return -math.inf, None
        value, baseline = top.value, baseline.at(top.logs)
    else:
        logs = np.log(baseline.exposure)
        value = counts(logs)[0] + risk_sets.to_partial(baseline.jumps, logs)
    if not math.isfinite(value):
        return -math.inf, None
    if len(work.hessian):
        _fill_hessian(data, baseline, layout, params, loaded, work)
    return value, baseline


def _fill_hessian(
    data: GroupedData,
    baseline: Baseline,
    layout: Layout,
    params: Floats,
    loaded: Floats,
    work: Workspace,
) -> None:
    """Of the profile likelihood, once `work` holds its gradient."""
    p, weights = len(layout.fixed), data.weights * np.exp(work.eta)
    model, columns = WorkingModel(data, loaded, weights, baseline), data.Xt[layout.fixed]
    if not layout.rank:
        work.hessian[:] = -model.information(columns, columns * weights)
        return
    # The engine is given only what the baseline leaves of each column. Subtracting the rest
    # afterwards would lose a small information, as near separation, in the error of the model.
    held = model.held(np.vstack([columns, _directions(data, layout, loaded, work)]))
    parts, unseen = model.taken_over(held[:p])
    offset = data.offset + params[:p] @ columns + baseline.log_exposure
    left = data._replace(Xt=floats(columns - parts), offset=offset)
    own = layout._replace(fixed=np.arange(p))
    spare = work._replace(gradient=work.gradient.copy())
    log_likelihood(left, own, np.append(np.zeros(p), params[p:]), spare)
    lost = model.absorbed(held[p:])
    work.hessian[:p, :p] -= unseen
    work.hessian[p:, p:] += lost @ lost.T


def _loaded(data: GroupedData, layout: Layout, params: Floats) -> Floats:
    """(ZΓ)ᵀ."""
    gamma = np.zeros((layout.rank, len(layout.rows)))
    gamma[layout.cols, np.arange(len(layout.rows))] = params[len(layout.fixed) :]
    return floats(gamma @ data.Zt[layout.rows])


def _by_row(data: GroupedData, by_group: Floats) -> Floats:
    return by_group.repeat(data.starts[1:] - data.starts[:-1], axis=0)


def _directions(data: GroupedData, layout: Layout, loaded: Floats, work: Workspace) -> Floats:
    """For each entry of Γ, a column x such that it moves the rows' means at the rate V⁻¹x."""
    Zt, residual = data.Zt[layout.rows], data.weights * (data.y - np.exp(work.eta))
    totals = np.zeros((len(residual) + 1, len(Zt)))
    np.cumsum((Zt * residual).T, axis=0, out=totals[1:])
    scores = _by_row(data, np.diff(totals[data.starts], axis=0)).T
    return Zt * _by_row(data, work.modes[:, layout.cols]).T + loaded[layout.cols] * scores
