"""Each study's own estimate and their meta-analysis, against R, statsmodels and hand work.

The numbers typed here are those of brglm2 0.9.2 (`type="MPL_Jeffreys"`) on R 4.3.3.
"""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special, stats

import hetglmm
from hetglmm import glmm
from hetglmm.datasets import simulate_expression
from hetglmm.replication import firth
from hetglmm.replication.pooling import Pooled, pool
from tests.data import r_data
from tests.mixed import simulated as families
from tests.references import cases

LIMITS = ["ci_lower", "ci_upper"]
METAFOR = cases("metafor")


def tables(cells):
    """A fit to 2 by 2 tables: treated events and non-events, then the controls'."""
    data = pd.DataFrame(np.reshape(cells, (-1, 2)), columns=["ill", "well"])
    data = data.assign(trial=data.index // 2, x=1 - data.index % 2)
    return glmm("cbind(ill, well) ~ x + (1 | trial)", data).fit(n_quad=1)


def studies(seed, n_studies=5, size=60):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(n_studies), size)
    data = pd.DataFrame(rng.random((len(g), 3)), columns=["x", "z", "o"]).assign(g=g)
    data["arm"], data["w"] = rng.choice(list("abc"), len(g)), rng.integers(1, 4, len(g))
    mean = np.exp(data.x * rng.normal(0.5, 0.2, n_studies)[g] + 0.3 * data.z + 0.1 * g)
    return data.assign(
        y=rng.gamma(8, mean / 8), n=rng.poisson(rng.gamma(2, 2 * mean)), trait=g % 2 + 1.0
    )


@pytest.fixture(scope="module")
def sleep():
    return glmm("Reaction ~ Days + (Days | Subject)", r_data("lme4", "sleepstudy")).fit()


@pytest.fixture(scope="module")
def tumours():
    return simulate_expression(500, 10, 5, 2, heterogeneity=0.5, rng=0)


@pytest.fixture(scope="module")
def pairs(tumours):
    formula, scope = "basal ~ tsp(genes) + (1 | study)", {"genes": tumours.attrs["genes"]}
    return hetglmm.penalized_glmm(formula, tumours, penalty="mcp", eval_env=scope).fit()


def test_the_bcg_trials_match_metafor():
    cells = r_data("HSAUR", "BCG")[["BCGTB", "BCGVacc", "NoVaccTB", "NoVacc"]].to_numpy(copy=True)
    cells[:, 1::2] -= cells[:, ::2]
    found, r = tables(cells).heterogeneity("x", method="knha"), METAFOR["bcg"]
    own = [[-0.8656571056, 0.5726127292], [-1.6030845795, 0.4419872987]]
    assert_allclose(found.studies[["estimate", "std_err"]][:2], own, rtol=1e-6)
    assert found.studies.loc[0, ["rows", "trials", "events"]].tolist() == [2, 262, 15]
    assert_allclose(found.studies["weight"], r["weights"], rtol=1e-6)
    assert_allclose(found.pooled.loc["pooled"], r["knha"], rtol=1e-6)
    assert_allclose(found.prediction_interval, r["prediction_interval"], rtol=1e-6)
    assert_allclose(found.spread, [r["tau"], r["i_squared"]], rtol=1e-6)
    assert_allclose([found.q, found.q_pvalue], [r["q"], r["q_pvalue"]], rtol=1e-4)
    assert "0.4816" in str(found)  # the pooled odds ratio


def test_the_sleep_study_matches_metafor(sleep):
    found, r = sleep.heterogeneity("Days"), METAFOR["sleepstudy"]
    assert_allclose(found.pooled.loc["pooled", LIMITS], r["adhoc_limits"], rtol=1e-5)
    expected = [r["tau"][0], r["i_squared"][0], r["q"]]
    assert_allclose([found.tau, found.i_squared, found.q], expected, 1e-6)
    usual = sleep.heterogeneity("Days", method="knha")
    assert_allclose(usual.prediction_interval, r["prediction_interval"], rtol=1e-6)
    assert found.q_pvalue == pytest.approx(stats.chi2.sf(found.q * 6 / 8, 17), rel=1e-6, abs=0)


def test_chance_agreement_does_not_narrow_the_interval():
    pooled = pool(np.array([0.5, 0.55, 0.4]), np.array([0.04, 0.1, 0.2]))
    r = METAFOR["chance_agreement"]
    assert pooled.tau2 == 0
    assert pooled.std_err(floored=False) == pytest.approx(r["knha"][1])
    upper = 0.5 + stats.t.ppf(0.975, 2) * pooled.std_err(floored=True)
    assert upper == pytest.approx(r["adhoc_limits"][1])


def test_exact_estimates_give_students_interval_for_a_new_value():
    values = np.array([1.0, 4, 2, 8, 5, 7])
    expected = stats.t.interval(0.95, 5, values.mean(), values.std(ddof=1) * np.sqrt(7 / 6))
    assert_allclose(Pooled(values, np.full(6, 1e-9), 1.0).new_study(0.05), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        (families.BINOMIAL, [2.522783911, 1.769092011]),
        (families.PROBIT, [1.713565155, 1.037819991]),
        (families.CLOGLOG, [1.5482920461, 0.9439111714]),
        (families.POISSON, [2.961219939, 1.426369583]),
    ],
)
def test_separated_rows_match_brglm2(family, expected):
    is_count = family == families.POISSON
    y = [0, 0, 0, 0, 0, 3, 1, 0, 4, 2] if is_count else [0, 0, 1, 0, 1, 1, 1, 1, 1, 1]
    X = np.column_stack([np.ones(10), [1, 4, 2, 8, 5, 7, 3, 6, 9, 0], np.arange(10) > 4])
    offset = np.array([0, 1, 2, 3, 4, 4, 3, 2, 1, 0]) / 10
    fit = firth.fit(firth.StudyRows(family, np.array(y, float), X, np.ones(10), offset, 10))
    assert_allclose([fit.effect, fit.variance**0.5], expected, rtol=1e-5)


def test_zero_cells_get_a_half_and_groups_without_an_estimate_say_why():
    cells = [[0, 10, 4, 6], [3, 7, 5, 5], [0, 9, 0, 9], [4, 4, 0, 0], [6, 6, 2, 9]]
    found = tables(cells).heterogeneity("x")
    assert found.studies["estimate"][0] == pytest.approx(np.log(0.5 / 10.5 * 6.5 / 4.5), rel=1e-6)
    assert found.studies["note"].tolist() == ["", "", "one outcome", "term is constant", ""]
    assert found.pooled.loc["pooled", "df"] == 2
    assert "one outcome" in [text.get_text() for text in found.plot().axes[0].texts]
    assert tables(cells[:2]).heterogeneity("x").pooled.loc["pooled", "df"] == 1
    with pytest.raises(ValueError, match=r"1 of 3 have one \(one outcome: 1; term is constant"):
        tables(cells[1:4]).heterogeneity("x")


@pytest.mark.filterwarnings("ignore:The InversePower link")
@pytest.mark.parametrize(
    "family",
    [
        sm.families.Gaussian(),
        sm.families.Gaussian(sm.families.links.Log()),
        sm.families.Gamma(sm.families.links.Log()),
        "inverse",
    ],
)
def test_an_own_estimate_is_the_glm_of_that_studys_rows(family):
    family, data = sm.families.Gamma() if family == "inverse" else family, studies(0)
    data["o"] /= 10
    res = glmm("y ~ x + z + offset(o) + (1 | g)", data, family=family, weights="w").fit(n_quad=1)
    rows = data[data.g == 2]
    for adjust, formula in ((True, "y ~ x + z"), (False, "y ~ x")):
        own = smf.glm(formula, rows, family=family, offset=rows.o, var_weights=rows.w)
        own = own.fit(use_t=True, tol=1e-13)
        found = res.heterogeneity("x", adjust=adjust, alpha=0.1).studies.loc[2]
        expected = [own.params.x, own.bse.x, *own.conf_int(0.1).loc["x"]]
        assert_allclose(found[["estimate", "std_err", *LIMITS]].astype(float), expected, rtol=1e-5)


@pytest.mark.parametrize("phi", [0.5, 20.0])
def test_a_beta_study_is_the_quasi_binomial_glm_of_its_rows(phi):
    data = studies(2)
    mean = special.expit(data.x + 0.3 * data.z - 0.2 * data.g + data.o)
    data["y"] = np.random.default_rng(2).beta(mean * phi, (1 - mean) * phi).clip(1e-12, 1 - 1e-12)
    res = glmm("y ~ x + z + offset(o) + (1 | g)", data, family="beta", weights="w").fit()
    expected, family = [], sm.families.Binomial()
    for _, rows in data.loc[data.index.repeat(data.w)].groupby("g"):  # its weights are repeats
        own = smf.glm("y ~ x + z", rows, family=family, offset=rows.o)
        own = own.fit(scale="X2", use_t=True, tol=1e-13)
        expected.append([own.params.x, own.bse.x, *own.conf_int().loc["x"]])
    found = res.heterogeneity("x")
    assert_allclose(found.studies[["estimate", "std_err", *LIMITS]], expected, rtol=1e-6)
    assert "Firth" not in str(found)
    ax = res.plot_forest("x").axes[0]
    assert (ax.get_xscale(), ax.get_xlabel()) == ("log", "Odds ratio")
    squares = next(each for each in ax.collections if len(each.get_offsets()) == 5)
    assert_allclose(squares.get_offsets()[:, 0], np.exp(expected)[:, 0], rtol=1e-6)


def test_a_negative_binomial_study_has_its_own_dispersion():
    rows = studies(1, size=3000).query("g == 0")
    X = np.column_stack([np.ones(3000), rows.z, rows.x])
    sample = firth.StudyRows(
        families.NEGATIVE_BINOMIAL, rows.n.to_numpy(float), X, X[:, 0], np.zeros(3000), 3000
    )
    fit = firth.fit(sample)
    own = sm.GLM(sample.y, X, sm.families.NegativeBinomial(alpha=fit.alpha)).fit()
    assert own.pearson_chi2 == pytest.approx(own.df_resid, rel=2e-3)
    assert_allclose([fit.effect, fit.variance**0.5], [own.params[2], own.bse[2]], rtol=2e-3)


@pytest.mark.parametrize(
    ("response", "family"), [("y", None), ("I(n > 4)", None), ("n", "negativebinomial")]
)
def test_frequencies_are_repeated_rows(response, family):
    data, formula = studies(2, size=25), f"{response} ~ x + z + o + arm + (1 | g)"
    data["w"] -= 1
    weighted = glmm(formula, data, family=family, freq_weights="w").fit(n_quad=1)
    repeated = glmm(formula, data.loc[data.index.repeat(data.w)], family=family).fit(n_quad=1)
    found, expected = (res.heterogeneity("x", adjust="scores") for res in (weighted, repeated))
    pd.testing.assert_frame_equal(found.studies, expected.studies, rtol=1e-3)


def test_a_level_keeps_its_reference_and_an_interaction_its_main_effects():
    data = studies(3)
    data = data[(data.g != 0) | (data.arm != "a")]
    res, rows = glmm("y ~ arm + x * z + o + (1 | g)", data).fit(), data[data.g == 1]
    for term, formula in (("arm[T.c]", "y ~ arm"), ("x:z", "y ~ x * z")):
        found = res.heterogeneity(term, adjust="none").studies
        assert found["estimate"][1] == pytest.approx(smf.ols(formula, rows).fit().params[term])
    assert res.heterogeneity("arm[T.c]").studies["note"][0] == "term is confounded"
    with pytest.raises(ValueError, match=r"several columns.*arm\[T.b\]"):
        res.heterogeneity("arm")


def test_a_trait_of_the_studies_is_refused_and_its_interaction_absorbed():
    data = studies(4)
    res = glmm("y ~ x * trait + (1 | g)", data).fit()
    with pytest.raises(ValueError, match="'trait' is constant within each level of 'g'"):
        res.heterogeneity("trait")
    own = smf.ols("y ~ x", data[data.g == 1]).fit().params
    assert res.heterogeneity("x").studies["estimate"][1] == pytest.approx(own.x)
    assert res.heterogeneity("Intercept").studies["estimate"][1] == pytest.approx(own.Intercept)


def test_scores_remove_confounding_that_a_small_study_cannot():
    rng = np.random.default_rng(5)
    g = np.repeat(np.arange(41), [400] + [20] * 40)
    X = rng.normal(size=(len(g), 25)) + rng.normal(size=(len(g), 1))
    data = pd.DataFrame(X).add_prefix("x").assign(g=g, y=X.sum(axis=1) + rng.normal(size=len(g)))
    res = glmm("y ~ . + (1 | g)", data).fit()
    found = res.heterogeneity("x0")
    assert found.studies["adjusted_for"].tolist() == ["terms"] + ["scores"] * 40
    assert_allclose(found.pooled.iloc[0, :2], [1, res.bse["x0"]], atol=0.1)
    assert res.heterogeneity("x0", adjust=False).pooled["estimate"].iloc[0] > 10
    with pytest.raises(ValueError, match="too few rows: 40"):
        res.heterogeneity("x0", adjust="terms")


def test_many_small_studies_do_not_bias_the_pooled_effect():
    events = np.random.default_rng(6).binomial(12, special.expit([0.5, -1.0]), (400, 2))
    res = tables(np.stack([events, 12 - events], axis=2))
    found, usual = res.heterogeneity("x"), res.heterogeneity("x", method="knha")
    assert usual.pooled["ci_upper"].iloc[0] < 1.5
    assert found.pooled["ci_lower"].iloc[0] < 1.5 < found.pooled["ci_upper"].iloc[0]
    assert len(str(found).splitlines()) < 70
    assert len(found.plot().axes[0].texts) < 30


def test_errors_allow_for_the_patients_within_a_study():
    rng, data = np.random.default_rng(7), studies(7, size=72)
    data["patient"] = data.index // 6
    data["x"] = data.patient % 2
    data["y"] += rng.normal(size=60)[data.patient]
    res = glmm("y ~ x + (1 | g) + (1 | patient)", data).fit()
    with pytest.raises(ValueError, match="factor='g'"):
        res.heterogeneity("x")
    rows = data[data.g == 0]
    slopes = [np.polyfit(*rows[rows.patient != k][["x", "y"]].T.values, 1)[0] for k in range(12)]
    found = res.heterogeneity("x", factor="g").studies.loc[0]
    assert (found["std_err"], found["df"]) == pytest.approx((np.sqrt(11 * np.var(slopes)), 11))


def test_a_pair_may_be_written_either_way(pairs):
    first, second = pairs.selected[0].split(">")
    found = pairs.heterogeneity(pairs.selected[0])
    for opposite in (f"{second}>{first}", f"{first} < {second}", (second, first)):
        own = pairs.heterogeneity(opposite)
        assert own.term == f"{second}>{first}"
        assert_allclose(own.studies["estimate"], -found.studies["estimate"], rtol=1e-5)
        assert own.tau == pytest.approx(found.tau, abs=1e-5)
    with pytest.raises(ValueError, match=f"Did you mean '{first}>{second}'"):
        pairs.heterogeneity(pairs.selected[0].lower())


def test_a_chosen_term_says_so_and_has_no_pvalue(pairs):
    found = pairs.heterogeneity(pairs.selected[0])
    assert found.pooled["pvalue"].isna().all()
    drawn = pairs.plot_forest(pairs.selected[0]).axes[0].texts[-1].get_text()
    for text in (str(found), found._repr_html_(), drawn):
        assert "These same studies chose this term" in text
        assert "leave_one_study_out" in text
        assert "P>" not in text


def test_a_pair_outside_the_model_has_its_tables_odds_ratio(pairs, tumours):
    first = pairs.pairs["first"].iloc[0]
    others = tumours[tumours.attrs["genes"]].drop(columns=[first, pairs.pairs["second"].iloc[0]])
    second = (others.lt(tumours[first], axis=0).mean() - 0.5).abs().idxmin()  # the most even split
    found = pairs.heterogeneity((first, second), adjust=False)
    rows = tumours[tumours.study == "study1"]
    (a, b), (c, d) = pd.crosstab(rows[first] > rows[second], rows.basal).to_numpy() + 0.5
    assert found.studies["estimate"]["study1"] == pytest.approx(np.log(a * d / b / c), rel=1e-5)
    assert "left this term out" in found.notes[0]
    ax = found.plot().axes[0]
    assert (ax.get_xscale(), ax.get_xlabel()) == ("log", "Odds ratio")
    (squares,) = (marks for marks in ax.collections if len(marks.get_offsets()) == 5)
    assert_allclose(squares.get_offsets()[:, 0], np.exp(found.studies["estimate"]))


def test_mistakes_are_named(sleep):
    with pytest.raises(ValueError, match="Did you mean 'Days'"):
        sleep.heterogeneity("day")
    with pytest.raises(ValueError, match="factor must be one of 'Subject'"):
        sleep.heterogeneity("Days", factor="study")
    with pytest.raises(ValueError, match="no groups"):
        glmm("y ~ x", studies(0)).fit().heterogeneity("x")


def test_a_loaded_fit_needs_its_rows(pairs, tmp_path):
    term = pairs.selected[0]
    pairs.save(tmp_path / "whole", rows=True)
    assert str(hetglmm.load(tmp_path / "whole").heterogeneity(term)) == str(
        pairs.heterogeneity(term)
    )
    pairs.save(tmp_path / "bare")
    with pytest.raises(ValueError, match=r"save\(path, rows=True\)"):
        hetglmm.load(tmp_path / "bare").plot_forest(term)


def test_names_stay_text():
    data = studies(8).assign(g=lambda d: "<b>$_{" + d.g.astype(str) + "$")
    found = glmm("y ~ x + (1 | g)", data).fit().heterogeneity("x")
    assert "<b>" not in found._repr_html_()
    found.plot().canvas.draw()  # As mathematics, these labels would not parse.


def test_a_calendar_time_is_as_good_as_any_column():
    data = studies(9)
    res = glmm("y ~ t + z + (1 | g)", data.assign(t=1.7e9 + 1e3 * data.x)).fit()
    expected = glmm("y ~ x + z + (1 | g)", data).fit().heterogeneity("x").pooled["estimate"]
    assert_allclose(1e3 * res.heterogeneity("t").pooled["estimate"], expected, rtol=1e-6)


def test_groups_that_share_their_subjects_are_not_independent_evidence():
    rng = np.random.default_rng(10)
    people = pd.DataFrame({"x": rng.normal(size=100), "level": rng.normal(size=100)})
    data = people.reset_index(names="person").merge(pd.DataFrame({"item": range(12)}), how="cross")
    data["y"] = data.x + data.level + rng.normal(0, 0.3, 12)[data.item] + rng.normal(0, 0.3, 1200)
    res = glmm("y ~ x + (1 | person) + (1 | item)", data).fit()
    found = res.heterogeneity("x", factor="item").pooled.loc["pooled"]
    assert found["std_err"] == pytest.approx(res.bse["x"], rel=0.25)
