"""Monte Carlo ECM (Rashid, Li, Yeh and Ibrahim, 2020).

It minimises the penalized objective with the exact likelihood in place of Laplace's. EM cannot move
a row of Γ away from zero, so at each λ it starts from the Laplace estimate.
"""

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from _modelkit.numerics.compiled import Floats
from hetglmm.selection.ecm import Iterate, iterate
from hetglmm.selection.kernels import penalty_table
from hetglmm.selection.loadings import Loaded, Loadings, arrange, by_rows
from hetglmm.selection.objective import LaplaceFit, Objective, Settled, evaluate
from hetglmm.selection.path import describe
from hetglmm.selection.points import PathPoint, SelectionPath
from hetglmm.selection.problem import Problem

# A stage averages this many iterations, and the next stage doubles their draws.
_ITERATIONS = 8
_DRAWS = [25 * 2**stage for stage in range(8)]
# In standard errors: how far two stages may differ, and the last one's Monte Carlo error.
_DRIFT, _NOISE = 0.1, 0.05


@dataclasses.dataclass(frozen=True, kw_only=True)
class MonteCarloPath(SelectionPath):
    """A path fitted by MCECM."""

    start: SelectionPath
    seed: int

    def icq(self, points: Sequence[PathPoint]) -> Floats:
        return self._in_form_of_start.icq(points)

    @cached_property
    def _in_form_of_start(self) -> SelectionPath:
        return dataclasses.replace(self.start, points=self.points)


def mcecm_path(start: SelectionPath, seed: int) -> MonteCarloPath:
    """The grid of the Laplace path `start`, refitted by MCECM."""
    problem, points, rng = start.problem, [], np.random.default_rng(seed)
    # Where the penalty has levelled off, neighbouring λ pose the same problem.
    known: dict[tuple, PathPoint] = {}
    for point in start.points:
        if point.state.random.size == 0:  # there is no integral, so the start is exact
            points.append(point)
            continue
        key = point.state.support, point.factors
        if key not in known or not _still_holds(problem, known[key], point.lam):
            known[key] = _refit(problem, point, rng)
        points.append(known[key]._replace(lam=point.lam))
    return MonteCarloPath(problem, tuple(points), start.tuned, start=start, seed=seed)


def _objective(problem: Problem, lam: tuple[float, float]) -> Objective:
    return Objective(problem, (lam[0] / problem.unit, lam[1] / problem.unit))


def _refit(problem: Problem, point: PathPoint, rng: np.random.Generator) -> PathPoint:
    objective = _objective(problem, point.lam)
    settled = mcecm(objective, evaluate(problem, point.state, point.modes), rng)
    if isinstance(state := settled.fit.state, Loaded):
        fit = evaluate(problem, *arrange(state, Loadings.of(state, settled.fit.modes)))
        settled = settled._replace(fit=fit)
    return describe(objective, settled, point.lam)._replace(factors=point.factors)


def _still_holds(problem: Problem, point: PathPoint, lam: tuple[float, float]) -> bool:
    """Whether the penalty at `lam` pulls on `point` as its own did, and keeps the rest out."""
    fit = by_rows(evaluate(problem, point.state, point.modes))
    before, after = _objective(problem, point.lam), _objective(problem, lam)
    params = fit.state.params
    kinds = after.roles(fit._replace(score=params)).kinds
    old, new = (penalty_table(each.table, kinds, params)[1] for each in (before, after))
    outside = np.abs(problem.data.Xt @ fit.residual) * problem.usable[: len(problem.data.Xt)]
    outside[fit.state.fixed] = 0.0
    return np.array_equal(old, new) and outside.max(initial=0.0) <= fit.strength * after.fixed.slope


def mcecm(objective: Objective, start: LaplaceFit, rng: np.random.Generator) -> Settled:
    """Iterate with ever more draws, until neither drift nor Monte Carlo error matters."""
    problem, state, fit = objective.problem, start.state, start
    p, rows = len(problem.data.Xt), Loadings.of(state, start.modes)
    entries = np.searchsorted(rows.effects, state.random), state.layout.cols
    logs = 0.0 if start.baseline is None else start.baseline.log_exposure
    current = Iterate(np.zeros(p), rows.effects, rows.gamma, state.dispersion, rows.modes, logs)
    current.beta[state.fixed] = state.coefficients
    previous = None
    for draws in _DRAWS:
        history = []
        for _ in range(_ITERATIONS):
            current = iterate(objective, current, fit.strength, draws, rng)
            # The sign of an independent effect's entry means nothing.
            gamma = current.gamma if isinstance(state, Loaded) else np.abs(current.gamma)
            history.append([*current.beta, *gamma[entries], 0.5 * math.log(current.dispersion)])
        stage = np.array(history)
        kept = np.append(stage[-1, :-1] != 0.0, problem.data.family.is_linear)
        kept[:p] |= (problem.usable & ~problem.penalized)[:p]
        mean = stage.mean(axis=0)
        fixed, random = np.flatnonzero(kept[:p]), state.random[kept[p:-1]]
        fit = evaluate(problem, state._replace(fixed=fixed, random=random, params=mean[kept]))
        if previous is not None and _has_settled(fit, stage[:, kept], previous[kept]):
            return Settled(fit, math.nan, True)
        previous = mean
    return Settled(fit, math.nan, False)


def _has_settled(fit: LaplaceFit, stage: Floats, previous: Floats) -> bool:
    """Whether a stage's mean is precise, and agrees with the `previous` one."""
    values, vectors = np.linalg.eigh(fit.information)
    errors = np.sqrt(vectors**2 @ (1.0 / np.maximum(np.abs(values), 1e-8)))
    # Successive iterates are correlated, so each counts as half an independent one.
    noise = stage.std(axis=0, ddof=1) / math.sqrt(0.5 * len(stage))
    drift = np.abs(stage.mean(axis=0) - previous)
    return bool((drift < _DRIFT * errors).all() and (noise < _NOISE * errors).all())
