"""Awkward tables and formulas: each gives the clean fit, or an error that says what to do."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from patsy import PatsyError
from statsmodels.tools.sm_exceptions import CollinearityWarning, PerfectSeparationWarning

from curetree import MixtureCure, mixture_cure
from curetree.datasets import load_bmt

BMT = load_bmt()
FORMULA = "Surv(t, d) ~ age + disease_group | donor_age + mtx"


def fit(data=BMT, formula=FORMULA, **options):
    return mixture_cure(formula, data, **options).fit()


def words(results):
    return " ".join(results.summary().as_text().split())


@pytest.fixture(scope="module")
def clean():
    return fit()


def test_incomplete_rows_are_dropped_and_counted():
    gappy = BMT.astype({"t": float, "d": float, "mtx": float}).assign(unused=np.nan)
    for row, column in enumerate(["t", "d", "disease_group", "mtx"]):
        gappy.loc[row, column] = np.nan
    res = fit(gappy)
    assert_allclose(res.params, fit(BMT[4:]).params)
    assert "4 rows were dropped" in words(res)
    assert res.posterior_uncured.index.equals(BMT.index[4:])
    with pytest.raises(ValueError, match="missing from"):
        fit(gappy, missing="raise")


@pytest.mark.parametrize(
    "table",
    [
        BMT.assign(d=BMT.d == 1),
        BMT.assign(d=BMT.d + 1),
        BMT.assign(d=pd.Categorical(BMT.d, [1, 0])),
        BMT.assign(t=pd.to_timedelta(BMT.t, unit="D")),
        BMT.convert_dtypes(),
        BMT.convert_dtypes(dtype_backend="pyarrow"),
        BMT.astype({"t": "float32", "age": "float32", "d": "uint8"}),
        BMT.assign(disease_group=BMT.disease_group.cat.add_categories("unused")),
        BMT.sample(frac=1, random_state=0),
        BMT.set_axis(["same"] * len(BMT)),
        dict(BMT.items()),
    ],
)
def test_other_spellings_of_the_data_give_the_clean_fit(table, clean):
    res = fit(table)
    assert_allclose(res.params, clean.params, rtol=1e-7)
    assert res.predict(table).index.equals(pd.DataFrame(table).index)


def test_polars_and_relabelled_levels(clean):
    res = fit(pl.from_pandas(BMT.astype({"disease_group": str})))
    assert_allclose(res.predict(), clean.predict(), atol=1e-6)
    coded = BMT.assign(g=BMT.disease_group.cat.codes.astype(float))
    res = fit(coded, FORMULA.replace("disease_group", "C(g)"))
    assert_allclose(res.predict(coded.astype({"g": int})), clean.predict(), atol=1e-6)


def test_the_summary_says_how_codes_and_durations_were_read():
    text = words(fit(BMT.assign(d=BMT.d + 1, t=pd.to_timedelta(BMT.t, unit="D"))))
    assert "2 is the event" in text and "counted in days" in text and "UNCURED" in text


@pytest.mark.parametrize(
    "formula",
    [
        "Surv(t / 365.25, outcome == 'failed') ~ logit(age, disease_group) | cox(donor_age, mtx)",
        "Surv(event=d, time=t) ~ age, disease_group | (donor_age + mtx)",
        "Surv(t, d) ~ cols(['age', 'disease_group']) | cox(0 + same(donor_age) + mtx, ties=rule)",
    ],
)
def test_other_spellings_of_the_formula(formula, clean):
    table = BMT.assign(outcome=np.where(BMT.d, "failed", "well"))
    res = fit(table, formula, eval_env={"rule": "efron", "same": lambda values: values})
    assert_allclose(res.params, clean.params, rtol=1e-7)
    assert_allclose(res.predict(), clean.predict(), rtol=1e-7)


def test_names_come_from_the_callers_scope_and_dot_spares_the_response():
    leaves = 1  # noqa: F841
    table = BMT[["t", "d", "age", "fab"]]
    res = mixture_cure("Surv(t, d) ~ tree(., max_leaves=leaves) | .", table).fit()
    assert res.tree.n_leaves == 1 and list(res.latency_params.index) == ["age", "fab"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("Surv(t, d) ~ agee | 1", "Did you mean 'age'"),
        ("Surv(t, d) ~ tree(age | 1", "never closed"),
        ("Surv(t) ~ age | 1", "time and the event"),
        ("Surv(0 * t + 5, t, d) ~ age | 1", "after exit .* in rows 34, 107[.]"),
        ("Surv(t - 5, event=d, time=t) ~ age | 1", "negative in rows 34, 107[.]"),
        ("Surv(t, d, weight=2) ~ age | 1", "time and the event"),
        ("Surv() ~ age | 1", "time and the event"),
        ("Surv(d, t) ~ 1 | 1", "The order is"),
        ("t ~ age | 1", "must be Surv"),
        ("Surv(t, d) ~ age", "two parts"),
        ("Surv(t, d) ~ age | age | age", "two parts"),
        ("Surv(t, d) ~ hedge(age) | 1", r"models are logit\(\), .*tree\(\)"),
        ("Surv(t, d) ~ cox(age) | tree(age)", r"incidence \| latency"),
        ("Surv(t, d) ~ tree(age) + mtx | 1", "whole incidence"),
        ("Surv(t, d) ~ tree(age, leaves=3) | 1", "max_leaves"),
        ("Surv(t, d) ~ age | offset(age)", "no offset"),
        ("Surv(t, d) ~ age | cox(ties='exact')", "'breslow', 'efron'"),
        ("Surv(t, d) ~ tree() | 1", "needs covariates"),
        ("Surv(d == 1, t) ~ 1 | 1", "The order is"),
    ],
)
def test_bad_formulas(formula, message):
    with pytest.raises((PatsyError, ValueError), match=message):
        fit(formula=formula)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"d": BMT.d + BMT.relapse}, "holds 0, 1, 2.*d == 2"),
        ({"d": np.where(BMT.d, "yes", "no")}, "d == 'yes'"),
        ({"d": 0}, "no events"),
        ({"d": 1}, "No row is censored"),
        ({"t": BMT.t.mask(BMT.index == 7, -1)}, "'t' is negative in rows 7"),
        ({"t": BMT.t.astype(float).mask(BMT.index == 7, np.inf)}, "'t' is infinite in rows 7"),
        ({"age": BMT.age.astype(float).mask(BMT.index == 7, np.inf)}, "'age' is infinite"),
        ({"age": np.nan}, "No rows are left"),
    ],
)
def test_bad_data(changes, message):
    with pytest.raises(ValueError, match=message):
        fit(BMT.assign(**changes))


def test_time_zero_is_just_the_earliest_time(clean):
    res = fit(BMT.assign(t=BMT.t - BMT.t.min()))
    assert_allclose(res.params, clean.params)


def test_follow_up_that_ends_in_an_event_is_said_not_to_identify_cure(clean):
    with pytest.warns(PerfectSeparationWarning, match="beyond the last event"):
        res = fit(BMT[BMT.t <= 1074], "Surv(t, d) ~ 1 | 1")
    assert "not identified" in words(res)
    assert res.bse.isna().all() and np.isnan(res.cure_fraction_se)
    assert "not identified" not in words(clean)


def test_units_and_origins_change_nothing(clean):
    moved = BMT.assign(age=BMT.age * 1e6 + 1e12, donor_age=BMT.donor_age + 1e8)
    res = fit(moved)
    assert res.llf == pytest.approx(clean.llf, abs=1e-8)
    assert_allclose(res.pvalues.iloc[1:], clean.pvalues.iloc[1:], rtol=1e-6)
    assert_allclose(res.predict(moved, "survival", [300]), clean.predict(BMT, "survival", [300]))
    assert res.baseline_survival.between(0, 1).all()


def test_redundant_columns_are_named_and_left_out(clean):
    table = BMT.assign(months=12 * BMT.age, one=1)
    with pytest.warns(CollinearityWarning):
        res = fit(table, "Surv(t, d) ~ age + months + disease_group | donor_age + one + mtx")
    pd.testing.assert_series_equal(res.params, clean.params)
    assert_allclose(res.predict(table, "survival", [99]), clean.predict(BMT, "survival", [99]))
    assert "incidence:months, latency:one" in words(res)


@pytest.mark.parametrize("incidence", ["age", "tree(age, fab, disease_group)"])
def test_frequency_weights_are_repeated_rows(incidence):
    formula, counts = f"Surv(t, d) ~ {incidence} | mtx", np.arange(len(BMT)) % 4
    weighted = fit(BMT, formula, freq_weights=counts)
    repeated = fit(BMT.loc[BMT.index.repeat(counts)], formula)
    assert_allclose(weighted.params, repeated.params, atol=1e-4)
    assert_allclose(weighted.bse, repeated.bse, rtol=1e-4)
    assert_allclose(weighted.cure_fraction_se, repeated.cure_fraction_se, rtol=1e-4)
    assert_allclose([weighted.nobs, weighted.icq], [repeated.nobs, repeated.icq])


@pytest.mark.parametrize("parts", ["age + spared | age", "age + spared | age + spared"])
def test_a_subgroup_with_no_events_is_named_and_spoils_nothing_else(parts):
    table = BMT.assign(spared=((BMT.d == 0) & (BMT.index % 5 == 0)).astype(int))
    with pytest.warns(PerfectSeparationWarning, match="incidence:spared"):
        res = fit(table, f"Surv(t, d) ~ {parts}")
    others = fit(table[table.spared == 0], "Surv(t, d) ~ age | age")
    assert res.converged and np.isfinite(res.params).all()
    assert res.bse[res.unsettled].isna().all() and "no finite estimate" in words(res)
    assert_allclose(res.params[others.params.index], others.params, atol=1e-5)
    assert_allclose(res.bse[others.params.index], others.bse, rtol=1e-4)
    assert (res.predict()[table.spared == 1] > 0.999).all()


def test_entry_at_time_zero_is_no_delay(clean):
    assert_allclose(fit(formula=FORMULA.replace("Surv(", "Surv(0 * t, ")).params, clean.params)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, dict])
@pytest.mark.parametrize("argument", ["exog", "exog_incidence"])
def test_a_model_from_arrays_reads_any_table_by_name(table, argument):
    res = MixtureCure(BMT.t, BMT[["age"]], BMT.d, BMT[["age", "mtx"]]).fit()
    patients = {"mtx": [1, 0], "name": ["a", "b"], "age": [30, 20]}
    expected = 1 / (1 + np.exp(np.array([[1, 30, 1], [1, 20, 0]]) @ res.incidence_params.values))
    assert_allclose(res.predict(**{argument: table(patients)}), expected)
    with pytest.raises(ValueError, match=r"lacks \['age'\]"):
        res.predict(**{argument: table({"mtx": [1], "years": [30]})})


def test_groups_for_a_plot_are_one_column(clean):
    with pytest.raises(ValueError, match="one column"):
        clean.plot_fit(by=BMT[["mtx", "male"]])
