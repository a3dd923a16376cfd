"""Every kind of result comes back whole from a file, from `remove_data` and from pickle."""

import copy
import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from statsmodels.base.model import LikelihoodModelResults

from tests.saved.cases import (
    CASES,
    MIXED,
    ROUNDING,
    answers,
    assert_same,
    fitted,
    has_baseline,
    new_patients,
    package,
    with_groups,
    without_groups,
)

NEEDS_ROWS = r"save\(path, rows=True\)"
# What may differ between two equal results, takes arguments, or is tested by itself.
NOT_COMPARED = {"model", "record", "save", "load", "remove_data", "update", "bootstrap", "simulate"}
REFITS = {"roc", "plot_roc", "plot_calibration", "profile_conf_int"}


def reloaded(name, tmp_path, **options):
    fitted(name).save(tmp_path / "model", **options, **with_groups(name))
    return package(name).load(tmp_path / "model")


def offered(results, plots):
    """Each public attribute, and each method that needs no argument, with what it gives."""
    inherited = {
        name
        for name in dir(LikelihoodModelResults)
        if inspect.getattr_static(results, name, None)
        is inspect.getattr_static(LikelihoodModelResults, name, 0)
    }
    for name in sorted(set(dir(results)) - NOT_COMPARED - REFITS - inherited):
        if name.startswith("_") or name.startswith("plot_") != plots:
            continue
        try:
            yield name, ask(results, name)
        except (ValueError, TypeError):
            continue


def ask(results, name):
    value = getattr(results, name)
    return value() if inspect.ismethod(value) else value


def assert_equal(found, expected, rounding=0.0):
    if isinstance(expected, pd.DataFrame | pd.Series):
        pd.testing.assert_frame_equal(
            pd.DataFrame(found),
            pd.DataFrame(expected),
            rtol=1e-7,
            atol=1e-10 + rounding,
            check_index_type=False,
            check_column_type=False,
            check_dtype=False,
        )
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        for key in expected:
            assert_equal(found[key], expected[key])
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, nan_ok=True)
    elif hasattr(expected, "summary_frame"):
        assert_equal(found.summary_frame(), expected.summary_frame(), rounding)
    elif isinstance(expected, np.ndarray | list):
        np.testing.assert_equal(found, expected)
    else:
        assert str(found) == str(expected)


@pytest.mark.parametrize("name", CASES)
def test_without_rows_everything_is_the_same_or_asks_for_them(name, tmp_path):
    loaded = reloaded(name, tmp_path)
    assert (type(loaded), type(loaded.model)) == (type(fitted(name)), type(fitted(name).model))
    for attribute in "formula", "endog_names", "param_names", "k_constant":
        assert getattr(loaded.model, attribute) == getattr(fitted(name).model, attribute)
    assert loaded.model.exog_names == fitted(name).model.exog_names
    assert str(loaded.summary(alpha=0.23)) == str(fitted(name).summary(alpha=0.23))
    assert_same(answers(name, loaded), answers(name, fitted(name)), rounded=has_baseline(name))
    refused = set()
    for attribute, expected in offered(fitted(name), plots=False):
        try:
            found = ask(loaded, attribute)
        except ValueError as error:
            assert "save(path, rows=True)" in str(error), attribute
            refused.add(attribute)
        else:
            # Under aft a step may also come earlier, which adds the size of one.
            rounding = ROUNDING + (1 / 80) * (name == "logit_aft")
            assert_equal(found, expected, rounding * (attribute == "baseline_survival"))
    assert refused <= NEED_ROWS
    for call in (loaded.bootstrap, loaded.simulate, lambda: loaded.model.loglike(loaded.params)):
        with pytest.raises(ValueError, match=NEEDS_ROWS):
            call()


NEED_ROWS = {
    *("predict", "get_prediction", "fittedvalues", "resid", "resid_pearson", "resid_deviance"),
    *("random_effects_cov", "random_effects_se", "check_residuals", "resid_normalized"),
    *("posterior_uncured", "importance", "check_ph", "followup_test", "marginal_means"),
}


@pytest.mark.parametrize("name", CASES)
def test_with_rows_everything_is_the_same(name, tmp_path):
    loaded = reloaded(name, tmp_path, rows=True)
    for attribute, expected in offered(fitted(name), plots=False):
        assert_equal(ask(loaded, attribute), expected)
    assert str(loaded.summary(alpha=0.2)) == str(fitted(name).summary(alpha=0.2))
    if name != "non_mixture":  # whose hazards of other causes are known only at exit
        assert_equal(loaded.simulate(rng=0), fitted(name).simulate(rng=0))


@pytest.mark.parametrize(
    "name", ["glmm", "penalized_pairs", "penalized_correlated", "probit_strata", "tree", "learner"]
)
def test_kept_rows_can_be_resampled(name, tmp_path):
    loaded, original = reloaded(name, tmp_path, rows=True), fitted(name)
    again, expected = loaded.bootstrap(3, rng=0), original.bootstrap(3, rng=0)
    assert_equal(again.replicates, expected.replicates)
    assert str(again.summary()) == str(expected.summary())
    if name != "learner":
        likelihood = original.model.loglike(original.params)
        assert loaded.model.loglike(loaded.params) == pytest.approx(likelihood)


@pytest.mark.parametrize("name", ["penalized_pairs", "tree"])
def test_plots_are_drawn_or_ask_for_the_rows(name, tmp_path):
    rowless, whole = reloaded(name, tmp_path), reloaded(name, tmp_path, rows=True)
    drawn = set()
    for plot, _ in offered(fitted(name), plots=True):
        assert ask(whole, plot).axes
        try:
            drawn |= {plot} if ask(rowless, plot).axes else set()
        except ValueError as error:
            assert "save(path, rows=True)" in str(error), plot
        pyplot.close("all")
    assert drawn >= ({"plot_effects", "plot_criterion"} if name in MIXED else {"plot_tree"})


@pytest.mark.parametrize("name", CASES)
def test_removing_the_data_then_pickling_and_saving_changes_no_answer(name, tmp_path):
    copied = pickle.loads(pickle.dumps(fitted(name)))
    assert_same(answers(name, copied), answers(name, fitted(name)))
    expected = without_groups(name, fitted(name))
    results = copy.copy(fitted(name))
    results.remove_data()
    pickled = pickle.dumps(results)
    assert b"patient-1-" not in pickled
    assert_same(without_groups(name, pickle.loads(pickled)), expected, rounded=has_baseline(name))
    expected = without_groups(name, results)
    results.save(tmp_path / "model")
    assert_same(without_groups(name, type(results).load(tmp_path / "model")), expected)
    with pytest.raises(ValueError, match=NEEDS_ROWS):
        results.save(tmp_path / "model", rows=True)
    assert fitted(name).predict().notna().all(axis=None)


@pytest.mark.parametrize(
    ("name", "question"),
    [
        ("glmm", {"which": "marginal"}),
        ("glmm_crossed_reml", {"which": "marginal"}),
        ("penalized_bootstrap", {"which": "fixed"}),
        ("cloglog_weibull", {"which": "survival", "given": 0.5}),
        ("tree_bootstrap", {"which": "survival"}),
    ],
)
def test_intervals_that_need_no_rows(name, question, tmp_path):
    new = new_patients()
    expected = fitted(name).get_prediction(new, **question)
    assert expected.se.notna().to_numpy().any()
    found = reloaded(name, tmp_path).get_prediction(new, **question)
    assert_equal(found, expected, ROUNDING * (name == "tree_bootstrap"))


def test_the_bands_of_a_cox_curve_need_the_rows(tmp_path):
    with pytest.raises(ValueError, match=NEEDS_ROWS):
        reloaded("logit_cox", tmp_path).get_prediction(new_patients(), "survival")


def scribble(value):
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            scribble(part)
        value.clear()
    elif isinstance(value, pd.DataFrame | pd.Series) and len(value):
        value.index = range(-len(value), 0)
    elif isinstance(value, np.ndarray) and value.flags.writeable:
        value[...] = 0


@pytest.mark.parametrize(
    "name", ["glmm_bootstrap", "penalized_bootstrap", "tree_bootstrap", "logit_lasso"]
)
def test_editing_what_a_result_hands_out_leaves_its_record_alone(name):
    results = pickle.loads(pickle.dumps(fitted(name)))
    expected = copy.deepcopy(dict(offered(results, plots=False)))
    for _, value in list(offered(results, plots=False)):
        scribble(value)
    found = dict(offered(type(results)(results.model, results.record), plots=False))
    assert list(found) == list(expected)
    for key in expected:
        assert_equal(found[key], expected[key])
