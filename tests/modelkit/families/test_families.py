"""Other families, links and quadrature, against R, statsmodels, scipy and numerical derivatives."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import hetglmm
from _modelkit.mixed.data import group_rows
from hetglmm.design.response import read_counts, read_family, read_response
from hetglmm.inference.residuals import deviance_residuals
from tests.data import r_data
from tests.modelkit import simulated as f
from tests.modelkit.mixed.test_estimate_references import cbpp, grouseticks, reference
from tests.modelkit.simulated import central_differences, evaluate, fit_glmm

links = sm.families.links
GLMS = {
    f.PROBIT: sm.families.Binomial(links.Probit()),
    f.CLOGLOG: sm.families.Binomial(links.CLogLog()),
    f.NEGATIVE_BINOMIAL: sm.families.NegativeBinomial(alpha=0.16),
    f.GAUSSIAN_LOG: sm.families.Gaussian(links.Log()),
    f.GAMMA_LOG: sm.families.Gamma(links.Log()),
    f.GAMMA_INVERSE: sm.families.Gamma(),
}
CURVED = [f.BINOMIAL, f.POISSON, f.BETA, *GLMS]


def sample(family, n_groups=8, size=10, seed=0):
    """Arguments of `group_rows`, with a random intercept and slope, and weights."""
    rng = np.random.default_rng(seed)
    n = n_groups * size
    groups, X = np.arange(n) % n_groups, np.column_stack([np.ones(n), rng.uniform(-1, 1, (n, 2))])
    eta = X @ [-0.2 if family in (*f.BINOMIALS, f.BETA) else 2.5, 0.3, -0.2]
    eta += np.sum(X[:, :2] * 0.4 * rng.normal(size=(n_groups, 2))[groups], axis=1)
    trials = rng.integers(1, 4, n) * 1.0
    y = f.draw_responses(family, eta, trials, 0.16, rng)
    return {"y": y, "X": X, "Z": X[:, :2], "groups": groups, "family": family, "trials": trials}


def point(family, gamma, last=0.4):
    beta = [-0.1 if family in (*f.BINOMIALS, f.BETA) else 2.4, 0.2, -0.1]
    return np.array([*beta, *gamma, *[last] * (family in f.DISPERSED)])


def log_density(family, y, eta, trials, last):
    mean = family.mean(eta)
    if family in f.BINOMIALS:
        return stats.binom.logpmf(np.rint(y * trials), trials, mean)
    if family in f.GAMMAS:
        return stats.gamma.logpdf(y, trials / last**2, scale=mean * last**2 / trials)
    if family == f.NEGATIVE_BINOMIAL:
        return trials * stats.nbinom.logpmf(y, 1 / last, 1 / (1 + last * mean))
    if family == f.BETA:
        return trials * stats.beta.logpdf(y, mean * last, (1 - mean) * last)
    if family == f.POISSON:
        return trials * stats.poisson.logpmf(y, mean)
    return stats.norm.logpdf(y, mean, last / np.sqrt(trials))


@pytest.mark.parametrize(
    ("name", "data", "n_quad"),
    [
        ("grouseticks_nbinom2", lambda: grouseticks(f.NEGATIVE_BINOMIAL), 1),
        ("cbpp_agq25", cbpp, 25),
        ("grouseticks_poisson_agq25", grouseticks, 25),
    ],
)
def test_fit_matches_r(name, data, n_quad):
    r, fit = reference(name), fit_glmm(data(), [1], n_quad=n_quad)
    beta, errors = (np.array([*r[key].values()]) for key in ("coefficients", "std_errors"))
    assert fit.converged
    assert fit.loglik == pytest.approx(r["loglik"], abs=1e-4)
    assert np.all(np.abs(fit.beta - beta) < np.maximum(1e-3 * errors, 1e-4))
    assert_allclose(np.sqrt(fit.cov_params.diagonal()[: len(beta)]), errors, rtol=5e-3)
    assert_allclose(fit.covariance, r["random_effect_covariance"][0]["cov"], rtol=5e-3)
    assert 1 / np.prod(fit.extras) == pytest.approx(r["dispersion"], rel=1e-4)


@pytest.mark.parametrize("n_quad", [1, 3])
@pytest.mark.parametrize(
    ("family", "last"),
    [
        *((family, 0.4) for family in CURVED),
        (f.NEGATIVE_BINOMIAL, 1e-3),
        (f.GAMMA_LOG, 0.2),
        (f.BETA, 40.0),
    ],
)
def test_derivatives_match_central_differences(family, last, n_quad):
    data, at = group_rows(**sample(family)), point(family, [0.4, -0.1, 0.3], last)
    _, gradient, hessian = evaluate(data, [2], at, hessian=True, n_quad=n_quad)
    slopes = central_differences(
        lambda p: np.r_[evaluate(data, [2], p, n_quad=n_quad)[:2]], at, 1e-5
    )
    assert_allclose(gradient, slopes[:, 0], rtol=1e-5, atol=1e-4)
    assert_allclose(hessian, slopes[:, 1:], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("family", CURVED)
def test_quadrature_matches_a_fine_grid(family):
    s, at = sample(family, n_groups=1, size=5), point(family, [0.25, -0.1, 0.15])
    line = np.linspace(-5.5, 5.5, 441)
    u = np.stack(np.meshgrid(line, line), axis=-1).reshape(-1, 2)
    eta = s["X"] @ at[:3] + u @ np.array([[0.25, -0.1], [0, 0.15]]) @ s["Z"].T
    joint = log_density(family, s["y"], eta, s["trials"], 0.4).sum(axis=1) - 0.5 * (u**2).sum(
        axis=1
    )
    expected = special.logsumexp(joint[np.isfinite(joint)]) + np.log(0.025**2 / (2 * np.pi))
    assert evaluate(group_rows(**s), [2], at, n_quad=15)[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("family", GLMS)
def test_without_random_effects_it_is_the_glm(family):
    s = sample(family, size=30)
    fit = fit_glmm(group_rows(**{**s, "Z": s["Z"][:, :0]}), [])
    spec = GLMS[family]
    if family == f.NEGATIVE_BINOMIAL:
        spec = sm.families.NegativeBinomial(alpha=fit.extras[0])
    with pytest.MonkeyPatch.context() as patch:  # It warns of its own default gamma link.
        patch.setattr(spec, "safe_links", [type(spec.link)])
        glm = sm.GLM(s["y"], s["X"], spec, var_weights=s["trials"]).fit(tol=1e-13)
    assert fit.converged
    assert_allclose(fit.beta, glm.params, atol=1e-5)
    expected = log_density(family, s["y"], s["X"] @ fit.beta, s["trials"], fit.params[-1]).sum()
    assert fit.loglik == pytest.approx(expected, abs=1e-8)
    mean, scale = glm.fittedvalues, family.scale(fit.extras)
    rows = hetglmm.GLMM(s["y"], s["X"], family=family, weights=s["trials"]).matrices
    residuals = deviance_residuals(rows, mean, fit.extras)
    assert_allclose(residuals, glm.resid_deviance, atol=1e-7)
    weights = family.working_weights(mean, fit.extras)
    assert_allclose(weights * scale, spec.weights(mean), rtol=1e-7)


@pytest.mark.parametrize("n_quad", [1, 3])
@pytest.mark.parametrize("family", [*GLMS, f.BETA])
def test_a_fit_is_a_maximum_on_the_scale_of_the_data(family, n_quad):
    data = group_rows(**sample(family, n_groups=30, size=40))
    fit = fit_glmm(data, [2], n_quad=n_quad)
    loglik, gradient, hessian = evaluate(data, [2], fit.params, hessian=True, n_quad=n_quad)
    assert fit.converged and not fit.singular
    assert loglik == pytest.approx(fit.loglik, abs=1e-8)
    assert gradient @ fit.cov_params @ gradient < 1e-8
    assert_allclose(fit.cov_params @ hessian, -np.eye(len(gradient)), atol=1e-3)
    assert fit_glmm(data, [2], fit, n_quad=n_quad).loglik == pytest.approx(fit.loglik, abs=1e-8)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize("family", [f.GAUSSIAN_LOG, *f.GAMMAS])
def test_the_units_of_the_response_do_not_matter(family, unit):
    s = sample(family)
    fit, scaled = (fit_glmm(group_rows(**{**s, "y": s["y"] * c}), [2]) for c in (1.0, unit))
    assert scaled.converged
    assert scaled.loglik + 80 * np.log(unit) == pytest.approx(fit.loglik, abs=1e-7)


@pytest.mark.parametrize("n_quad", [1, 5])
def test_counts_without_overdispersion_end_at_the_poisson_fit(n_quad):
    s = sample(f.BINOMIAL, n_groups=20)
    s = {**s, "y": np.rint(3 * s["y"]) + 2 + s["groups"] % 7, "Z": s["Z"][:, :1]}
    poisson, fit = (
        fit_glmm(group_rows(**{**s, "family": family}), [1], n_quad=n_quad) for family in f.COUNTS
    )
    assert fit.converged and fit.extras[0] == 0.0
    assert fit.loglik == pytest.approx(poisson.loglik, abs=1e-8)
    assert_allclose(fit.cov_params[:-1, :-1], poisson.cov_params, atol=1e-6)


@pytest.mark.parametrize("eta", [-300.0, -30.0, -18.0, -8.0, 0.3, 3.0, 8.0, 40.0])
@pytest.mark.parametrize("family", [f.PROBIT, f.CLOGLOG])
def test_binomial_links_keep_their_digits_in_the_tails(family, eta):
    law = stats.norm if family == f.PROBIT else stats.gumbel_l
    for y, expected in ((1.0, law.logcdf(eta)), (0.0, law.logsf(eta))):
        below, terms, above = (
            np.array(family.terms[family.link](y, eta + h, np.zeros(0))) for h in (-1e-4, 0.0, 1e-4)
        )
        assert terms[0] == pytest.approx(expected, rel=1e-12, abs=1e-15)
        slopes = (above - below)[:4] / 2e-4 * [1, -1, 1, 1]
        assert_allclose(terms[1:], slopes, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("family", [f.PROBIT, f.CLOGLOG, f.NEGATIVE_BINOMIAL, f.GAUSSIAN_LOG])
def test_a_level_with_one_outcome_is_named_as_separating(family):
    s = sample(family, size=20)
    s["X"][:, 2] = s["X"][:, 2] > 0.6
    s["y"][s["X"][:, 2] == 1] = family in f.BINOMIALS
    fit = fit_glmm(group_rows(**s), [1, 1])
    assert fit.separating == (2,) and not fit.converged


@pytest.mark.parametrize("family", [*GLMS, f.BETA])
def test_means_over_groups_and_draws(family):
    for sd in (0.0, 0.2) if family == f.GAMMA_INVERSE else (0.0, 0.9, 1.1, 2.0):
        expected = integrate.quad(
            lambda z, sd=sd: family.mean(2.1 + sd * z) * stats.norm.pdf(z),
            -9,
            11,
        )[0]
        assert family.marginal_mean([2.1], sd)[0] == pytest.approx(expected, rel=1e-8)
    eta, rng = np.full(200_000, 0.5), np.random.default_rng(0)
    y, mean = (
        f.draw_responses(family, eta, 1.0, 0.3, rng),
        family.mean(0.5),
    )
    assert y.mean() == pytest.approx(mean, rel=0.01)
    assert y.var() == pytest.approx(family.variance(mean, f.extras(family, 0.3)), rel=0.02)


@pytest.mark.parametrize("n_quad", [0, 2.5, True, 51])
def test_unusable_numbers_of_points_are_refused(n_quad):
    with pytest.raises(ValueError, match="n_quad"):
        fit_glmm(group_rows(**sample(f.POISSON)), [2], n_quad=n_quad)


def test_families_and_links_are_read_by_name_or_from_statsmodels():
    assert [read_family(spec) for spec in GLMS.values()] == list(GLMS)
    assert read_family("Gamma").link == read_family(sm.families.Gamma).link == "inverse"
    assert read_family("negative binomial") == f.NEGATIVE_BINOMIAL
    assert read_family("binomial", "probit") == read_family("binomial", links.Probit())
    with pytest.raises(ValueError, match="risk ratios"):
        read_family("binomial", "log")


def test_a_proportion_with_its_trials_is_the_counts():
    t, family = r_data("lme4", "cbpp"), read_family("binomial", "probit")
    cases, size = t.incidence.to_numpy(float), t["size"].to_numpy(float)
    counts = read_counts({"cases": cases, "others": size - cases}, "y", t.index, family)
    weighted = read_response(np.round(cases / size, 3), "y", t.index, family, size)
    assert weighted.family == counts.family == family
    assert_allclose([weighted.y, weighted.trials], [counts.y, counts.trials], rtol=1e-15)
    for weights in (size + 1, size / 2, -size):
        with pytest.raises(ValueError, match="weights"):
            read_response(cases / size, "y", t.index, family, weights)


def test_unsuitable_responses_and_penalties_are_refused():
    table = pd.DataFrame({"y": [0.0, 1, 2, 5], "x": [1.0, 3, 2, 4], "g": [0, 0, 1, 1]})
    with pytest.raises(ValueError, match="must be positive"):
        hetglmm.GLMM.from_formula("y ~ x + (1 | g)", table, family="gamma")
    with pytest.raises(ValueError, match="Use GLMM"):
        hetglmm.PenalizedGLMM.from_formula("y ~ x + (1 | g)", table, family="negativebinomial")
