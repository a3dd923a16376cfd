"""Leaving studies out: the scores, the comparators, and tuning by it."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy.special import expit
from sklearn import metrics
from statsmodels.tools.sm_exceptions import ConvergenceWarning

import hetglmm
from hetglmm import leave_one_study_out, penalized_glmm
from hetglmm.datasets import simulate_expression, simulate_studies
from hetglmm.design.matrices import Matrices
from hetglmm.selection.meta_lasso import fit_meta_lasso

FORMULA = "y ~ x1 + x2 + x3 + (x1 + x2 + x3 | study)"
PAIRS = "basal ~ tsp(genes, top=10) + (tsp | study)"


@pytest.fixture(scope="module")
def studies():
    return simulate_studies(300, 3, 3, sd=0.5, rng=1).sample(frac=1.0, random_state=0)


@pytest.fixture(scope="module")
def validation(studies):
    return leave_one_study_out(FORMULA, studies)


def test_predictions_are_those_of_fits_without_the_study(studies, validation):
    rest, held = studies[studies.study != 2], studies[studies.study == 2]

    def lasso(rows):
        return penalized_glmm("y ~ x1 + x2 + x3", rows, penalty="lasso").fit("bic").predict(held)

    expected = {
        "glmm": penalized_glmm(FORMULA, rest).fit().predict(held),
        "glmm_ridge": penalized_glmm(FORMULA, rest, penalty="ridge", cov="shared")
        .fit()
        .predict(held),
        "pooled": lasso(rest),
        "null": rest.y.mean(),
        "per_study": sum(lasso(rows) for _, rows in rest.groupby("study")) / 2,
    }
    for method, values in expected.items():
        np.testing.assert_allclose(validation.predictions.loc[held.index, method], values, 1e-6)


@pytest.mark.parametrize("options", [{}, {"penalty": "lasso", "l1_ratio": 0.5, "criterion": "bic"}])
def test_glmm_screens_and_fits_as_a_user_would(options):
    table = simulate_expression(300, 14, 3, 2, effect=3.0, rng=0)
    scope, formula = {"genes": table.attrs["genes"]}, PAIRS.replace("10", "4")
    result = leave_one_study_out(formula, table, "glmm", eval_env=scope, **options)
    settings = {name: value for name, value in options.items() if name != "criterion"}
    tuning = {name: value for name, value in options.items() if name == "criterion"}
    for study, held in table.groupby("study"):
        fit = penalized_glmm(formula, table.drop(held.index), eval_env=scope, **settings)
        fit = fit.fit(**tuning)
        np.testing.assert_allclose(result.predictions.glmm[held.index], fit.predict(held), 1e-9)
        assert repr(result.signatures[study]) == repr(fit.signature())
    assert result.recurrence("gene").folds.max() == 3


def test_the_lassos_share_one_screening_and_others_need_none(monkeypatch):
    table, calls, screened = simulate_expression(150, 10, 3, 2, rng=0), [], Matrices.screened

    def counted(self, *arguments, **options):
        calls.append(self.screens)
        return screened(self, *arguments, **options)

    monkeypatch.setattr(Matrices, "screened", counted)
    scope = {"genes": table.attrs["genes"]}
    leave_one_study_out(PAIRS, table, "null", eval_env=scope)
    assert not any(calls)
    leave_one_study_out(PAIRS, table, ["pooled", "per_study", "meta_lasso"], eval_env=scope)
    assert sum(calls) == 3


def test_one_warning_names_the_folds_that_failed(studies):
    separated = studies.assign(y=studies.x1 > 0)
    with pytest.warns(ConvergenceWarning, match="pooled without 1") as caught:
        leave_one_study_out(FORMULA, separated, "pooled", unpenalized="x1", n_jobs=2)
    assert len(caught) == 1


def test_two_studies_train_on_one_without_random_effects(studies):
    two = studies[studies.study < 3]
    fit = penalized_glmm("y ~ x1 + x2 + x3", two[two.study == 1]).fit()
    predicted = leave_one_study_out(FORMULA, two, "glmm").predictions.glmm[two.study == 2]
    np.testing.assert_allclose(predicted, fit.predict(two[two.study == 2]), 1e-9)


@pytest.mark.parametrize("family", ["poisson", "gaussian"])
def test_counts_and_measurements_with_an_offset(studies, family):
    rng = np.random.default_rng(0)
    table = studies.assign(t=rng.uniform(1, 4, len(studies)))
    table["y"] = rng.poisson(table.t * np.exp(0.5 * table.x1))
    formula = "y ~ x1 + x2 + offset(log(t)) + (1 | study)"
    result = leave_one_study_out(formula, table, family=family)
    rest, held = table[table.study != 2], table[table.study == 2]
    expected = penalized_glmm(formula, rest, family=family).fit().predict(held)
    null, loss = held.t * rest.y.sum() / rest.t.sum(), metrics.mean_poisson_deviance
    if family == "gaussian":
        null, loss = np.log(held.t) + (rest.y - np.log(rest.t)).mean(), metrics.mean_squared_error
    np.testing.assert_allclose(result.predictions.loc[held.index, "glmm"], expected, 1e-9)
    np.testing.assert_allclose(result.predictions.loc[held.index, "null"], null)
    peers = [loss, metrics.mean_absolute_error, lambda y, mean: y.corr(mean)]
    np.testing.assert_allclose(result.scores.loc["glmm", 2], [f(held.y, expected) for f in peers])
    assert "meta_lasso" not in result.methods
    assert "Brier" not in result.summary().as_text()
    with pytest.raises(ValueError, match="needs a binary response"):
        result.plot_roc()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"penality": "mcp"}, TypeError, "no argument 'penality'"),
        ({"penalty": "mpc"}, ValueError, "penalty must be"),
        ({"method": "pooled"}, ValueError, "methods='pooled'"),
        ({"methods": "pooled", "cov": "shared"}, ValueError, "Only the method 'glmm'"),
        ({"methods": {"mine": 3}}, TypeError, "not int"),
        ({"family": "binomial", "link": "probit"}, ValueError, "probit link"),
    ],
)
def test_bad_options_are_refused(studies, options, error, message):
    with pytest.raises(error, match=message):
        leave_one_study_out(FORMULA, studies, **options)


def test_scores_match_scikit_learn(validation):
    assert len(validation.scores) == 18
    for (method, study), scores in validation.scores.iterrows():
        rows = validation.predictions[validation.predictions.study == study]
        peers = [metrics.brier_score_loss, metrics.log_loss, metrics.roc_auc_score]
        peers.append(metrics.median_absolute_error)
        np.testing.assert_allclose(scores, [peer(rows.observed, rows[method]) for peer in peers])


def test_plot_has_a_box_for_each_study_and_method(validation):
    figure = validation.plot()
    assert len(figure.axes[0].patches) == 18
    pyplot.close(figure)


def test_weights_equal_repeated_rows_in_any_process(studies):
    counts = 1 + np.arange(len(studies)) % 2
    repeated = studies.iloc[np.repeat(np.arange(len(studies)), counts)]
    methods = ["pooled", "meta_lasso"]
    weighted = leave_one_study_out(FORMULA, studies, methods, freq_weights=counts, n_jobs=2)
    expected = leave_one_study_out(FORMULA, repeated, methods)
    pd.testing.assert_frame_equal(weighted.scores, expected.scores, atol=1e-4)
    for name in ("intervals", "differences", "classification", "calibration"):
        tables = [getattr(result, name)(by_study=True) for result in (weighted, expected)]
        pd.testing.assert_frame_equal(*tables, atol=1e-3)


def test_degenerate_studies_fit_and_their_auc_is_undefined(studies):
    odd = pd.concat([studies[:1].assign(study=8), studies[:12].assign(study=9, y=1)])
    table = pd.concat([studies, odd], ignore_index=True)
    table.loc[table.study == 1, "x3"] = 1.0
    result = leave_one_study_out(FORMULA, table)
    assert set(result.scores.index[result.scores.auc.isna()].unique("study")) == {8, 9}
    assert result.scores.drop(columns="auc").notna().all(axis=None)
    assert "over 3 of 5 studies" in " ".join(result.summary(cutoff=0.5).notes)
    assert result.intervals().n_studies["glmm", "auc"] == 3
    for plot in (result.plot_roc, result.plot_calibration, result.plot_scores):
        plot().canvas.draw()


def test_screening_does_not_leak_into_the_held_out_study():
    table = simulate_expression(300, 60, 3, rng=0)
    table["basal"] = table.groupby("study").basal.transform(np.random.default_rng(0).permutation)
    scope = {"genes": table.attrs["genes"]}
    honest = leave_one_study_out(PAIRS, table, eval_env=scope).scores.auc
    assert (honest.groupby("method").mean() - 0.5).abs().max() < 0.1

    # Pairs screened on all studies look predictive, so the check above can fail.
    scope["pairs"] = hetglmm.screen_pairs(table[list(scope["genes"])], table.basal, table.study, 10)
    leaky = PAIRS.replace("top=10", "pairs=pairs")
    flattered = leave_one_study_out(leaky, table, "glmm_ridge", eval_env=scope).scores.auc
    assert flattered["glmm_ridge"].mean() > 0.6
    tuned = penalized_glmm(PAIRS, table, eval_env=scope).fit("cv")
    assert tuned.path.cv[tuned.path.n_fixed.idxmax()] > tuned.path.cv[0]


def test_cv_is_the_deviance_of_groups_left_out(studies):
    result = penalized_glmm(FORMULA, studies).fit("cv")
    assert {"x1", "x2"} <= set(result.selected)
    assert result.select("ebic").select("cv").lam == result.lam
    deviance = 0.0
    for study, held in studies.groupby("study"):
        fit = penalized_glmm(FORMULA, studies[studies.study != study]).fit(lam=result.lam)
        deviance += 2 * metrics.log_loss(held.y, fit.predict(held), normalize=False)
    assert result.path.cv.min() == pytest.approx(deviance, rel=0.02)


def test_meta_lasso_satisfies_its_optimality_conditions(studies):
    model = penalized_glmm(FORMULA, studies)
    problem, lam = model.spec.options.problem(model.matrices), 6.0
    beta, converged = fit_meta_lasso(problem, lam)
    data, sizes = problem.data, np.abs(beta).sum(axis=0)
    assert converged
    kept = sizes > 0
    assert kept[1]
    assert not kept[3]
    slopes = np.array([0.0, *lam / np.sqrt(sizes[kept][1:])])
    for row, first, last in zip(beta[:, kept], data.starts, data.starts[1:], strict=False):
        X = data.Xt[kept, first:last]
        score = X @ (data.y[first:last] - expit(row @ X))
        expected = np.where(row != 0, slopes * np.sign(row), score.clip(-slopes, slopes))
        np.testing.assert_allclose(score, expected, atol=0.01)


@pytest.mark.parametrize(
    ("formula", "methods", "message"),
    [
        ("y ~ x1", "glmm", "name the studies"),
        ("x2 ~ x1 + (1 | study)", "meta_lasso", "needs a binary response"),
        (FORMULA, [], "meta_lasso"),
        (FORMULA, [lambda training, new: 0], "has no name"),
        (FORMULA, {"null": "glmm"}, "cannot be named 'null'"),
        (FORMULA, {"observed": "glmm"}, "cannot be named 'observed'"),
        (FORMULA, ["glmm", {"glmm": "pooled"}], "Two methods"),
        (FORMULA, ["forest"], "meta_lasso"),
    ],
)
def test_bad_input_is_explained(studies, formula, methods, message):
    with pytest.raises(ValueError, match=message):
        leave_one_study_out(formula, studies, methods)
