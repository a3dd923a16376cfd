import numpy as np
import pytest
from numpy.testing import assert_allclose

from _modelkit.numerics.penalties import penalized_minimum, penalty_shape, penalty_terms

NAMES = ["mcp", "scad", "lasso", "ridge"]


def values(penalty, sizes):
    return np.array([penalty_terms(penalty, abs(size))[0] for size in sizes])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lasso", [0.0, 2.0, 8.0, 20.0]),
        ("ridge", [0.0, 1.0, 16.0, 100.0]),
        ("mcp", [0.0, 2 - 1 / 6, 8 - 16 / 6, 6.0]),
        ("scad", [0.0, 2.0, (2 * 3.7 * 2 * 4 - 16 - 4) / (2 * 2.7), 4 * 4.7 / 2]),
    ],
)
def test_values_worked_by_hand(name, expected):
    assert_allclose(values(penalty_shape(name).at(2), [0.0, 1.0, 4.0, 10.0]), expected)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [0.2, 1.0, 5.0])
def test_derivatives_match_differences(name, size):
    penalty, step = penalty_shape(name, l1_ratio=0.7).at(0.8), 1e-6
    below, at, above = (np.array(penalty_terms(penalty, size + d)) for d in (-step, 0.0, step))
    assert_allclose(at[1:], (above - below)[:2] / (2 * step), atol=1e-7)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("l1_ratio", [1.0, 0.9])
@pytest.mark.parametrize("curvature", [0.1, 1 / 3, 1.0, 4.0])
def test_minimum_is_global(name, l1_ratio, curvature):
    penalty = penalty_shape(name, l1_ratio).at(0.5)
    grid = np.linspace(-12, 12, 2401)
    on_grid = 0.5 * curvature * grid**2 + values(penalty, grid)
    for linear in np.linspace(-1.1, 1.1, 23):
        best, lowest = penalized_minimum(penalty, linear, curvature)
        assert lowest <= np.min(on_grid - linear * grid) + 1e-12
        attained = 0.5 * curvature * best**2 - linear * best + values(penalty, [best])[0]
        assert lowest == pytest.approx(attained)


def test_curvature_rescales_the_sparse_part():
    shape, sizes = penalty_shape("scad"), np.linspace(0, 2, 21)
    assert_allclose(values(shape.at(1.0, 4.0), sizes), values(shape.at(1.0), 4 * sizes) / 4)


@pytest.mark.parametrize("name", NAMES)
def test_no_penalty_at_zero_lambda(name):
    penalty = penalty_shape(name).at(0)
    assert penalty.ceiling == 0
    assert penalized_minimum(penalty, -3.0, 2.0) == (-1.5, -2.25)


def test_ceiling():
    assert penalty_shape("mcp").at(2).ceiling == 6
    assert penalty_shape("lasso").at(2).ceiling == np.inf


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"name": "elastic"}, "penalty must"),
        ({"l1_ratio": 1.5}, "l1_ratio"),
        ({"l1_ratio": np.nan}, "l1_ratio"),
        ({"concavity": 1}, "concavity"),
        ({"name": "scad", "concavity": 2}, "concavity"),
        ({"name": "lasso", "concavity": 3}, "concavity"),
    ],
)
def test_bad_choices_are_named(arguments, named):
    with pytest.raises(ValueError, match=named):
        penalty_shape(**arguments)
