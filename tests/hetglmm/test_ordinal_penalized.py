"""Selection with an ordinal response, against `glmm`, the binomial fit and its own definition."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.tools.sm_exceptions import PerfectSeparationWarning

import hetglmm
from hetglmm.selection.objective import evaluate

DATA = hetglmm.datasets.simulate_studies(400, 4, 6, family="ordinal", sd=0.8, rng=0)
BINARY = DATA.assign(y=1 * (DATA.y > 2))
FORMULA = "y ~ . + (. | study)"
THRESHOLDS = ["1|2", "2|3", "3|4"]


@pytest.fixture(scope="module")
def fit():
    return hetglmm.penalized_glmm(FORMULA, DATA).fit()


def test_the_default_finds_the_truth(fit):
    assert (fit.selected, fit.selected_random) == (["x1", "x2"], ["x1", "x2"])
    misses = fit.params[THRESHOLDS] - DATA.attrs["thresholds"]
    assert fit.converged and (misses.abs() < 3 * fit.bse[THRESHOLDS]).all()
    assert fit.model.loglike(fit.params) == pytest.approx(fit.llf)
    assert "std err" not in fit.summary().as_text()


@pytest.mark.parametrize("link", ["logit", "probit"])
@pytest.mark.parametrize(("cov", "bar"), [("diagonal", "1"), ("unstructured", "x1")])
def test_without_a_penalty_it_is_glmm(link, cov, bar):
    given = f"y ~ x1 + x2 + offset(x3 / 4) + ({bar} | study)", DATA.assign(x1=DATA.x1 + 3)
    family = {"family": "ordinal", "link": link}
    own = hetglmm.penalized_glmm(*given, **family, cov=cov).fit(lam=(0, 0))
    plain, names = hetglmm.glmm(*given, **family).fit(n_quad=1), ["x1", "x2", *THRESHOLDS]
    assert own.llf == pytest.approx(plain.llf, abs=1e-6)
    assert_allclose(own.params[names], plain.params[names], atol=1e-4)
    assert_allclose(own.bse[names], plain.bse[names], rtol=1e-3)
    assert_allclose(own.predict(), plain.predict(), atol=1e-5)


def test_a_ridge_without_a_penalty_has_the_errors_of_glmm():
    given = "y ~ x1 + x2", DATA.assign(x1=DATA.x1 + 3)
    ridge = hetglmm.penalized_glmm(*given, penalty="ridge").fit(lam=0)
    plain = hetglmm.glmm(*given).fit()
    assert_allclose(ridge.params, plain.params, atol=1e-5)
    assert_allclose(ridge.cov_params(), plain.cov_params(), atol=1e-6)


@pytest.mark.parametrize(
    ("penalty", "cov", "criterion"),
    [
        ("auto", "diagonal", "cv"),
        ("lasso", "diagonal", "icq"),
        ("scad", "shared", "bic"),
        ("mcp", "unstructured", "bich"),
        ("mcp", "factor", "ebic"),
        ("ridge", "diagonal", "ebic"),
        ("ridge", "shared", "ebic"),
    ],
)
def test_two_levels_give_the_binomial_path(penalty, cov, criterion):
    own, binomial = (
        hetglmm.penalized_glmm(FORMULA, BINARY, family=family, penalty=penalty, cov=cov).fit(
            criterion
        )
        for family in ("ordinal", "binomial")
    )
    assert_allclose(own.params, [*binomial.params[1:], -binomial.params.iloc[0]], atol=1e-5)
    assert_allclose(own.bse, np.roll(binomial.bse, -1), rtol=1e-4)
    shared = own.path.columns.drop("n_fixed")
    pd.testing.assert_frame_equal(own.path[shared], binomial.path[shared], rtol=1e-5, atol=1e-5)


def test_the_lasso_meets_its_conditions():
    model = hetglmm.penalized_glmm("y ~ . + (1 | study)", DATA, penalty="lasso")
    found = model.fit(lam=0.04)
    steps = 1e-5 * np.eye(len(found.params))
    rises = [model.loglike(found.params + h) - model.loglike(found.params - h) for h in steps]
    slopes, beta = np.array(rises) / 2e-5 / len(DATA), found.fe_params.to_numpy()
    pulls = slopes[:4] / DATA.filter(like="x").std(ddof=0).to_numpy()
    assert 0 < np.count_nonzero(beta) < 4 and (np.abs(pulls[beta == 0]) < 0.04).all()
    assert_allclose(pulls[beta != 0], 0.04 * np.sign(beta[beta != 0]), atol=1e-6)
    assert_allclose(slopes[4:], 0, atol=1e-6)


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_the_working_model_has_the_exact_information(link):
    found = hetglmm.penalized_glmm("y ~ x1 + x2", DATA, family="ordinal", link=link).fit(lam=0)
    path, point = found.record.search
    at = evaluate(path.problem, point.state)
    weights = at.weights(path.problem)
    thresholds = at.working_thresholds(path.problem, weights)
    columns = thresholds.after(path.problem.data.Xt)
    assert_allclose(thresholds.completed(columns * weights @ columns.T), at.information, atol=1e-8)


@pytest.mark.parametrize("penalty", ["auto", "ridge"])
def test_reversing_the_levels_flips_the_signs(penalty):
    turned = DATA.assign(y=DATA.y.cat.reorder_categories([4, 3, 2, 1]))
    one, other = (hetglmm.penalized_glmm(FORMULA, d, penalty=penalty).fit() for d in (DATA, turned))
    assert_allclose(other.fe_params, -one.fe_params, atol=1e-5)
    assert_allclose(other.params[-3:], -one.params[:-4:-1], atol=1e-5)
    assert_allclose(other.predict().iloc[:, ::-1], one.predict(), atol=1e-5)


def test_units_order_and_weights_change_nothing(fit):
    moved = DATA.assign(x1=2000 + 1e3 * DATA.x1).sample(frac=1, random_state=0)
    found = hetglmm.penalized_glmm(FORMULA, moved).fit().predict(moved).sort_index()
    assert_allclose(found, fit.predict(), atol=1e-5)
    counts = np.arange(len(DATA)) % 3
    weighted = hetglmm.penalized_glmm(FORMULA, DATA, freq_weights=counts).fit()
    repeated = hetglmm.penalized_glmm(FORMULA, DATA.loc[DATA.index.repeat(counts)]).fit()
    assert_allclose(weighted.params, repeated.params, atol=1e-5)


def test_a_diffuse_signal_gets_a_ridge_whose_thresholds_have_no_interval():
    data = hetglmm.datasets.simulate_studies(
        300, 40, 4, effects=[0.25] * 40, sd=0.0, family="ordinal", rng=0
    )
    found = hetglmm.penalized_glmm("y ~ . + (1 | study)", data).fit()
    assert found.penalty == "ridge" and found.converged
    assert found.bootstrap(3, rng=0, n_jobs=1).conf_int().loc[THRESHOLDS].isna().all(axis=None)


@pytest.mark.parametrize("link", ["logit", "probit"])
@pytest.mark.parametrize("column", [DATA.y == 4, (DATA.y == 4) & (DATA.x3 > 0), DATA.y.cat.codes])
def test_separation_is_named(link, column):
    data, given = DATA.assign(mark=1.0 * column), {"family": "ordinal", "link": link}
    with pytest.warns(PerfectSeparationWarning, match="mark"):
        found = hetglmm.penalized_glmm("y ~ mark + x4", data, **given, unpenalized="mark").fit()
    assert np.isfinite(found.params).all()


def test_a_level_of_one_study_does_not_spoil_folds_or_resamples():
    y = DATA.y.astype(int).mask(DATA.index == 0, 5)
    found = hetglmm.penalized_glmm("y ~ . + (1 | study)", DATA.assign(y=y), family="ordinal")
    found = found.fit("cv")
    assert np.isfinite(found.path.cv).all() and {"x1", "x2"} <= set(found.selected)
    resampled = found.select("ebic").bootstrap(12, method="groups", rng=0, n_jobs=1)
    assert "lost a level" in str(resampled.failed_resamples)
    assert resampled.replicates["4|5"].gt(resampled.replicates["3|4"]).all()


def test_the_life_of_a_fit(fit, tmp_path):
    resampled = fit.bootstrap(6, rng=0, n_jobs=1)
    assert resampled.conf_int().loc[["x1", *THRESHOLDS]].notna().all(axis=None)
    resampled.save(tmp_path / "fit.zip", group_effects=True)
    loaded, new = hetglmm.load(tmp_path / "fit.zip"), DATA.head(3).drop(columns="study")
    assert loaded.summary().as_text() == resampled.summary().as_text()
    frames = (own.get_prediction(new).summary_frame() for own in (loaded, resampled))
    pd.testing.assert_frame_equal(*frames)
    assert fit.update(penalty="lasso").penalty == "lasso"
    assert fit.simulate(rng=0)[0].dtype == DATA.y.dtype
    assert fit.plot_path().axes and fit.plot_criterion().axes


def test_monte_carlo_is_refused(fit):
    with pytest.raises(ValueError, match=r"no ordinal response.*laplace"):
        fit.model.fit(method="mcecm")
