"""The selection path with correlated random effects: unstructured, or with few factors."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from _modelkit.numerics.compiled import Floats, floats
from hetglmm.selection import criteria, grid
from hetglmm.selection.loadings import Loadings
from hetglmm.selection.objective import LaplaceFit, Submodel
from hetglmm.selection.path import approach, trace_row
from hetglmm.selection.points import PathPoint, SelectionPath
from hetglmm.selection.problem import Problem
from hetglmm.selection.ridge import ridge_path
from hetglmm.selection.row_moves import CorrelatedDescent

CORRELATED = ("unstructured", "factor")
# The row of the grid, counted from 0, on which numbers of factors are compared.
_TRIAL_ROW = 2
# How many times log N above its lowest EBIC may rise, on that row and on the others. Among
# hundreds of variables the other criteria go on admitting noise, and each step costs more.
_TRIAL_PATIENCE, _PATIENCE = 2.0, 4.0
_COMPARED = ("ebic", "bic", "bich")


class CorrelatedPath(SelectionPath):
    """A path whose points hold a `Loaded` state."""

    def _icq(self, point: PathPoint) -> float:
        reference, posterior = self._reference
        problem, state = self.problem, point.state
        # α means the same at both points only once their factors are turned to agree.
        columns = _padded(problem, point, len(reference))
        left, _, right = np.linalg.svd((reference * problem.data.weights) @ columns.T)
        value = criteria.icq(*_as_independent(problem, state, left @ right @ columns), posterior)
        value += math.log(problem.sample_size) * (state.random.size - len(reference))
        unused = len(problem.data.Zt) - len(reference)
        return value + problem.n_groups * unused * (1.0 + math.log(2.0 * math.pi))

    @cached_property
    def _reference(self) -> tuple[Floats, criteria.GroupPosterior]:
        """ZΓ and the posterior of α at the best-fitting point of the tuned path."""
        problem, points = self.problem, self.points
        if not self.tuned and problem.shape.l1_ratio > 0.0:
            cov = "factor" if points[0].factors else "unstructured"
            points = correlated_path(problem, None, cov).points
        best = max(points, key=lambda point: (point.converged, point.loglik))
        rank = max(point.modes.shape[1] for point in (*points, *self.points))
        columns = _padded(problem, best, rank)
        return columns, criteria.posterior(
            *_as_independent(problem, best.state, columns), np.arange(rank)
        )


def _padded(problem: Problem, point: PathPoint, rank: int) -> Floats:
    columns = Loadings.of(point.state, point.modes).columns(problem)
    return np.pad(columns, [(0, rank - len(columns)), (0, 0)])


def _as_independent(problem: Problem, state: Submodel, columns: Floats) -> tuple[Problem, Submodel]:
    """The same model, with `columns` as independent effects of unit variance."""
    params = state.params_with(np.ones(len(columns)))
    data = problem.data._replace(Zt=floats(columns))
    independent = Submodel(state.fixed, np.arange(len(columns)), params, state.is_ordinal)
    return problem._replace(data=data), independent


def correlated_path(problem: Problem, lam: tuple[float, float] | None, cov: str) -> CorrelatedPath:
    """The tuned path, or the points at `lam`: for "factor", one for each number of factors."""
    highest = max(min(len(problem.data.Zt), problem.n_groups), 1)
    ranks = range(1, highest + 1) if cov == "factor" else range(highest, highest + 1)
    is_ridge = problem.shape.l1_ratio == 0.0
    pair = lam or (_ridge_lambdas(problem) if is_ridge else None)
    searches: list[_RankSearch] = []
    for rank in ranks:
        search = _RankSearch(CorrelatedDescent(problem, rank))
        if pair is None:
            search.try_out(searches[-1] if searches else None)
        else:
            search.fit_at(pair, problem.unit if is_ridge else 1.0)
        searches.append(search)
        if rank > ranks[0] and search not in _winners(searches):
            break
    for search in _winners(searches) if pair is None else ():
        search.complete()
    points = tuple(
        point._replace(factors=rank if cov == "factor" else 0)
        for rank, search in zip(ranks, searches, strict=False)
        for point in search.points
    )
    return CorrelatedPath(problem, points, tuned=lam is None)


def _ridge_lambdas(problem: Problem) -> tuple[float, float]:
    """Priors for the coefficients and the loadings, from the model with one variance for slopes."""
    point = ridge_path(problem, None, shared=True).points[0]
    sds = (point.sds * problem.scales[problem.random_columns])[problem.penalized_random]
    variance = max(float(np.max(sds**2, initial=0.0)) / point.scale, 1e-10)
    return point.lam[0], 1.0 / (problem.data.nobs * variance)


class _RankSearch:
    """The rows of the grid traced so far under one limit on the rank."""

    def __init__(self, descent: CorrelatedDescent) -> None:
        self.descent = descent
        self.rows: dict[float, list[PathPoint]] = {}

    @property
    def points(self) -> list[PathPoint]:
        return [point for lam in sorted(self.rows, reverse=True) for point in self.rows[lam]]

    def fit_at(self, lam: tuple[float, float], unit: float) -> None:
        """Fit one point, whose λ times `unit` is in the units of the response."""
        point = approach(self.descent, (lam[0] * unit, lam[1] * unit))
        self.rows[lam[1]] = [point._replace(lam=lam)]

    def try_out(self, previous: "_RankSearch | None") -> None:
        """Trace one row, from the best point with a factor fewer if there is one."""
        self.null = self.descent.null_fit()
        self.largest, first = grid.largest_lambdas(self.descent, self.null)
        self.lambdas = [first]
        while following := grid.next_random_lambda(self.descent, self.null, self.lambdas[-1]):
            self.lambdas.append(following)
        start, largest = previous.best if previous else (self.null, self.largest)
        lam = self.lambdas[: _TRIAL_ROW + 1][-1]
        self.rows[lam], fit = trace_row(self.descent, start, largest, lam, _TRIAL_PATIENCE)
        at = min(self.rows[lam], key=lambda point: point.ebic).lam[0]
        self.best: tuple[LaplaceFit, float] = fit, at / self.descent.problem.unit

    def complete(self) -> None:
        """Trace whole rows, while they ask of a slope at least half of what EBIC does."""
        log_k = math.log(self.descent.problem.n_groups)
        for lam in self.lambdas:
            rank = min(self.points, key=lambda point: point.ebic).modes.shape[1]
            toll = grid.slope_toll(self.descent, self.null, lam)
            if lam < min(self.rows) and toll < rank * log_k / 4:
                break
            row = trace_row(self.descent, self.null, self.largest, lam, _PATIENCE)[0]
            trial = self.rows.get(lam, row)
            self.rows[lam] = row if _lowest(row, "ebic") <= _lowest(trial, "ebic") + 1e-6 else trial


def _lowest(points: Sequence[PathPoint], criterion: str) -> float:
    return min((getattr(point, criterion) for point in points if point.converged), default=math.inf)


def _winners(searches: Sequence[_RankSearch]) -> list[_RankSearch]:
    """Those that some criterion prefers at their points of lowest EBIC. Ties go to the first."""
    best = [min(s.points, key=lambda point: (not point.converged, point.ebic)) for s in searches]
    table = np.array([[_lowest([point], name) for name in _COMPARED] for point in best])
    return [searches[i] for i in np.unique(np.argmax(table <= table.min(axis=0) + 1e-6, axis=0))]
