"""Effects that are learned from the groups get t tests on few degrees of freedom."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hetglmm
from tests.data import r_data


@pytest.fixture(scope="module")
def ticks():
    """403 chicks in 118 broods at 63 locations. Height is a location's, and year a brood's."""
    table = r_data("lme4", "grouseticks").assign(x=np.sin(np.arange(403)))
    formula = "TICKS ~ factor(YEAR) + HEIGHT + x + (1 | LOCATION/BROOD)"
    return hetglmm.glmm(formula, table, family="poisson").fit()


def test_each_effect_counts_the_groups_that_it_varies_between(ticks):
    df = ticks.df[ticks.fe_params.index]
    assert list(df) == [63 - 2, 118 - 4, 118 - 4, 63 - 2, np.inf]
    row = ticks.summary_frame().loc["HEIGHT"]
    limits = stats.t.interval(0.95, 61, row["coef"], row["std err"])
    assert_allclose(ticks.conf_int().loc["HEIGHT"], limits)
    assert_allclose(
        ticks.wald_test_terms().table.pvalue[["HEIGHT", "x"]], ticks.pvalues[["HEIGHT", "x"]]
    )
    assert_allclose(ticks.t_test("x = 0").pvalue, 2 * stats.norm.sf(abs(ticks.tvalues["x"])))
    assert_allclose(
        ticks.wald_test("HEIGHT = 0", use_f=False).pvalue, 2 * stats.norm.sf(abs(row["t"]))
    )


def test_a_saved_fit_keeps_them(ticks, tmp_path):
    ticks.save(tmp_path / "fit")
    assert_allclose(hetglmm.load(tmp_path / "fit").conf_int(), ticks.conf_int())


@pytest.mark.parametrize("noise", [1.0, 1e-2, 1e-4])
def test_a_balanced_linear_model_has_its_exact_degrees_of_freedom(noise):
    """The groups between them, and the other rows within."""
    rng, g, x = np.random.default_rng(0), np.repeat(np.arange(12), 30), np.tile(np.arange(30), 12)
    y = rng.normal(size=12)[g] + noise * rng.normal(size=360)
    table = {"y": y, "x": x - 14.5, "arm": g % 2, "g": g}
    model = hetglmm.glmm("y ~ arm + x + (1 | g)", table)
    assert_allclose(model.fit(reml=False).df[:3], [12, 12, 360 - 12], rtol=1e-3)
    assert_allclose(model.fit().df[:3], [12 - 2, 12 - 2, 360 - 12 - 1], rtol=1e-3)


@pytest.mark.parametrize("term", ["arm", "x"])
def test_in_a_balanced_linear_model_compare_gives_the_exact_f_test(term):
    rng, g, x = np.random.default_rng(0), np.repeat(np.arange(6), 3), np.tile([-1, 0, 1], 6)
    table = {"y": 3 * rng.normal(size=6)[g] + rng.normal(size=18), "x": x, "arm": g % 2, "g": g}
    res = hetglmm.glmm("y ~ arm + x + (1 | g)", table).fit()
    tested = hetglmm.compare(res.update(f". ~ . - {term}"), res).iloc[1]
    assert tested.pvalue == pytest.approx(res.pvalues[term], rel=1e-3)


def test_in_a_balanced_linear_model_the_profile_gives_the_exact_limits():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(5), 4)
    table = {"y": rng.normal(size=5)[g] + 1e-3 * rng.normal(size=20), "arm": g % 2, "g": g}
    res = hetglmm.glmm("y ~ arm + (1 | g)", table).fit()
    limits, sds = res.profile_conf_int(n_jobs=1), res.variance_components().estimate
    assert_allclose(limits[:2], res.conf_int()[:2], rtol=1e-3)
    df = np.array([5 - 2, 20 - 5])
    assert_allclose(limits[1][2:], sds * np.sqrt(df / stats.chi2.ppf(0.025, df)), rtol=1e-3)


def test_a_profile_that_stays_high_has_no_upper_limit():
    g = np.repeat(np.arange(4), 6)
    table = {"y": (np.arange(24) % 6 < np.array([0, 5, 6, 1])[g]) * 1, "arm": g % 2, "g": g}
    limits = hetglmm.glmm("y ~ arm + (1 | g)", table).fit().profile_conf_int(n_jobs=1)
    lower, upper = limits.loc["sd(Intercept | g)"]
    assert lower > 0 and upper == np.inf


@pytest.fixture(scope="module")
def clusters():
    """Six clusters in two arms, each seen at two times. `x` is a cluster's, and `near` almost."""
    rng, g = np.random.default_rng(0), np.repeat(np.arange(6), 40)
    table = pd.DataFrame({"g": g, "arm": g % 2, "t": np.tile(["a", "b"], 120)})
    table["x"], table["w"] = rng.normal(size=6)[g], rng.normal(size=240)
    table["near"] = table.x + 0.01 * rng.normal(size=240)
    return table.assign(y=rng.poisson(np.exp(1 + rng.normal(size=6)[g])))


def counts(right, table):
    return hetglmm.glmm(f"y ~ {right}", table, family="poisson").fit()


@pytest.mark.parametrize("resampled", [False, True])
def test_the_coding_of_a_model_changes_no_degrees_of_freedom(clusters, resampled, tmp_path):
    crossed, nested = (counts(f"{right} + (1 | g)", clusters) for right in ("t * arm", "0 + t/arm"))
    if resampled:
        crossed, nested = (fit.bootstrap(20, rng=0, n_jobs=1) for fit in (crossed, nested))
    nested.save(tmp_path / "fit")
    for fit in nested, hetglmm.load(tmp_path / "fit"):
        assert fit.df["t[a]:arm"] == crossed.df["arm"] == 6 - 2
        change = fit.t_test("t[b] = t[a]").pvalue
        assert change == pytest.approx(crossed.pvalues["t[T.b]"], rel=1e-2)
    assert crossed.df["t[T.b]"] == (19 if resampled else np.inf)


def test_compare_does_not_depend_on_the_coding(clusters):
    smaller = counts("t + (1 | g)", clusters)
    one, other = (
        hetglmm.compare(smaller, counts(f"{right} + (1 | g)", clusters)).iloc[1]
        for right in ("t * arm", "t / arm")
    )
    assert one.note == other.note == "as F(2, 4)"


def test_an_effect_that_hardly_varies_within_the_groups_is_learned_from_them(clusters):
    df = counts("near + w + (1 | g)", clusters).df
    assert list(df[:3]) == [6 - 2, 6 - 2, np.inf]


def test_an_effect_for_each_level_holds_an_intercept(clusters):
    assert counts("arm + (0 + t | g)", clusters).df["arm"] == 6 - 2


def test_groups_without_trials_do_not_count():
    herds = r_data("lme4", "cbpp")
    herds.loc[herds.herd > 5, ["incidence", "size"]] = 0
    formula = "cbind(incidence, size - incidence) ~ 1 + (1 | herd)"
    df = [
        hetglmm.glmm(formula, table).fit().df.iloc[0] for table in (herds, herds[herds.herd <= 5])
    ]
    assert df[0] == df[1] == 5 - 1


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_fit_saved_with_its_rows_refits_as_the_first_does(clusters, family, tmp_path):
    res = hetglmm.glmm("y ~ arm + (1 | g)", clusters, family=family).fit(reml=False)
    res.save(tmp_path / "fit", rows=True)
    loaded, smaller = hetglmm.load(tmp_path / "fit"), res.update(". ~ . - arm")
    assert_allclose(*(fit.profile_conf_int(n_jobs=1) for fit in (res, loaded)), rtol=1e-4)
    assert_allclose(*(hetglmm.compare(smaller, fit).pvalue for fit in (res, loaded)))
