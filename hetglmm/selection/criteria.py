"""Information criteria for choosing a point on the path."""

import math
from typing import NamedTuple

import numpy as np

from _modelkit.mixed.terms import row_terms
from _modelkit.numerics.compiled import Floats, Ints, floats
from hetglmm.selection.luck import luck
from hetglmm.selection.objective import Submodel, evaluate
from hetglmm.selection.problem import Problem
from hetglmm.selection.survival import partial_loglik

CRITERIA = ("ebic", "icq", "bic", "bich")
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(20)


def likelihood_criteria(problem: Problem, state: Submodel, loglik: float) -> tuple[float, ...]:
    """EBIC, BIC and BICh, which need only the log-likelihood and counts."""
    log_n, log_k = math.log(problem.sample_size), math.log(problem.n_groups)
    n_random, selected = state.random.size, state.fixed[problem.penalized[state.fixed]]
    without_random = -2.0 * loglik + log_n * (state.params.size - n_random)
    bich = without_random + log_k * n_random
    searched = np.maximum(problem.screened_from[selected], problem.n_candidates)
    search = float(np.maximum(_excess_of_luck(problem, searched), np.log(searched)).sum())
    screening = screening_charge(problem, state.fixed)
    bic = without_random + log_n * n_random
    return bich + search, bic + screening, bich + screening


def screening_charge(problem: Problem, fixed: Ints) -> float:
    """What every criterion adds for the columns `fixed` having been screened from many more."""
    screened = problem.screened_from[fixed[problem.penalized[fixed]]]
    return float(_excess_of_luck(problem, screened[screened > 0]).sum()) if screened.any() else 0.0


def _excess_of_luck(problem: Problem, searched: Floats) -> Floats:
    return np.maximum(luck(searched) - math.log(problem.sample_size), 0.0)


class GroupPosterior(NamedTuple):
    """The Gaussian approximation to the distribution of α given the data, group by group."""

    effects: Ints  # the columns of Z described; the others keep their N(0, 1) prior
    means: Floats
    covariances: Floats


def posterior(problem: Problem, reference: Submodel, effects: Ints) -> GroupPosterior:
    """The posterior under `reference`, whose random effects must be among `effects`."""
    fit = evaluate(problem, reference)
    groups, n_groups = problem.groups, len(fit.modes)
    places = np.searchsorted(effects, reference.random)
    means = np.zeros((n_groups, effects.size))
    means[:, places] = fit.modes
    precision = np.tile(np.eye(effects.size), (n_groups, 1, 1))
    loaded = reference.columns(problem)
    weights = fit.weights(problem)
    for t, weighted in zip(places, loaded * weights, strict=True):
        for u, column in zip(places, loaded, strict=True):
            precision[:, t, u] += np.bincount(groups, weighted * column, n_groups)
    return GroupPosterior(effects, means, floats(np.linalg.inv(precision)))


def icq(problem: Problem, state: Submodel, given: GroupPosterior) -> float:
    """−2Q + log N times the number of nonzero parameters, and the charge for any screening.

    Q is the complete-data log-likelihood at `state`, averaged over `given`. Each row's η is then
    normal, so one quadrature for each row does it. A baseline is the one that maximises Q.
    """
    data, groups = problem.data.at(state.params), problem.groups
    places = np.searchsorted(given.effects, state.random)
    loaded = state.columns(problem)
    mean = data.offset + state.coefficients @ data.Xt[state.fixed]
    variance = np.zeros(mean.size)
    for t, column in zip(places, loaded, strict=True):
        mean += column * given.means[groups, t]
        variance += column * np.einsum("iu,ui->i", given.covariances[:, t, places][groups], loaded)
    if problem.risk_sets:
        expected = partial_loglik(problem.risk_sets, mean, mean + 0.5 * variance)
    else:
        sd = np.sqrt(np.maximum(variance, 0.0))
        densities = [row_terms(data, mean + node * sd)[0] for node in _NODES]
        expected = np.average(densities, weights=_NODE_WEIGHTS) / state.dispersion + data.constant
        expected -= 0.5 * data.nobs * math.log(state.dispersion * problem.unit**2)

    # Σ E‖α‖², as its excess over the 1 of an effect that keeps its prior.
    excess = np.sum(given.means**2 + given.covariances.diagonal(axis1=1, axis2=2) - 1.0)
    expected -= 0.5 * (excess + problem.n_groups * len(data.Zt) * (1.0 + math.log(2.0 * math.pi)))
    charge = math.log(problem.sample_size) * state.params.size + screening_charge(
        problem, state.fixed
    )
    return float(-2.0 * expected + charge)
