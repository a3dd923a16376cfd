"""Cox likelihoods against risk sets written out in full, integrated by brute force."""

import numpy as np
import pytest
from scipy import optimize, special
from statsmodels.tools.numdiff import approx_fprime

from _modelkit.mixed.cox.data import cox_data
from _modelkit.mixed.fit import fit_mixed
from _modelkit.mixed.integrals import PROPAGATION, Rule
from _modelkit.mixed.likelihood import Likelihood
from _modelkit.mixed.sparse.data import GroupingFactor
from _modelkit.survival.hazard import RiskSets, Times


class Rows:
    def __init__(self, n_groups, size, sd=0.7, strata="one", late=False, ties=None, seed=0):
        rng, n = np.random.default_rng(seed), n_groups * size
        self.g, self.x = np.arange(n_groups).repeat(size), rng.normal(size=n)
        self.z = self.x if strata == "each" else np.ones(n)
        eta = 0.5 * self.x + sd * rng.normal(size=n_groups)[self.g] * self.z
        time, end = rng.exponential(np.exp(-eta)), rng.exponential(3, n)
        self.event, self.stop = 1.0 * (time < end), np.minimum(time, end)
        self.start = self.stop * rng.uniform(-0.5, 0.5, n).clip(min=0) * late
        if ties:
            self.start, self.stop = np.floor(4 * self.start), np.ceil(4 * self.stop)
        self.stratum = {"one": 0 * self.g, "each": self.g, "two": np.arange(n) % 2}[strata]
        self.times = Times(self.stop, self.start if late else None, self.stratum, ties or "efron")

    def data(self, *others, slope=False):
        Z = np.c_[self.z, self.x] if slope else self.z[:, None]
        factors = [GroupingFactor(self.g, Z, [Z.shape[1]])]
        factors += [GroupingFactor(codes, np.ones((len(Z), 1)), [1]) for codes in others]
        risk_sets = RiskSets(self.times, self.event, np.ones(len(Z)))
        return cox_data(risk_sets, self.x[:, None], factors, np.zeros(len(Z)))

    def partial(self, eta):
        """Efron's log-likelihood, for each row of `eta`."""
        total = 0.0
        for stratum, time in {
            *zip(self.stratum[self.event > 0], self.stop[self.event > 0], strict=True)
        }:
            at_risk = (self.stratum == stratum) & (self.start < time) & (time <= self.stop)
            tied = at_risk & (self.stop == time) & (self.event > 0)
            for share in np.arange(tied.sum()) / tied.sum():
                total -= np.log(np.exp(eta) @ (at_risk - share * tied))
            total += eta @ tied
        return total


def nodes(count):
    z, weights = special.roots_hermitenorm(count)
    return z, np.log(weights / weights.sum())


@pytest.mark.parametrize(
    "options", [{}, {"late": True}, {"ties": "efron"}, {"strata": "two"}], ids=str
)
@pytest.mark.parametrize("sd", [0.0, 0.3, 0.8])
def test_the_likelihood_is_the_partial_one_integrated_over_all_groups_at_once(options, sd):
    rows = Rows(3, 40, sd=0.4, **options)
    z, logs = nodes(40)
    # Only the differences between the groups matter, so two dimensions hold them.
    contrasts = np.linalg.qr(np.ones((3, 1)), "complete")[0][:, 1:]
    effects = np.stack(np.meshgrid(z, z), axis=-1).reshape(-1, 2) @ contrasts.T
    values = rows.partial(0.4 * rows.x + sd * effects[:, rows.g])
    exact = special.logsumexp(values + np.add.outer(logs, logs).ravel())
    found = Likelihood(rows.data(), n_quad=15)([0.4, sd])[0]
    # The baseline is integrated out to the order of one over the events of a group.
    assert found == pytest.approx(exact, abs=0.1 if sd else 1e-8)


@pytest.mark.parametrize("options", [{}, {"late": True, "ties": "efron"}], ids=str)
def test_a_baseline_for_each_group_is_integrated_exactly(options):
    rows, (z, logs), exact = Rows(4, 15, strata="each", **options), nodes(100), 0.0
    for k in range(4):
        eta = 0.4 * rows.x + 0.6 * np.outer(z, rows.x * (rows.g == k))
        exact += special.logsumexp(rows.partial(eta) + logs) - rows.partial(0.4 * rows.x)
    exact += rows.partial(0.4 * rows.x)
    assert Likelihood(rows.data(), n_quad=25)([0.4, 0.6])[0] == pytest.approx(exact, abs=1e-6)


def test_pairs_reach_the_maximum_over_every_jump_of_a_likelihood_on_a_grid():
    rows, (z, logs) = Rows(30, 2, sd=1.0, late=True), nodes(60)
    times = np.sort(rows.stop[rows.event > 0])
    lived = (rows.start[:, None] < times) & (times <= rows.stop[:, None])
    eta = 0.4 * rows.x[:, None] + 1.2 * z

    def depth(log_jumps):
        terms = rows.event[:, None] * eta - (lived @ np.exp(log_jumps))[:, None] * np.exp(eta)
        by_pair = terms.reshape(30, 2, -1).sum(axis=1) + logs
        posterior = special.softmax(by_pair, axis=1)[rows.g]
        slope = (posterior * np.exp(eta)).sum(axis=1) @ lived * np.exp(log_jumps) - 1
        return -special.logsumexp(by_pair, axis=1).sum() - (log_jumps + 1).sum(), slope

    best = optimize.minimize(depth, -np.log(lived.sum(axis=0)), jac=True, tol=1e-10)
    likelihood = Likelihood(rows.data(), n_quad=40)
    value, jumps = likelihood([0.4, 1.2])[0], likelihood.jumps(np.array([0.4, 1.2]))
    levels = likelihood._integral.integrator.search.levels
    assert value - levels.value == pytest.approx(-best.fun, abs=1e-6)
    assert np.ptp(np.log(jumps) - best.x) < 1e-4


@pytest.mark.parametrize(
    ("options", "others", "rule", "tolerance"),
    [
        ({"late": True, "ties": "efron"}, None, 1, 1e-6),
        ({"strata": "two", "ties": "breslow"}, "crossed", 1, 1e-6),
        ({"strata": "two"}, None, 9, 1e-5),
        ({}, "nested", 9, 1e-3),
        ({"strata": "each"}, None, 15, 1e-3),
    ],
    ids=str,
)
def test_derivatives_are_those_of_the_profile(options, others, rule, tolerance):
    rows = Rows(8, 12, **options)
    codes = {None: [], "crossed": [np.arange(96) // 2 % 5], "nested": [rows.g // 2]}[others]
    has_slope = others is None and options.get("strata") != "each"
    likelihood = Likelihood(rows.data(*codes, slope=has_slope), n_quad=rule)
    params = np.array([0.4, 0.6, 0.2, 0.3])[: 2 + len(codes) + 2 * has_slope]
    _, gradient, hessian = likelihood(params, hessian=True)
    slopes = approx_fprime(params, lambda x: np.append(*likelihood(x)[:2]), 2e-3, centered=True)
    np.testing.assert_allclose(gradient, slopes[0], atol=100 * tolerance)
    np.testing.assert_allclose(hessian, slopes[1:], atol=5e-3 * np.abs(hessian).max())


def test_expectation_propagation_and_quadrature_find_one_maximum():
    data = Rows(60, 3, sd=1.2, strata="two", late=True).data()
    exact, propagated = (fit_mixed(data, n_quad=rule) for rule in (25, Rule(PROPAGATION)))
    assert exact.converged and propagated.converged
    errors = np.sqrt(exact.cov_params.diagonal())
    assert (np.abs(propagated.params - exact.params) < 0.1 * errors).all()
