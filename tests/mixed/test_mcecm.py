"""Monte Carlo ECM, against the likelihood where that is known exactly."""

import numba
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from statsmodels.tools.sm_exceptions import ConvergenceWarning

import hetglmm
from hetglmm.datasets import simulate_studies
from hetglmm.selection import mcecm
from hetglmm.selection.objective import Objective, evaluate

FORMULA = "y ~ x1 + x2 + x3 + x4 + (x1 + x2 + x3 + x4 | study)"
# In standard errors: four times the Monte Carlo error that a converged fit may have.
AGREEMENT = 0.2


def distance(fit, reference):
    return ((fit.params - reference.params) / reference.bse).abs().max()


@pytest.mark.parametrize(
    ("family", "n", "options"),
    [
        ("gaussian", 400, {"penalty": "mcp"}),
        ("gaussian", 400, {"penalty": "lasso", "l1_ratio": 0.5}),
        ("gaussian", 400, {"penalty": "lasso", "cov": "unstructured"}),
        ("binomial", 3000, {"cov": "unstructured"}),
        ("binomial", 3000, {"penalty": "scad"}),
        ("poisson", 1000, {"penalty": "lasso"}),
    ],
)
def test_it_agrees_with_laplace_where_that_is_accurate(family, n, options):
    table = simulate_studies(n, 4, 8, effects=[0.6, 0.6], sd=0.6, family=family, rng=1)
    table["y"] += 0.3 * table.x3 if family == "gaussian" else 0
    model = hetglmm.penalized_glmm(FORMULA, table, family=family, **options)
    laplace = model.fit()
    sampled = model.fit(lam=laplace.lam, method="mcecm", rng=1)
    assert sampled.converged
    assert sampled.selected_random == laplace.selected_random != []
    assert 0.0 < distance(sampled, laplace) < AGREEMENT


def test_it_finds_the_optimum_from_a_poor_start():
    table = simulate_studies(400, 4, 8, family="gaussian", rng=2)
    path = hetglmm.penalized_glmm(FORMULA, table, family="gaussian").fit().record.path
    problem, point = path.problem, path.best("ebic")
    start = evaluate(problem, point.state._replace(params=0.3 * point.state.params))
    objective = Objective(problem, np.divide(point.lam, problem.unit))
    settled = mcecm.mcecm(objective, start, np.random.default_rng(2))
    best = evaluate(problem, point.state)
    assert settled.stationary
    assert start.loglik < best.loglik - 10
    assert settled.fit.loglik == pytest.approx(best.loglik, abs=0.05)


def test_in_small_groups_it_follows_quadrature_and_not_laplace():
    table = simulate_studies(900, 1, 1, effects=[1.0], sd=0.0, rng=3)
    rng = np.random.default_rng(3)
    table["study"] = np.arange(900) // 3
    eta = table.x1 + 2.0 * rng.standard_normal(300)[table.study]
    table["y"] = (rng.logistic(size=900) < eta).astype(int)
    x, signs = table.x1.to_numpy().reshape(-1, 3, 1), 2 * table.y.to_numpy().reshape(-1, 3, 1) - 1
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)

    def loss(theta):
        chances = expit(signs * (theta[0] + theta[1] * x + theta[2] * nodes))
        return -np.log(chances.prod(axis=1) @ weights).sum()

    exact = minimize(loss, np.ones(3)).x
    model = hetglmm.penalized_glmm("y ~ x1 + (1 | study)", table)
    with pytest.warns(ConvergenceWarning):
        laplace = model.fit(lam=0.0)
    sampled = model.fit(lam=0.0, method="mcecm", rng=3)
    assert sampled.converged and not laplace.converged
    assert ((laplace.params - exact) / laplace.bse).abs().max() > 0.8
    assert ((sampled.params - exact) / laplace.bse).abs().max() < AGREEMENT


@numba.njit
def compiled_draw(seed):
    if seed >= 0:
        np.random.seed(seed)  # noqa: NPY002
    return np.random.random()  # noqa: NPY002


def test_one_seed_gives_one_path_and_global_states_are_untouched():
    model = hetglmm.penalized_glmm(FORMULA, simulate_studies(400, 4, 8, rng=4))
    compiled_draw(1)
    expected, before = compiled_draw(-1), str(np.random.get_state())  # noqa: NPY002
    compiled_draw(1)
    first, again, other = (model.fit(method="mcecm", rng=seed) for seed in (1, 1, 2))
    assert compiled_draw(-1) == expected
    assert str(np.random.get_state()) == before  # noqa: NPY002
    assert first.path.equals(again.path)
    assert not first.params.equals(other.params)
    assert first.select("bic").method == "mcecm"
    assert "MCECM" in str(first.summary())


def test_too_few_draws_are_not_called_convergence(monkeypatch):
    monkeypatch.setattr(mcecm, "_DRAWS", [2, 2])
    model = hetglmm.penalized_glmm(FORMULA, simulate_studies(400, 4, 8, rng=4))
    with pytest.warns(Warning, match="converge"):
        assert not model.fit(lam=(0.05, 0.02), method="mcecm").converged


@pytest.mark.parametrize("options", [{"cov": "shared"}, {"penalty": "ridge"}])
def test_other_models_are_refused(options):
    model = hetglmm.penalized_glmm(FORMULA, simulate_studies(100, 4, 4, rng=5), **options)
    with pytest.raises(ValueError, match="Use method='laplace'"):
        model.fit(method="mcecm")
