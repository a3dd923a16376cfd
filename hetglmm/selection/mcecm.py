"""Monte Carlo ECM (Rashid, Li, Yeh and Ibrahim, 2020), for independent random effects.

It minimises the penalized objective with the exact likelihood in place of Laplace's. EM cannot move
a standard deviation away from zero, so at each λ it starts from the Laplace estimate.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from _modelkit.compiled import Floats, floats
from _modelkit.penalties import penalty_terms
from hetglmm.engine.families import GAUSSIAN
from hetglmm.selection.kernels import density_and_weight
from hetglmm.selection.metropolis import Chain, coordinate_descent, sweep
from hetglmm.selection.objective import Fit, Objective, Settled, State, evaluate
from hetglmm.selection.path import DiagonalPath, describe
from hetglmm.selection.points import PathPoint, SelectionPath

# A stage averages this many iterations, and the next stage doubles their draws.
_ITERATIONS = 8
_DRAWS = 25 * 2 ** np.arange(8)
# In standard errors: how far two stages may differ, and the last one's Monte Carlo error.
_DRIFT, _NOISE = 0.1, 0.05
# Rows times effects times sweeps in one call of the sampler.
_WORK = 10_000_000


class Iterate(NamedTuple):
    """Standardised parameters, zeros included, and the last draw of α."""

    beta: Floats
    sds: Floats
    dispersion: float
    alpha: Floats


@dataclasses.dataclass(frozen=True)
class MonteCarloPath(DiagonalPath):
    """A path fitted by MCECM."""

    seed: int = 0


def mcecm_path(start: SelectionPath, seed: int) -> MonteCarloPath:
    """The grid of the Laplace path `start`, refitted by MCECM."""
    problem, points, rng = start.problem, [], np.random.default_rng(seed)
    # Where the penalty has levelled off, neighbouring λ pose the same problem.
    known: dict[tuple, PathPoint] = {}
    for point in (point for point in start.points if math.isinf(point.prior_sd)):
        if point.state.random.size:  # otherwise there is no integral, and the start is exact
            objective = Objective(
                problem, (point.lam[0] / problem.unit, point.lam[1] / problem.unit)
            )
            earlier = known.get(point.state.support)
            if earlier is None or not _still_holds(objective, earlier):
                settled = mcecm(objective, evaluate(problem, point.state, point.modes), rng)
                earlier = known[point.state.support] = describe(objective, settled, point.lam)
            point = earlier._replace(lam=point.lam)
        points.append(point)
    return MonteCarloPath(problem, tuple(points), start.tuned, seed=seed)


def _still_holds(objective: Objective, point: PathPoint) -> bool:
    """Whether the penalty pulls on `point` as it did at its own λ, and keeps the rest out."""
    problem, state = objective.problem, point.state
    before = Objective(problem, (point.lam[0] / problem.unit, point.lam[1] / problem.unit))
    fit = evaluate(problem, state, point.modes)
    pulls = [each._expand(fit, each._roles(fit))[1] for each in (before, objective)]
    outside = np.abs(problem.data.Xt @ fit.residual) * problem.usable[: len(problem.data.Xt)]
    outside[state.fixed] = 0.0
    return np.array_equal(*pulls) and outside.max() <= fit.strength * objective.fixed.slope


def mcecm(objective: Objective, start: Fit, rng: np.random.Generator) -> Settled:
    """Iterate with ever more draws, until neither drift nor Monte Carlo error matters."""
    problem, state, fit = objective.problem, start.state, start
    p, q = len(problem.data.Xt), len(problem.data.Zt)
    current = Iterate(np.zeros(p), np.zeros(q), state.dispersion, np.zeros((len(fit.modes), q)))
    current.beta[state.fixed], current.sds[state.random] = state.coefficients, state.sds
    current.alpha[:, state.random] = fit.modes
    previous = None
    for draws in _DRAWS:
        history = []
        for _ in range(_ITERATIONS):
            current = _iterate(objective, current, fit.strength, int(draws), rng)
            history.append([*current.beta, *current.sds, 0.5 * math.log(current.dispersion)])
        stage = np.array(history)
        kept = np.append(stage[-1, :-1] != 0.0, problem.data.family == GAUSSIAN)
        kept[:p] |= (problem.usable & ~problem.penalized)[:p]
        mean = stage.mean(axis=0)
        state = State(np.flatnonzero(kept[:p]), np.flatnonzero(kept[p:-1]), mean[kept])
        fit = evaluate(problem, state)
        if previous is not None:
            errors = _standard_errors(fit)
            # Successive iterates are correlated, so each counts as half an independent one.
            noise = stage.std(axis=0, ddof=1)[kept] / math.sqrt(0.5 * _ITERATIONS)
            drift = np.abs(mean - previous)[kept]
            is_steady = not mean[~kept].any()
            if is_steady and (drift < _DRIFT * errors).all() and (noise < _NOISE * errors).all():
                return Settled(fit, math.nan, True)
        previous = mean
    return Settled(fit, math.nan, False)


def _standard_errors(fit: Fit) -> Floats:
    values, vectors = np.linalg.eigh(fit.information)
    return np.sqrt(vectors**2 @ (1.0 / np.maximum(np.abs(values), 1e-8)))


def _iterate(
    objective: Objective, current: Iterate, strength: float, draws: int, rng: np.random.Generator
) -> Iterate:
    """One E-step, and the CM-steps on its draws."""
    data, random = objective.problem.data, np.flatnonzero(current.sds)
    chain = _draw(objective, current, draws, rng)
    beta, sds = _descend(objective, current, chain, strength)
    dispersion = current.dispersion
    if data.family == GAUSSIAN:
        dispersion = -2.0 * float(data.weights @ chain.rows[0]) / data.nobs
    alpha = current.alpha.copy()
    alpha[:, random] = chain.alpha * np.copysign(1.0, sds[random])
    chain.first[:] *= np.copysign(1.0, sds[random])
    moved = Iterate(beta, np.abs(sds), dispersion, alpha)
    for place, effect in enumerate(random):
        if moved.sds[effect]:
            _recentre(
                objective, moved, effect, chain.first[:, place], chain.second[:, place], strength
            )
    return moved


def _draw(objective: Objective, current: Iterate, draws: int, rng: np.random.Generator) -> Chain:
    """The E-step: the chain after `draws` sweeps, with its sums turned into means."""
    data, random = objective.problem.data, np.flatnonzero(current.sds)
    sizes = np.diff(data.starts)
    alpha, loaded = floats(current.alpha[:, random]), data.Zt[random] * current.sds[random, None]
    eta = data.offset + current.beta @ data.Xt
    eta += np.einsum("ti,it->i", loaded, np.repeat(alpha, sizes, axis=0))
    # N(0, 1) candidates are almost never accepted in a large group, so there they stay closer.
    weights = data.weights * density_and_weight(data.family, data.y, eta)[1] / current.dispersion
    totals = np.cumsum(np.pad(loaded**2 * weights, ((0, 0), (1, 0))), axis=1)
    information = np.diff(totals[:, data.starts], axis=1).T
    reach = floats(np.minimum(2.4 / np.sqrt(1.0 + information), 1.0))
    sums = [np.zeros(shape) for shape in [alpha.shape] * 3 + [(3, eta.size)]]
    chain = Chain(alpha, eta, loaded, reach, *sums)
    batch = max(_WORK // max(loaded.size, 1), 2)
    for done in range(0, draws, batch):
        shape = (len(alpha), min(batch, draws - done), random.size)
        noise = rng.standard_normal(shape), -rng.standard_exponential(shape)
        sweep(data, current.dispersion, chain, *noise)
    for total in sums:
        total /= draws
    return chain


def _descend(
    objective: Objective, current: Iterate, chain: Chain, strength: float
) -> tuple[Floats, Floats]:
    """The CM-steps for β and the standard deviations, on a quadratic expansion of Q."""
    problem, data = objective.problem, objective.problem.data
    p, random, sizes = len(data.Xt), np.flatnonzero(current.sds), np.diff(data.starts)
    scale = 1.0 / (current.dispersion * strength)
    weights, Zt = scale * data.weights * chain.rows[2], data.Zt[random]
    columns = np.vstack([data.Xt, Zt * np.repeat(chain.first.T, sizes, axis=1)])
    squares = np.vstack([data.Xt**2, Zt**2 * np.repeat(chain.second.T, sizes, axis=1)])
    scores = np.append(
        data.Xt @ (data.weights * chain.rows[1]), chain.scores.sum(axis=0) / current.sds[random]
    )
    penalties = np.zeros((len(columns), 4))
    penalties[:p][problem.penalized[:p]] = objective.fixed
    sloped = problem.random_columns[random]
    penalties[sloped[sloped < p], :3] = 0.0  # the hierarchy: only the ridge part shrinks these
    penalties[p:][problem.penalized_random[random]] = objective.random
    order = np.flatnonzero(np.append(problem.usable[:p], np.ones(random.size, dtype=bool)))
    values, curvatures = np.append(current.beta, current.sds[random]), squares @ weights + 1e-100
    target = coordinate_descent(
        floats(columns), weights, scale * scores, curvatures, values, penalties, order
    )
    sds = current.sds.copy()
    sds[random] = target[p:]
    return target[:p], sds


def _recentre(
    objective: Objective,
    moved: Iterate,
    effect: int,
    first: Floats,
    second: Floats,
    strength: float,
) -> None:
    """A further CM-step, which holds each group's own coefficient β + γα in place of α.

    Without it EM crawls when groups are large, because the draws then pin β and γ where they are.
    """
    problem, sd, size = objective.problem, moved.sds[effect], first.size
    column, shift = problem.random_columns[effect], 0.0
    if column < moved.beta.size:
        ridge = strength * objective.fixed.ridge * problem.penalized[column]
        shift = (first.sum() - ridge * sd * moved.beta[column]) / (size + ridge * sd**2)
        moved.beta[column] += sd * shift
    pull = strength * sd * penalty_terms(objective.random, sd)[1] * problem.penalized_random[effect]
    stretch = math.sqrt((second - 2.0 * shift * first + shift**2).sum() / (size + pull))
    moved.sds[effect] *= stretch
    moved.alpha[:, effect] = (moved.alpha[:, effect] - shift) / stretch
