"""Tables as spreadsheets and R save them, and uses that have broken other survival packages."""

import csv
import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from patsy import PatsyError
from statsmodels.tools.sm_exceptions import ModelWarning

from curetree import cross_validate, mixture_cure
from curetree.datasets import load_bmt, simulate

BMT = load_bmt()[["t", "d", "age", "mtx", "disease_group"]].astype({"disease_group": str})
PARTS = ["age + disease_group | age + mtx", "tree(age, disease_group) | weibull(age, mtx)"]


def fit(table=BMT, right=PARTS[0], left="t, d", **options):
    return mixture_cure(f"Surv({left}) ~ {right}", table, **options).fit()


def reread(table, **options):
    return pd.read_csv(io.StringIO(table.to_csv(**options)), sep=options.get("sep", ","))


@pytest.mark.parametrize("right", PARTS)
@pytest.mark.parametrize(
    "table",
    [
        reread(BMT, quoting=csv.QUOTE_ALL),
        reread(BMT.assign(d=np.where(BMT.d, "TRUE", "FALSE")).reindex(range(140)), na_rep="NA"),
        reread(BMT.reindex(range(150)).assign(empty=np.nan), index=False, sep=";"),
        BMT.astype(object),
    ],
    ids=["quoted", "logical with NA", "blank rows", "objects"],
)
def test_saved_tables_give_the_clean_fit(table, right):
    assert_allclose(fit(table, right).predict(table)[:137], fit(BMT, right).predict(), atol=1e-8)


def test_follow_up_from_dates():
    start = pd.Timestamp("1990-03-01") + pd.to_timedelta(BMT.index, unit="D")
    table = BMT.assign(start=start, end=start + pd.to_timedelta(BMT.t, unit="D"))
    assert_allclose(fit(table, left="end - start, d").params, fit().params)
    with pytest.raises((TypeError, ValueError), match=r"'end'.*date"):
        fit(table, left="end, d")


@pytest.mark.parametrize("right", PARTS)
@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("t", (BMT.t + 0.5).astype(str).str.replace(".", ","), "'t'.*,5"),
        ("t", BMT.t.astype(str).mask(BMT.index == 3, "lost"), "'t'.*lost"),
        ("age", (BMT.age + 0.5).astype(str).str.replace(".", ","), "'age'.*,5"),
        ("age", BMT.age.astype(str).mask(BMT.index == 3, "?"), r"'age'.*\?"),
        ("disease_group", BMT.disease_group.mask(BMT.index == 3, "all "), "disease_group.*'all '"),
    ],
)
def test_mistyped_values_are_named(column, values, message, right):
    with pytest.raises((PatsyError, TypeError, ValueError, ModelWarning), match=message):
        fit(BMT.assign(**{column: values}), right)


@pytest.mark.parametrize("name", ["HLA-A", "1-Mar", "donor age", "class", "C", "tree", "Surv"])
def test_any_name_works_in_cols_and_by_q(name):
    table, expected = BMT.rename(columns={"age": name}), fit(BMT, "age | age").params
    for term in f"Q({name!r})", f"cols([{name!r}])":
        assert_allclose(fit(table, f"{term} | {term}").params, expected)


def test_a_repeated_name_matters_only_in_use():
    table = pd.concat([BMT, BMT.mtx], axis=1)
    assert_allclose(fit(table, "age | age").params, fit(BMT, "age | age").params)
    with pytest.raises((PatsyError, ValueError), match="mtx"):
        fit(table)


@pytest.mark.parametrize("incidence", ["logit", "tree"])
def test_names_and_levels_stay_text_everywhere(incidence):
    table, name = simulate(1, 300, rng=0), r"=<script>_$\bad$%&"
    table[name] = np.where(table.z1 > 0, "=high$^$", "<b>low")
    res = fit(
        table, f"{incidence}(cols(names)) | cols(names)", "time, event", eval_env={"names": [name]}
    )
    report = res.summary()
    assert "<script>" not in report.as_html() and "&lt;script&gt;" in report.as_html()
    assert r"\bad" not in report.as_latex() and r"\%\&" in report.as_latex()
    cells = [cell for row in csv.reader(io.StringIO(report.as_csv())) for cell in row]
    assert not any(cell.startswith("=") for cell in cells)
    plots = [lambda: res.plot_fit(by=name), res.plot_cure, res.plot_survival, res.plot_importance]
    for plot in plots + [res.plot_tree] * (incidence == "tree"):
        figure = plot()
        figure.canvas.draw()  # raises if a name is read as mathematics
        plt.close(figure)


def test_a_censoring_at_the_last_event_time_is_not_in_the_tail():
    last = BMT.t[BMT.d == 1].max()
    tied = pd.concat([BMT, BMT[BMT.d == 0][:1].assign(t=last)], ignore_index=True)
    res = fit(tied)
    assert res.posterior_uncured.iloc[-1] > 0
    assert (res.posterior_uncured[tied.t > last] == 0).all()
    assert_allclose(fit(tied[::-1]).params, res.params)


def test_many_levels_in_one_part_stay_out_of_the_other():
    table = simulate(1, 3000, rng=0).assign(site=np.arange(3000) % 40)
    res = fit(table, "z1 + z2 | z1 + C(site)", "time, event")
    assert list(res.incidence_params.index) == ["Intercept", "z1", "z2"]
    assert len(res.latency_params) == 40 and res.bse.notna().all()
    assert_allclose(res.predict(table[["z1", "z2"]]), res.predict())


@pytest.mark.parametrize(
    "right",
    [
        "bs(age, df=4) + disease_group | center(age) + C(mtx)",
        "tree(center(age), disease_group) | cox(center(age), strata(mtx))",
    ],
)
def test_rows_that_lack_some_levels_predict_as_in_the_whole_table(right):
    res = fit(BMT, right)
    some = BMT.drop(columns=["t", "d"]).loc[[136, 3, 100]].astype({"disease_group": "category"})
    for rows in some, some[:1]:
        expected = res.predict(BMT, "survival", [99]).loc[rows.index]
        pd.testing.assert_frame_equal(res.predict(rows, "survival", [99]), expected)
    with pytest.raises(ValueError, match=r"disease_group.*CML"):
        res.predict(some.assign(disease_group="CML"))


def test_a_stratified_fit_has_a_baseline_for_each_stratum_and_can_be_drawn():
    res = fit(BMT, "age | cox(age, strata(mtx))")
    at_zero = res.predict({"age": [0, 0], "mtx": [0, 1]}, "latency", res.baseline_survival.index)
    assert_allclose(res.baseline_survival, at_zero.T)
    figure = res.plot_survival({"age": [30, 30], "mtx": [0, 1]})
    first, second = (line.get_ydata() for line in figure.axes[0].lines[:2])
    assert not np.allclose(first, second)
    plt.close(figure)


@pytest.mark.parametrize("latency", ["cox()", "weibull()", "aft()"])
def test_weights_with_no_covariates_and_a_missing_time(latency):
    table = BMT.assign(t=BMT.t.mask(BMT.index == 0), n=1 + BMT.mtx)
    res = fit(table, f"1 | {latency}", freq_weights=table.n.to_numpy())
    repeated = fit(table.loc[table.index.repeat(table.n)], f"1 | {latency}")
    assert res.cure_fraction == pytest.approx(repeated.cure_fraction)
    assert res.bootstrap(5, rng=0).cure_fraction_se > 0


@pytest.mark.parametrize("incidence", ["logit", "tree"])
def test_a_fold_that_lacks_a_rare_level_still_predicts_it(incidence):
    table = BMT.assign(disease_group=BMT.disease_group.mask(BMT.index == 5, "rare"))
    scored = cross_validate(f"Surv(t, d) ~ {incidence}(disease_group) | age", table, rng=0)
    assert scored.predictions.notna().all(axis=None) and scored.scores.brier.between(0, 0.3).all()


def test_names_stay_text_in_a_validation_and_on_every_axis():
    odd = r"=<script>_$\bad$%&"
    table = simulate(1, 300, rng=0).rename(
        columns={name: odd + name for name in ("time", "z1", "z2")}
    )
    time, z1, z2 = (f"Q({odd + name!r})" for name in ("time", "z1", "z2"))
    formula = f"Surv({time}, event) ~ {z1} + {z2} | 1"
    validation, res = (
        cross_validate({odd: formula}, table, cv=2, rng=0),
        mixture_cure(formula, table).fit(),
    )
    report = validation.summary()
    assert "<script>" not in report.as_html() and "&lt;script&gt;" in report.as_html()
    assert r"\bad" not in report.as_latex()
    assert not any(
        cell.startswith("=") for row in csv.reader(io.StringIO(report.as_csv())) for cell in row
    )
    surface = res.plot_cure(odd + "z1", odd + "z2")
    for figure in (
        validation.plot(),
        res.plot_roc(),
        res.plot_calibration(),
        res.plot_fit(),
        surface,
    ):
        figure.canvas.draw()  # raises if a name is read as mathematics
        plt.close(figure)
