"""Every distribution, in every form of the model, against R and against SciPy's densities."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import curetree
from curetree import mixture_cure
from curetree.datasets import load_colon, load_nwtco
from curetree.latency.gamma import GENERALIZED
from tests.references import cases
from tests.references.tables import deaths

COLON, DEATHS = load_colon().assign(years=lambda table: table.time / 365.25), deaths()
FLEXSURV, FLEXSURVCURE = cases("flexsurv"), cases("recorded/flexsurvcure")
WEIGHTED_COX = FLEXSURV.pop("weighted_cox")
KINDS = {
    "exp": "exponential",
    "weibullPH": "weibull",
    "lnorm": "lognormal",
    "llogis": "loglogistic",
}

pytestmark = pytest.mark.filterwarnings("ignore::curetree.FollowUpWarning")


def assert_same_tests(res, case):
    """Signs and order differ between the two, and each coefficient's z does not."""
    theirs = np.abs(np.divide(*([*case[key].values()] for key in ("estimates", "std_errors"))))
    assert_allclose(np.sort(np.abs(res.params / res.bse)), np.sort(theirs), rtol=5e-3, atol=1e-3)


@pytest.mark.parametrize("name", FLEXSURVCURE)
def test_flexsurvcure_is_matched_or_bettered(name):
    case = FLEXSURVCURE[name]
    latency = f"{KINDS.get(case['dist'], case['dist'])}(node4" + ", shape='node4'" * (
        "shape" in name
    )
    formula = f"Surv(years, status) ~ node4 | {latency})"
    res = mixture_cure(formula, COLON, mixture=case["mixture"]).fit()
    assert res.converged
    if name == "gompertz_non_mixture":  # R's ran off towards no cure.
        assert res.llf > case["loglik"] + 4
        return
    assert_allclose(res.llf, case["loglik"], rtol=0, atol=1e-4)
    assert_allclose(-res.params["incidence:node4"], case["estimates"]["node4"], atol=2e-4)
    assert_same_tests(res, case)


@pytest.mark.parametrize("name", FLEXSURV)
def test_without_cure_it_is_flexsurv(name):
    case, patient = FLEXSURV[name], {"treated": 1, "node4": 0}
    formula = f"Surv(years, status) ~ 0 | {case['latency']}"
    res = mixture_cure(formula, DEATHS, background=case.get("background")).fit()
    assert res.converged and res.cure_fraction == 0
    assert_allclose(res.llf, case["loglik"], rtol=0, atol=1e-4)
    assert_same_tests(res, case)
    for which in "survival", "hazard", "rmst":
        assert_allclose(res.predict(patient, which, case["times"]).iloc[0], case[which], rtol=1e-3)
    assert_allclose(res.predict(patient, "quantile", q=0.25), case["quantile"], rtol=1e-3)


def test_without_cure_a_weighted_cox_model_is_coxphs():
    res = mixture_cure(
        "Surv(years, status) ~ 0 | cox(treated, node4)", DEATHS, weights="weight"
    ).fit()
    assert_allclose(res.params, list(WEIGHTED_COX["estimates"].values()), atol=1e-6)
    # R's sandwich has no correction for leverage.
    assert_allclose(res.bse, list(WEIGHTED_COX["std_errors"].values()), rtol=0.02)
    assert res.tail == "flat"


def spline_law(knots, level, gammas):
    def log_cumhaz(time):
        x, value = np.log(time), level + gammas[0] * np.log(time)
        for knot, gamma in zip(knots[1:-1], gammas[1:], strict=True):
            share = (knots[-1] - knot) / (knots[-1] - knots[0])
            cubes = [np.maximum(x - k, 0) ** 3 for k in (knot, knots[0], knots[-1])]
            value = value + gamma * (cubes[0] - share * cubes[1] - (1 - share) * cubes[2])
        return value

    return lambda time: np.exp(-np.exp(log_cumhaz(time)))


def lasting(kind, linear, shape, rest, knots):
    """1 − F as a function of time, from the documented parameters."""
    scale, positive = np.exp(linear), np.exp(shape)
    if kind == "flexible":
        return spline_law(knots, linear, [shape, *rest])
    if kind == "gengamma":
        (q,) = rest
        return stats.gengamma(q**-2, q / positive, scale=scale * (q * q) ** (positive / q)).sf
    return {
        "weibull": lambda t: np.exp(-scale * t**positive),
        "gompertz": lambda t: np.exp(-scale * np.expm1(shape * t) / shape),
        "lognormal": stats.lognorm(positive, scale=scale).sf,
        "loglogistic": stats.fisk(1 / positive, scale=scale).sf,
        "gamma": stats.gamma(positive, scale=scale).sf,
    }[kind]


@pytest.mark.filterwarnings("ignore:The data give no finite", "ignore:The fit did NOT")
@pytest.mark.parametrize("background", [None, "other"])
@pytest.mark.parametrize("mixture", [True, False])
@pytest.mark.parametrize(
    "kind", ["weibull", "gompertz", "lognormal", "loglogistic", "gamma", "gengamma", "flexible"]
)
def test_the_likelihood_and_its_derivatives_are_those_of_the_definition(kind, mixture, background):
    table = DEATHS[::3].assign(entry=lambda own: own.years.clip(upper=1) * (own.index % 2) / 2)
    formula = f"Surv(entry, years, status) ~ treated | {kind}(node4, shape='node4')"
    model = mixture_cure(formula, table, mixture=mixture, background=background)
    res = model.fit()
    time, node4 = table.years.to_numpy(), table.node4.to_numpy()

    def loglik(params):
        cure = special.expit(-params[0] - params[1] * table.treated.to_numpy())
        shape = params[4] + params[-1] * node4
        law = lasting(kind, params[2] + params[3] * node4, shape, params[5:-1], res.knots)

        def survival(time):
            return cure + (1 - cure) * law(time) if mixture else cure ** (1 - law(time))

        ratios = [np.log(survival(time * (1 + k * 1e-3))) for k in (-2, -1, 1, 2)]
        hazard = np.dot([-1, 8, -8, 1], ratios) / (12e-3 * time)
        hazard += table.other.to_numpy() if background else 0.0
        entered = np.where(table.entry > 0, survival(table.entry.to_numpy() + 1e-300), 1.0)
        return np.sum(np.log(survival(time) / entered)) + np.log(hazard[table.status > 0]).sum()

    # Away from the maximum, where a wrong term of the Hessian cannot vanish.
    start = {"gompertz": [0.1], "gengamma": [-0.1, 0.6], "flexible": [1.5, 0.02, 0.01]}
    params = np.array([0.5, -0.4, -1 if kind in ("weibull", "gompertz", "flexible") else 0.8, 0.3])
    params = np.concatenate((params, start.get(kind, [0.2]), [0.1]))
    assert_allclose(model.loglike(params), loglik(params), rtol=1e-9)
    score = approx_fprime(params, loglik, 1e-5, centered=True)
    assert_allclose(model.score(params), score, atol=2e-3, rtol=1e-4)
    hessian = approx_hess(params, loglik, 3e-4)
    assert_allclose(model.hessian(params), hessian, atol=0.01, rtol=2e-3)


@pytest.mark.parametrize("q", [-8.0, -0.7, -0.0041, -0.0039, 0.0, 1e-7, 0.0039, 0.0041, 0.3, 5.0])
def test_the_generalized_gamma_integrates_its_own_density_through_the_log_normal(q):
    def hazards(u):
        return GENERALIZED.hazards(np.atleast_1d(u), [0.0, 0.0, q])[:2]

    def density(u):
        cumhaz, log_rate = hazards(u)
        return np.exp(log_rate - cumhaz)[0]

    ends = np.array([-2.0, -0.3, 0.0, 0.4, 0.6]) * (np.sign(q) or 1)
    lasted = np.exp(-hazards(ends)[0])
    between = [integrate.quad(density, a, b)[0] for a, b in itertools.pairwise(ends)]
    assert_allclose(-np.diff(lasted), between, atol=2e-9)
    if abs(q) < 1e-6:
        assert_allclose(lasted, special.ndtr(-ends), atol=1e-7)


@pytest.mark.parametrize("q", [-6.0, -0.5, 0.001, 1.0])
def test_a_table_of_the_gamma_law_gives_what_each_row_would(q):
    u = np.linspace(-3, 3, 9001) + 0.001
    tabled, direct = (GENERALIZED.hazards(own, [0.0, 0.0, q]).cumhaz for own in (u, u[::900]))
    assert_allclose(tabled[::900], direct, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("kind", ["exponential", "gompertz", "gamma", "gengamma", "flexible"])
def test_the_unit_of_time_changes_no_answer(kind):
    shape = ", shape='node4'" * (kind != "exponential")
    years, days = (
        mixture_cure(f"Surv({time}, status) ~ rx | {kind}(node4{shape})", COLON).fit()
        for time in ("years", "time")
    )
    assert_allclose(years.llf - COLON.status.sum() * np.log(365.25), days.llf, rtol=1e-9)
    assert_allclose(years.incidence_params, days.incidence_params, atol=1e-5)
    assert_allclose(years.cure_fraction_conf_int(), days.cure_fraction_conf_int(), atol=0.01)
    areas = years.predict(COLON[:5], "rmst", 12), days.predict(COLON[:5], "rmst", 12 * 365.25)
    assert_allclose(areas[0] * 365.25, areas[1], rtol=1e-5)


def test_a_spline_on_one_df_is_the_weibull():
    line, weibull = (
        mixture_cure(f"Surv(years, status) ~ rx | {latency}", COLON).fit()
        for latency in ("flexible(node4, df=1)", "weibull(node4)")
    )
    assert_allclose(line.llf, weibull.llf)
    assert_allclose(line.params["latency:gamma1"], np.exp(weibull.params["latency:log_shape"]))


def test_a_splines_survival_never_rises_where_the_data_would_have_it_rise():
    # The hazard of other causes is far over what the late deaths show.
    table = DEATHS.assign(other=DEATHS.other + 0.08)
    res = mixture_cure("Surv(years, status) ~ 0 | flexible(df=4)", table, background="other").fit()
    curve = res.predict({"any": [0]}, "survival", np.geomspace(0.01, 200, 500)).iloc[0]
    assert res.converged and (np.diff(curve) <= 0).all()
    assert res.predict({"any": [0]}, "hazard", 8).iloc[0, 0] < 1e-4


def test_a_fit_that_runs_towards_no_cure_says_so():
    times = stats.invweibull(1.2).ppf((np.arange(400) + 0.5) / 400)
    table = {"t": times.clip(max=4), "d": times < 4}
    with pytest.warns() as caught:
        res = mixture_cure("Surv(t, d) ~ 1 | gengamma()", table, mixture=False).fit()
    assert curetree.FollowUpWarning in {own.category for own in caught}
    assert "not identified" in " ".join(res.summary().notes)


def test_no_ratio_is_shown_for_a_variable_that_moves_the_shape():
    formula = "Surv(years, status) ~ 1 | weibull(rx, node4, shape='rx')"
    res = mixture_cure(formula, COLON).fit()
    rows = {row[0]: row[-3] for row in res.summary().tables[-1].lines[1:]}
    assert [name for name, ratio in rows.items() if ratio] == ["node4"]
    assert res.wald_test_terms().table.df_constraint["latency:log_shape(rx)"] == 2


def test_a_spline_that_is_held_from_falling_says_so():
    table = load_nwtco().assign(bad=lambda own: own.histol == "unfavourable")
    for latency, is_held in ("flexible(bad, shape='bad')", True), ("flexible(bad, df=1)", False):
        res = mixture_cure(f"Surv(edrel, rel) ~ 0 | {latency}", table).fit()
        assert ("held at 0" in " ".join(res.summary().notes)) == is_held


@pytest.mark.parametrize(
    ("change", "right"),
    [
        (". ~ . + node4", "0 | weibull(rx + node4)"),
        (". ~ . - rx | .", "0 | weibull(rx)"),
        (". ~ . + node4 | .", "logit(node4) | weibull(rx)"),
    ],
)
def test_update_brings_in_cure_only_when_asked_and_with_an_intercept(change, right):
    res = mixture_cure("Surv(years, status) ~ 0 | weibull(rx)", COLON).fit()
    assert res.update(change).model.formula == f"Surv(years, status) ~ {right}"


@pytest.mark.parametrize(
    ("right", "options", "message"),
    [
        ("1 | cox()", {"mixture": False}, "needs a parametric latency"),
        ("1 | aft(age)", {"background": np.zeros(929)}, "needs a parametric latency"),
        ("spline(age) | weibull()", {"mixture": False}, "takes a regression"),
        ("1 | weibull()", {"mixture": "no"}, "True or False"),
        ("1 | exponential(shape='sex')", {}, "no setting 'shape'"),
        ("1 | weibull(shape=3)", {}, "terms in quotes"),
        ("1 | weibull(shape='sexx')", {}, "Did you mean 'sex'"),
        ("1 | weibull(age, shape='sex')", {}, "depend on the unit"),
        ("1 | exp(sex)", {}, "write exponential"),
        ("1 | flexible(df=0)", {}, "df"),
        ("1 | flexible(df=21)", {}, "limit is 20"),
        ("0 | cox(age)", {"tail": "zero"}, "stays flat"),
        ("logit((1 | extent)) | gamma()", {}, "no random effects"),
        ("logit((1 | extent)) | weibull()", {"weights": "age"}, "no random effects"),
    ],
)
def test_what_cannot_be_fitted_is_refused(right, options, message):
    with pytest.raises(Exception, match=message):
        mixture_cure(f"Surv(years, status) ~ {right}", COLON, **options)


def test_too_few_distinct_times_for_a_spline_are_refused():
    with pytest.raises(ValueError, match="Lower df"):
        mixture_cure("Surv(ceiling(years), status) ~ 1 | flexible(df=5)", COLON)
