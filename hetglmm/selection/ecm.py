"""One iteration of Monte Carlo ECM: the E-step, and the CM-steps on its draws."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from _modelkit.mixed.data import GroupedData
from _modelkit.mixed.terms import working_weights
from _modelkit.numerics.compiled import Floats, Ints, floats
from hetglmm.selection.metropolis import MarkovChain, coordinate_descent, sweep
from hetglmm.selection.objective import Objective

# Rows times effects times sweeps in one call of the sampler.
_WORK = 10_000_000


class Iterate(NamedTuple):
    """Standardised parameters, zeros included, and the last draw of α."""

    beta: Floats
    effects: Ints  # the column of Z for each row of Γ
    gamma: Floats  # an entry that is zero stays so
    dispersion: float
    alpha: Floats
    log_exposure: Floats | float  # under the baseline of a Cox model; otherwise 0


def iterate(
    objective: Objective, current: Iterate, strength: float, draws: int, rng: np.random.Generator
) -> Iterate:
    """The next iterate. `strength` is the log-likelihood that one unit of penalty costs."""
    data, risk_sets = objective.problem.data, objective.problem.risk_sets
    data = data._replace(Zt=data.Zt[current.effects], offset=data.offset + current.log_exposure)
    chain = _draw(data, current, draws, rng)
    moved = _descend(objective, data, current, chain, strength)
    if data.family.is_linear:
        moved = moved._replace(dispersion=-2.0 * float(chain.rows[0].sum()) / data.nobs)
    if risk_sets:
        # The CM-step for the baseline is Breslow's, with each row's expected relative hazard.
        alpha = np.repeat(chain.first, np.diff(data.starts), axis=0)
        change = (moved.beta - current.beta) @ data.Xt
        change += np.einsum("ti,it->i", (moved.gamma - current.gamma).T @ data.Zt, alpha)
        linear = np.log(chain.rows[2] / data.weights) - current.log_exposure + change
        moved = moved._replace(log_exposure=risk_sets.log_exposure(linear))
    return _recentre(objective, moved, chain, strength)


def _draw(data: GroupedData, current: Iterate, draws: int, rng: np.random.Generator) -> MarkovChain:
    """The E-step: the chain after `draws` sweeps, with its sums turned into means."""
    alpha, loaded = floats(current.alpha.copy()), floats(current.gamma.T @ data.Zt)
    eta = data.offset + current.beta @ data.Xt
    eta += np.einsum("ti,it->i", loaded, np.repeat(alpha, np.diff(data.starts), axis=0))
    # N(0, 1) candidates are almost never accepted in a large group, so there they stay closer.
    weights = working_weights(data, eta, current.dispersion)
    totals = np.cumsum(np.pad(loaded**2 * weights, ((0, 0), (1, 0))), axis=1)
    information = np.diff(totals[:, data.starts], axis=1).T
    reach = floats(np.minimum(2.4 / np.sqrt(1.0 + information), 1.0))
    shapes = [alpha.shape, (*alpha.shape, len(loaded)), current.gamma.shape, (3, eta.size)]
    sums = [np.zeros(shape) for shape in shapes]
    chain = MarkovChain(alpha, eta, loaded, reach, *sums)
    batch = max(_WORK // loaded.size, 2)
    for done in range(0, draws, batch):
        shape = (len(alpha), min(batch, draws - done), len(loaded))
        noise = rng.standard_normal(shape), -rng.standard_exponential(shape)
        sweep(data, current.dispersion, chain, *noise)
    for total in sums:
        total /= draws
    return chain


def _descend(
    objective: Objective, data: GroupedData, current: Iterate, chain: MarkovChain, strength: float
) -> Iterate:
    """The CM-steps for β and Γ, on a quadratic expansion of Q."""
    problem, p, (rows, cols) = objective.problem, len(data.Xt), np.nonzero(current.gamma)
    scale = 1.0 / (current.dispersion * strength)
    weights, Zt = scale * chain.rows[2], data.Zt[rows]
    means = np.repeat(chain.first[:, cols].T, np.diff(data.starts), axis=1)
    columns = floats(np.vstack([data.Xt, Zt * means]))
    spread = (chain.second - chain.first[:, :, None] * chain.first[:, None])[:, cols][:, :, cols]
    weighted, extra = Zt * weights, np.zeros(spread.shape[1:])
    for k, (first, last) in enumerate(pairwise(data.starts)):
        extra += weighted[:, first:last] @ Zt[:, first:last].T * spread[k]
    scores = scale * np.append(data.Xt @ chain.rows[1], chain.scores[rows, cols])

    penalties = np.zeros((len(columns), 4))
    penalties[:p][problem.penalized[:p]] = objective.fixed
    sloped = problem.random_columns[current.effects[rows]]
    penalties[sloped[sloped < p], :3] = 0.0  # the hierarchy: only the ridge part shrinks these
    penalties[p:, 3] = objective.row_ridges(current.effects, current.gamma)[rows]
    order = np.flatnonzero(np.append(problem.usable[:p], np.ones(rows.size, dtype=bool)))
    values = np.append(current.beta, current.gamma[rows, cols])
    target = coordinate_descent(columns, weights, scores, extra, values, penalties, order)

    # A row leaves when zero is a minimum for it, and a lower one than where it stands.
    hessian = (columns[p:] * weights @ columns[p:].T + extra) * (rows[:, None] == rows)
    pulls, size = scores[p:] + hessian @ values[p:], len(current.gamma)
    gains = np.bincount(rows, 0.5 * (pulls + scores[p:]) * values[p:], size)
    stays = np.sqrt(np.bincount(rows, pulls**2, size)) > objective.random.slope
    stays |= gains > objective.random_penalties(np.linalg.norm(current.gamma, axis=1))
    gamma = np.zeros(current.gamma.shape)
    gamma[rows, cols] = target[p:] * (stays | ~problem.penalized_random[current.effects])[rows]
    return current._replace(beta=target[:p], gamma=gamma, alpha=chain.alpha)


def _recentre(objective: Objective, moved: Iterate, chain: MarkovChain, strength: float) -> Iterate:
    """A further CM-step, which holds each group's own coefficients β + Γα in place of α.

    Without it EM crawls when groups are large, because the draws then pin β and Γ where they are.
    """
    problem, gamma, beta = objective.problem, moved.gamma, moved.beta.copy()
    size, rank = chain.first.shape
    columns = problem.random_columns[moved.effects]
    has_mean = columns < beta.size
    # A baseline is the mean of the random intercept.
    is_level = (moved.effects == problem.random_intercept) & bool(problem.risk_sets)
    columns, free = columns[has_mean], ~gamma[~has_mean & ~is_level].any(axis=0)
    ridges = strength * objective.fixed.ridge * problem.penalized[columns]
    movable, total = gamma[has_mean] * free, chain.first.sum(axis=0)
    stiffness = size * np.eye(rank) + movable.T * ridges @ movable
    shift = np.linalg.solve(stiffness, total * free - (ridges * beta[columns]) @ movable)
    beta[columns] += movable @ shift
    moved = moved._replace(log_exposure=moved.log_exposure + (gamma[is_level] @ shift).sum())

    cross = np.outer(total, shift)
    scatter = chain.second.sum(axis=0) - cross - cross.T + size * np.outer(shift, shift)
    if np.count_nonzero(gamma, axis=1).max() <= 1:  # independent effects must stay so
        scatter = np.diag(scatter.diagonal())
    # The new covariance S of α solves size·S + S A S = scatter, with A from the rows' ridges.
    root = np.linalg.cholesky(scatter + 1e-12 * np.eye(rank))
    turned = gamma @ root
    row_ridges = objective.row_ridges(moved.effects, gamma)
    values, axes = np.linalg.eigh(strength * turned.T * row_ridges @ turned)
    half = root @ axes * np.sqrt(2.0 / (size + np.sqrt(size**2 + 4.0 * np.abs(values))))
    stretch = np.linalg.cholesky(half @ half.T)
    alpha = floats(np.linalg.solve(stretch, (moved.alpha - shift).T).T)
    return moved._replace(beta=beta, gamma=gamma @ stretch * (gamma != 0.0), alpha=alpha)
