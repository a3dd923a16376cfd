"""The search for a minimum at one pair of λ: Newton's method, with jumps between models."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from _modelkit.numerics.compiled import Floats, Ints
from hetglmm.selection.moves import Profile, after_move, information_after, profile, promising_moves
from hetglmm.selection.objective import (
    TOLERANCE,
    LaplaceFit,
    Objective,
    Settled,
    Submodel,
    evaluate,
)
from hetglmm.selection.problem import Problem, null_intercept
from hetglmm.selection.thresholds import starting_thresholds

_MOVES_TRIED = 5
_ENTRANTS = 20
# How many numbers the remembered fits may hold together.
_MEMORY = 4_000_000

Survey = TypeVar("Survey")


class Descent:
    """Minimises objectives on one problem.

    Neighbouring λ visit the same models, and where MCP or SCAD has levelled off a model's optimum
    does not move with λ. So the last fit of each model is remembered.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._fits: dict[tuple[bytes, bytes], LaplaceFit] = {}
        self._surveys: dict[tuple[bytes, bytes], tuple[LaplaceFit, Any]] = {}
        by_row = len(problem.data.y) * (2 if problem.risk_sets is None else 4)
        self._capacity = max(4, _MEMORY // (by_row + 40 * len(problem.design)))

    def null_fit(self) -> LaplaceFit:
        """The fit with no penalized effect."""
        problem = self.problem
        fixed = np.flatnonzero((problem.usable & ~problem.penalized)[: len(problem.data.Xt)])
        params = np.zeros(fixed.size + (problem.data.family.is_linear))
        params[: fixed.size][fixed == problem.intercept] = null_intercept(problem.data)
        params = np.append(params, starting_thresholds(problem.data))
        state = Submodel(fixed, fixed[:0], params, problem.data.family.is_ordinal)
        start = evaluate(problem, state)
        return self.minimise(Objective(problem, (1e50, 1e50)), start).fit

    def minimise(
        self, objective: Objective, start: LaplaceFit, most_fixed: float = math.inf
    ) -> Settled:
        """Descend from `start` until no move helps, or the model outgrows `most_fixed`.

        The result is stationary only if the effects left at zero satisfy their conditions too.
        """
        best = self._settle(objective, start)
        visited, is_rough = {best.fit.state.support}, False
        for _ in range(50 + 4 * len(self.problem.design)):
            if is_outgrown(self.problem, best.fit.state, most_fixed):
                break
            entrants = self._entrants(objective, best.fit)
            better = None
            if not (objective.convex and entrants.size):
                better = self._jump(objective, best, visited)
            if better is None and is_rough:
                best, is_rough = self._settle(objective, best.fit), False
                visited.add(best.fit.state.support)
                continue
            is_rough = better is not None and not better.stationary
            if better is None and entrants.size == 0:
                return best
            if better is None:
                better = self._settle(objective, admit(self.problem, best.fit, entrants))
                if (
                    better.fit.state.support == best.fit.state.support
                    and better.value >= best.value
                ):
                    break
            best = better
            visited.add(best.fit.state.support)
        return best._replace(stationary=False)

    def profile(self, fit: LaplaceFit) -> Profile:
        return self._surveyed(fit, profile)

    def _surveyed(self, fit: LaplaceFit, survey: Callable[[Problem, LaplaceFit], Survey]) -> Survey:
        known = self._surveys.get(fit.state.support)
        if known is None or known[0] is not fit:
            known = self._remember(self._surveys, fit, (fit, survey(self.problem, fit)))
        return known[1]

    def _settle(self, objective: Objective, start: LaplaceFit, rival: float = math.nan) -> Settled:
        settled = self._newton(objective, start, rival)
        self._remember(self._fits, settled.fit, settled.fit)
        return settled

    def _newton(self, objective: Objective, start: LaplaceFit, rival: float) -> Settled:
        return objective.settle(start, rival)

    def _remember(self, memory: dict, fit: LaplaceFit, value: Any) -> Any:
        memory[fit.state.support] = value
        if len(memory) > self._capacity:
            del memory[next(iter(memory))]
        return value

    def _jump(self, objective: Objective, best: Settled, visited: set) -> Settled | None:
        """The first promising move that lowers the true objective."""
        for trial, cost in self._trials(objective, best):
            state = trial.fit.state
            # The lasso's cost of a slope changes from move to move, so it could cycle.
            circular = objective.convex and state.support in visited
            cost *= len(set(state.random.tolist())) != len(set(best.fit.state.random.tolist()))
            if trial.value + cost < best.value - 1e-7 / best.fit.strength and not circular:
                return trial
        return None

    def _trials(self, objective: Objective, best: Settled) -> Iterator[tuple[Settled, float]]:
        """Where each promising move leads, and what counts against it."""
        fit, profiled = best.fit, self.profile(best.fit)
        for move in islice(promising_moves(objective, fit, profiled), _MOVES_TRIED):
            state, modes = after_move(self.problem, fit, profiled, move)
            start = self._known(state, fit) or evaluate(
                self.problem, state, modes, information_after(fit, profiled, move, state)
            )
            if math.isfinite(start.loglik):
                yield self._settle(objective, start, best.value - move.cost), move.cost

    def _known(self, state: Submodel, present: LaplaceFit) -> LaplaceFit | None:
        """The last fit of another model than the present one."""
        return self._fits.get(state.support) if state.support != present.state.support else None

    def _entrants(self, objective: Objective, fit: LaplaceFit) -> Ints:
        """The columns at zero whose score exceeds the penalty's slope by most."""
        problem = self.problem
        excess: Floats = np.abs(problem.data.Xt @ fit.residual)
        excess -= fit.strength * objective.fixed.slope
        excess[fit.state.fixed] = 0.0
        margin = 100.0 * TOLERANCE * math.sqrt(fit.strength * problem.curvature)
        found = np.flatnonzero((excess > margin) & problem.usable[: excess.size])
        return found[np.argsort(-excess[found])[: _ENTRANTS if objective.convex else 1]]


def is_outgrown(problem: Problem, state: Submodel, most_fixed: float) -> bool:
    """Whether a model has more than `most_fixed` variables, or slopes that separate the outcomes.

    Laplace's approximation then rewards ever larger variances. Without a limit, no model is.
    """
    if math.isinf(most_fixed) or state.fixed.size > most_fixed:
        return state.fixed.size > most_fixed
    bounds = problem.bounds[problem.random_columns[state.random]]
    has_slopes = problem.penalized_random[state.random].any()
    return bool(has_slopes and np.abs(state.sds).max() > bounds.max())


def admit(problem: Problem, fit: LaplaceFit, entrants: Ints) -> LaplaceFit:
    """The same fit, with `entrants` in the model at zero."""
    fixed, params = fit.state.fixed, fit.state.params
    entrants = np.sort(entrants)
    places = np.searchsorted(fixed, entrants)
    state = fit.state._replace(
        fixed=np.insert(fixed, places, entrants), params=np.insert(params, places, 0.0)
    )
    return evaluate(problem, state, fit.modes)
