"""Jumps between models with correlated effects: a variable, a row of Γ or a factor comes or goes.

A row can enter on the factors that are there or, while the rank allows, on a new one of its own.
"""

import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from _modelkit.mixed.data import Layout
from _modelkit.mixed.workspace import workspace
from _modelkit.numerics.compiled import Floats, floats, ints
from hetglmm.selection import moves
from hetglmm.selection.baseline import profile_likelihood
from hetglmm.selection.descent import Descent
from hetglmm.selection.kernels import heterogeneity_profile
from hetglmm.selection.loadings import Loadings, arrange, by_rows, settle
from hetglmm.selection.moves import Move, Profile
from hetglmm.selection.objective import (
    SMALLEST_GAIN,
    LaplaceFit,
    Objective,
    Settled,
    Submodel,
    evaluate,
)
from hetglmm.selection.problem import Problem

_MOVES_TRIED = 4
# The lengths tried for a row on the present factors, relative to the unpenalized one.
_LENGTHS = np.geomspace(1e-3, 1.0, 24)
# The share of a row's worth that is expected to be left once the other effects make up for it.
_WORTH_LEFT = 0.6
# A row worth this much log-likelihood is not in doubt.
_SECURE = 16.0
# The size of the columns added to Γ to find the likelihood's gradient in the covariance.
_PROBE = 1e-6


class _Survey(NamedTuple):
    """What the jumps from one fit need, whatever the λ."""

    fit: LaplaceFit
    rows: Loadings
    view: LaplaceFit  # the same, by rows
    profile: Profile  # its last standard deviations are lengths along `directions`
    directions: Floats  # for each row, the steepest way out of zero
    informations: Floats  # effects by groups
    covariance_score: Floats  # 2 ∂ℓ/∂(ΓΓᵀ) over the rows in the model; empty at the highest rank


class CorrelatedDescent(Descent):
    """Minimises objectives over every Γ of rank `most_factors` or less."""

    def __init__(self, problem: Problem, most_factors: int) -> None:
        super().__init__(problem)
        self.most_factors = most_factors

    def profile(self, fit: LaplaceFit) -> Profile:
        return self._surveyed(fit, self._survey).profile

    def _newton(self, objective: Objective, start: LaplaceFit, rival: float) -> Settled:
        return settle(objective, start)

    def _trials(self, objective: Objective, best: Settled) -> Iterator[tuple[Settled, float]]:
        survey = self._surveyed(best.fit, self._survey)
        promising = moves.promising_moves(objective, survey.view, survey.profile)
        ends = ((_after(self.problem, survey, m), m.cost) for m in islice(promising, _MOVES_TRIED))
        for (state, modes), cost in chain(_new_factor(objective, survey), ends):
            known = self._known(state, best.fit)
            start = known or evaluate(self.problem, state, modes)
            if math.isfinite(start.loglik):
                trial = self._settle(objective, start)
                if known:
                    self._fits[state.support] = trial.fit
                yield trial, cost

    def _survey(self, problem: Problem, fit: LaplaceFit) -> _Survey:
        rows, view, columns = (
            Loadings.of(fit.state, fit.modes),
            by_rows(fit),
            problem.random_columns,
        )
        found, scores, informations = moves.candidates(problem, fit, rows.columns(problem))
        can_grow = rows.gamma.shape[1] < self.most_factors
        sds = moves.trial_sds(problem, view.state, scores, informations)
        sds = sds if can_grow else floats(sds[:, :1])
        enters = floats(found.curvature[columns] > 0)
        gains, shifts = heterogeneity_profile(scores, informations, enters, sds)
        gains[rows.effects, 0] = _worth(problem, fit, rows, informations[rows.effects])
        directions, lengths, rises = _on_present_factors(problem, fit, rows, informations)
        free = np.tile(found.free[columns, None], _LENGTHS.size)
        means = np.hstack([found.present[columns, None] + shifts, free])
        profile = Profile(found, np.hstack([sds, lengths]), np.hstack([gains, rises]), means)
        has_room = can_grow and rows.gamma.shape[1] < rows.effects.size
        covariance_score = _covariance_score(problem, fit, rows) if has_room else np.empty((0, 0))
        return _Survey(fit, rows, view, profile, directions, informations, covariance_score)


def _likelihood(problem: Problem, state: Submodel, rows: Loadings) -> tuple[float, Floats]:
    """The log-likelihood with `rows` for Γ, and its gradient in every entry of them."""
    places, cols = np.indices(rows.gamma.shape).reshape(2, -1)
    layout = Layout(state.fixed, rows.effects[places], ints(cols), rows.gamma.shape[1])
    work = workspace(problem.data, layout, hessian=False)
    work.modes[:] = rows.modes
    params = state.params_with(rows.gamma.ravel())
    loglik = profile_likelihood(problem.data, problem.risk_sets, layout, params, work)[0]
    return loglik, work.gradient[state.fixed.size :][: cols.size].reshape(rows.gamma.shape)


def _worth(problem: Problem, fit: LaplaceFit, rows: Loadings, informations: Floats) -> Floats:
    """About how much log-likelihood is lost by clearing each row."""
    slope = Loadings.of(fit.state._replace(params=fit.score), fit.modes).gamma
    worth = 0.5 * np.sum(informations * (rows.gamma @ rows.modes.T) ** 2, axis=1)
    worth += np.sum(slope * rows.gamma, axis=1)
    # The working model underrates a row that has a factor to itself.
    for t in np.flatnonzero(worth < _SECURE):
        cleared = rows._replace(gamma=rows.gamma * (np.arange(len(worth)) != t)[:, None])
        worth[t] = _WORTH_LEFT * (fit.loglik - _likelihood(problem, fit.state, cleared)[0])
    return worth


def _on_present_factors(
    problem: Problem, fit: LaplaceFit, rows: Loadings, informations: Floats
) -> tuple[Floats, Floats, Floats]:
    """For each row at zero: its best direction, some lengths, and what each would gain."""
    gradient = _likelihood(problem, fit.state, rows.among(len(informations)))[1]
    steepness = np.linalg.norm(gradient, axis=1, keepdims=True)
    directions = gradient / np.maximum(steepness, 1e-100)
    curvature = np.sum(informations * (directions @ rows.modes.T) ** 2, axis=1, keepdims=True)
    longest = steepness / np.maximum(curvature, 1e-100)
    lengths = np.minimum(longest, problem.bounds[problem.random_columns, None]) * _LENGTHS
    return directions, lengths, lengths * (steepness - 0.5 * curvature * lengths)


def _covariance_score(problem: Problem, fit: LaplaceFit, rows: Loadings) -> Floats:
    size, probe = rows.effects.size, _PROBE * math.sqrt(fit.state.dispersion)
    probed = _widened(rows, probe * np.eye(size))
    return _likelihood(problem, fit.state, probed)[1][:, -size:] / probe


def _widened(rows: Loadings, columns: Floats) -> Loadings:
    modes = np.hstack([rows.modes, np.zeros((len(rows.modes), columns.shape[1]))])
    return Loadings(rows.effects, np.hstack([rows.gamma, columns]), modes)


def _new_factor(
    objective: Objective, survey: _Survey
) -> Iterator[tuple[tuple[Submodel, Floats], float]]:
    """A further column for the rows in the model, if any would lower the objective."""
    if survey.covariance_score.size == 0:
        return
    fit, rows = survey.fit, survey.rows
    pull = fit.strength * objective.row_ridges(rows.effects, rows.gamma)
    values, vectors = np.linalg.eigh(survey.covariance_score - np.diag(pull))
    variance = values[-1] / np.sum((vectors[:, -1] ** 2 @ survey.informations[rows.effects]) ** 2)
    if variance > 0.0 and 0.25 * variance * values[-1] > 0.1 * SMALLEST_GAIN:
        column = math.sqrt(min(variance, 4.0)) * vectors[:, -1:]
        yield arrange(fit.state, _widened(rows, column)), 0.0


def _after(problem: Problem, survey: _Survey, move: Move) -> tuple[Submodel, Floats]:
    """The state that `move` leads to, and a start for its modes."""
    state = moves.after_move(problem, survey.view, survey.profile, move)[0]
    rows = survey.rows.among(len(survey.directions))
    if move.effect < 0:
        return arrange(state, rows)
    if move.sd in (0.0, *survey.profile.sds[move.effect, -_LENGTHS.size :]):
        rows.gamma[move.effect] = move.sd * survey.directions[move.effect]
        return arrange(state, rows)
    return arrange(state, _widened(rows, move.sd * (rows.effects == move.effect)[:, None]))
