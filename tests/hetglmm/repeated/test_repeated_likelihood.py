"""The likelihood and its derivatives, against dense matrices, differences and exact reductions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.tools.numdiff import approx_fprime
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from _modelkit.mixed.linear import projection
from hetglmm import GLMM, compare, glmm
from tests.hetglmm.repeated.trials import dense_loglik, random_design, residual_covariance, trial

TABLE = trial()
MODELS = [
    ("", "us(visit | id)"),
    ("", "toeph(visit | arm / id)"),
    ("+ (0 + x | id)", "csh(visit | id)"),
    ("+ (x | id)", "ar1(visit | id)"),
    ("+ (x | centre) + (1 | rater)", "us(visit | id)"),
    ("+ (x || id) + (x | centre)", "ar1h(visit | id)"),
]


def weighted(bars, residual, reml=True, table=TABLE, **options):
    formula = f"y ~ x + arm * visit + offset(base) {bars}"
    fit = glmm(formula, table, residual=residual, weights="w").fit(reml=reml, **options)
    assert fit.converged
    return fit


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize(("bars", "residual"), MODELS)
def test_against_dense_matrices_and_differences(bars, residual, reml):
    fit, y = weighted(bars, residual, reml), (TABLE.y - TABLE.base).to_numpy()
    (Z, G), X, model = random_design(fit, TABLE), fit.model.exog, fit.model
    V = residual_covariance(fit, TABLE, TABLE.w) + Z @ G @ Z.T
    assert fit.llf == pytest.approx(dense_loglik(V, X, y, reml), abs=1e-8)
    assert_allclose(fit.cov_params().iloc[:5, :5], np.linalg.inv(X.T @ np.linalg.solve(V, X)))
    modes = [own.to_numpy().ravel() for own in fit.random_effects.values()]
    gain = G @ np.linalg.solve(V, Z).T
    assert_allclose(np.concatenate([[], *modes]), gain @ (y - X @ fit.fe_params), atol=1e-8)
    errors = [own.to_numpy().ravel() for own in fit.random_effects_se.values()]
    assert_allclose(np.concatenate([[], *errors]) ** 2, np.diag(G - gain @ Z @ G), atol=1e-8)

    assert model.loglike(fit.params) == pytest.approx(fit.llf, abs=1e-8)
    assert np.abs(model.score(fit.params) * fit.bse).max() < 1e-4
    away = fit.params.to_numpy() * (1 + 0.05 * np.sin(np.arange(len(fit.params))))
    slope = approx_fprime(away, model.loglike, centered=True)
    assert_allclose(model.score(away), slope, rtol=1e-5, atol=1e-5)
    bend = approx_fprime(away, model.score, centered=True)
    assert_allclose(model.hessian(away), bend, rtol=1e-5, atol=1e-4)


def dense_kenward_roger(V, X, slopes, information=None):
    inverse = np.linalg.inv(V)
    fixed = np.linalg.inv(X.T @ inverse @ X)
    lean = inverse @ X @ fixed
    P = inverse - lean @ X.T @ inverse
    if information is None:
        information = [[0.5 * np.vdot(P @ a, b @ P) for a in slopes] for b in slopes]
    W, moved = np.linalg.inv(information), np.array([own @ lean for own in slopes])
    spread = np.einsum("kl,kia,lib->ab", W, moved, P @ moved)
    rates = np.einsum("ia,kia->ka", lean, moved)
    return fixed + 2 * spread, 2 * fixed.diagonal() ** 2 / ((W @ rates) * rates).sum(axis=0)


def same(column):
    return 1.0 * np.equal.outer(*2 * [TABLE[column].to_numpy()])


def test_kenward_roger_with_weights_and_three_factors():
    bars = "+ (x | id) + (x | centre) + (1 | rater)"
    fit, x = weighted(bars, None, df="kenward-roger"), TABLE.x.to_numpy()
    Z, G = random_design(fit, TABLE)
    kernels = 1.0, np.add.outer(x, x), np.outer(x, x)
    slopes = [same(factor) * kernel for factor in ("id", "centre") for kernel in kernels]
    slopes += [same("rater"), np.diag(1 / TABLE.w)]
    covariance, df = dense_kenward_roger(
        Z @ G @ Z.T + fit.scale * slopes[-1], fit.model.exog, slopes
    )
    assert_allclose(fit.cov_params().iloc[:5, :5], covariance, rtol=1e-7)
    assert_allclose(fit.df.iloc[:5], df, rtol=1e-6)


def test_kenward_roger_with_residuals_and_random_effects():
    fit = weighted("+ (0 + x | id) + (1 | centre)", "ar1(visit | id)", df="kenward-roger")
    x, root = TABLE.x.to_numpy(), TABLE.w.to_numpy() ** -0.5
    lags = np.abs(np.subtract.outer(*2 * [TABLE.visit.to_numpy()]))

    def covariance(own):
        subject = own[0] ** 2 * np.outer(x, x) + own[2] ** 2 * own[3] ** lags * np.outer(root, root)
        return same("id") * subject + own[1] ** 2 * same("centre")

    own = fit.params.to_numpy()[5:]
    slopes = [covariance(own + 1e-20j * step).imag * 1e20 for step in np.eye(4)]
    information = fit.model.information(fit.params)[5:, 5:]
    wanted, df = dense_kenward_roger(covariance(own), fit.model.exog, slopes, information)
    assert_allclose(fit.cov_params().iloc[:5, :5], wanted, rtol=1e-5)
    assert_allclose(fit.df.iloc[:5], df, rtol=1e-5)


@pytest.mark.parametrize(
    ("bars", "residual"), [*MODELS[::2], ("+ (x | id) + (1 | centre) + (1 | rater)", None)]
)
def test_batches_change_nothing(bars, residual, monkeypatch):
    whole = weighted(bars, residual, df="kenward-roger")
    monkeypatch.setattr(projection, "_CELLS_AT_ONCE", 300)
    monkeypatch.setattr(projection, "_LARGEST_TENSOR", 0)
    pieces = weighted(bars, residual, df="kenward-roger")
    assert_allclose(pieces.summary_frame(), whole.summary_frame(), rtol=1e-6)


def test_complete_visits_give_the_t_test_and_hotellings():
    rng = np.random.default_rng(1)
    wide, arm = rng.normal(size=(14, 4)).cumsum(axis=1), np.arange(14) < 6
    table = pd.DataFrame(wide).assign(arm=arm).reset_index().melt(["index", "arm"])
    fits = [
        glmm(f"value ~ 0 + C(variable){more}", table, residual="us(variable | index)")
        for more in ("", " / arm")
    ]
    fit = fits[1].fit(df="kenward-roger")
    assert_allclose(fit.pvalues.iloc[4:8], stats.ttest_ind(wide[arm], wide[~arm]).pvalue, rtol=1e-5)
    pooled = (5 * np.cov(wide[arm].T) + 7 * np.cov(wide[~arm].T)) / 12
    assert_allclose(fit.cov_resid, pooled, rtol=1e-5)
    gap = wide[arm].mean(axis=0) - wide[~arm].mean(axis=0)
    F = gap @ np.linalg.solve(pooled, gap) * (6 * 8 / 14) * 9 / (12 * 4)
    test = fit.wald_test_terms().table.iloc[-1]
    assert_allclose([test.statistic, test.df_denom], [F, 9], rtol=1e-5)
    assert compare(fits[0].fit(), fit).pvalue.iloc[1] == pytest.approx(stats.f.sf(F, 4, 9), 1e-4)


def test_compound_symmetry_is_a_random_intercept():
    one = glmm("y ~ x + arm", TABLE, residual="cs(visit | id)").fit()
    other = glmm("y ~ x + arm + (1 | id)", TABLE).fit()
    assert one.llf == pytest.approx(other.llf, abs=1e-8)
    assert_allclose(one.summary_frame(), other.summary_frame(), rtol=1e-4)
    assert one.params["corr(Residual)"] == pytest.approx(other.icc["id"], rel=1e-5)
    new = TABLE.head(5).assign(id="new")
    limits = (fit.get_prediction(new, "marginal").summary_frame() for fit in (one, other))
    assert_allclose(*limits, rtol=1e-4)


def test_kenward_roger_changes_nothing_without_random_effects():
    model = glmm("y ~ x + C(visit)", TABLE)
    plain, adjusted = model.fit(), model.fit(df="kenward-roger")
    assert_allclose(adjusted.summary_frame(), plain.summary_frame(), rtol=1e-6)
    assert_allclose(adjusted.wald_test_terms().table, plain.wald_test_terms().table, rtol=1e-6)


def test_kenward_roger_counts_frequencies_as_rows():
    counts = 1 + np.arange(len(TABLE)) % 3
    formula, repeated = (
        "y ~ x + arm + (x | id) + (1 | centre)",
        TABLE.loc[TABLE.index.repeat(counts)],
    )
    models = glmm(formula, TABLE, freq_weights=counts), glmm(formula, repeated)
    assert_allclose(*(m.fit(df="kenward-roger").summary_frame() for m in models), rtol=1e-4)


@pytest.mark.parametrize(("bars", "residual"), [MODELS[0], MODELS[5]])
def test_order_units_and_labels_change_nothing(bars, residual):
    fit = weighted(bars, residual, False)
    other = TABLE.sort_values("x").assign(id=lambda t: t.id.str[::-1], w=7 * TABLE.w)
    other = other.assign(y=1e6 * other.y + 1e9, base=1e6 * other.base, visit=2020 - other.visit)
    moved = weighted(bars, residual, False, other.assign(x=1e-5 * other.x))
    assert moved.llf + len(TABLE) * np.log(1e6) == pytest.approx(fit.llf, abs=1e-6)
    assert_allclose((moved.fittedvalues - 1e9)[TABLE.index] / 1e6, fit.fittedvalues, atol=1e-4)
    assert_allclose(moved.cov_resid.iloc[::-1, ::-1] / 7e12, fit.cov_resid, rtol=1e-4)
    assert moved.df["x"] == pytest.approx(fit.df["x"], rel=1e-4)


def test_a_weight_of_zero_removes_the_row():
    gone = (TABLE.id == "p003") | (TABLE.x > 1.2)
    fit = weighted(*MODELS[3], table=TABLE.assign(w=TABLE.w.mask(gone, 0.0)))
    without = weighted(*MODELS[3], table=TABLE[~gone])
    assert_allclose(fit.params, without.params, rtol=1e-5)
    assert_allclose(fit.resid_normalized[~gone], without.resid_normalized, atol=1e-5)
    assert not fit.random_effects["id"].loc["p003"].any()


def test_arrays_give_the_formulas_fit():
    fit = glmm("y ~ x + (1 | centre)", TABLE, residual="toeph(visit | id)").fit()
    X = TABLE.assign(const=1.0)[["const", "x"]]
    repeated = {"residual": "toeph", "subjects": TABLE.id, "visits": TABLE.visit}
    own = GLMM(TABLE.y, X, TABLE.centre, **repeated).fit()
    assert_allclose(own.params, fit.params)
    new = own.get_prediction(X, groups=TABLE.centre, visits=TABLE.visit).summary_frame()
    assert_allclose(new, fit.get_prediction().summary_frame(), rtol=1e-6)


def test_a_variance_of_zero_is_exactly_zero():
    table = TABLE.assign(y=TABLE.y - TABLE.groupby("centre").y.transform("mean"))
    fit = glmm("y ~ 1 + (1 | centre)", table, residual="ar1(visit | id)").fit(df="kenward-roger")
    plain = fit.update(". ~ 1")
    assert fit.converged and fit.is_singular and fit.params["sd(Intercept | centre)"] == 0
    assert_allclose(fit.summary_frame(), plain.summary_frame(), rtol=1e-4)


@pytest.mark.parametrize("fault", ["fixed at baseline", "fewer subjects than visits"])
def test_an_unbounded_likelihood_is_not_converged(fault):
    table = TABLE.assign(y=TABLE.y.mask(TABLE.visit == 0, 0.0))
    if fault == "fewer subjects than visits":
        table = pd.DataFrame({"id": np.arange(24) // 6, "visit": np.arange(24) % 6})
        table["y"] = np.random.default_rng(0).normal(size=24)
    with pytest.warns(ConvergenceWarning) as caught:
        fit = glmm("y ~ C(visit)", table, residual="us(visit | id)").fit(df="kenward-roger")
    assert not fit.converged and "tends to a singular" in str(caught[-1].message)
    assert "NO" in str(fit.summary())
