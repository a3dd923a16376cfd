"""The profile likelihood that penalized Cox fits maximise, against other ways to compute it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from statsmodels.duration.hazard_regression import PHReg

import hetglmm
from hetglmm.datasets import simulate_survival
from hetglmm.selection import criteria
from hetglmm.selection.moves import candidates
from hetglmm.selection.objective import Submodel, evaluate
from tests.references import cases
from tests.references.tables import follow_up

GLMNET = cases("glmnet_cox")


def problem_of(formula, table, **options):
    model = hetglmm.penalized_glmm(formula, table, **options)
    return model.spec.options.problem(model.matrices)


def coarse(n=120, **design):
    """With eight times or so."""
    table = simulate_survival(n, 3, 4, rng=0, **design)
    return table.assign(time=np.ceil(1.6 * table.time))


@pytest.mark.parametrize("name", GLMNET)
def test_penalized_cox_models_match_glmnet(name):
    case, table = GLMNET[name], follow_up()
    model = hetglmm.penalized_glmm(
        case["formula"],
        table,
        penalty="lasso",
        eval_env={"x": [f"x{j}" for j in range(12)]},
        **{key: case[key] for key in ("ties", "l1_ratio", "freq_weights")},
    )
    for lam, expected in zip(case["lambdas"], case["coefficients"], strict=True):
        found = model.fit(lam=lam).fe_params
        assert_allclose(found, expected, atol=1e-6)
        assert list(found != 0) == list(np.array(expected) != 0)


def test_without_a_penalty_the_fit_and_its_errors_are_those_of_cox():
    table, names = follow_up(), ["x0", "x1", "x2"]
    formula = "Surv(start, stop, event) ~ x0 + x1 + x2 + strata(site)"
    fit = hetglmm.penalized_glmm(formula, table, penalty="mcp").fit(lam=0.0)
    cox = PHReg(table.stop, table[names], table.event, table.start + 0.25, table.site, ties="efron")
    expected = cox.fit()
    assert list(fit.params.index) == names
    assert_allclose(fit.params, expected.params, rtol=1e-6)
    assert_allclose(fit.bse, expected.bse, rtol=1e-6)
    assert fit.llf == pytest.approx(expected.llf, abs=1e-8)
    assert fit.model.loglike(2 * fit.params) == pytest.approx(cox.loglike(2 * expected.params))


def test_the_likelihood_is_laplaces_at_the_best_of_all_baselines():
    table, params = coarse(), np.array([0.5, 0.8, 0.7, 0.4])
    model = hetglmm.penalized_glmm(
        "Surv(time, event) ~ x1 + x2 + (x1 | study)", table, ties="breslow"
    )
    times, counts = np.unique(table.time[table.event == 1], return_counts=True)
    at_risk, event = table.time.to_numpy()[:, None] >= times, table.event.to_numpy()
    linear = table[["x1", "x2"]].to_numpy() @ params[:2]
    U = np.column_stack([np.ones(len(table)), table.x1 - table.x1.mean()]) * params[2:]

    def laplace(logs):
        total, exposure = counts @ logs, at_risk @ np.exp(logs)
        for rows in table.groupby("study").indices.values():
            alpha = np.zeros(2)
            for _ in range(12):
                eta = linear[rows] + U[rows] @ alpha
                mean = exposure[rows] * np.exp(eta)
                H = np.eye(2) + U[rows].T * mean @ U[rows]
                alpha += np.linalg.solve(H, U[rows].T @ (event[rows] - mean) - alpha)
            total += event[rows] @ eta - mean.sum() - (alpha @ alpha + np.linalg.slogdet(H)[1]) / 2
        return total

    best = optimize.minimize(lambda logs: -laplace(logs), np.full(len(times), -1.5))
    expected = -best.fun - counts @ (np.log(counts) - 1)
    assert model.loglike(params) == pytest.approx(expected, abs=1e-6)
    steps = 1e-4 * np.eye(4)
    slopes = [(model.loglike(params + h) - model.loglike(params - h)) / 2e-4 for h in steps]
    assert_allclose(model.score(params), slopes, atol=1e-5)


def test_the_solvers_information_allows_for_the_baseline():
    # Strong effects, where a baseline that is held would overstate it most.
    table = simulate_survival(400, 3, 4, effects=(2.0, 1.0), follow_up=50.0, rng=0)
    table["x3"] = table.study + 0.1 * table.x3
    problem = problem_of("Surv(time, event) ~ x1 + x2 + x3 + (x1 | study)", table)
    state = Submodel(np.arange(3), np.arange(2), np.array([2.0, 1.0, 0.0, 0.5, 0.5]))
    fit = evaluate(problem, state)

    def score(step):
        return evaluate(problem, state._replace(params=state.params + step)).score

    exact = np.array([score(-h) - score(h) for h in 1e-4 * np.eye(5)]) / 2e-4
    sizes = np.sqrt(np.abs(np.outer(exact.diagonal(), exact.diagonal())))
    assert_allclose(fit.information / sizes, exact / sizes, atol=0.02)
    found = candidates(problem, fit, state.columns(problem))[0].curvature[:3]
    assert_allclose(found, 1 / np.linalg.inv(exact[:3, :3]).diagonal(), rtol=0.05)


def test_a_ridge_has_the_variance_of_highest_marginal_partial_likelihood():
    table = simulate_survival(300, 20, 1, effects=[0.25, -0.25] * 10, sd=0.0, rng=0)
    x = table[table.attrs["predictors"]]
    fit = hetglmm.PenalizedGLMM(table[["time", "event"]], x, family="cox", penalty="ridge").fit()
    cox = PHReg(table.time, x / x.std(ddof=0), table.event)
    beta, prior = (fit.fe_params * x.std(ddof=0)).to_numpy(), 1 / (300 * fit.lam[0])
    assert_allclose(cox.score(beta), beta / prior, atol=1e-6)
    covariance = np.linalg.inv(np.eye(20) / prior - cox.hessian(beta))
    assert_allclose(fit.bse * x.std(ddof=0), np.sqrt(covariance.diagonal()), rtol=1e-4)
    # MacKay's condition, with the factor that keeps the variance off zero.
    effective = 20 - covariance.trace() / prior
    assert beta @ beta / prior == pytest.approx(effective - 1 / (1 + prior), rel=1e-4)


def test_icq_is_the_expected_likelihood_at_its_own_best_baseline():
    table = coarse().sort_values("study")
    problem = problem_of("Surv(time, event) ~ x1 + (1 | study)", table, ties="breslow")
    state = Submodel(np.arange(1), np.arange(1), np.array([0.6, 0.5]))
    given = criteria.posterior(problem, state, state.random)
    means, variances = given.means[:, 0], given.covariances[:, 0, 0]
    eta = 0.6 * table.x1 / table.x1.std(ddof=0) + 0.5 * means[table.study - 1]
    risk = np.exp(eta + 0.5**2 * variances[table.study - 1] / 2)
    events = table.index[table.event == 1]
    q = sum(eta[i] - np.log(risk[table.time >= table.time[i]].sum()) for i in events)
    q -= np.sum(means**2 + variances + np.log(2 * np.pi)) / 2
    assert criteria.icq(problem, state, given) == pytest.approx(-2 * q + 2 * np.log(len(events)))
