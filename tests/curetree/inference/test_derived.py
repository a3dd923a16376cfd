"""Hazards, restricted means and quantiles, against the curves that they come from."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from curetree import mixture_cure
from curetree.datasets import load_colon

COLON = load_colon().assign(years=lambda table: table.time / 365.25)
NEW = COLON[:4]
MODELS = {
    "cox": ("node4 + rx | cox(node4)", {"tail": "zero"}),
    "power": ("node4 + rx | cox(node4, strata(sex))", {"tail": "power"}),
    "weibull": ("node4 + rx | weibull(node4)", {}),
    "non-mixture": ("node4 + rx | gamma(node4)", {"mixture": False}),
    "centres": ("logit(node4, (1 | extent)) | lognormal(node4)", {}),
}


def fit(name):
    right, options = MODELS[name]
    return mixture_cure(f"Surv(years, status) ~ {right}", COLON, **options).fit()


@pytest.fixture(scope="module", params=MODELS)
def res(request):
    return fit(request.param)


@pytest.mark.parametrize("given", [None, 1.2])
def test_a_restricted_mean_is_the_area_under_survival(res, given):
    edges = np.union1d(np.linspace(0, 12, 4001), COLON.years)
    survival = res.predict(NEW, "survival", (edges[1:] + edges[:-1]) / 2, given).to_numpy()
    areas = [survival @ (np.diff(edges) * (edges[1:] <= end)) for end in (12, 0, 3)]
    assert_allclose(res.predict(NEW, "rmst", [12, 0, 3], given).T, areas, rtol=2e-5)


def test_a_quantile_is_where_survival_first_falls_so_far(res):
    found = res.predict(NEW, "quantile", q=[0.3, 0.1, 0.99])
    assert found.columns.name == "q" and np.isinf(found[0.99]).all()
    for label, time in found[0.3].items():
        before, after = res.predict(NEW.loc[[label]], "survival", [time * 0.99999, time]).iloc[0]
        assert before > 0.7 >= after - 1e-12


def test_a_quantiles_limits_are_where_the_band_falls_so_far():
    res = fit("weibull")
    lower, upper = (own.iloc[0, 0] for own in res.get_prediction(NEW, "quantile", q=0.3).limits())
    band = res.get_prediction(NEW[:1], "survival", [lower, upper]).limits()
    assert_allclose([band[0].iloc[0, 0], band[1].iloc[0, 1]], 0.7, atol=1e-4)


@pytest.mark.parametrize("name", ["weibull", "non-mixture", "centres"])
def test_a_smooth_hazard_is_the_slope_of_the_cumulative_one(name):
    res, times = fit(name), np.array([0.1, 2, 6])
    above, below = (res.predict(NEW, "cumhaz", times + step).to_numpy() for step in (1e-5, -1e-5))
    assert_allclose(res.predict(NEW, "hazard", times), (above - below) / 2e-5, rtol=1e-5)
    assert_allclose(
        res.predict(NEW, "hazard", times, given=1),
        res.predict(NEW, "hazard", times) * [0, 1, 1],
        rtol=1e-8,
    )


def test_a_steady_hazard_is_events_over_time_with_poissons_error():
    rng = np.random.default_rng(0)
    times = rng.exponential(2, 4000)
    table = {"t": times.clip(max=4), "d": times < 4}
    smooth, steps = (
        mixture_cure(f"Surv(t, d) ~ 0 | {k}()", table).fit() for k in ("exponential", "cox")
    )
    rate, one = table["d"].sum() / table["t"].sum(), {"any": [0]}
    found = smooth.get_prediction(one, "hazard", [0, 1, 50])
    assert_allclose(found.predicted.iloc[0], rate, rtol=1e-6)
    assert_allclose(found.se.iloc[0], rate / np.sqrt(table["d"].sum()), rtol=1e-3)
    windowed = steps.get_prediction(one, "hazard", [1, 3])
    assert (abs(windowed.predicted - rate) < 3 * windowed.se).all(axis=None)
    half = np.tanh(np.log(times[times < 4]).std() * table["d"].sum() ** -0.3)
    counts = [np.sum(abs(times / time - 1) < half) for time in (1, 3)]
    assert_allclose((windowed.se / windowed.predicted).iloc[0], np.power(counts, -0.5), rtol=0.02)
    exact = stats.chi2.ppf(0.025, 2 * np.array(counts)) / 2 / counts
    limits = windowed.summary_frame()
    assert_allclose(limits.ci_lower / windowed.predicted.to_numpy()[0], exact, rtol=0.005)


def test_with_yearly_visits_a_hazard_is_that_of_its_own_year():
    res = mixture_cure("Surv(ceiling(years), status) ~ 1 | 1", COLON).fit()
    cumhaz = res.predict(NEW, "cumhaz", [0, 1, 2, 3])
    assert_allclose(res.predict(NEW, "hazard", [0.5, 1.5, 2.5]), np.diff(cumhaz))


def test_errors_agree_with_the_resamples():
    res = fit("cox")
    boot = res.bootstrap(200, rng=0)
    for request in [
        {"which": "rmst", "times": [1, 5]},
        {"which": "rmst", "times": 5, "given": 1},
        {"which": "hazard", "times": [1, 3]},
        {"which": "quantile", "q": 0.2},
    ]:
        assert_allclose(*(one.get_prediction(NEW, **request).se for one in (boot, res)), rtol=0.2)


def test_an_incomplete_row_and_no_rows_are_answered(res):
    gappy = NEW.assign(node4=[np.nan, 1, 0, 1])
    for request in (
        {"which": "rmst", "times": 2},
        {"which": "hazard", "times": 2},
        {"which": "quantile", "q": 0.1},
    ):
        frame = res.get_prediction(gappy, **request).summary_frame()
        assert frame.iloc[0].isna().all() and frame.iloc[1:].notna().all(axis=None)
        assert res.get_prediction(gappy[:1], **request).summary_frame().isna().all(axis=None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"which": "quantile", "q": 50}, "between 0 and 1"),
        ({"which": "quantile", "times": 1}, "q="),
        ({"which": "survival", "q": 0.5}, "q= is for"),
        ({"which": "rmst", "times": np.inf}, "the cured never"),
        ({"which": "relative"}, "needs a model with background"),
    ],
)
def test_bad_requests(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit("weibull").predict(NEW, **arguments)
