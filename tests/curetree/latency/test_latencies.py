"""Parametric and rank latencies, strata and delayed entry, against independent likelihoods."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from patsy import PatsyError
from scipy import optimize, special, stats
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import SurvfuncRight
from statsmodels.tools.numdiff import approx_fprime, approx_hess
from statsmodels.tools.sm_exceptions import PerfectSeparationWarning

from _modelkit.survival.followup import sort_rows
from _modelkit.survival.kaplan_meier import kaplan_meier
from _modelkit.survival.tail import ZERO
from curetree import MixtureCure, mixture_cure
from curetree.datasets import load_bmt
from curetree.latency.cox import start_cox
from curetree.latency.gehan import minimize_gehan
from curetree.likelihood.em import em_step, evaluate
from tests.references import cases
from tests.references.tables import colon

PARAMETRIC = ["weibull", "lognormal", "loglogistic"]
KINDS = ["cox", "aft", *PARAMETRIC]


def cohort(n, seed, late=False):
    """logit π = 0.5 + z, and a Weibull latency of shape 1.5 with a log hazard ratio of 0.5 x."""
    rng = np.random.default_rng(seed)
    z, x, site = rng.normal(size=n), rng.normal(size=n), rng.choice(list("abc"), n)
    onset = (rng.exponential(size=n) * np.exp(-0.5 * x)) ** (1 / 1.5)
    onset[rng.random(n) > special.expit(0.5 + z)] = np.inf
    entry = rng.uniform(-0.4, 1.2, n).clip(0) * late
    leaves = entry + rng.uniform(0, 8, n)
    table = {"entry": entry, "t": np.minimum(onset, leaves), "d": onset <= leaves}
    return pd.DataFrame({**table, "z": z, "x": x, "site": site})[onset > entry]


DATA, LATE = cohort(240, 1), cohort(330, 2, late=True)


def test_weibull_matches_optim_in_r():
    reference = cases("weibull_cure")["colon"]
    formula = "Surv(years, status) ~ treated + sex + age | weibull(treated, sex, age)"
    res = mixture_cure(formula, colon()).fit()
    for found, name in (res.params, "coefficients"), (res.bse, "observed_information_se"):
        parts = reference[name]
        expected = {f"{p}:{k}": v for p in ("incidence", "latency") for k, v in parts[p].items()}
        expected["latency:log_shape"] = parts["log_shape"]
        assert found.to_dict() == pytest.approx(expected, abs=1e-5)
    assert res.llf == pytest.approx(reference["loglik"], abs=1e-7)
    for expected in reference["predictions"]:
        curve = res.predict(expected["covariates"], "survival", reference["times"])
        assert_allclose(curve.iloc[0], expected["survival_population"], atol=1e-5)


def test_weibull_without_covariates_matches_lifelines():
    reference = cases("recorded/lifelines")["weibull_bmt"]
    res = mixture_cure("Surv(t, d) ~ 1 | weibull()", load_bmt()).fit()
    intercept, shape = res.latency_params["Intercept"], np.exp(res.latency_params["log_shape"])
    found = [res.cure_fraction, np.exp(-intercept / shape), shape]
    assert_allclose(found, list(reference["coefficients"].values()), rtol=1e-3)
    errors = reference["observed_information_se"]
    assert res.cure_fraction_se == pytest.approx(errors["cured_fraction_"], rel=1e-3)
    assert shape * res.bse["latency:log_shape"] == pytest.approx(errors["rho_"], rel=1e-3)
    assert res.llf == pytest.approx(reference["loglik"], abs=1e-4)


def test_aft_matches_a_plain_em_in_r():
    expected = cases("plain_em")["aft"]["coefficients"]
    res = mixture_cure("Surv(years, status) ~ treated | aft(treated)", colon()).fit()
    assert res.converged
    assert res.latency_params.to_dict() == pytest.approx(expected["latency"], abs=1e-6)
    assert res.incidence_params.to_dict() == pytest.approx(expected["incidence"], abs=1e-4)


def test_rank_minimiser_matches_a_linear_program():
    data = DATA.iloc[:45].sort_values("t")
    rows, x = sort_rows(data.t.to_numpy(), data.d.to_numpy()), data[["x", "z"]].to_numpy()
    uncured = np.where(data.d, 1.0, np.linspace(0.9, 0.1, len(data)))
    i, j = (a.ravel() for a in np.meshgrid(np.flatnonzero(data.d), np.arange(len(data))))
    program = optimize.linprog(
        np.append([0, 0], uncured[j]),
        -np.column_stack((x[j] - x[i], np.eye(len(i)))),
        np.log(rows.time[i] / rows.time[j]),
        bounds=[(None, None)] * 2 + [(0, None)] * len(i),
    )
    assert_allclose(minimize_gehan(rows, x, uncured, np.zeros(2)), program.x[:2], atol=1e-7)


def test_aft_recovers_the_truth_and_has_bootstrap_errors_only():
    res = mixture_cure("Surv(t, d) ~ z | aft(x, z)", cohort(4000, 3)).fit()
    assert res.converged
    assert_allclose(res.params, [0.5, 1, -0.5 / 1.5, 0], atol=0.12)
    assert_allclose(res.latency_params, [-0.5 / 1.5, 0], atol=0.05)
    small = mixture_cure("Surv(t, d) ~ z | aft(x)", DATA).fit()
    assert small.bse.isna().all() and np.isnan(small.llf)
    assert 0.03 < small.bootstrap(20, rng=0).bse["latency:x"] < 0.15


@pytest.mark.parametrize("kind", PARAMETRIC)
@pytest.mark.parametrize("data", [DATA, LATE], ids=["from 0", "late"])
def test_parametric_likelihood_and_derivatives_match_scipy(kind, data):
    data = data.assign(t=30 * data.t, entry=30 * data.entry, x=data.x + 2)

    def direct(params):
        uncured = special.expit(params[0] + params[1] * data.z.to_numpy())
        linear, spread = params[2] + params[3] * data.x.to_numpy(), np.exp(params[4])
        law, shape, scale = {
            "weibull": (stats.weibull_min, spread, np.exp(-linear / spread)),
            "lognormal": (stats.lognorm, spread, np.exp(linear)),
            "loglogistic": (stats.fisk, 1 / spread, np.exp(linear)),
        }[kind]
        at_exit, at_entry = 1 - uncured * law.cdf([data.t, data.entry], shape, scale=scale)
        seen = np.where(data.d, uncured * law.pdf(data.t, shape, scale=scale), at_exit)
        return np.log(seen / at_entry).sum()

    model = mixture_cure(f"Surv(entry, t, d) ~ z | {kind}(x)", data)
    res = model.fit()
    best = res.params.to_numpy()
    assert res.converged and res.llf == pytest.approx(direct(best), abs=1e-8)
    assert_allclose(res.bse, np.diag(np.linalg.inv(-approx_hess(best, direct))) ** 0.5, rtol=1e-4)
    away = best + 0.05
    assert_allclose(model.score(away), approx_fprime(away, direct, centered=True), rtol=1e-5)
    assert_allclose(model.hessian(away), approx_hess(away, direct), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("ties", ["breslow", "efron"])
def test_cox_step_with_strata_and_entry_matches_phreg(ties):
    data = LATE.assign(t=np.ceil(LATE.t * 4), entry=np.floor(LATE.entry * 4) + 0.5)
    data = data[(data.entry < data.t) & (data.t <= 4)].sort_values("t")
    site = pd.factorize(data.site)[0]
    rows = sort_rows(data.t.to_numpy(), data.d.to_numpy(), entry=data.entry.to_numpy())
    cox = start_cox(rows, np.column_stack((data.x, data.z, site)), ZERO, ties, 3)
    for _ in range(8):
        cox = cox.update(rows, np.ones(len(data)))
    peer = PHReg(data.t, data[["x", "z"]], data.d, data.entry.to_numpy(), site, ties=ties).fit()
    assert_allclose(cox.params, peer.params, atol=1e-7)


def test_cox_with_late_entry_maximises_the_full_likelihood():
    data = LATE.assign(t=np.ceil(LATE.t * 3), entry=np.floor(LATE.entry * 3))
    times = np.unique(data.t[data.d])
    t, entry, d, z, x = (data[name].to_numpy() for name in ("t", "entry", "d", "z", "x"))

    def direct(params):
        uncured, risk = special.expit(params[0] + params[1] * z), np.exp(params[2] * x)
        jumps = np.exp(params[3:])

        def survival(when):
            return np.exp(-risk * ((times <= when[:, None]) @ jumps)) * (when <= times[-1])

        event = uncured * survival(t) * risk * ((times == t[:, None]) @ jumps)
        seen = np.where(d, event, 1 - uncured + uncured * survival(t))
        return -np.log(seen / (1 - uncured + uncured * survival(entry))).sum()

    peer = optimize.minimize(direct, np.zeros(3 + len(times)), jac="3-point", tol=1e-7)
    res = mixture_cure("Surv(entry, t, d) ~ z | cox(x, ties='breslow')", data).fit()
    assert res.converged and res.llf == pytest.approx(-peer.fun, abs=1e-7)
    assert_allclose(res.params, peer.x[:3], atol=1e-4)
    covariance = np.linalg.inv(approx_hess(peer.x, direct))
    assert_allclose(res.cov_params(), covariance[:3, :3], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("tail", ["zero", "power"])
@pytest.mark.parametrize("incidence", ["logit", "probit", "cloglog"])
def test_efron_strata_and_entry_have_a_consistent_loglike(incidence, tail):
    data = LATE.assign(t=np.ceil(LATE.t * 8), entry=np.floor(LATE.entry * 8))
    formula = f"Surv(entry, t, d) ~ {incidence}(z) | cox(x, strata(site), ties='efron')"
    model = mixture_cure(formula, data, tail=tail)
    res = model.fit()
    best = res.params.to_numpy()
    assert res.converged and model.loglike(best) == pytest.approx(res.llf, abs=1e-8)
    assert_allclose(model.score(best), 0, atol=1e-3)
    away = best + 0.05
    slope = approx_fprime(away, model.loglike, 1e-4, centered=True)
    assert_allclose(model.score(away), slope, rtol=1e-4)
    curvature = approx_fprime(away, model.score, 1e-3, centered=True)
    assert_allclose(model.hessian(away), curvature, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("kind", ["cox", "weibull"])
def test_late_entry_recovers_the_incidence_at_time_zero(kind):
    data = cohort(8000, 4, late=True)
    res = mixture_cure(f"Surv(entry, t, d) ~ z | {kind}(x)", data).fit()
    names = ["incidence:Intercept", "incidence:z", "latency:x"]
    assert (abs(res.params[names] - [0.5, 1, 0.5]) < 3 * res.bse[names]).all()
    naive = mixture_cure(f"Surv(t, d) ~ z | {kind}(x)", data).fit()
    assert naive.params["incidence:Intercept"] < 0.2


@pytest.mark.parametrize("kind", ["cox", "weibull"])
def test_em_steps_alone_climb_to_the_summit_under_late_entry(kind):
    problem = mixture_cure(f"Surv(entry, t, d) ~ z | {kind}(x)", LATE).problem
    rows, best = problem.rows, problem.solve(problem.rows).fit
    fit = evaluate(rows, best.incidence.at(np.zeros(2)), best.latency)
    for _ in range(60):
        fit, before = em_step(rows, fit), fit.objective
        assert fit.objective >= before - 1e-9
    assert fit.objective == pytest.approx(best.objective, abs=1e-5)


def test_kaplan_meier_allows_for_late_entry():
    curve = kaplan_meier(sort_rows(*(LATE[c].to_numpy() for c in "td"), entry=LATE.entry.values))
    assert_allclose(curve.survival, SurvfuncRight(LATE.t, LATE.d, entry=LATE.entry).surv_prob)


def test_strata_with_their_own_coefficients_are_separate_fits():
    res = mixture_cure("Surv(entry, t, d) ~ 0 + site | site:x + strata(site)", LATE).fit()
    llf = 0
    for site, group in LATE.groupby("site"):
        alone = mixture_cure("Surv(entry, t, d) ~ 1 | x", group).fit()
        llf += alone.llf
        names = [f"incidence:site[{site}]", f"latency:site[{site}]:x"]
        assert_allclose(res.params[names], alone.params, atol=1e-4)
        assert_allclose(res.bse[names], alone.bse, rtol=1e-4)
        baseline = alone.baseline_survival
        assert_allclose(res.baseline_survival[site][baseline.index], baseline, atol=1e-5)
        together, apart = (r.get_prediction(group, "survival", [0.5, 1, 9]) for r in (res, alone))
        assert_allclose(together.predicted, apart.predicted, atol=1e-5)
        assert_allclose(together.se, apart.se, atol=1e-5)
    assert res.llf == pytest.approx(llf, abs=1e-7)


def test_strata_cross_and_are_read_from_new_rows():
    data = DATA.assign(arm=(DATA.z > 0) * 1.0, both=DATA.site + (DATA.z > 0).astype(str))
    data = data[data.both != "aTrue"]
    res = mixture_cure("Surv(t, d) ~ z | x + strata(site, arm)", data).fit()
    assert res.llf == pytest.approx(mixture_cure("Surv(t, d) ~ z | strata(both)+x", data).fit().llf)
    copy = pickle.loads(pickle.dumps(res))
    assert_allclose(copy.predict(data, "survival", [1]), res.predict(None, "survival", [1]))
    for site, message in ("a", "site, arm = 'a, 1"), ("q", "'site' holds 'q'"):
        with pytest.raises(ValueError, match=message):
            res.predict({"x": 0, "site": site, "arm": 1.0}, "latency", [1])


@pytest.mark.parametrize(
    "right", ["strata(site) | x", "z | weibull(strata(site))", "z | x:strata(site)"]
)
def test_misplaced_strata_are_refused(right):
    with pytest.raises(PatsyError, match="by itself in cox"):
        mixture_cure(f"Surv(t, d) ~ {right}", DATA)


def test_a_stratum_without_events_is_named():
    data = DATA.assign(d=DATA.d & (DATA.site != "b"))
    res = mixture_cure("Surv(t, d) ~ z | x + strata(site)", data).fit()
    assert res.converged and "no events where site = 'b'" in res.summary().as_text()


def test_impossible_models_are_refused():
    with pytest.raises(ValueError, match="neither delayed entry"):
        mixture_cure("Surv(entry, t, d) ~ z | aft(x)", LATE)
    with pytest.raises(ValueError, match="tail of its own"):
        mixture_cure("Surv(t, d) ~ z | weibull(x)", DATA, tail="zero")
    with pytest.raises(ValueError, match="very time of entry"):
        mixture_cure("Surv(t, t, d) ~ z | x", DATA)


@pytest.mark.parametrize("kind", KINDS)
class TestEveryLatency:
    @staticmethod
    def fit(kind, data, terms="x", **options):
        res = mixture_cure(f"Surv(t, d) ~ z | {kind}({terms})", data, **options).fit()
        assert res.converged
        return res

    def test_arrays_give_the_formula_fit(self, kind):
        data = DATA if kind == "aft" else LATE
        model = MixtureCure(
            data.t, data[["x"]], data.d, data[["z"]], entry=data.entry, latency=kind
        )
        res = mixture_cure(f"Surv(entry, t, d) ~ z | {kind}(x)", data).fit()
        pd.testing.assert_series_equal(model.fit().params, res.params)

    def test_a_tree_finds_a_step_beside_it(self, kind):
        data = cohort(900, 5, late=kind != "aft")
        data = data.assign(d=data.d & (data.site != "a"), t=data.t.where(data.site != "a", 9))
        res = mixture_cure(f"Surv(entry, t, d) ~ tree(z, site) | {kind}(x)", data).fit()
        truth = np.where(data.site == "a", 0, special.expit(0.5 + data.z))
        assert res.converged and np.mean((res.predict(which="uncured") - truth) ** 2) < 0.01

    def test_times_are_checked(self, kind):
        with pytest.raises(ValueError, match="negative in rows"):
            self.fit(kind, DATA.assign(t=DATA.t - 0.2))
        with pytest.raises(ValueError, match="after exit"):
            mixture_cure(f"Surv(t + 1, t, d) ~ z | {kind}(x)", DATA)
        at_zero = DATA.iloc[:2].assign(t=0.0, d=False)
        same = self.fit(kind, pd.concat([DATA, at_zero]))
        assert_allclose(same.predict(DATA), self.fit(kind, DATA).predict(), atol=1e-4)
        instant = pd.concat([DATA, at_zero.assign(d=True)])
        if kind == "cox":
            self.fit(kind, instant)
        else:
            with pytest.raises(ValueError, match="log of time"):
                self.fit(kind, instant)

    def test_heavy_ties_in_any_order_or_as_weights(self, kind):
        tied = DATA.assign(t=np.ceil(DATA.t * 2), x=DATA.x.round(), z=DATA.z.round())
        res = self.fit(kind, tied)
        assert_allclose(self.fit(kind, tied.iloc[::-1]).params, res.params, atol=1e-6)
        counts = tied.groupby(["t", "d", "x", "z"]).size().reset_index(name="n")
        assert_allclose(self.fit(kind, counts, freq_weights="n").params, res.params, atol=1e-5)

    def test_units_and_origins_do_not_matter(self, kind):
        res = self.fit(kind, DATA)
        moved = DATA.assign(t=pd.to_timedelta(DATA.t * 365.25, "D"), x=DATA.x + 1e5)
        other = self.fit(kind, moved)
        assert other.params["latency:x"] == pytest.approx(res.params["latency:x"], abs=1e-5)
        assert_allclose(other.bse["latency:x"], res.bse["latency:x"], rtol=1e-4)
        curves = other.predict(moved, "survival", [100, 365.25])
        assert_allclose(curves, res.predict(DATA, "survival", [100 / 365.25, 1]), atol=1e-5)

    def test_predictions_fall_from_one_to_the_cure_rate(self, kind):
        res, new = self.fit(kind, DATA, "x, site"), DATA.iloc[:9]
        times = np.array([2, 0, 1e9, 0.3, 1])
        curves = res.predict(new, "survival", times)
        assert list(curves.columns) == list(times) and (curves[0] == 1).all()
        assert (np.diff(curves.sort_index(axis=1)) <= 0).all()
        assert_allclose(curves[1e9], res.predict(new), atol=1e-9)
        cure, latency = res.predict(new), res.predict(new, "latency", [1])[1]
        assert_allclose(curves[1], cure + (1 - cure) * latency)
        assert_allclose(res.predict(new, "cumhaz", [1])[1], -np.log(curves[1]))
        assert_allclose(res.predict(new, given=1), cure / curves[1])
        censored = DATA[~DATA.d]
        posterior = res.predict(censored, "uncured", given="t")
        assert_allclose(posterior, res.posterior_uncured[censored.index], atol=1e-9)
        with pytest.raises(ValueError, match="'site' holds 'q'"):
            res.predict(new.assign(site="q"), "survival", [1])

    def test_a_level_without_events_is_named(self, kind):
        with pytest.warns(PerfectSeparationWarning, match="site"):
            res = self.fit(kind, DATA.assign(d=DATA.d & (DATA.site != "b")), "x, site")
        assert res.unsettled == ["latency:site[T.b]"] and res.params.abs().max() < 100

    def test_the_summary_says_what_a_ratio_means(self, kind):
        ratio = "hazard ratio" if kind in ("cox", "weibull") else "time ratio"
        assert ratio in self.fit(kind, DATA).summary().as_text()
