"""Any text gives a model or a documented error. `FUZZ_EXAMPLES=20000` searches for longer."""

import dis
import os
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from patsy import PatsyError

import curetree
import hetglmm
from _modelkit.formula.functions.calling import numbers

fuzzed = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 250)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
RNG, ROWS = np.random.default_rng(0), np.arange(60)
TABLE = pd.DataFrame(
    {
        "y": RNG.integers(0, 2, 60),
        "t": RNG.exponential(size=60),
        "x": RNG.normal(size=60),
        "z": np.where(ROWS == 7, np.nan, RNG.random(60)),
        "g": ROWS % 6,
        "f": RNG.choice(["a", "b", "c"], 60),
        "b": RNG.random(60) < 0.5,
        "o": pd.Categorical.from_codes(ROWS % 3, ["low", "mid", "top"], ordered=True),
        "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(ROWS, unit="D"),
        "HLA-A": RNG.normal(size=60),
    }
)
SCOPE = {"genes": ["x", "z", "HLA-A"], "k": 3, "v": RNG.normal(size=60), "m": RNG.random((60, 2))}


def words(text):
    return st.sampled_from(text.split())


columns = words("x z g f b o x z f g y t day v m `HLA-A` Q('x') .")
values = words(
    "0 1 2 3 -1 0.5 1e308 1j 10**7 9^9^9 99999999999999999999999 k genes nothing 'a' '' None TRUE "
    "[] [1,2] ['a','b','c'] [[1],[2]] () {} ... Sum Poly tsp np C NA 1:3 c(0,1)"
)
functions = words(
    "C I Q factor log sqrt center scale bs cr cc te poly relevel ifelse mean c offset cols tsp "
    "cbind strata Surv Treatment np.array np.cumsum x.round f.map len str tree cox "
    "ns cut is.na as.numeric ordered interaction pmax quantile seq diag stats::round"
)
keywords = words("df degree knots levels contrast ref raw top pairs disjoint constraints labels")
operators = words("+ + + + - * * : : / ^ | ~ , > & % @ ** || == %in% %%")
models = words("logit probit tree spline forest boost nn stack learner cox aft weibull")
options = words("max_leaves splits oblique penalty lam ties n_trees layers df unpenalized")


def calls(names, settings, inner):
    setting = st.builds("{}={}".format, settings, values | inner)
    return st.builds(
        lambda name, first, more, named: f"{name}({', '.join([first, *more, *named])})",
        names,
        inner,
        st.lists(values | inner, max_size=1),
        st.lists(setting, max_size=1),
    )


def compound(inner):
    return st.one_of(
        st.builds("{} {} {}".format, inner, operators, inner | values),
        st.builds(str.format, st.sampled_from(["({})", "-{}", "!{}", "{}[0]", "I({})"]), inner),
        calls(functions, keywords, inner | values),
    )


terms = st.recursive(columns, compound, max_leaves=4)
groups = st.just("g") | terms
bars = st.builds("({} {} {})".format, st.just("1") | terms, st.sampled_from(["|", "||"]), groups)
parts = terms | st.just("1") | calls(models, options, terms)
mixed = st.one_of(
    st.builds("y ~ {} + (1 | g)".format, terms),
    st.builds("y ~ {} + {}".format, columns | bars, bars),
    st.builds("{} ~ x + (1 | g)".format, terms),
)
cure = st.one_of(
    st.builds("Surv(t, y) ~ {} | x".format, parts),
    st.builds("Surv(t, y) ~ x | {}".format, parts),
    st.builds("Surv({}, {}) ~ x | 1".format, st.just("t") | terms, st.just("y") | terms),
)
# The letters spell no function that acts outside the process.
noise = st.text("xyzgft01 ~+-*/:^|()[]{},.='\"`\\#!$%&;<>?@_\n\t\0\xa0é²−“", max_size=12)


def with_slips(formulas):
    def slip(formula, place, length, typed):
        place %= len(formula)
        return formula[:place] + typed + formula[place + length :]

    slipped = st.builds(slip, formulas, st.integers(0, 200), st.integers(0, 2), noise)
    return st.one_of(formulas, formulas.map(str), slipped, noise)


def is_deliberate(error):
    """Whether the traceback ends at a `raise` of ours, and not in a library or an operator."""
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    module = last.tb_frame.f_globals.get("__name__", "")
    is_ours = module.partition(".")[0] in ("_modelkit", "curetree", "hetglmm")
    # We leave misplaced operators and numbers to patsy's grammar, which underlines the place.
    is_grammar = module in ("patsy.desc", "patsy.infix_parser") and isinstance(error, PatsyError)
    step = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return (is_ours or is_grammar) and step == "RAISE_VARARGS"


def build(from_formula, formula):
    try:
        with warnings.catch_warnings(action="ignore"):
            return from_formula(formula, TABLE, eval_env=SCOPE)
    except (ValueError, TypeError, PatsyError) as error:
        if not is_deliberate(error):
            raise
    return None


def test_an_error_of_numpy_is_not_a_documented_one():
    assert build(hetglmm.glmm, "y ~ nothing") is None
    with pytest.raises(ValueError, match="could not convert"):
        build(lambda formula, *_, **__: numbers(formula), "y ~ x")


@pytest.mark.parametrize("from_formula", [hetglmm.glmm, hetglmm.penalized_glmm])
@fuzzed
@given(formula=with_slips(mixed))
@example(formula="C(day) ~ x + (1 | g)")
@example(formula="y ~ te(x, constraints=k) + (1 | g)")
@example(formula="C(m) ~ x + (1 | g)")
@example(formula="z * 1j ~ x + (1 | g)")
def test_any_text_is_a_mixed_model_or_a_documented_error(from_formula, formula):
    if model := build(from_formula, formula):
        assert np.isfinite(model.endog).all()
        assert model.exog is None or np.isfinite(model.exog).all()
        assert len(set(model.param_names)) == len(model.param_names)


@fuzzed
@given(formula=with_slips(cure))
@example(formula="Surv(t, y) ~ I(f == '\n') | x")
def test_any_text_is_a_cure_model_or_a_documented_error(formula):
    if model := build(curetree.mixture_cure, formula):
        assert np.isfinite(model.endog).all()
        assert model.exog is None or np.isfinite(model.exog).all()
