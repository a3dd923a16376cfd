"""The integrated likelihood and its derivatives, against sums written out in full."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import curetree
from curetree.centres.fitting import centred, settle
from curetree.datasets import simulate_centres
from curetree.likelihood.em import are_apart, evaluate, maximize, try_step
from curetree.likelihood.information import expand
from curetree.likelihood.shifted import shifted_row

pytestmark = pytest.mark.filterwarnings("ignore::curetree.FollowUpWarning")

LINKS = {"logit": special.expit, "probit": special.ndtr, "cloglog": lambda a: -np.expm1(-np.exp(a))}
BOTH = "logit(arm, (1 | centre)) | cox(arm, (1 | centre))"


def trial(n=240, centres=12, delayed=False, **spread):
    table = simulate_centres(n, centres, 3, **{"incidence_sd": 1.0, "latency_sd": 0.6, **spread})
    entry = np.random.default_rng(0).uniform(-0.4, 0.4, n).clip(0) * delayed
    return table.assign(entry=entry).query("t > entry")


def fit(right, table, **options):
    return curetree.mixture_cure(f"Surv(entry, t, d) ~ {right}", table, **options).fit()


def grid(covariance, points=61):
    z = np.linspace(-6, 6, points)
    nodes = np.stack(np.meshgrid(z, z), axis=-1).reshape(-1, 2)
    values, vectors = np.linalg.eigh(covariance)
    effects = nodes @ (vectors * np.sqrt(values.clip(0))).T
    return effects.T[..., None], special.log_softmax(-0.5 * (nodes**2).sum(axis=1))


def summed(table, logs, uncured, density, lasted, entered):
    """Nodes by patients, to the log-likelihood."""
    seen = np.where(table.d, uncured * density, 1 - uncured + uncured * lasted)
    rows = np.log(seen + 1e-300) - np.log(1 - uncured + uncured * entered + 1e-300)
    by_centre = rows @ (table.centre.to_numpy()[:, None] == np.unique(table.centre))
    return special.logsumexp(by_centre + logs[:, None], axis=0).sum()


def parametric_loglik(table, link, law, params, covariance):
    (first, second), logs = grid(covariance)
    arm, (g0, g1, b0, b1, last) = table.arm.to_numpy(), params
    eta, spread = b0 + b1 * arm + second, np.exp(last)
    times = {
        "weibull": lambda: stats.weibull_min(spread, scale=np.exp(-eta / spread)),
        "lognormal": lambda: stats.lognorm(spread, scale=np.exp(eta)),
        "loglogistic": lambda: stats.fisk(1 / spread, scale=np.exp(eta)),
    }[law]()
    with np.errstate(all="ignore"):
        curves = times.pdf(table.t), times.sf(table.t), times.sf(table.entry)
    return summed(table, logs, LINKS[link](g0 + g1 * arm + first), *curves)


@pytest.mark.parametrize("link", range(3))
@pytest.mark.parametrize("law", range(3))
def test_a_rows_derivatives_match_differences(link, law):
    steps = 1e-5 * np.eye(2)
    for event in 0.0, 1.0:
        point = np.array([0.3, -0.4])
        in_a, in_u, aa, au, uu, _ = shifted_row(link, law, event, *point)[1]
        ends = [[shifted_row(link, law, event, *(point + s * h)) for s in (1, -1)] for h in steps]
        assert_allclose([in_a, in_u], [(a[0] - b[0]) / 2e-5 for a, b in ends], atol=1e-8)
        second = [np.subtract(b[1][:2], a[1][:2]) / 2e-5 for a, b in ends]
        assert_allclose([[aa, au], [au, uu]], second, atol=1e-8)


@pytest.mark.parametrize(
    ("link", "law", "delayed"),
    [("logit", "weibull", True), ("probit", "lognormal", False), ("cloglog", "loglogistic", True)],
)
def test_a_parametric_fit_has_the_likelihood_of_brute_force(link, law, delayed):
    table = trial(delayed=delayed)
    res = fit(f"{link}(arm, (1 | centre)) | {law}(arm, (1 | centre))", table)
    expected = parametric_loglik(table, link, law, res.params, res.cov_re["centre"].to_numpy())
    assert res.converged and not res.is_singular
    assert res.llf == pytest.approx(expected, abs=3e-3)


def test_the_estimates_and_errors_are_those_of_brute_force():
    table = trial(120, 30).assign(entry=0.0)
    res = fit("logit(arm, (1 | centre)) | weibull(arm)", table)
    z = np.linspace(-7, 7, 71)[:, None]
    arm, t, logs = (
        table.arm.to_numpy(),
        table.t.to_numpy(),
        special.log_softmax(-(z[:, 0] ** 2) / 2),
    )

    def loglik(v):
        cumhaz = t ** np.exp(v[4]) * np.exp(v[2] + v[3] * arm)
        density = np.exp(v[4] - cumhaz) * cumhaz / t
        uncured = special.expit(v[0] + v[1] * arm + v[5] * z)
        return summed(table, logs, uncured, density, np.exp(-cumhaz), 1.0)

    best = optimize.minimize(lambda v: -loglik(v), [0, 0, 0, 0, 0, 1.0]).x
    sd = res.variance_components().estimate.iloc[0]
    assert_allclose([*res.params, sd], best, atol=1e-3)
    hessian = optimize.approx_fprime(best, lambda v: optimize.approx_fprime(v, loglik, 1e-5), 1e-4)
    assert_allclose(res.bse, np.sqrt(np.linalg.inv(-hessian).diagonal()[:5]), rtol=3e-3)


def test_a_cox_fit_has_the_likelihood_of_brute_force():
    table = trial(delayed=True)
    res = fit(BOTH, table, tail="zero")
    (first, second), logs = grid(res.cov_re["centre"].to_numpy())
    times, baseline = res.baseline_survival.index, np.append(0, -np.log(res.baseline_survival))
    at_exit, at_entry = (times.searchsorted(table[name], "right") for name in ("t", "entry"))
    (g0, g1, beta), arm = res.params, table.arm.to_numpy()
    risk = np.exp(beta * arm + second)
    lasted = np.exp(-baseline[at_exit] * risk) * (table.t.to_numpy() <= times[-1])
    density = np.diff(baseline)[at_exit - 1] * risk * lasted
    uncured = special.expit(g0 + g1 * arm + first)
    expected = summed(table, logs, uncured, density, lasted, np.exp(-baseline[at_entry] * risk))
    assert res.llf == pytest.approx(expected, abs=3e-3)


@pytest.mark.parametrize(
    ("right", "centres", "tail"),
    [
        (BOTH, 4, "zero"),
        (BOTH, 100, "power"),
        ("probit(arm, (arm || centre)) | cox(arm, strata(age > 0), (1 | centre))", 12, "zero"),
    ],
)
def test_the_information_is_the_curvature_of_the_profile_over_the_baseline(right, centres, tail):
    table = trial(400, centres, delayed=True)
    table["t"] = np.ceil(table.t * 20) / 20
    problem = curetree.mixture_cure(f"Surv(entry, t, d) ~ {right}", table, tail=tail).problem
    rows, best = problem.rows, problem.solve(problem.rows).fit
    here = expand(rows, best)
    information = here.information + here.bend
    for direction in np.random.default_rng(0).normal(size=(2, len(here.score))):
        step = 0.1 * direction / np.sqrt(direction @ information @ direction)
        moved = (try_step(rows, best, here, sign * step, 1.0) for sign in (1, -1))
        up, down = (maximize(rows, one, baseline_only=True).fit.objective for one in moved)
        assert (up - down) / 0.2 == pytest.approx(0, abs=0.02)
        assert (2 * best.objective - up - down) / 0.01 == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("latency", ["cox", "lognormal"])
def test_without_variation_the_fit_is_the_plain_one(latency):
    one = trial(60, 1, incidence_sd=0, latency_sd=0)
    table = one.loc[one.index.repeat(5)].assign(centre=np.tile(range(5), 60))
    plain = fit(f"logit(arm) | {latency}(arm)", table)
    res = fit(f"logit(arm, (1 | centre)) | {latency}(arm, (1 | centre))", table)
    assert res.is_singular and not res.cov_re["centre"].to_numpy().any()
    assert res.llf == pytest.approx(plain.llf, abs=1e-7)
    assert_allclose(res.params, plain.params, atol=1e-4)
    assert_allclose(res.bse, plain.bse, rtol=1e-4)
    assert res.cure_fraction == pytest.approx(plain.cure_fraction, abs=1e-5)
    ours, theirs = (f.get_prediction(table[:9], "survival", [0.5, 1]) for f in (res, plain))
    assert_allclose(ours.se, theirs.se, rtol=1e-3)
    limits = res.variance_components().iloc[:2]
    assert (limits.ci_lower == 0).all() and limits.ci_upper.between(0.01, 1).all()


def test_a_centre_drawn_twice_counts_as_two_centres():
    table = trial(120, 6)
    right = "Surv(t, d) ~ logit(arm, (1 | centre)) | weibull(arm, (1 | centre))"
    problem = curetree.mixture_cure(right, table).problem
    drawn = problem.solve(problem.rows.reweighted(np.array([0, 2.0, 0, 1, 1, 3, 1])[table.centre]))
    copies = [
        table[table.centre == k].assign(centre=j) for j, k in enumerate([1, 1, 3, 4, 5, 5, 5, 6])
    ]
    written_out = curetree.mixture_cure(right, pd.concat(copies)).fit()
    assert drawn.fit.objective == pytest.approx(written_out.llf, abs=2e-3)


def test_a_finer_rule_changes_nothing_in_pairs():
    problem = curetree.mixture_cure(
        f"Surv(t, d) ~ {BOTH}", trial(300, 150, incidence_sd=2.0)
    ).problem
    found = problem.solve(problem.rows)
    finer = centred(found.fit).but(points=(35, 35))
    exact = maximize(problem.rows, evaluate(problem.rows, found.fit.incidence, finer))
    gap = exact.params - found.params
    assert max(centred(found.fit).points) > 4
    assert gap @ exact.information @ gap < 0.05**2


def test_a_new_centres_predictions_integrate_over_both_effects():
    res = fit("probit(arm, (1 | centre)) | lognormal(arm, (1 | centre))", trial())
    (first, second), logs = grid(res.cov_re["centre"].to_numpy())
    (g0, g1, b0, b1, log_scale), weights = res.params, np.exp(logs)

    def curves(first, second, times):
        uncured = special.ndtr(g0 + g1 + first)
        lasted = stats.lognorm(np.exp(log_scale), scale=np.exp(b0 + b1 + second)).sf(times)
        return 1 - uncured, 1 - uncured + uncured * lasted

    cure, survival = (weights @ one for one in curves(first, second, [0.5, 2]))
    new = {"arm": 1}
    assert_allclose(res.predict(new), cure, rtol=1e-6)
    assert_allclose(res.predict(new, "survival", [0.5, 2]).iloc[0], survival, rtol=1e-6)
    assert_allclose(res.predict(new, given=0.5), cure / survival[0], rtol=1e-6)
    latency = res.predict(new, "latency", [0.5, 2]).iloc[0]
    assert_allclose(latency, (survival - cure) / (1 - cure), rtol=1e-6)
    own = curves(*res.random_effects["centre"].loc[3], [0.5, 2])[1]
    assert_allclose(res.predict({**new, "centre": 3}, "survival", [0.5, 2]).iloc[0], own)


def test_the_signs_of_the_covariances_factor_make_no_second_maximum():
    problem = curetree.mixture_cure(f"Surv(t, d) ~ {BOTH}", trial()).problem
    first = problem.solve(problem.rows)
    flipped = centred(first.fit).but(gamma=-centred(first.fit).gamma)
    second = maximize(problem.rows, evaluate(problem.rows, first.fit.incidence, flipped))
    assert second.converged and not are_apart(first, second)


def test_a_climb_leaves_a_variance_of_zero():
    problem = curetree.mixture_cure(f"Surv(t, d) ~ {BOTH}", trial()).problem
    best = problem.solve(problem.rows).fit
    flat = evaluate(problem.rows, best.incidence, centred(best).but(gamma=np.zeros((2, 2))))
    assert settle(problem.rows, flat).fit.objective == pytest.approx(best.objective, abs=2e-3)
