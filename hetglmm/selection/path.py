"""The selection path over the two λ, and its points on the data's scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from _modelkit.compiled import Floats, Ints
from _modelkit.penalties import PenaltyShape
from hetglmm.engine.data import GroupedData
from hetglmm.selection import criteria, grid
from hetglmm.selection.descent import Descent
from hetglmm.selection.objective import Fit, Objective, Settled, State
from hetglmm.selection.problem import (
    Problem,
    original_coefficients,
    original_loadings,
    standardise,
)


class PathPoint(NamedTuple):
    """The estimate at one pair of λ, on the data's scale. Effects left out are exactly zero."""

    lam: tuple[float, float]
    beta: Floats
    sds: Floats  # of each random effect; the intercept's is at the centre of the data
    scale: float  # the residual variance, or 1
    loglik: float
    n_fixed: int  # nonzero fixed effects, unpenalized ones included
    n_random: int  # nonzero standard deviations, the intercept's included
    ebic: float
    bic: float
    bich: float
    converged: bool
    separated: Ints  # columns of X whose coefficients would be infinite without their bound
    state: State


@dataclass(frozen=True)
class SelectionPath:
    """Every point tried, in the order of fitting."""

    problem: Problem
    points: tuple[PathPoint, ...]
    tuned: bool

    def best(self, criterion: str) -> PathPoint:
        """The converged point with the lowest criterion; among equals, the most penalized."""
        if criterion not in criteria.CRITERIA:
            choices = ", ".join(map(repr, criteria.CRITERIA))
            raise ValueError(f"criterion must be one of {choices}, not {criterion!r}.")
        points = [point for point in self.points if point.converged] or self.points
        if len(points) == 1:
            return points[0]
        values = self.icq(points) if criterion == "icq" else [getattr(p, criterion) for p in points]
        return points[int(np.argmax(values <= np.min(values) + 1e-6))]

    def icq(self, points: Sequence[PathPoint]) -> Floats:
        """ICQ of each of `points`, computed on request: it takes a quadrature for each row."""
        states = {id(point.state): point.state for point in points}
        values = {key: criteria.icq(self.problem, s, self._posterior) for key, s in states.items()}
        return np.array([values[id(point.state)] for point in points])

    def gamma(self, point: PathPoint) -> Floats:
        """The lower-triangular Γ on the data's scale, with ΓΓᵀ the random effects' covariance."""
        loadings = original_loadings(self.problem, point.state.random, point.state.sds)
        rows = np.flatnonzero(loadings.any(axis=1))
        factor = np.linalg.qr(loadings[rows].T)[1].T
        gamma = np.zeros((len(loadings), len(loadings)))
        gamma[np.ix_(rows, rows[: factor.shape[1]])] = factor * np.copysign(1.0, factor.diagonal())
        return gamma + 0.0

    @cached_property
    def _posterior(self) -> criteria.Posterior:
        """That of the least penalized point of the tuned path, so that all ICQs are comparable."""
        points = self.points if self.tuned else _tune(self.problem)
        reference = max(points, key=lambda point: (point.converged, point.loglik))
        effects = np.unique(np.concatenate([p.state.random for p in (*points, *self.points)]))
        return criteria.posterior(self.problem, reference.state, effects)


def selection_path(
    data: GroupedData,
    shape: PenaltyShape,
    *,
    fixed_of_random: ArrayLike = (),
    unpenalized: ArrayLike = (),
    screened_from: ArrayLike = 0.0,
    lam: tuple[float, float] | None = None,
) -> SelectionPath:
    """Fit a penalized mixed model with independent random effects over a grid of λ.

    Parameters
    ----------
    data : GroupedData
        On its own scale. With no columns in Z, the model is a penalized GLM.
    shape : PenaltyShape
        The penalty, for both fixed effects and standard deviations.
    fixed_of_random : array_like of int
        For each column of Z, the column of X that it equals, or -1.
    unpenalized : array_like of int
        Columns of X that are always kept. Intercepts are recognised and need not be listed.
    screened_from : array_like
        For each column of X that screening chose, how many it was chosen from. EBIC charges for it.
    lam : (float, float), optional
        The one pair (fixed, random) to fit, in place of the grid.
    """
    problem = standardise(data, shape, fixed_of_random, unpenalized, screened_from)
    if lam is None:
        if shape.l1_ratio == 0.0:
            raise ValueError("A ridge penalty selects nothing, so it needs lam=(fixed, random).")
        return SelectionPath(problem, _tune(problem), tuned=True)
    if np.shape(lam) != (2,) or not all(0.0 <= value < math.inf for value in lam):
        raise ValueError(f"lam must be two finite numbers (fixed, random), 0 or more, not {lam}.")
    return SelectionPath(problem, (_fit_one(problem, lam),), tuned=False)


def _tune(problem: Problem) -> tuple[PathPoint, ...]:
    """One row of falling fixed λ for each random λ, every row starting from the null model."""
    descent = Descent(problem)
    null = descent.null_fit()
    largest, first_random = grid.largest_lambdas(descent, null)
    random: float | None = first_random
    points: list[PathPoint] = []
    best, lowest = null, math.inf
    while random is not None:
        row, fit = _trace_row(descent, null, largest, random)
        points += row
        if row and min(point.ebic for point in row) < lowest:
            best, lowest = fit, min(point.ebic for point in row)
        random = grid.next_random_lambda(descent, best, random)
    return tuple(points)


def _trace_row(
    descent: Descent, null: Fit, largest: float, random: float
) -> tuple[list[PathPoint], Fit]:
    """The points at one random λ, and the fit with the lowest EBIC among them."""
    problem, fit, best = descent.problem, null, null
    most_fixed = grid.most_fixed_effects(problem)
    row: list[PathPoint] = []
    lowest_ebic = lowest_bich = math.inf
    for fixed in grid.fixed_lambdas(largest):
        objective = Objective(problem, (fixed, random))
        settled = descent.minimise(objective, fit, most_fixed)
        lam = (fixed * problem.unit, random * problem.unit)
        if row and settled.fit is fit:
            point = row[-1]._replace(lam=lam, converged=settled.stationary)
        else:
            point = _describe(objective, settled, lam)
            if row and grid.is_saturated(problem, settled.fit, point.separated.size > 0):
                break
        fit = settled.fit
        row.append(point)
        if point.ebic < lowest_ebic:
            best, lowest_ebic = fit, point.ebic
        lowest_bich = min(lowest_bich, point.bich)
        if grid.is_past_best(descent, objective, fit, point.bich - lowest_bich):
            break
        if grid.is_exhausted(descent, objective, fit):
            break
    return row, best


def _fit_one(problem: Problem, lam: tuple[float, float]) -> PathPoint:
    """Approach `lam` as the grid would, since a concave penalty has many local minima."""
    fixed, random = (value / problem.unit for value in lam)
    descent = Descent(problem)
    fit = descent.null_fit()
    largest = grid.largest_lambdas(descent, fit)[0]
    for rung in takewhile(lambda rung: rung > fixed * 1.001, grid.fixed_lambdas(largest)):
        objective = Objective(problem, (rung, random))
        fit = descent.minimise(objective, fit).fit
        if grid.is_exhausted(descent, objective, fit):
            break
    objective = Objective(problem, (fixed, random))
    return _describe(objective, descent.minimise(objective, fit), (float(lam[0]), float(lam[1])))


def _describe(objective: Objective, settled: Settled, lam: tuple[float, float]) -> PathPoint:
    problem, state = objective.problem, settled.fit.state
    loglik = settled.fit.loglik - problem.data.nobs * math.log(problem.unit)
    sds = np.zeros(problem.random_columns.size)
    sds[state.random] = state.sds / np.abs(problem.scales[problem.random_columns[state.random]])
    return PathPoint(
        lam=lam,
        beta=original_coefficients(problem, state.fixed, state.coefficients),
        sds=problem.unit * sds,
        scale=state.dispersion * problem.unit**2,
        loglik=loglik,
        n_fixed=state.fixed.size,
        n_random=state.random.size,
        **criteria.likelihood_criteria(problem, state, loglik)._asdict(),
        converged=settled.stationary,
        separated=objective.held_finite(settled.fit),
        state=state,
    )
