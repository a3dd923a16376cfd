"""Correlated random effects under a penalty on the length of each row of Γ.

Rotating Γ changes neither the likelihood nor the penalty. So Γ is held with only as many columns
as its rank, and lower triangular in the order of rows that conditions it best.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import qr

from _modelkit.mixed.data import Layout
from _modelkit.numerics.compiled import Floats, Ints, floats, ints
from hetglmm.selection.kernels import newton_target
from hetglmm.selection.objective import NEARBY, LaplaceFit, Objective, Settled, Submodel, evaluate
from hetglmm.selection.problem import Problem

# A direction with less spread than this, on the standardised scale, has none.
_NEGLIGIBLE = 1e-5
_NEWTON_STEPS = 150


class Loaded(Submodel):
    """A state whose `random` names the row of each free entry of Γ, and whose `sds` holds them."""

    __slots__ = ()

    @property
    def layout(self) -> Layout:
        places, starts = np.arange(self.random.size), np.diff(self.random, prepend=-1) != 0
        cols = places - np.maximum.accumulate(places * starts)
        return Layout(self.fixed, self.random, cols, int(cols.max(initial=-1)) + 1)

    @property
    def support(self) -> tuple[bytes, bytes]:
        return self.fixed.tobytes(), np.append(np.unique(self.random), self.random.size).tobytes()


class Loadings(NamedTuple):
    """The nonzero rows of Γ, in increasing order, and the modes of α that go with them."""

    effects: Ints
    gamma: Floats
    modes: Floats

    @classmethod
    def of(cls, state: Submodel, modes: Floats) -> "Loadings":
        effects, places = np.unique(state.random, return_inverse=True)
        gamma = np.zeros((effects.size, modes.shape[1]))
        gamma[places, state.layout.cols] = state.sds
        return cls(effects, gamma, modes)

    @property
    def sds(self) -> Floats:
        return np.linalg.norm(self.gamma, axis=1)

    def among(self, size: int) -> "Loadings":
        """With the rows of zeros too."""
        gamma = np.zeros((size, self.gamma.shape[1]))
        gamma[self.effects] = self.gamma
        return Loadings(np.arange(size), gamma, self.modes)

    def columns(self, problem: Problem) -> Floats:
        """(ZΓ)ᵀ."""
        return floats(self.gamma.T @ problem.data.Zt[self.effects])


def by_rows(fit: LaplaceFit) -> LaplaceFit:
    """`fit` with one standard deviation for each row of Γ. Its derivatives no longer apply."""
    state, rows = fit.state, Loadings.of(fit.state, fit.modes)
    params = state.params_with(rows.sds)
    modes = fit.modes @ rows.gamma.T / rows.sds
    return fit._replace(
        state=Submodel(state.fixed, rows.effects, params, state.is_ordinal), modes=modes
    )


def arrange(state: Submodel, rows: Loadings) -> tuple[Loaded, Floats]:
    """`state` with `rows` for its Γ, made triangular, and the modes rotated to match."""
    least = _NEGLIGIBLE * math.sqrt(state.dispersion)
    kept = rows.sds > least
    rotation, upper, order = qr(rows.gamma[kept].T, mode="economic", pivoting=True)
    signs = np.sign(upper.diagonal()[np.abs(upper.diagonal()) > least])
    places, cols = np.nonzero(np.tri(order.size, signs.size))
    params = state.params_with(upper[cols, places] * signs[cols])
    loaded = Loaded(state.fixed, ints(rows.effects[kept][order][places]), params, state.is_ordinal)
    return loaded, rows.modes @ rotation[:, : signs.size] * signs


class _Polar:
    """The objective near a fit, with each row of Γ measured along itself and across itself.

    The penalty is then that of a standard deviation along the row, and a ridge across it.
    """

    def __init__(self, objective: Objective, fit: LaplaceFit) -> None:
        state = fit.state
        self.entries = entries = slice(state.fixed.size, state.fixed.size + state.random.size)
        cols = state.layout.cols
        along, first = cols == 0, np.arange(cols.size) - cols
        same_row = first[:, None] == first
        lengths = np.sqrt(same_row @ state.sds**2)
        # A Householder reflection takes each row to its first axis.
        side = np.copysign(1.0, state.sds[first])
        mirror = state.sds / lengths + side * along
        reflection = same_row * np.outer(mirror, mirror / np.abs(mirror[first])) - np.eye(cols.size)
        self.axes = axes = np.eye(state.params.size)
        axes[entries, entries] = reflection * side[:, None]

        params = state.params.copy()
        params[entries] = lengths * along
        self.fit = fit._replace(
            state=state._replace(params=params),
            score=axes @ fit.score,
            information=axes @ fit.information @ axes.T,
        )
        roles = objective.roles(self.fit)
        roles.kinds[entries] *= along
        roles.signs[entries] = along
        self.value, self.gradient, self.bend = objective.expand(self.fit, roles)
        pull = (self.gradient + self.fit.score)[entries][first]
        self.bend[entries] += ~along * pull / lengths
        # Only where the penalty has a corner need a row stop at zero.
        roles.signs[entries] *= (pull > 0.0) & (objective.random.slope > 0.0)
        self.signs, self.first = roles.signs, first

    def newton_step(self) -> tuple[Floats, Floats, float]:
        """The step, where it ends once rows of no length are cleared, and its slope."""
        params = self.fit.state.params
        target = newton_target(self.fit.information, self.bend, self.gradient, params, self.signs)
        step = target - params
        target[self.entries] *= target[self.entries][self.first] != 0.0
        return step @ self.axes, target @ self.axes, float(self.gradient @ step)


def held_finite(objective: Objective, fit: LaplaceFit) -> Ints:
    """The fixed effects that only their bound keeps from growing without limit."""
    return objective.held_finite(_Polar(objective, fit).fit)


def settle(objective: Objective, fit: LaplaceFit) -> Settled:
    """Descend by guarded Newton steps. Effects, rows and factors that vanish leave."""
    here, previous = _Polar(objective, fit), -math.inf
    for _ in range(_NEWTON_STEPS):
        if here.fit.is_stationary(here.gradient, here.bend):
            return Settled(fit, here.value, True)
        if fit.state.fits_exactly:
            break
        step, end, slope = here.newton_step()
        length = fit.state.modest_length(step)
        nearby, previous = fit if max(-NEARBY, 0.1 * previous) < slope else None, slope
        for _ in range(30):
            params = end if length == 1.0 else fit.state.params + length * step
            trial = _moved(objective.problem, fit, params, here.signs, nearby)
            if math.isfinite(trial.loglik):
                there = _Polar(objective, trial)
                allowance = 1e-13 * abs(here.value) + (1e-10 + 1e-4 * length * slope) / fit.strength
                # A row that leaves hands its coefficient back to the penalty: a jump, not a rise.
                if there.value - _handed_back(objective, fit, trial) <= here.value + allowance:
                    break
            length *= 0.4
        else:
            break
        fit, here = trial, there
    return Settled(fit, here.value, False)


def _handed_back(objective: Objective, before: LaplaceFit, after: LaplaceFit) -> float:
    """What the lasso newly charges for the coefficients of rows that have left."""
    if not objective.convex or after.state.random.size == before.state.random.size:
        return 0.0
    problem, state = objective.problem, after.state
    left = problem.random_columns[np.setdiff1d(before.state.random, state.random)]
    charged = np.isin(state.fixed, left) & problem.penalized[state.fixed]
    return objective.fixed.slope * float(np.abs(state.coefficients[charged]).sum())


def _moved(
    problem: Problem, fit: LaplaceFit, params: Floats, signs: Floats, nearby: LaplaceFit | None
) -> LaplaceFit:
    """The fit at `params`, laid out afresh if something has vanished or a pivot has weakened."""
    state = fit.state._replace(params=params)
    size, rows = state.fixed.size, Loadings.of(state, fit.modes)
    gone = (state.coefficients == 0.0) & (signs[:size] != 0.0)
    cols, least = state.layout.cols, _NEGLIGIBLE * math.sqrt(state.dispersion)
    pivots = np.abs(state.sds[np.unique(cols, return_index=True)[1]])
    weak = pivots <= np.maximum(0.2 * np.abs(rows.gamma).max(axis=0, initial=0.0), least)
    if not (gone.any() or weak.any() or (rows.sds <= least).any()):
        return evaluate(problem, state, fit.modes, nearby)
    state = state._replace(fixed=state.fixed[~gone], params=np.delete(params, np.flatnonzero(gone)))
    return evaluate(problem, *arrange(state, rows))
