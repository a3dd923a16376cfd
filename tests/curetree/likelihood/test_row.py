"""The cure likelihood of a row, by hand and against numerical derivatives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.tools.numdiff import approx_fprime, approx_hess

from _modelkit.survival.followup import FollowUp
from curetree.likelihood import row


def one_row(event, log_odds, entry_cumhaz, cumhaz, log_hazard, weight=1.0):
    rows = FollowUp(np.ones(1), np.full(1, float(event)), np.full(1, weight), np.arange(1))
    odds, before, *at_exit = np.array([[log_odds], [entry_cumhaz], [cumhaz], [log_hazard]])
    return row.posterior(rows, odds, before if entry_cumhaz else np.empty(0), *at_exit)


# π = 3/4, and the uncured have the hazard 2 and the survival 1/6 at exit. If theirs is 1/3 at
# entry, the population's is 1/4 + 1/4 there and 1/4 + 1/8 at exit.
@pytest.mark.parametrize(
    ("event", "at_entry", "likelihood", "expected"),
    [
        (1, 1, 1 / 4, [1, 3 / 4, 3 / 4, 1, 0]),
        (0, 1, 3 / 8, [1 / 3, 3 / 4, 3 / 4, 5 / 6, 0]),
        (1, 1 / 3, 1 / 2, [1, 3 / 4, 1 / 2, 1, 2 / 3]),
        (0, 1 / 3, 3 / 4, [1 / 3, 3 / 4, 1 / 2, 5 / 6, 2 / 3]),
    ],
)
def test_a_row_by_hand(event, at_entry, likelihood, expected):
    found = one_row(event, np.log(3), -np.log(at_entry), np.log(6), np.log(2), weight=5.0)
    assert_allclose(found.loglik, 5 * np.log(likelihood))
    assert_allclose(np.ravel(found[:5]), expected)
    held, _, _ = row.held_row(3 / 4, 1 / 4, float(event), *map(float, expected[3:]))
    assert_allclose(held * (2 / 6 if event else 1), likelihood)


def test_the_populations_survival_by_hand():
    log_odds, cumhaz = np.log([3.0, 3.0]), np.log([3.0, 6.0])
    assert_allclose(row.survival(log_odds, cumhaz), [1 / 2, 3 / 8])
    assert_allclose(row.log_survival(log_odds, cumhaz), np.log([1 / 2, 3 / 8]))
    assert_allclose(expit(row.log_odds_given(log_odds, cumhaz)), [1 / 2, 1 / 3])


@pytest.mark.parametrize(
    ("log_odds", "entry_cumhaz", "cumhaz", "loglik", "uncured"),
    [
        (0.0, 0.0, np.inf, np.log(1 / 2), 0.0),  # outlived the zero tail, and so is cured
        (0.0, np.inf, np.inf, 0.0, 0.0),  # entered after it, and says nothing
        (900.0, 0.0, 900.0, np.log(2) - 900, 1 / 2),  # both explanations underflow
        (950.0, 50.0, 950.0, np.log(2) - 900, 1 / 2),
    ],
)
def test_extreme_censored_rows(log_odds, entry_cumhaz, cumhaz, loglik, uncured):
    found = one_row(0, log_odds, entry_cumhaz, cumhaz, np.nan)
    assert_allclose([found.loglik, found.uncured[0]], [loglik, uncured])


@pytest.mark.parametrize("event", [0, 1])
def test_the_derivatives_are_numerical_ones(event):
    def loglik(point):
        return one_row(event, *point, weight=3.0).loglik

    point = np.array([0.7, 0.4, 1.3, -0.2])
    found = one_row(event, *point)
    (w, v), (w0, v0) = (row.Exposure.of(3.0, one)[:2] for one in (found.uncured, found.entered))
    to_exit, to_entry, to_hazard = np.array([[1, 0, -1, 0], [1, -1, 0, 0], [0, 0, 0, 1]])
    gradient = 3 * event * to_hazard + w * to_exit - w0 * to_entry
    hessian = v * np.outer(to_exit, to_exit) - v0 * np.outer(to_entry, to_entry)
    assert_allclose(gradient, approx_fprime(point, loglik, centered=True), atol=1e-8)
    assert_allclose(hessian, approx_hess(point, loglik), atol=1e-5)

    uncured = expit(0.7)
    _, slope, _ = row.held_row(uncured, 1 - uncured, float(event), *np.ravel(found[3:5]))
    assert_allclose(3 * slope * uncured * (1 - uncured), gradient[0])


def test_the_held_information_is_the_variance_of_the_slope():
    uncured, failed, missed = 0.6, 0.8, 0.3
    chance = uncured * (failed - missed) / (1 - uncured * missed)  # of an event while followed
    (_, down, information), (_, up, _) = (
        row.held_row(uncured, 1 - uncured, event, failed, missed) for event in (0.0, 1.0)
    )
    assert_allclose(information, chance * up**2 + (1 - chance) * down**2)


def test_the_gain_from_a_change_in_the_probability_is_exact():
    held = np.array([[1, 0, 0], [1, 0.8, 0.5], [0.3, 0.6, 0.0]])
    old, new = np.array([[0.2, 0.5, 0.9], [0.7, 0.1, 0.4]])
    (before, slope, _), (after, _, _) = (
        row.held_rows(p, 1 - p, *held, np.empty((3, 3))) for p in (old, new)
    )
    assert_allclose(row.held_gain(old, new - old, slope, held[2]), np.log(after / before))
