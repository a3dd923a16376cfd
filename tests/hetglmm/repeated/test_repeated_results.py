"""What follows a fit with correlated residuals, or with Kenward and Roger's tests."""

import dataclasses
import functools
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hetglmm
from _modelkit.mixed.linear.prediction import ErrorSlopes
from _modelkit.results.base import restore
from hetglmm import compare, glmm
from tests.hetglmm.repeated.trials import random_design, residual_covariance, trial

TABLE = trial()
MODELS = [
    ("", "us(visit | arm / id)"),
    ("+ (x | id) + (1 | centre)", "ar1h(visit | id)"),
    ("+ (x | id)", None),
]


@functools.cache
def fitted(bars, residual, df="kenward-roger"):
    return glmm(f"y ~ x + arm * C(visit) {bars}", TABLE, residual=residual, weights="w").fit(df=df)


@pytest.mark.parametrize("model", MODELS)
def test_every_test_and_interval_is_kenward_and_rogers(model):
    fit, plain = fitted(*model), fitted(*model, None)
    assert (fit.bse_fe > plain.bse_fe).all() and "Kenward" not in str(plain.summary())
    assert "Kenward and Roger's df" in str(fit.summary()) and "Kenward" in str(fit.table())
    assert fit.update(". ~ . - x").cov_type == "Kenward-Roger"
    rows = np.pad(fit.model.exog[:6], [(0, 0), (0, len(fit.params) - len(fit.fe_params))])
    test = fit.t_test(rows)
    assert_allclose(fit.record.row_df(rows), test.df_denom)
    limits = fit.get_prediction(TABLE.head(6), "fixed").limits()
    assert_allclose(np.transpose(limits), test.conf_int())
    assert fit.f_test(rows[0]).pvalue == pytest.approx(test.pvalue[0])
    joint = fit.f_test(rows[:3])
    assert fit.f_test(np.array([[1, 5, 0], [0, 1, 1], [0, 0, 9], [1, 6, 1]]) @ rows[:3]).pvalue == (
        pytest.approx(joint.pvalue)
    )
    assert joint.fvalue < fit.wald_test(rows[:3], use_f=False).statistic / 3


@pytest.mark.parametrize("rows", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_a_loaded_fit_answers_alike(model, rows, tmp_path):
    fit, path, new = fitted(*model), tmp_path / "fit", TABLE.drop(columns=["id", "centre"]).head(9)
    fit.save(path, rows=rows)
    for other in hetglmm.load(path), pickle.loads(pickle.dumps(fit)):
        pd.testing.assert_frame_equal(other.wald_test_terms().table, fit.wald_test_terms().table)
        assert_allclose(*(f.get_prediction(new).summary_frame() for f in (fit, other)))
        assert list(map(str, other.summary().tables)) == list(map(str, fit.summary().tables))
        assert_allclose(other.r_squared, fit.r_squared)
        if rows:
            assert_allclose(other.simulate(rng=0), fit.simulate(rng=0))
            assert other.model.loglike(fit.params) == pytest.approx(fit.llf)
    with zipfile.ZipFile(path) as archive:
        assert any(b"p017" in archive.read(name) for name in archive.namelist()) == rows


def test_subjects_do_not_reach_a_file_as_a_term(tmp_path):
    fit = glmm("y ~ x + id", TABLE, residual="ar1(visit | id)").fit()
    with pytest.raises(ValueError, match="name groups of 'id'"):
        fit.save(tmp_path / "fit")


def test_predictions_against_dense_matrices():
    fit = fitted(*MODELS[1], None)
    (Z, G), X = random_design(fit, TABLE), fit.model.exog
    R, C = residual_covariance(fit, TABLE, TABLE.w), np.hstack([X, Z])
    precision = C.T @ np.linalg.solve(R, C)
    precision[X.shape[1] :, X.shape[1] :] += np.linalg.inv(G)
    variance = np.diag(C @ np.linalg.solve(precision, C.T))
    assert_allclose(fit.get_prediction().se ** 2, variance)
    assert_allclose(fit.get_prediction(TABLE.head(4)).se ** 2, variance[:4])
    found = fit.get_prediction(TABLE.head(4), weights=TABLE.w.head(4))
    wide, narrow = (found.summary_frame(a).eval("pi_upper - predicted") for a in (0.02, 0.2))
    # The two limits together tell the degrees of freedom, and so the variance.
    df = np.geomspace(1e4, 2, 2000)
    df = np.interp(wide / narrow, stats.t.isf(0.01, df) / stats.t.isf(0.1, df), df)
    assert_allclose((narrow / stats.t.isf(0.1, df)) ** 2, (variance + R.diagonal())[:4], rtol=1e-4)


def test_slopes_of_the_predictions_errors():
    fit = fitted("+ (x | id) + (x | centre) + (1 | rater)", "ar1h(visit | id)", None)
    new = TABLE.head(4).assign(id=["p001", "new", "p002", "new"], centre=[0, 1, 99, 99])
    record, rows = fit.record, fit.record.read(new, "mean")[1]

    def variance(effects):
        moved = dataclasses.replace(record.estimates, effects=effects)
        moved = dataclasses.replace(record, estimates=moved)
        (Z, G), X = random_design(restore(moved), TABLE), fit.model.exog
        V = residual_covariance(restore(moved), TABLE, TABLE.w) + Z @ G @ Z.T
        own, slopes = moved.posterior().of_rows(rows)
        return own + np.diag(slopes @ np.linalg.solve(X.T @ np.linalg.solve(V, X), slopes.T))

    p, (places, steps, nearby) = len(fit.fe_params), record.neighbourhood()
    wanted = (np.array(list(map(variance, nearby))) - variance(record.effects)) / steps[:, None]
    slopes = ErrorSlopes(record.rows.subjects, fit.params.to_numpy()[p:])
    found = slopes.of_rows(rows.X, rows.Z, rows.codes)[np.array(places) - p]
    assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)


def test_a_prediction_interval_needs_the_visit_only_if_variances_differ():
    new = pd.DataFrame({"x": 0.0, "visit": [0, 3, 9, np.nan]})
    for kind, known in ("us", [True, True, False, False]), ("ar1", [True] * 4):
        fit = glmm("y ~ x", TABLE, residual=f"{kind}(visit | id)").fit()
        table = fit.get_prediction(new).summary_frame()
        assert table.pi_upper.notna().tolist() == known and table.ci_upper.notna().all()
        assert fit.get_prediction(new[["x"]]).summary_frame().pi_upper.notna().all() == known[-1]


@pytest.mark.parametrize("model", MODELS[:2])
def test_simulated_residuals_have_the_fitted_covariance(model):
    fit = fitted(*model)
    draws = fit.simulate(500, rng=0, conditional=True).sub(fit.fittedvalues, axis=0)
    R = residual_covariance(fit, TABLE, TABLE.w)
    sizes = np.sqrt(np.outer(R.diagonal(), R.diagonal()))
    errors = (draws.to_numpy() @ draws.to_numpy().T / 500 - R) / sizes
    assert np.abs(errors).max() < 0.27 and abs(errors[R != 0].mean()) < 0.02


@pytest.mark.parametrize("method", ["parametric", "groups"])
@pytest.mark.parametrize("bars", ["", "+ (0 + x | id)"])
def test_the_bootstrap_keeps_the_correlation(bars, method, tmp_path):
    fit = glmm(f"y ~ x + arm {bars}", TABLE, residual="ar1(visit | id)").fit(df="kenward-roger")
    fit = fit.update(data=TABLE.assign(y=fit.simulate(rng=0)[0]))  # for which the model holds
    again = fit.bootstrap(40, rng=0, method=method, n_jobs=1)
    assert not again.failed_resamples and "Kenward" not in str(again.summary())
    assert_allclose(again.bse, fit.bse, rtol=0.45)
    name = "corr(lag 1)"
    assert abs(again.replicates[name].mean() - fit.params[name]) < fit.bse[name]
    table = again.variance_components()
    assert ((table.ci_lower < table.estimate) & (table.estimate < table.ci_upper)).all()
    again.save(tmp_path / "fit")
    assert_allclose(hetglmm.load(tmp_path / "fit").conf_int(), again.conf_int())


@pytest.mark.parametrize(
    ("smaller", "larger", "note"),
    [
        (("", None), ("", "ar1(visit | id)"), ""),
        (("", "ar1(visit | id)"), ("", "toep(visit | id)"), ""),
        (("", "cs(visit | id)"), ("", "csh(visit | id)"), ""),
        (("", "toeph(visit | id)"), ("", "us(visit | id)"), ""),
        (("", "us(visit | id)"), ("", "us(visit | arm / id)"), ""),
        (("+ (visit | id)", None), ("", "us(visit | id)"), ""),
        (("+ (1 | id)", None), ("", "toep(visit | id)"), ""),
        (("+ (1 | id)", None), ("+ (1 | id)", "ar1(visit | id)"), ""),
        (("", "us(visit | id)"), ("+ (1 | centre)", "us(visit | id)"), "boundary"),
        (("", "ar1(visit | id)"), ("", "csh(visit | id)"), "no test: not nested"),
        (("", "toep(visit | id)"), ("", "ar1h(visit | id)"), "no test: not nested"),
        (("+ (x | id)", None), ("", "us(visit | id)"), "no test: not nested"),
        (("+ (visit | id)", None), ("", "toeph(visit | id)"), "no test: not nested"),
        (("", "ar1(visit | id)"), ("+ (x | id)", None), "no test: not nested"),
        (("", "ar1(shuffled | id)"), ("", "toep(visit | id)"), "no test: not nested"),
    ],
)
def test_nested_structures_get_a_test(smaller, larger, note):
    table = TABLE.assign(shuffled=np.array([0, 2, 1, 3])[TABLE.visit])
    fits = [
        glmm(f"y ~ x {bars}", rows, residual=residual).fit()
        for (bars, residual), rows in ((smaller, table), (larger, table.sort_index()))
    ]
    row = compare(*fits).iloc[1]
    assert row.method == "REML" and row.note.split(": mix")[0] == note
    assert row.name.endswith(larger[1] or ")")
    if not note:
        statistic, df = 2 * (fits[1].llf - fits[0].llf), fits[1].n_params - fits[0].n_params
        assert row.pvalue == pytest.approx(stats.chi2.sf(statistic, df))


def test_update_changes_the_structure():
    fit = fitted(*MODELS[0])
    assert fit.update(residual="cs(visit | id)").llf == fitted("", "cs(visit | id)").llf
    assert fit.update(residual=None).llf == fitted("", None).llf


def test_shares_count_the_average_residual_variance():
    fit = fitted("+ (1 | centre)", "us(visit | id)")
    within = residual_covariance(fit, TABLE, TABLE.w).diagonal().mean()
    between = fit.cov_re["centre"].iloc[0, 0]
    assert fit.icc["centre"] == pytest.approx(between / (between + within))


@pytest.mark.parametrize("model", MODELS[:2])
def test_diagnostics_show_normalised_residuals(model):
    fit = fitted(*model)
    panel = fit.plot_diagnostics().axes[0]
    ratios = panel.lines[0].get_ydata() / fit.resid_normalized
    assert panel.get_ylabel() == "Normalised residual" and (ratios > 1).all()
    fit.plot_effects()


def test_what_would_ignore_the_correlation_is_refused():
    fit = fitted(*MODELS[1])
    for call, message in [
        (lambda: fit.heterogeneity("x", factor="centre"), "as independent"),
        (lambda: fit.plot_forest("x", factor="centre"), "as independent"),
        (lambda: fit.plot_effects_by_group(own=True), "as independent"),
        (lambda: fit.bootstrap(5, method="within"), "break up"),
        (fit.profile_conf_int, "no profile limits"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
