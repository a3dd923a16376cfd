"""The selection path with correlated random effects: unstructured, or with few factors."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from _modelkit.compiled import Floats, floats
from hetglmm.selection import criteria, grid
from hetglmm.selection.loadings import Rows, by_rows, held_finite, residual_part
from hetglmm.selection.objective import Objective, Settled, State
from hetglmm.selection.path import approach, describe, trace_row
from hetglmm.selection.points import PathPoint, SelectionPath
from hetglmm.selection.problem import Problem, original_loadings
from hetglmm.selection.ridge import ridge_path
from hetglmm.selection.row_moves import CorrelatedDescent

CORRELATED = ("unstructured", "factor")
# The row of the grid, counted from 0, on which numbers of factors are compared.
_TRIAL_ROW = 2
_COMPARED = ("ebic", "bic", "bich")


class CorrelatedPath(SelectionPath):
    """A path whose points hold a `Loaded` state."""

    def icq(self, points: Sequence[PathPoint]) -> Floats:
        distinct = {id(point.state): point for point in points}
        values = {key: self._icq(point) for key, point in distinct.items()}
        return np.array([values[id(point.state)] for point in points])

    def _icq(self, point: PathPoint) -> float:
        reference, posterior = self._reference
        problem, state = self.problem, point.state
        # α means the same at both points only once their factors are turned to agree.
        columns = _padded(problem, point, len(reference))
        left, _, right = np.linalg.svd((reference * problem.data.weights) @ columns.T)
        value = criteria.icq(*_as_independent(problem, state, left @ right @ columns), posterior)
        value += math.log(problem.data.nobs) * (state.random.size - len(reference))
        unused = len(problem.data.Zt) - len(reference)
        return value + problem.n_groups * unused * (1.0 + math.log(2.0 * math.pi))

    @cached_property
    def _reference(self) -> tuple[Floats, criteria.Posterior]:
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
    columns = Rows.of(point.state, point.modes).columns(problem)
    return np.pad(columns, [(0, rank - len(columns)), (0, 0)])


def _as_independent(problem: Problem, state: State, columns: Floats) -> tuple[Problem, State]:
    """The same model, with `columns` as independent effects of unit variance."""
    params = np.concatenate([state.coefficients, np.ones(len(columns)), residual_part(state)])
    data = problem.data._replace(Zt=floats(columns))
    return problem._replace(data=data), State(state.fixed, np.arange(len(columns)), params)


def correlated_path(problem: Problem, lam: tuple[float, float] | None, cov: str) -> CorrelatedPath:
    """The tuned path, or the points at `lam`: for "factor", one for each number of factors."""
    tuned = lam is None
    if tuned and problem.shape.l1_ratio == 0.0:
        # Ridge selects nothing, so no criterion can tune it. The marginal likelihood does.
        lam = ridge_path(problem, None, shared=True).points[0].lam
    highest = max(min(len(problem.data.Zt), problem.n_groups), 1)
    if cov == "unstructured":
        searches = [_Search(problem, highest, 0, lam)]
    else:
        searches = _compare_ranks(problem, highest, lam)
    if lam is None:
        for search in {min(searches, key=lambda s: s.lowest(name)) for name in _COMPARED}:
            search.complete()
    points = tuple(point for search in searches for point in search.points)
    return CorrelatedPath(problem, points, tuned)


class _Search:
    """The rows of the grid traced so far under one limit on the rank."""

    def __init__(
        self, problem: Problem, rank: int, factors: int, lam: tuple[float, float] | None
    ) -> None:
        self.descent, self.factors = CorrelatedDescent(problem, rank), factors
        self.rows: dict[float, list[PathPoint]] = {}
        if lam is not None:
            self.rows[lam[1]] = [approach(self.descent, lam, self._describe)]
            return
        self.null = self.descent.null_fit()
        self.largest, first = grid.largest_lambdas(self.descent, self.null)
        self.lambdas = [first]
        while following := grid.next_random_lambda(self.descent, self.null, self.lambdas[-1]):
            self.lambdas.append(following)
        self._trace(self.lambdas[: _TRIAL_ROW + 1][-1])

    @property
    def points(self) -> list[PathPoint]:
        return [point for lam in sorted(self.rows, reverse=True) for point in self.rows[lam]]

    def lowest(self, criterion: str) -> float:
        return min((getattr(p, criterion) for p in self.points if p.converged), default=math.inf)

    def complete(self) -> None:
        """Lower the random λ until even the most lenient criterion finds too many slopes."""
        margin = math.log(self.descent.problem.data.nobs)
        for place, lam in enumerate(self.lambdas):
            if lam not in self.rows:
                self._trace(lam)
            lowest_here = min(point.bich for point in self.rows[lam])
            above = [p.bich for earlier in self.lambdas[:place] for p in self.rows[earlier]]
            if lowest_here > min(above, default=math.inf) + margin:
                break

    def _trace(self, lam: float) -> None:
        self.rows[lam] = trace_row(self.descent, self.null, self.largest, lam, self._describe)[0]

    def _describe(
        self, objective: Objective, settled: Settled, lam: tuple[float, float]
    ) -> PathPoint:
        problem, fit = objective.problem, settled.fit
        rows, separated = Rows.of(fit.state, fit.modes), held_finite(objective, fit)
        point = describe(objective, settled._replace(fit=by_rows(fit)), lam, separated)
        return point._replace(
            loadings=original_loadings(problem, rows.effects, np.ones(len(rows.sds))) @ rows.gamma,
            modes=fit.modes,
            n_params=fit.state.params.size,
            **criteria.likelihood_criteria(problem, fit.state, point.loglik)._asdict(),
            state=fit.state,
            factors=self.factors,
        )


def _compare_ranks(
    problem: Problem, highest: int, lam: tuple[float, float] | None
) -> list[_Search]:
    """Add factors until one more lowers no criterion."""
    searches = [_Search(problem, 1, 1, lam)]
    for rank in range(2, highest + 1):
        latest = _Search(problem, rank, rank, lam)
        helps = any(
            latest.lowest(name) < min(search.lowest(name) for search in searches) - 1e-6
            for name in _COMPARED
        )
        searches.append(latest)
        if not helps:
            break
    return searches
