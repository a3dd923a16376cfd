"""Small simulated mixed models for the tests of the likelihood engine."""

import numpy as np

from _modelkit.families import Beta, Binomial, Gamma, Gaussian, NegativeBinomial, Poisson
from _modelkit.mixed.fit import fit_mixed
from _modelkit.mixed.grouped.likelihood import log_likelihood
from _modelkit.mixed.likelihood import Likelihood
from _modelkit.mixed.sparse.data import Levels, MixedData
from _modelkit.numerics.trust_region import maximize

BINOMIAL, PROBIT, CLOGLOG = BINOMIALS = [Binomial(link) for link in Binomial.terms]
POISSON, NEGATIVE_BINOMIAL = COUNTS = [Poisson("log"), NegativeBinomial("log")]
GAUSSIAN, GAUSSIAN_LOG, BETA = Gaussian("identity"), Gaussian("log"), Beta("logit")
GAMMA_LOG, GAMMA_INVERSE = GAMMAS = [Gamma("log"), Gamma("inverse")]
DISPERSED = [GAUSSIAN, GAUSSIAN_LOG, *GAMMAS, NEGATIVE_BINOMIAL, BETA]
FAMILIES = [BINOMIAL, POISSON, GAUSSIAN]


def extras(family, dispersion):
    """From σ², alpha or 1/phi."""
    value = (
        dispersion**0.5 if family.is_scaled else 1 / dispersion if family == BETA else dispersion
    )
    return [value] * len(family.extras)


def draw_responses(family, eta, trials, dispersion, rng):
    trials = np.broadcast_to(np.asarray(trials, dtype=float), np.shape(eta))
    return family.draw(family.mean(eta), trials, extras(family, dispersion), rng)


def simulated(family, sds, n_groups=30, size=12, seed=0, intercept=0.3):
    """Arguments of `group_rows`: four fixed columns, the first of them random, rows unsorted."""
    rng = np.random.default_rng(seed)
    n, q = n_groups * size, len(sds)
    groups = rng.permutation(np.arange(n) % n_groups)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, 3))])
    effects = rng.normal(size=(n_groups, q)) * sds
    eta = X @ [intercept, 0.5, -0.4, 0.0] + np.sum(X[:, :q] * effects[groups], axis=1)
    y = draw_responses(family, eta, np.ones(n), 1.0, rng)
    return {"y": y, "X": X, "Z": X[:, :q], "groups": groups, "family": family}


def one_factor(rows, blocks):
    sizes = np.diff(rows.starts)
    codes, owners = np.arange(len(sizes)).repeat(sizes), np.zeros(len(rows.Zt), dtype=int)
    return MixedData(rows, Levels(codes[None], [len(sizes)], owners), blocks)


def fit_glmm(rows, blocks, start=None, **options):
    return fit_mixed(one_factor(rows, blocks), start, **options)


def evaluate(rows, blocks, params, hessian=False, n_quad=1):
    return Likelihood(one_factor(rows, blocks), n_quad=n_quad)(params, hessian)


def climb(data, layout, params, work, tolerance, most):
    """Newton's method on the Laplace likelihood, without any conditioning."""

    def objective(point):
        return log_likelihood(data, layout, point, work)

    return maximize(objective, params, work, tolerance, most, data.constant)


def central_differences(function, point, step=1e-4):
    """The derivatives of `function`, with one row for each entry of `point`."""
    moves = step * np.eye(len(point))
    return np.array([(function(point + h) - function(point - h)) / (2 * step) for h in moves])
