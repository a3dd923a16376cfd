"""Effects that are learned from the groups get t tests on few degrees of freedom."""

import numpy as np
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
