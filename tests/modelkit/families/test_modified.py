"""The kernels of the families with side predictors, against SciPy and numerical derivatives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from _modelkit import families as f
from _modelkit.mixed.data import group_rows
from _modelkit.mixed.terms import add_normalizer, row_slopes, row_terms, side_terms

NB, BB = f.NegativeBinomial("log"), f.BetaBinomial("logit")
TRIALS = 60.0


def dispersed(base):
    return f.Dispersed(base.link, base, ("d",))


def inflated(base):
    return f.ZeroInflated(base.link, base, ("z",))


def with_zeros(log_mass, y, zeta):
    return np.logaddexp(
        special.log_expit(-zeta) + log_mass, special.log_expit(zeta) + np.log(y == 0)
    )


def beta_binomial(y, mean, log_phi):
    shapes = np.exp(log_phi) * np.array([mean, 1 - mean])
    return stats.betabinom.logpmf(round(y * TRIALS), TRIALS, *shapes)


def negative(y, eta, theta):
    return stats.nbinom.logpmf(y, theta, theta / (theta + np.exp(eta)))


def between(law, y, eta, cuts):
    edges = np.r_[-np.inf, cuts, np.inf] - eta
    return np.log(law.cdf(edges[int(y) + 1]) - law.cdf(edges[int(y)]))


SHARES, COUNTS = np.array([0, 1, 7, 45, 60]) / TRIALS, [0, 1, 30]
# Each family, with responses, its extras on the kernels' scale, and its log density.
CASES = {
    "logit levels": (
        f.Ordinal("logit", (1, 2, 3, 4)),
        range(4),
        [-1, 0.2, 0.21],
        lambda *a: between(stats.logistic, *a),
    ),
    "probit levels": (
        f.Ordinal("probit", (1, 2, 3, 4)),
        range(4),
        [-1, 0.2, 2],
        lambda *a: between(stats.norm, *a),
    ),
    "beta-binomial": (BB, SHARES, [1.5], lambda y, e, x: beta_binomial(y, special.expit(e), x[0])),
    "probit beta-binomial": (
        f.BetaBinomial("probit"),
        SHARES,
        [6.0],
        lambda y, e, x: beta_binomial(y, special.ndtr(e), x[0]),
    ),
    "theta": (dispersed(NB), COUNTS, [0.7], lambda y, e, x: negative(y, e, np.exp(x[0]))),
    "sigma": (
        dispersed(f.Gaussian("log")),
        [-1, 2],
        [0.7],
        lambda y, e, x: stats.norm.logpdf(y, np.exp(e), np.exp(x[0]) / TRIALS**0.5),
    ),
    "shape": (
        dispersed(f.Gamma("log")),
        [0.3, 2],
        [-2.0],
        lambda y, e, x: stats.gamma.logpdf(y, (a := TRIALS * np.exp(x[0])), scale=np.exp(e) / a),
    ),
    "zeros, Poisson": (
        inflated(f.Poisson("log")),
        COUNTS,
        [-1.0],
        lambda y, e, x: with_zeros(stats.poisson.logpmf(y, np.exp(e)), y, x[0]),
    ),
    "zeros, alpha": (
        inflated(NB),
        COUNTS,
        [0.5, 0.4],
        lambda y, e, x: with_zeros(negative(y, e, 1 / x[1]), y, x[0]),
    ),
    "zeros, theta": (
        inflated(dispersed(NB)),
        COUNTS,
        [-2.0, 1.0],
        lambda y, e, x: with_zeros(negative(y, e, np.exp(x[1])), y, x[0]),
    ),
    "zeros, phi": (
        inflated(BB),
        SHARES,
        [-2.0, 1.0],
        lambda y, e, x: with_zeros(beta_binomial(y, special.expit(e), x[1]), y, x[0]),
    ),
}


def one_row(family, y):
    trials = 1.0 if family.weights_are_repeats else TRIALS
    return group_rows([float(y)], np.ones((1, 1)), np.ones((1, 0)), [0], family, trials=trials)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("eta", [-3.0, 0.4, 2.0])
def test_the_density_is_scipys_and_its_derivatives_are_its_own(name, eta):
    family, responses, extras, log_density = CASES[name]
    extras, step, count = np.array(extras, dtype=float), 1e-6, len(extras)
    for y in responses:
        data = one_row(family, y)

        def terms(eta, extras, data=data):
            return np.append(*row_terms(data.at(extras), np.array([eta])))

        def beside(extras, one, other, data=data):
            return side_terms(data.at(extras), np.array([eta]), 1.0, one, other)[:, 0]

        own = terms(eta, extras)
        whole = own[0] + data.constant + add_normalizer(data, extras, np.zeros(1))
        with np.errstate(divide="ignore"):
            assert whole == pytest.approx(log_density(y, eta, extras), rel=1e-9, abs=1e-10)
        close = {"rtol": 1e-5, "atol": 1e-7 * np.abs(own).max()}
        slopes = (terms(eta + step, extras) - terms(eta - step, extras)) / (2 * step)
        assert_allclose(own[1:], slopes[:4] * [1, -1, 1, 1], **close)
        found, sides = np.zeros(data.sides.shape[1] + 1), data.at(extras).sides[0]
        value = row_slopes(data.density, float(y), eta, sides, found)
        expected = [*own[:2], *(beside(extras, one, one)[0] for one in range(count))]
        assert_allclose(data.weights * np.append(value, found[: count + 1]), expected, atol=1e-11)
        for other, move in enumerate(step * np.eye(count)):
            slopes = (terms(eta, extras + move) - terms(eta, extras - move)) / (2 * step)
            assert_allclose(beside(extras, other, other)[:4], slopes[:4], **close)
            for one in range(count):
                change = beside(extras + move, one, one) - beside(extras - move, one, one)
                rounding = 1e-7 * np.abs(beside(extras, one, one)[:4]).max()
                found, expected = beside(extras, one, other)[4:], change[:3] / (2 * step)
                assert_allclose(found, expected, rtol=1e-5, atol=rounding)


@pytest.mark.parametrize("name", CASES)
def test_draws_have_the_familys_moments_and_distribution(name):
    family, _, extras, _ = CASES[name]
    n, rng = 40_000, np.random.default_rng(0)
    trials = np.full(n, 1.0 if family.weights_are_repeats else TRIALS)
    pairs = zip(family.extras, extras, strict=True)
    reported = [extra.reported.back(value) for extra, value in pairs]
    values = family.row_values(reported, np.ones((n, family.n_coefficients)), trials)
    mean = family.mean(np.full(n, 0.4))
    y = family.draw(mean, trials, values, rng)
    variance = family.variance(mean, values)[0] / trials[0]
    assert abs(y.mean() - family.expected(mean, values)[0]) < 4 * np.sqrt(variance / n)
    assert y.var() == pytest.approx(variance, rel=0.05)
    counts = np.rint(y * trials) if family.is_binomial else y
    below = family.distribution(mean, trials, values).cdf(np.full(n, np.median(counts)))
    assert np.mean(counts <= np.median(counts)) == pytest.approx(below[0], abs=0.01)


@pytest.mark.parametrize(("link", "law"), [("logit", stats.logistic), ("probit", stats.norm)])
def test_levels_far_in_either_tail_keep_their_digits(link, law):
    family, cuts = f.Ordinal(link, (1, 2, 3)), np.array([0.0, 1.0])
    for eta, mass in (-25.0, law.sf(25) - law.sf(26)), (26.0, law.cdf(-25) - law.cdf(-26)):
        value = row_terms(one_row(family, 1).at(cuts), np.array([eta]))[0]
        assert value == pytest.approx(np.log(mass), rel=1e-12)
        assert family.probabilities(np.array([eta]), cuts)[0, 1] == pytest.approx(
            mass, rel=1e-9, abs=0
        )
