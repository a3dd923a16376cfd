"""Tukey's and Dunnett's laws, against SciPy and exact integrals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.stats.multitest import multipletests

from _modelkit.results.multiplicity import adjusted
from _modelkit.results.ranges import range_tail


@pytest.mark.parametrize("n_means", [2, 3, 12])
@pytest.mark.parametrize("df", [1.0, 4.5, 300.0])
def test_the_studentized_range_is_scipys(n_means, df):
    q = np.array([0.1, 2.0, 5.0, 7.0])
    expected = stats.studentized_range.sf(q, n_means, df)
    assert_allclose(range_tail(q, n_means, np.full(4, df)), expected, rtol=1e-5)


@pytest.mark.parametrize("count", [2, 5, 30])
def test_dunnetts_p_values_and_limits_are_those_of_equal_arms(count):
    def exact(t):
        z = np.linspace(-9, 9, 601)[:, None]
        inside = special.ndtr(2**0.5 * t - z) - special.ndtr(-(2**0.5) * t - z)
        return special.softmax(-0.5 * z[:, 0] ** 2) @ (1 - inside**count)

    t, df = np.linspace(1, 4, count), np.full(count, np.inf)
    pvalues, levels = adjusted("dunnett", 2 * special.ndtr(-t), df, 0.5 + 0.5 * np.eye(count), 0.05)
    assert_allclose(pvalues, exact(t), rtol=0.01)
    assert_allclose(exact(-special.ndtri(levels / 2)), 0.05, rtol=0.01)


def test_comparisons_that_repeat_each_other_need_no_adjustment():
    pvalues, levels = adjusted("dunnett", np.full(3, 0.02), np.full(3, 9.0), np.ones((3, 3)), 0.05)
    assert_allclose([pvalues, levels], [[0.02] * 3, [0.05] * 3])


def test_holms_steps_are_statsmodels():
    pvalues = np.array([0.04, 0.001, 0.6, 0.04, 0.03])
    found = adjusted("holm", pvalues, np.full(5, 9.0), np.eye(5), 0.05)[0]
    assert_allclose(found, multipletests(pvalues, method="holm")[1])
