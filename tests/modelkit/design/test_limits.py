"""A formula past a stated limit is refused with the remedy, and one just inside it is read."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from patsy import PatsyError

import curetree
import hetglmm
from _modelkit.formula.syntax import read_terms

RNG, ROWS = np.random.default_rng(0), np.arange(2500)
TABLE = pd.DataFrame(
    {f"v{j}": RNG.normal(size=len(ROWS)) for j in range(60)}
    | {f"b{j}": RNG.random(len(ROWS)) < 0.5 for j in range(9)}
    | {f"k{j}": ROWS % (2000 + j) for j in range(7)}
).assign(y=RNG.integers(0, 2, len(ROWS)), t=RNG.exponential(size=len(ROWS)), g=ROWS % 50)
MODELS = {
    "glmm": lambda right: hetglmm.glmm(f"y ~ {right}", TABLE),
    "penalized": lambda right: hetglmm.penalized_glmm(f"y ~ {right}", TABLE),
    "cure": lambda right: curetree.mixture_cure(f"Surv(t, y) ~ 1 | {right}", TABLE),
}
every_model = pytest.mark.parametrize("model", MODELS)


def joined(count, operator="+", prefix="v"):
    return operator.join(f"{prefix}{j}" for j in range(count))


REFUSED = {
    "length": ("v0 + " * 100_000 + "v1", r"500,000.*cols\(names\)"),
    "brackets": ("(" * 51 + "v0" + ")" * 51, "50.*fewer steps"),
    "operators": (":".join(["v0"] * 2000), "50.*fewer steps"),
    "signs": ("-" * 2000 + "v0", "50.*fewer steps"),
    "arithmetic": (f"I({'+'.join(['v0'] * 101)})", "100.*beforehand"),
    "conditions": (f"I({'&'.join(['b0'] * 101)})", "100.*beforehand"),
    "methods": ("v0" + ".abs()" * 3000, "100.*beforehand"),
    "power": (f"({joined(20)})^20", "100,000.*Cross fewer"),
    "product": (joined(30, "*"), "100,000.*Cross fewer"),
    "categoricals": (joined(9, ":", "b"), "8.*one column"),
    "levels": ("C(k1)", "2,000.*Merge levels"),
    "listed levels": ("C(g, levels=range(10**9))", "30,000.*that occur"),
    "polynomial": ("poly(v0, 10**6)", "500.*Lower df"),
    "spline": ("bs(v0, df=10**7)", "500.*Lower df"),
    "knots": ("cr(v0, knots=range(501))", "500.*fewer knots"),
    "tensor": ("te(cr(v0, df=30), cr(v1, df=30))", "500.*Lower df"),
    "columns": ("C(k0):C(k0 + 1):C(k0 + 2)", "30,000.*fewer levels"),
}


@every_model
@pytest.mark.parametrize("case", REFUSED)
def test_a_formula_past_a_limit_is_told_the_remedy(model, case):
    right, remedy = REFUSED[case]
    with pytest.raises((ValueError, PatsyError), match=f"limit (is|of) {remedy}"):
        MODELS[model](right)


@pytest.mark.parametrize(
    ("model", "right", "remedy"),
    [
        ("glmm", f"(1 | {joined(51)})", "50.*fewer variables"),
        ("glmm", f"(1 | {joined(7, ':', 'k')})", r"2\^63.*one column"),
        ("glmm", f"({joined(31)} | g)", "500.*PenalizedGLMM"),
    ],
)
def test_a_mixed_model_past_a_limit_is_told_the_remedy(model, right, remedy):
    with pytest.raises(ValueError, match=f"limit (is|of) {remedy}"):
        MODELS[model](right)


@every_model
@pytest.mark.parametrize(
    ("right", "n_columns"),
    [
        ("(" * 49 + "v0" + ")" * 49, 1),
        (joined(49, ":"), 1),
        (f"I({'+'.join(['v0'] * 98)})", 1),
        (f"({joined(7)})^7", 127),
        (f"v0:{joined(8, ':', 'b')}", 256),
        ("bs(v0, df=2**3)", 8),
    ],
    ids=["brackets", "operators", "arithmetic", "power", "categoricals", "spline"],
)
def test_a_formula_inside_the_limits_is_read(model, right, n_columns):
    assert MODELS[model](right).exog.shape[1] == n_columns + (model != "cure")


def test_a_design_that_is_too_long_or_too_wide_is_refused():
    long = pd.concat([TABLE[["y", "k0", "g"]]] * 20)
    with pytest.raises(ValueError, match=r"limit is 1,000,000,000.*fewer rows"):
        hetglmm.glmm("y ~ C(k0):C(g % 11)", long)
    with pytest.raises(ValueError, match=r"limit is 30,000.*tsp\(\)"):
        hetglmm.PenalizedGLMM(TABLE.y[:20], RNG.normal(size=(20, 30_001)))


def test_all_pairs_of_three_hundred_variables():
    assert len(read_terms(f"({joined(300)})^2").terms) == 300 * 301 // 2


def test_a_tower_of_powers_is_infinite_rather_than_endless():
    with pytest.raises(TypeError, match="list of column names"):
        MODELS["glmm"]("cols(9**9**9)")
    assert_allclose(MODELS["glmm"]("I(v0 * 2^-1)").exog[:, 1], TABLE.v0 / 2)
