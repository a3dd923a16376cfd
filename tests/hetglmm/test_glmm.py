"""GLMM through its formula, against statsmodels' GLM."""

import pickle

import numpy as np
import pandas as pd
import polars
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from patsy import PatsyError
from scipy import integrate, special, stats
from statsmodels.base.model import LikelihoodModel, LikelihoodModelResults
from statsmodels.tools.numdiff import approx_fprime
from statsmodels.tools.sm_exceptions import (
    CollinearityWarning,
    ConvergenceWarning,
    PerfectSeparationWarning,
)

import hetglmm
from hetglmm.datasets import simulate_studies

FORMULA = "y ~ x1 + arm + (x1 | study)"


@pytest.fixture(scope="module")
def data():
    table = simulate_studies(600, 3, 12, rng=1)
    return table.assign(arm=np.resize(["a", "b", "c"], 600))


@pytest.fixture(scope="module")
def fit(data):
    return hetglmm.glmm(FORMULA, data).fit()


def test_the_model_is_a_real_likelihood_model(fit):
    model, elsewhere = fit.model, fit.params.to_numpy() + 0.1
    assert isinstance(model, LikelihoodModel)
    assert isinstance(fit, LikelihoodModelResults)
    assert_allclose(model.loglike(fit.params), fit.llf)
    assert_allclose(
        model.score(elsewhere), approx_fprime(elsewhere, model.loglike, centered=True), 1e-4
    )
    assert_allclose(fit.cov_params(), np.linalg.inv(model.information(fit.params)), 1e-4, 1e-8)


def test_without_a_bar_it_is_statsmodels_glm_with_the_same_tests(data):
    ours = hetglmm.glmm("y ~ x1 * arm", data, family=sm.families.Binomial()).fit()
    theirs = smf.glm("y ~ x1 * arm", data, family=sm.families.Binomial()).fit(tol=1e-12)
    for name in ("params", "bse", "pvalues", "llf", "aic", "df_model", "fittedvalues"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-4)
    assert_allclose(ours.conf_int(0.1), theirs.conf_int(0.1), rtol=1e-4)
    hypothesis = "arm[T.b] = arm[T.c], x1 = 1"
    assert_allclose(ours.t_test(hypothesis).pvalue, theirs.t_test(hypothesis).pvalue, rtol=1e-4)
    assert_allclose(
        ours.wald_test_terms().table.astype(float),
        theirs.wald_test_terms(scalar=True).table.astype(float),
        rtol=1e-4,
    )


def test_arrays_give_the_formulas_fit(fit, data):
    X = fit.model.exog
    res = hetglmm.GLMM(data.y.to_numpy(), X, data.study.to_numpy(), X[:, [0, 3]]).fit()
    assert_allclose(res.params, fit.params)
    assert_allclose(res.predict(X[:5], groups=data.study.to_numpy()[:5]), fit.fittedvalues[:5])


@pytest.mark.parametrize(
    ("recode", "success"),
    [
        (lambda y: y == 1, "y = True"),
        (lambda y: y.map({0: "no", 1: "yes"}), "y = yes"),
        (lambda y: y + 1, "y = 2"),
        (lambda y: pd.Categorical.from_codes(y, ["well", "ill", "unused"]), "y = ill"),
    ],
)
def test_any_two_valued_response_is_the_zero_one_fit(recode, success, fit, data):
    res = hetglmm.glmm(FORMULA, data.assign(y=recode(data.y))).fit()
    assert_allclose(res.params, fit.params)
    assert success in res.summary().as_text()


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
        lambda d: d.assign(study=d.study.astype(float)).sample(frac=1, random_state=0),
        lambda d: d.assign(study=d.study.astype(str)).set_axis(["same"] * len(d)),
        lambda d: d.assign(study=pd.Categorical(d.study, categories=range(20, -1, -1))),
        polars.from_pandas,
    ],
)
def test_types_labels_and_row_order_do_not_matter(convert, fit, data):
    table = convert(data)
    res = hetglmm.glmm(FORMULA, table).fit()
    assert_allclose(res.params, fit.params, atol=1e-6)
    assert_allclose(res.predict(data), fit.fittedvalues, atol=1e-6)
    if isinstance(table, pd.DataFrame):
        assert res.predict(table).index.equals(table.index)
        assert res.fittedvalues.index.equals(table.index)


def test_incomplete_rows_are_dropped_and_counted(data):
    gappy = data.assign(unused=np.nan)
    for row, column in enumerate(["y", "x1", "study", "arm"]):
        gappy[column] = gappy[column].mask(gappy.index == row)
    res = hetglmm.glmm(FORMULA, gappy).fit()
    assert_allclose(res.params, hetglmm.glmm(FORMULA, data[4:]).fit().params)
    assert "4 rows were dropped" in res.summary().as_text()
    assert res.predict(gappy).isna().to_numpy().nonzero()[0].tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="missing from 'y', 'x1'"):
        hetglmm.glmm(FORMULA, gappy, missing="raise")


def test_frequency_weights_are_repeated_rows(data):
    counts = np.arange(len(data)) % 3
    weighted = hetglmm.glmm("x2 ~ center(x1) + (1 | study)", data, freq_weights=counts).fit()
    repeated = hetglmm.glmm(weighted.model.formula, data.loc[data.index.repeat(counts)]).fit()
    for name in ("params", "bse", "bic"):
        assert_allclose(getattr(weighted, name), getattr(repeated, name), atol=1e-6)


def test_one_row_without_a_response_gets_its_row_of_the_prediction(data):
    res = hetglmm.glmm("y ~ bs(x1, df=4) + center(x2) + arm + (1 | study)", data).fit()
    row = data.drop(columns="y").iloc[[17]]
    assert_allclose(pickle.loads(pickle.dumps(res)).predict(row), res.fittedvalues[[17]])


def test_each_row_is_predicted_by_its_own_rule(fit):
    rows = pd.DataFrame({"x1": 0.8, "arm": "a", "study": [3, 99]})
    z = np.array([1, 0.8])
    eta = fit.fe_params[["Intercept", "x1"]] @ z
    own = eta + fit.random_effects["study"].loc[3] @ z
    spread = stats.norm(eta, np.sqrt(z @ fit.cov_re["study"] @ z))
    averaged = integrate.quad(lambda t: special.expit(t) * spread.pdf(t), -30, 30)[0]
    assert_allclose(fit.predict(rows), [special.expit(own), averaged])
    assert_allclose(fit.predict(rows, "linear"), [own, eta])
    assert_allclose(fit.predict(rows, "marginal"), averaged)
    assert_allclose(fit.predict(rows.drop(columns="study")), averaged)
    assert_allclose(fit.predict(rows, "fixed"), special.expit(eta))


def test_the_offset_comes_from_the_new_rows():
    counts = simulate_studies(200, 2, 8, family="poisson", sd=0.3, rng=0).assign(days=2.0)
    res = hetglmm.glmm("y ~ x1 + offset(log(days)) + (1 | study)", counts, family="poisson").fit()
    assert_allclose(res.predict(counts.assign(days=6.0)), 3 * res.fittedvalues)


def test_results_do_not_follow_later_changes_to_the_table(data):
    table = data.copy()
    res = hetglmm.glmm(FORMULA, table).fit()
    pd.testing.assert_frame_equal(table, data)
    before = res.fittedvalues
    table.loc[:, "x1"] = 0.0
    assert_allclose(res.fittedvalues, before)


def test_a_redundant_column_is_named_and_left_out(fit, data):
    with pytest.warns(CollinearityWarning, match="twice"):
        res = hetglmm.glmm(FORMULA + " + twice", data.assign(twice=2 * data.x1)).fit()
    assert_allclose(res.params, fit.params)


def test_separation_is_named_and_never_looks_converged(data):
    separated = data.assign(y=data.y.where(data.arm != "c", 1))
    with pytest.warns(ConvergenceWarning), pytest.warns(PerfectSeparationWarning, match=r"T\.c"):
        res = hetglmm.glmm(FORMULA, separated).fit()
    assert not res.converged
    assert "did NOT converge" in res.summary().as_text()


@pytest.mark.parametrize(
    ("formula", "change", "family", "message"),
    [
        (FORMULA, {"y": 1}, None, "'y' is 1 in every row"),
        (FORMULA, {"study": "only"}, None, "'study' has one level"),
        (FORMULA, {"x1": -np.inf}, None, "'x1' is infinite"),
        (FORMULA, {"y": np.linspace(0, 1, 600)}, "binomial", "cbind"),
        (FORMULA, {"y": np.linspace(0, 9, 600)}, "poisson", "must hold counts"),
        (FORMULA, {}, "normal", "family must be one of"),
        ("arm ~ x1 + (1 | study)", {}, None, r"I\(arm == 'c'\)"),
        ("x2 ~ x1 + (1 | id)", {"id": range(600)}, None, "one row each"),
        ("y ~ x1 + (1 | stduy)", {}, None, "Did you mean 'study'"),
        ("y ~ x1 + (bs(x1, df=20) | study)", {}, None, "21 correlated.*PenalizedGLMM"),
        ("y ~ x1 + (1 | study) + (x1 | study)", {}, None, "More than one bar"),
    ],
)
def test_bad_input_is_named(formula, change, family, message, data):
    with pytest.raises((ValueError, PatsyError), match=message):
        hetglmm.glmm(formula, data.assign(**change), family=family)


@pytest.mark.parametrize("method", ["parametric", "groups"])
def test_bootstrap_errors_agree_with_the_information_when_groups_are_many(method):
    table = simulate_studies(1200, 1, 80, effects=[1.0], sd=0.7, family="gaussian", rng=2)
    res = hetglmm.glmm("y ~ x1 + (x1 || study)", table).fit()
    resampled = res.bootstrap(200, rng=0, method=method)
    # Three Monte Carlo errors of a standard deviation from 200 draws, and the sandwich's own noise.
    assert_allclose(resampled.bse_fe, res.bse_fe, rtol=0.2)
    assert_allclose(resampled.bse, resampled.replicates[res.params.index].std())
    assert res.replicates is None


def test_resamples_that_lose_a_level_are_counted(data):
    rare = data.assign(arm=data.arm.mask(data.index < 2, "rare"))
    res = hetglmm.glmm("x2 ~ arm + (1 | study)", rare).fit().bootstrap(40, rng=0, method="within")
    assert len(res.replicates) + sum(res.failed_resamples.values()) == 40
    assert "lost a level" in res.summary().as_text()
