"""Ridge fits and the shared standard deviation, against dense algebra and exact reductions."""

import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from statsmodels.tools.sm_exceptions import ConvergenceWarning

import hetglmm
from hetglmm.datasets import simulate_studies


def model(table, bar=True, **options):
    formula = "y ~ cols(names)" + " + (cols(names) | study)" * bar
    return hetglmm.penalized_glmm(formula, table, eval_env={"names": table.columns[2:]}, **options)


def standardised(table):
    x = table.iloc[:, 2:].to_numpy()
    return (x - x.mean(axis=0)) / x.std(axis=0), x.std(axis=0)


def dense_fit(table, kernels):
    """Variances by REML on the full covariance matrix, with the prior, and their precision."""
    y = table.y.to_numpy()

    def precision(variances):
        covariance = np.tensordot(variances, kernels, 1)
        inverse = np.linalg.inv(covariance)
        total = inverse.sum(axis=0)
        log_det = np.linalg.slogdet(covariance)[1] + np.log(total.sum())
        return inverse - np.outer(total, total) / total.sum(), log_det

    def deviance(variances):
        P, log_det = precision(variances)
        gradient = np.array([np.sum(P * k) - y @ P @ k @ P @ y for k in kernels])
        total = variances[0] + variances[-1]
        gradient[[0, -1]] += 1 / total - np.array([1 / variances[0], 0])
        return log_det + y @ P @ y - np.log(variances[0] / total), gradient

    bounds, options = [(1e-9, None)] * len(kernels), {"ftol": 1e-15, "gtol": 1e-8}
    start = np.append(np.full(len(kernels) - 1, 0.05), 1.0)
    best = minimize(deviance, start, jac=True, bounds=bounds, options=options).x
    return best, precision(best)[0]


@pytest.mark.parametrize(
    ("n", "p", "cov"), [(150, 6, "shared"), (150, 3, "diagonal"), (90, 120, "shared")]
)
def test_a_gaussian_fit_maximises_the_exact_marginal_likelihood(n, p, cov):
    table = simulate_studies(n, p, 6, effects=[1.0] * 3, sd=0.7, family="gaussian", rng=3)
    table["y"] += 2.0 * np.random.default_rng(0).standard_normal(n)
    x, scales = standardised(table)
    same = np.equal.outer(table.study.to_numpy(), table.study.to_numpy()) * 1.0
    slopes = [same * np.outer(column, column) for column in x.T]
    slopes = [sum(slopes)] if cov == "shared" else slopes
    variances, P = dense_fit(table, np.array([x @ x.T, same, *slopes, np.eye(n)]))
    fit = model(table, penalty="ridge", cov=cov, family="gaussian").fit()

    assert fit.converged
    assert fit.scale == pytest.approx(variances[-1], rel=1e-3, abs=1e-4)
    prior = variances[0]
    assert fit.scale / (n * fit.lam[0]) == pytest.approx(prior, rel=1e-3)
    sds = fit.params.to_numpy()[p + 1 : -1] * [1.0, *scales]
    np.testing.assert_allclose(sds[0] ** 2, variances[1], atol=1e-3)
    np.testing.assert_allclose(sds[1:] ** 2, np.broadcast_to(variances[2:-1], p), atol=1e-3)
    np.testing.assert_allclose(fit.fe_params[1:] * scales, prior * x.T @ P @ table.y, atol=1e-3)
    explained = prior * np.diag(x.T @ P @ x)
    np.testing.assert_allclose(fit.bse_fe[1:] * scales, np.sqrt(prior * (1 - explained)), rtol=2e-3)
    np.testing.assert_allclose(fit.fittedvalues, table.y - variances[-1] * P @ table.y, atol=5e-3)
    size = explained.sum() + 2 + np.count_nonzero(variances[1:-1] > 1e-8)
    assert fit.bic == pytest.approx(-2 * fit.llf + np.log(n) * size, abs=0.05)


@pytest.mark.parametrize(("n", "p"), [(300, 8), (80, 100)])
def test_without_a_bar_it_is_ridge_logistic_regression(n, p):
    table = simulate_studies(n, p, 1, effects=[0.8] * 8, sd=0.0, rng=4)
    fit = model(table, bar=False, penalty="ridge").fit()
    x, scales = standardised(table)
    peer = LogisticRegression(C=1 / (n * fit.lam[0]), tol=1e-10).fit(x, table.y)
    assert fit.converged
    assert fit.lam[0] < 10
    np.testing.assert_allclose(fit.fe_params[1:] * scales, peer.coef_[0], atol=1e-5)


@pytest.mark.parametrize("family", ["binomial", "poisson", "gaussian"])
def test_the_tuned_lambda_gives_the_same_fit_in_any_units_and_order(family):
    table = simulate_studies(300, 5, 5, effects=[0.5] * 4, sd=0.3, family=family, rng=5)
    options = {"penalty": "ridge", "cov": "shared", "family": family}
    fit = model(table, **options).fit()
    other = table.assign(x1=1000 * table.x1 + 50).iloc[::-1]
    again = model(other, **options).fit(lam=fit.lam)
    np.testing.assert_allclose(again.predict(other)[::-1], fit.predict(table), rtol=1e-4, atol=1e-4)
    assert "tuned by marginal likelihood" in str(fit.summary())
    assert np.isfinite(fit.path.icq).all()
    stiff = model(table, **options).fit(lam=(fit.lam[0], 5.0))
    assert stiff.params["sd(x1 | study)"] < fit.params["sd(x1 | study)"]


@pytest.mark.parametrize("p", [1, 6])
@pytest.mark.parametrize("family", ["binomial", "gaussian"])
def test_studies_that_disagree_leave_the_effects_uncertain(family, p):
    for seed in range(5):
        table = simulate_studies(400, p, 3, effects=[0.0] * p, sd=1.0, family=family, rng=seed)
        fit = model(table, penalty="ridge", cov="shared", family=family).fit()
        # The error of the mean of three studies' slopes, were those known exactly.
        unshrunk = fit.params["sd(x1 | study)"] / np.sqrt(3)
        assert fit.converged
        assert fit.bse["x1"] > 0.25 * unshrunk > 0


def test_unpenalized_terms_are_not_shrunk():
    table = simulate_studies(300, 4, 1, sd=0.0, rng=6)
    fit = model(table, bar=False, penalty="ridge", unpenalized=["x2"]).fit(lam=1e6)
    plain = LogisticRegression(C=np.inf, tol=1e-10).fit(table[["x2"]], table.y)
    assert fit.fe_params["x2"] == pytest.approx(plain.coef_[0, 0], abs=1e-4)


@pytest.mark.parametrize("penalty", ["mcp", "scad", "lasso"])
def test_the_slopes_that_are_kept_share_one_sd(penalty):
    table = simulate_studies(1500, 5, 15, rng=7)
    fit = model(table, penalty=penalty, cov="shared").fit()
    sds = fit.params[["sd(x1 | study)", "sd(x2 | study)"]].to_numpy() * standardised(table)[1][:2]
    assert fit.converged
    assert fit.selected_random == ["x1", "x2"]
    assert sds[0] == pytest.approx(sds[1], rel=1e-12)


def test_with_no_penalty_a_shared_sd_maximises_the_likelihood():
    table = simulate_studies(120, 2, 6, family="gaussian", rng=8)
    x, scales = standardised(table)
    same = np.equal.outer(table.study.to_numpy(), table.study.to_numpy())

    def deviance(theta):
        covariance = same * (theta[3] ** 2 + theta[4] ** 2 * x @ x.T) + theta[5] ** 2 * np.eye(120)
        r = table.y - theta[0] - x @ theta[1:3]
        return np.linalg.slogdet(2 * np.pi * covariance)[1] + r @ np.linalg.solve(covariance, r)

    best = minimize(deviance, np.ones(6))
    fit = model(table, cov="shared", family="gaussian").fit(lam=(0.0, 0.0))
    assert fit.llf == pytest.approx(-0.5 * best.fun, abs=1e-5)
    assert fit.params["sd(x2 | study)"] * scales[1] == pytest.approx(abs(best.x[4]), abs=1e-3)


def test_slopes_that_share_an_sd_share_its_error():
    table = simulate_studies(600, 2, 10, family="gaussian", rng=1)
    fit = model(table, cov="shared", family="gaussian").fit(lam=(0.0, 0.0))
    apart = model(table, family="gaussian").fit(lam=(0.0, 0.0))
    sds = ["sd(x1 | study)", "sd(x2 | study)"]
    # Twenty slopes inform the shared SD, and ten each separate one.
    np.testing.assert_allclose((fit.bse / fit.params)[sds], 1 / np.sqrt(2 * 20), rtol=0.1)
    np.testing.assert_allclose((apart.bse / apart.params)[sds], 1 / np.sqrt(2 * 10), rtol=0.1)


def test_the_errors_of_an_elastic_net_allow_for_its_ridge():
    table = simulate_studies(200, 2, 1, sd=0.0, family="gaussian", rng=1).eval("y = 5 * y")
    fit = model(table, bar=False, l1_ratio=0.01, family="gaussian").fit(lam=2.0)
    x, scales = standardised(table)
    ridge = 200 * 0.99 * 2.0 / table.y.std(ddof=0)
    information = -fit.model.hessian(fit.params)[1:3, 1:3]
    bare = np.sqrt(np.diag(np.linalg.inv(information)))
    assert fit.cov_type.startswith("posterior")
    assert (fit.bse_fe[1:] < bare).all()
    exact = np.sqrt(fit.scale * np.diag(np.linalg.inv(x.T @ x + ridge * np.eye(2)))) / scales
    np.testing.assert_allclose(fit.bse_fe[1:], exact, rtol=0.1)


def test_variances_that_run_away_end_the_fit_as_not_converged(monkeypatch):
    monkeypatch.setattr("hetglmm.selection.ridge._default_lam_random", lambda *_: 0.0)
    table = simulate_studies(500, 300, 5, effects=[0.5] * 10, sd=0.5, rng=3)
    with pytest.warns(ConvergenceWarning):
        assert not model(table, penalty="ridge").fit().converged


def test_more_slopes_than_a_group_has_rows_do_not_overfit_by_default():
    table = simulate_studies(900, 100, 5, rng=2)
    new = table.drop(table.index[::3])
    fit = model(table[::3], penalty="ridge").fit()
    assert fit.converged
    assert 1.5 < np.trace(fit.cov_re["study"]) < 6  # three effects vary, each with variance 1
    assert log_loss(new.y, fit.predict(new)) < 0.85 * np.log(2)
    assert fit.model.fit(lam=fit.lam).llf == pytest.approx(fit.llf, abs=1e-3)
