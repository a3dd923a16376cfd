"""Life tables as people keep them, and the survival that follows from one."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate

import curetree
from curetree import LifeTable, mixture_cure
from curetree.sklearn import MixtureCureEstimator

CELLS = pd.MultiIndex.from_product(
    [range(0, 101, 5), [2000, 2005, 2010], ["female", "male"]], names=["age", "year", "sex"]
)
RATES = CELLS.to_frame(index=False).assign(
    rate=lambda t: 4e-5 * np.exp(0.09 * t.age - 0.02 * (t.year - 2000) + 0.4 * (t.sex == "male"))
)
YEARLY = pd.concat([RATES.assign(age=RATES.age + k) for k in range(5)], ignore_index=True)
NAMES = {"age": "age", "year": "year", "by": "sex"}
FORMULA = "Surv(t, d) ~ arm | weibull(arm)"


def rate(patient, time):
    age, year = min((patient.age + time) // 5 * 5, 100), min((patient.year + time) // 5 * 5, 2010)
    return 4e-5 * np.exp(0.09 * age - 0.02 * (year - 2000) + 0.4 * (patient.sex == "male"))


def expected(patient, time):
    steps = np.concatenate([np.arange(0, 200, 5) - patient.age, [2005, 2010] - patient.year])
    edges = np.unique([0, *steps[(steps > 0) & (steps < time)], time])
    return np.exp(-sum(rate(patient, a + 1e-9) * (b - a) for a, b in itertools.pairwise(edges)))


@pytest.fixture(scope="module")
def table():
    rng, n = np.random.default_rng(0), 1500
    own = pd.DataFrame({"age": rng.uniform(45, 85, n), "year": rng.uniform(2000, 2008, n)})
    own = own.assign(sex=rng.choice(["female", "male"], n), arm=rng.integers(2, size=n))
    disease = np.where(rng.random(n) < 0.6 - 0.2 * own.arm, 1.5 * rng.weibull(1.3, n), np.inf)
    grid, needed = np.arange(0.01, 15, 0.02), rng.exponential(size=n)
    cumhaz = [
        np.cumsum([rate(row, t) for t in grid[::25]]).repeat(25) / 2 for row in own.itertuples()
    ]
    other = np.append(grid, np.inf)[(np.array(cumhaz) < needed[:, None]).sum(axis=1)]
    onset, end = np.minimum(disease, other), rng.uniform(8, 14, n)
    own = own.assign(t=np.minimum(onset, end), d=onset < end)
    return own.assign(other=[rate(row, row.t) for row in own.itertuples()])


@pytest.fixture(scope="module")
def res(table):
    return mixture_cure(FORMULA, table, background=LifeTable(RATES, **NAMES)).fit()


def test_a_life_table_fits_as_its_hazards_at_exit_do(res, table):
    column = mixture_cure(FORMULA, table, background="other").fit()
    arrays = curetree.MixtureCure(
        table.t, table[["arm"]], table.d, table[["arm"]], latency="weibull", background=table.other
    )
    assert_allclose(res.params, column.params)
    assert_allclose(res.params, arrays.fit().params)
    assert_allclose(column.predict(table, "survival", 3), res.predict(table, "relative", 3))
    assert abs(res.cure_fraction - 0.5) < 3 * res.cure_fraction_se
    with pytest.raises(ValueError, match="LifeTable"):
        column.predict(table, "life_years")


def test_no_background_hazard_is_the_ordinary_model(table):
    plain, zero = (mixture_cure(FORMULA, table, background=b).fit() for b in (None, 0 * table.t))
    assert_allclose(zero.params, plain.params, atol=1e-6)
    assert_allclose(zero.bse, plain.bse, rtol=1e-5)
    assert_allclose(zero.llf, plain.llf)


def test_all_cause_survival_is_the_product_and_its_area_the_life_years(res, table):
    times = [40.0, 0.0, 2.5, 11.0]
    for label in 0, 1:
        row, one = table.loc[label], table.loc[[label]]
        relative = res.predict(one, "relative", times).iloc[0]
        truth = relative * [expected(row, time) for time in times]
        assert_allclose(res.predict(one, "survival", times).iloc[0], truth, rtol=1e-8)
        assert_allclose(res.predict(one, "survival", 11, given=2.5), truth[11] / truth[2.5])
        hazards = (res.predict(one, which, 7).iloc[0, 0] for which in ("hazard", "excess_hazard"))
        assert_allclose(np.subtract(*hazards), rate(row, 7))
        grid = np.linspace(0, 11, 5001) ** 2
        area = integrate.trapezoid(res.predict(one, "survival", grid).iloc[0], grid)
        assert_allclose(res.predict(one, "life_years"), area, rtol=1e-3)
        assert_allclose(res.predict(one, "rmst", np.inf), area, rtol=1e-3)
        assert_allclose(
            res.predict(one, "survival", res.predict(one, "quantile", q=0.9).iloc[0]), 0.1
        )


def test_life_years_are_years_whatever_the_unit(res, table):
    days = LifeTable(RATES, **NAMES, unit="days")
    other = mixture_cure(FORMULA, table.assign(t=table.t * 365.25), background=days).fit()
    for one, two in zip(
        *(
            (
                fit.marginal_means("arm", which="life_years"),
                fit.get_prediction(table[:3], "life_years"),
            )
            for fit in (res, other)
        ),
        strict=True,
    ):
        assert_allclose(one.summary_frame(), two.summary_frame(), rtol=1e-4)


def test_a_tree_finds_who_is_cured_among_other_deaths(table):
    formula = "Surv(t, d) ~ tree(arm, age, sex) | weibull()"
    res = mixture_cure(formula, table, background=LifeTable(RATES, **NAMES)).fit()
    rules = res.tree.rules()
    assert list(rules.rule) == ["arm = 0", "arm = 1"]
    assert ((rules.ci_lower < [0.4, 0.6]) & (rules.ci_upper > [0.4, 0.6])).all()
    assert_allclose(rules.kaplan_meier, rules.cure_rate, atol=0.06)
    assert "age" in " ".join(mixture_cure(formula, table).fit().tree.rules().rule)


def test_simulated_patients_die_of_both_causes(res, table):
    drawn = res.simulate(20, rng=0)
    assert abs(drawn.event.mean() - table.d.mean()) < 0.02
    assert drawn.event[drawn.cured].mean() > 0.1


def test_folds_resamples_and_scikit_learn_take_it(res, table):
    life = LifeTable(RATES, **NAMES)
    formulas = [FORMULA, "Surv(t, d) ~ 0 | weibull(arm)"]
    scores = curetree.cross_validate(formulas, table, 3, 0, background=life).scores
    assert scores.brier.idxmin() == FORMULA and abs(scores.calibration_ratio[FORMULA] - 1) < 0.05
    assert_allclose(res.bootstrap(60, rng=0).bse, res.bse, rtol=0.3)
    estimator = MixtureCureEstimator("logit(arm)", "weibull(arm)", background=life)
    estimator.fit(table[["arm", "age", "year", "sex"]], np.rec.fromarrays([table.d, table.t]))
    assert_allclose(estimator.results_.params, res.params)


@pytest.mark.parametrize(
    "rates",
    [
        RATES.sample(frac=1, random_state=0).rename(columns={"age": " Age", "rate": "mx"}),
        YEARLY.assign(qx=-np.expm1(-YEARLY.rate)).drop(columns="rate"),
        RATES.assign(age=[f"{a}-{a + 4}" for a in RATES.age]).rename(columns={"year": "Period"}),
        RATES.set_index(["sex", "year", "age"]).rate,
        RATES.assign(age=RATES.age.astype(str).replace("100", "100+")),
        pd.concat([RATES, pd.DataFrame(index=[900, 901])]).convert_dtypes(),
        RATES.astype({"sex": "category", "year": float}).to_dict("list"),
    ],
)
def test_a_table_in_another_shape_is_the_same_table(res, table, rates):
    other = mixture_cure(FORMULA, table, background=LifeTable(rates, **NAMES)).fit()
    assert_allclose(other.params, res.params)


def test_the_two_tables_may_differ_in_letter_case(res, table):
    life = LifeTable(RATES.assign(sex=RATES.sex.str.title()), **NAMES)
    assert mixture_cure(FORMULA, table, background=life).fit().llf == res.llf


def test_dates_and_other_names_place_the_patients(res, table):
    dates = pd.to_datetime("2000") + pd.to_timedelta((table.year - 2000) * 365.25, "D")
    renamed = table.assign(diagnosed=dates).rename(columns={"age": "age at entry"})
    life = LifeTable(RATES, "age at entry", "diagnosed", "sex")
    assert_allclose(
        mixture_cure(FORMULA, renamed, background=life).fit().params, res.params, atol=1e-3
    )


def test_a_patient_who_cannot_be_placed_is_dropped_and_the_last_rates_are_said_to_go_on(res, table):
    gappy = table.assign(sex=table.sex.mask(table.index < 3))
    fit = mixture_cure(FORMULA, gappy, background=LifeTable(RATES, **NAMES)).fit()
    assert fit.nobs == len(table) - 3
    assert list(fit.predict(gappy[:4], "life_years").isna()) == [True, True, True, False]
    assert "last year is 2010" in " ".join(res.summary().notes)


@pytest.mark.parametrize(
    ("rates", "changes", "message"),
    [
        (RATES, {"sex": "other"}, "'sex' is 'other'.*has 'female', 'male'"),
        (RATES, {"year": 1999}, "starts in 2000"),
        (RATES, {"year": 20050}, "calendar year"),
        (RATES, {"age": 20000}, "ages are in years"),
        (RATES, {"t": 400}, "unit='days'"),
        (RATES.query("age >= 50"), {}, "starts at age 50"),
        (RATES.drop(7), {}, "no rates for sex = male, age = 5, year = 2000"),
        (pd.concat([RATES, RATES]), {}, "has 2 rates"),
        (RATES.assign(rate=1000 * RATES.rate), {}, "not per 1,000"),
        (RATES.assign(rate=RATES.rate / 12), {}, "not per month"),
        (RATES.assign(rate=RATES.rate / 365), {}, "per day"),
        (RATES.rename(columns={"rate": "qx"}).query("age < 100"), {}, "or in the whole band"),
        (RATES.rename(columns={"rate": "deaths"}), {}, "needs a column 'rate'"),
    ],
)
def test_a_table_that_does_not_fit_the_patients_is_refused(table, rates, changes, message):
    with pytest.raises(ValueError, match=message):
        mixture_cure(FORMULA, table.assign(**changes), background=LifeTable(rates, **NAMES))


def test_hazards_in_the_wrong_unit_are_noticed(table):
    with pytest.raises(ValueError, match="per unit of 't'"):
        mixture_cure(FORMULA, table.assign(t=table.t * 365), background="other")
    months = table.assign(t=(table.t * 12).clip(upper=38), d=table.d & (table.t < 1))
    with pytest.warns(UserWarning, match="does not describe these patients"):
        mixture_cure(FORMULA, months, background=LifeTable(RATES, **NAMES))
    with pytest.warns(UserWarning, match="lasts only 14 days"):
        mixture_cure(FORMULA, table, background=LifeTable(RATES, **NAMES, unit="days"))


def test_dates_may_be_text(table):
    dates = table.assign(year=pd.Timestamp("2001-03-01") + pd.to_timedelta(table.index, "D"))
    first, second = (
        mixture_cure(FORMULA, own, background=LifeTable(RATES, **NAMES)).fit()
        for own in (dates, dates.astype({"year": str}))
    )
    assert first.llf == second.llf


def test_only_deaths_need_a_hazard(res, table):
    gaps = table.assign(other=table.other.where(table.d))
    found = mixture_cure(FORMULA, gaps, background="other").fit()
    assert found.nobs == len(table)
    assert_allclose(found.params, res.params)
    with pytest.raises(ValueError, match="background mortality"):
        curetree.compare(res, found)
    with pytest.raises(ValueError, match="missing for the deaths"):
        mixture_cure(FORMULA, gaps.assign(other=gaps.other.where(gaps.t > 1)), background="other")


@pytest.mark.parametrize("which", ["life_years", "quantile"])
def test_a_lifetime_needs_a_table_that_closes(table, which):
    short = RATES.query("age <= 80")
    closed = short.assign(rate=short.rate.mask(short.age == 80, 0.11))
    first, second = (
        mixture_cure(FORMULA, table, background=LifeTable(own, **NAMES)).fit()
        for own in (short, closed)
    )
    with pytest.raises(ValueError, match="ends at age 80"):
        first.predict(table[:2], which)
    assert np.isfinite(second.predict(table[:2], which)).all(axis=None)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("right", "mixture"), [("arm | weibull(arm)", True), ("1 | gengamma()", False)]
)
def test_without_excess_deaths_nothing_is_claimed_of_cure(seed, right, mixture):
    rng, life = np.random.default_rng(seed), LifeTable({"age": [0, 90], "rate": [0.05, 0.3]})
    onset = rng.exponential(20, 300)
    own = pd.DataFrame({"t": onset.clip(max=6), "d": onset < 6, "arm": [0, 1] * 150, "age": 60})
    with pytest.warns(UserWarning) as caught:
        res = mixture_cure(f"Surv(t, d) ~ {right}", own, background=life, mixture=mixture).fit()
        found = curetree.compare(res.update(". ~ 0 | ."), res).iloc[1]
    doubt = "barely exceed" if res.converged else "did NOT converge"  # The spike may have no top.
    assert doubt in " ".join(res.summary().notes)
    assert any(doubt in str(warning.message) for warning in caught)
    assert np.isnan(found.pvalue) and not found.cure_fraction_lower > 0
    assert not found.cure_fraction_upper < 1 and np.isnan(found.life_years_lower)
    assert res.marginal_means().summary_frame().ci_lower.isna().all()
    assert res.get_prediction(own[:1]).se.isna().all()


def test_an_arm_with_no_excess_deaths_has_no_certain_lifetime(table):
    own = table.assign(d=table.d & (table.arm == 0))
    with pytest.warns(UserWarning, match="no finite estimate"):
        res = mixture_cure(FORMULA, own, background=LifeTable(RATES, **NAMES)).fit()
    means = res.marginal_means("arm", which="life_years").summary_frame()
    assert means.std_err.notna().tolist() == [True, False]
    errors = res.get_prediction(own.sort_values("arm").iloc[[0, -1]], "life_years").se
    assert errors.notna().tolist() == [True, False]
