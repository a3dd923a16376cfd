"""The selection path over the two λ, and its points on the data's scale."""

import math
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from hetglmm.selection import criteria, grid
from hetglmm.selection.descent import Descent
from hetglmm.selection.loadings import Loaded, held_finite
from hetglmm.selection.objective import LaplaceFit, Objective, Settled
from hetglmm.selection.points import PathPoint, SelectionPath, path_point
from hetglmm.selection.problem import (
    Problem,
)


class DiagonalPath(SelectionPath):
    """A path with independent random effects."""

    def _icq(self, point: PathPoint) -> float:
        return criteria.icq(self.problem, point.state, self._posterior)

    @cached_property
    def _posterior(self) -> criteria.GroupPosterior:
        """That of the best-fitting point of the tuned path, so that all ICQs are comparable."""
        points = self.points if self.tuned else _tune(self.problem)
        reference = max(points, key=lambda point: (point.converged, point.loglik))
        effects = np.unique(np.concatenate([p.state.random for p in (*points, *self.points)]))
        return criteria.posterior(self.problem, reference.state, effects)


def checked_lambdas(lam: Any) -> tuple[float, float]:
    """A user's `lam` as two floats."""
    if np.shape(lam) != (2,) or not all(0.0 <= value < math.inf for value in lam):
        raise ValueError(f"lam must be two finite numbers (fixed, random), 0 or more, not {lam}.")
    return float(lam[0]), float(lam[1])


def diagonal_path(
    problem: Problem, lam: tuple[float, float] | None, search: type[Descent] = Descent
) -> DiagonalPath:
    """The tuned path with independent random effects, or its one point at `lam`."""
    if lam is not None:
        return DiagonalPath(problem, (approach(search(problem), lam),), tuned=False)
    return DiagonalPath(problem, _tune(problem, search), tuned=True)


def _tune(problem: Problem, search: type[Descent] = Descent) -> tuple[PathPoint, ...]:
    """One row of falling fixed λ for each random λ, every row starting from the null model."""
    descent = search(problem)
    null = descent.null_fit()
    largest, first_random = grid.largest_lambdas(descent, null)
    random: float | None = first_random
    points: list[PathPoint] = []
    best, lowest = null, math.inf
    while random is not None:
        row, fit = trace_row(descent, null, largest, random)
        points += row
        if row and min(point.ebic for point in row) < lowest:
            best, lowest = fit, min(point.ebic for point in row)
        random = grid.next_random_lambda(descent, best, random)
    return tuple(points)


def trace_row(
    descent: Descent, start: LaplaceFit, largest: float, random: float, patience: float = math.inf
) -> tuple[list[PathPoint], LaplaceFit]:
    """The points at one random λ, and the fit with the lowest EBIC among them.

    The row ends at the latest when EBIC is `patience` times log N above its lowest.
    """
    problem, fit, best = descent.problem, start, start
    most_fixed = grid.most_fixed_effects(problem)
    row: list[PathPoint] = []
    lowest_ebic = lowest_bich = math.inf
    for fixed in grid.fixed_lambdas(grid.first_of_row(descent, start, largest, random)):
        objective = Objective(problem, (fixed, random))
        settled = descent.minimise(objective, fit, most_fixed)
        lam = (fixed * problem.unit, random * problem.unit)
        if row and settled.fit is fit:
            point = row[-1]._replace(lam=lam, converged=settled.stationary)
        else:
            point = describe(objective, settled, lam)
            if row and grid.is_saturated(problem, settled.fit, point.separated.size > 0):
                break
        fit = settled.fit
        row.append(point)
        if point.ebic < lowest_ebic:
            best, lowest_ebic = fit, point.ebic
        if point.ebic > lowest_ebic + patience * math.log(problem.sample_size):
            break
        lowest_bich = min(lowest_bich, point.bich)
        if grid.is_past_best(descent, objective, fit, point.bich - lowest_bich):
            break
        if grid.is_exhausted(descent, objective, fit):
            break
    return row, best


def approach(descent: Descent, lam: tuple[float, float]) -> PathPoint:
    """Approach `lam` as the grid would, since a concave penalty has many local minima."""
    problem = descent.problem
    fixed, random = (value / problem.unit for value in lam)
    fit = descent.null_fit()
    largest = grid.largest_lambdas(descent, fit)[0]
    for rung in takewhile(lambda rung: rung > fixed * 1.001, grid.fixed_lambdas(largest)):
        objective = Objective(problem, (rung, random))
        fit = descent.minimise(objective, fit).fit
        if grid.is_exhausted(descent, objective, fit):
            break
    objective = Objective(problem, (fixed, random))
    return describe(objective, descent.minimise(objective, fit), (float(lam[0]), float(lam[1])))


def describe(objective: Objective, settled: Settled, lam: tuple[float, float]) -> PathPoint:
    """The point of a fit."""
    fit, is_loaded = settled.fit, isinstance(settled.fit.state, Loaded)
    separated = held_finite(objective, fit) if is_loaded else objective.held_finite(fit)
    estimate = fit.state, fit.modes, fit.loglik
    return path_point(objective.problem, lam, *estimate, settled.stationary, separated)
