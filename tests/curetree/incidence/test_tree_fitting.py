"""The tree's kernels against direct formulas, numerical derivatives and exhaustive search."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit
from statsmodels.tools.numdiff import approx_fprime, approx_hess3

from curetree import mixture_cure
from curetree.datasets import simulate
from curetree.incidence.tree.covariates import SplitVariable, prepare_covariates
from curetree.incidence.tree.fitting import TreeRows, fit_nodes, score_and_information
from curetree.incidence.tree.incidence import SoftTree
from curetree.incidence.tree.lookahead import best_plans
from curetree.incidence.tree.structure import LEAF, SOFT, STEP, Nodes, uncured_probability

N = 1100  # several blocks of rows, and part of another
KIND = np.array([SOFT, STEP, LEAF, LEAF, SOFT, LEAF, LEAF])
COEF = np.zeros((7, 3))
COEF[:, 0] = 0.3, 0.1, -1.0, 0.5, -0.4, 2.0, -2.0
COEF[0, 1:], COEF[1, 2], COEF[4, 2] = (2.0, -1.0), 1.0, 3.0
NODES = Nodes(KIND, COEF, (COEF != 0) & (KIND != STEP)[:, None])
PRIOR_SD = np.array([20, 10, 10, 5, 5, 20, 10, 5, 5])


def by_hand(params, features):
    _, x, y = features
    b0, a1, a2, first, second, b4, a4, third, fourth = params
    root, lower = expit(b0 + a1 * x + a2 * y), expit(b4 + a4 * y)
    no = np.where(0.1 + y > 0, expit(second), expit(first))
    return (1 - root) * no + root * ((1 - lower) * expit(third) + lower * expit(fourth))


def objective(params, rows):
    uncured = by_hand(params, rows.features)
    likelihood = np.where(rows.event, uncured, 1 - uncured * rows.failed)
    return rows.weight @ np.log(likelihood) - 0.5 * np.sum((params / PRIOR_SD) ** 2)


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    features = np.vstack((np.ones(N), rng.normal(size=(2, N))))
    failed = rng.uniform(0.5, 1.0, N)
    event = rng.random(N) < by_hand(NODES.params, features) * failed
    return TreeRows.whole(
        features, event * 1.0, np.where(event, 1, failed), rng.integers(1, 4, N) * 1.0, 0 * failed
    )


@pytest.mark.parametrize("stretch", [1, 50])
def test_probability_is_the_sum_over_leaves(rows, stretch):
    features = rows.features * np.array([[1], [stretch], [stretch]])
    assert_allclose(uncured_probability(NODES, features), by_hand(NODES.params, features), 1e-11)


def test_score_and_fisher_information(rows):
    score, information = score_and_information(NODES, rows)
    assert_allclose(
        score, approx_fprime(NODES.params, objective, args=(rows,), centered=True), 1e-5
    )
    jacobian = approx_fprime(NODES.params, by_hand, args=(rows.features,), centered=True)
    uncured = by_hand(NODES.params, rows.features)
    weight = rows.weight * rows.failed / (uncured * (1 - uncured * rows.failed))
    assert_allclose(information, (jacobian.T * weight) @ jacobian + np.diag(PRIOR_SD**-2.0), 1e-5)


def test_fit_reaches_the_optimum_of_a_general_optimizer(rows):
    best = minimize(lambda params: -objective(params, rows), NODES.params)
    fitted = fit_nodes(NODES, rows, tolerance=1e-11, max_steps=500)
    assert fitted.objective == pytest.approx(-best.fun, abs=1e-6)
    assert_allclose(fitted.nodes.params, best.x, atol=2e-3)


def test_a_branch_is_fitted_to_the_likelihood_of_its_whole_tree(rows):
    _, x, y = rows.features
    share = expit(0.3 + 2 * x - y)
    rest = (1 - share) * np.where(0.1 + y > 0, expit(0.5), expit(-1.0))
    branch = fit_nodes(NODES.subtree(4), rows._replace(rest=rest, share=share))
    held_prior = 0.5 * np.sum((NODES.params / PRIOR_SD)[:5] ** 2)
    whole = objective(NODES.graft(4, branch.nodes).params, rows)
    assert branch.objective - held_prior == pytest.approx(whole, abs=1e-8)


def test_derivatives_of_the_log_odds_are_exact(rows):
    tree = SoftTree.of(NODES, None, rows.features)
    residual = np.random.default_rng(1).normal(size=N)
    jacobian, gradient, curvature = tree.derivatives(residual)
    numerical = approx_fprime(tree.params, lambda params: tree.at(params).log_odds, centered=True)
    assert_allclose(jacobian, numerical, atol=1e-6)
    assert_allclose(gradient, tree.params / PRIOR_SD**2)
    hessian = approx_hess3(
        tree.params, lambda p: tree.at(p).penalty - residual @ tree.at(p).log_odds
    )
    assert_allclose(curvature, hessian, atol=1e-3)


def exhaustive(z, residual, depth, charge):
    """The best fall in squared error, less charges, over all trees with leaves of 7 or more."""
    best = 0.0
    for j, cut in itertools.product(range(z.shape[1] if depth else 0), range(3)):
        sides = z[:, j] <= cut, z[:, j] > cut
        if min(map(np.sum, sides)) >= 7:
            gain = sum(residual[side].sum() ** 2 / side.sum() for side in sides)
            gain += sum(exhaustive(z[side], residual[side], depth - 1, charge) for side in sides)
            best = max(best, gain - residual.sum() ** 2 / len(z) - charge)
    return best


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_lookahead_matches_exhaustive_search(depth):
    rng = np.random.default_rng(depth)
    z = np.array(list(itertools.product(range(4), repeat=3)) * 3, float)
    residual = rng.normal(size=len(z)) + (z[:, 0] > 0) * np.sign((z[:, 1] - 1.5) * (z[:, 2] - 0.5))
    weight, charge = np.ones(len(z)), np.full(3, 0.5)
    bins = prepare_covariates(z, [SplitVariable(name) for name in "abc"], weight).bins
    plans = list(best_plans(bins, np.zeros(3, np.int64), weight, len(z), residual, charge))
    gain, plan, _ = plans[depth - 1]
    assert gain == pytest.approx(exhaustive(z, residual, depth, 0.5))

    cell = np.zeros(len(z), int)
    for _ in range(depth):
        column, cut = plan[cell].T
        cell = np.where(column < 0, cell, 2 * cell + 1 + (z[np.arange(len(z)), column] > cut))
    cells = [residual[cell == k] for k in np.unique(cell)]
    fall = sum(r.sum() ** 2 / len(r) for r in cells) - residual.sum() ** 2 / len(z)
    assert gain == pytest.approx(fall - 0.5 * (len(cells) - 1))


def test_a_climb_that_returns_after_every_step_ends_at_the_same_place(monkeypatch):
    # Between calls Python can take Ctrl-C. On very many rows, a call is one step.
    table, formula = simulate(2, 300, rng=0), "Surv(time, event) ~ tree(z1, z2) | z1"
    whole = mixture_cure(formula, table).fit()
    monkeypatch.setattr("curetree.incidence.tree.fitting._WORK_PER_CALL", 0)
    assert mixture_cure(formula, table).fit().params.equals(whole.params)
