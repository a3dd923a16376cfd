"""Whole formulas from lme4 and survival paste in, or say in a line what is not fitted."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from patsy import ModelDesc, PatsyError

import curetree
import hetglmm
from _modelkit.formula.syntax import factors_in
from curetree import mixture_cure
from hetglmm import glmm


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 150
    table = pd.DataFrame({"g": np.arange(n) % 10, "x": rng.normal(size=n), "n": 8})
    table["f"], table["ki.67"] = rng.choice(list("abc"), n), rng.random(n)
    table["y"] = table.x * rng.normal(size=10)[table.g] + rng.normal(size=n)
    table["hits"], table["d"] = rng.binomial(8, 0.3 + table.g / 30), rng.random(n) < 0.6
    table["t"] = np.where(table.d, 0.1 + rng.exponential(size=n), 9.0)
    return table.assign(entry=0.05 * rng.random(n), gappy=table.x.mask(rng.random(n) < 0.2))


@pytest.mark.parametrize(
    ("pasted", "plain"),
    [
        ("y ~ x + diag(x | g)", "y ~ x + (x || g)"),
        ("y ~ x + (lme4::diag(1 + f | g, hom = FALSE))", "y ~ x + (f || g)"),
        ("y ~ us(x | g) + stats::offset(ki.67)", "y ~ (x | g) + offset(Q('ki.67'))"),
        ("y^2 / 3 ~ x + (1 | interaction(g, f))", "I(y^2 / 3) ~ x + (1 | g:f)"),
        ("y ~ (1 | g) + (1 | f %in% g)", "y ~ (1 | g / f)"),
        ("f %in% c('a', 'b') ~ x + (1 | paste('site', g))", "I(f != 'c') ~ x + (1 | g)"),
        ("relevel(factor(d), 2) ~ x", "I(!d) ~ x"),
        ("cbind(yes = hits, no = n - hits) ~ x", "cbind(hits, n - hits) ~ x"),
    ],
)
def test_mixed_models(pasted, plain, data):
    first, second = (glmm(formula, data).fit() for formula in (pasted, plain))
    assert_allclose(first.llf, second.llf)
    assert_allclose(first.predict(data.head(3)), second.predict(data.head(3)), atol=1e-5)


def test_a_proportion_is_computed_on_the_left(data):
    shares = glmm("hits / n ~ x + (1 | g)", data, family="binomial", weights="n").fit()
    assert_allclose(shares.params, glmm("cbind(hits, n - hits) ~ x + (1 | g)", data).fit().params)


@pytest.mark.parametrize(
    ("pasted", "plain"),
    [
        ("survival::Surv(time = t, event = d, type = 'right') ~ x | 1", "Surv(t, d) ~ x | 1"),
        ("Surv(time = entry, time2 = t, event = d) ~ 1 | x", "Surv(entry, t, d) ~ 1 | x"),
        ("Surv(entry, time2 = t, d, type = 'counting') ~ 1 | x", "Surv(entry, t, d) ~ 1 | x"),
        ("Surv(entry, time = t, event = d) ~ 1 | x", "Surv(entry, t, d) ~ 1 | x"),
        ("Surv(t + 2, d %in% 1:2, origin = 2) ~ 1 | weibull(x)", "Surv(t, d) ~ 1 | weibull(x)"),
        (
            "Surv(t, d) ~ ki.67 | x + survival::strata(gappy > 0, na.group = TRUE, sep = '')",
            "Surv(t, d) ~ Q('ki.67') | x + strata(ifelse(is.na(gappy), 2, gappy > 0))",
        ),
    ],
)
def test_cure_models(pasted, plain, data):
    assert_allclose(*(mixture_cure(formula, data).fit().llf for formula in (pasted, plain)))


@pytest.mark.parametrize("kind", ["logit", "tree"])
def test_terms_that_learn_answer_for_one_row_after_loading(kind, data, tmp_path):
    terms = "ns(x, 2) + cut(ki.67, 3) + ifelse(is.na(gappy), 0, gappy) + as.numeric(factor(f))"
    for package, results in [
        (hetglmm, glmm(f"y ~ {terms}", data).fit()),
        (curetree, mixture_cure(f"Surv(t, d) ~ {kind}({terms}) | scale(x)", data).fit(rng=0)),
    ]:
        assert results.nobs == len(data)
        results.save(tmp_path / "fit")
        row = data[data.gappy.isna()].head(1)
        assert_allclose(package.load(tmp_path / "fit").predict(row), results.predict()[row.index])


def test_effects_vary_the_values_that_are_present(data):
    data = data.assign(f=data.f.mask(data.g == 0))
    formula = "Surv(t, d) ~ I(f %in% 'a') + ifelse(is.na(gappy), 0, gappy) | 1"
    results = mixture_cure(formula, data).fit()
    assert (results.importance() > 0).all()
    assert list(results.partial_dependence("f").index) == ["a", "b", "c"]
    assert results.partial_dependence("gappy").index.notna().all()


def test_names_with_dots_are_kept_and_can_be_updated(data):
    results = glmm("y ~ ki.67 + ns(x, knots = -1:1)[, 1] + I(g %in% 1:3) + diag(x | g)", data).fit()
    kept = ["I(g %in% 1:3)[T.True]", "ki.67", "ns(x, knots=-1:1)[, 1]"]
    assert list(results.fe_params.index[1:]) == kept
    updated = results.update(". ~ . - ki.67 - diag(x | g) + (1 | g)")
    assert updated.model.formula == "y ~ ns(x, knots=-1:1)[, 1] + I(g %in% 1:3) + (1 | g)"


@pytest.mark.parametrize(
    "code",
    [
        "np.log( x+1 )*f( a,b = -1 )",
        "x.map({'a':1, 'b':.5e-3}).fillna(0) + m[:,1:2] + f(lambda v:v**2, *r)",
        "I(x if a is not None else 1_000.) + s.str.contains(r'\\d').eq(0x1F) + I(a<=b&~c//2)",
    ],
)
def test_python_is_spelled_as_patsy_spells_it(code):
    terms = ModelDesc.from_formula(code).rhs_termlist
    assert set(factors_in(code)) == {factor.code for term in terms for factor in term.factors}


def test_a_value_that_is_na_in_r_makes_the_row_incomplete(data):
    formula, outside = "y ~ cut(x, c(-1, 0, 1))", data.x.abs() > 1
    results = glmm(formula, data).fit()
    assert results.llf == glmm(formula, data[~outside]).fit().llf
    assert results.predict(data).isna().equals(outside)
    with pytest.raises(ValueError, match=r"missing from 'cut\(x, c\(-1, 0, 1\)\)' in rows"):
        glmm(formula, data, missing="raise")


@pytest.mark.parametrize("term", ["factor(f, c('c', 'b', 'a'))", "as.numeric(factor(f))"])
def test_a_level_that_the_fit_never_met_is_an_error(term, data):
    with pytest.raises(PatsyError, match=r"holds 'new', but the model knows only"):
        glmm(f"y ~ {term}", data).fit().predict({"f": "new"})


def test_frequencies_count_in_what_terms_learn(data):
    formula = "y ~ ns(x, 3) + scale(ki.67) + cut(t, quantile(t, c(0, 0.3, 1))) + relevel(f, 2)"
    weighted = glmm(formula, data, freq_weights=data.g % 3).fit()
    assert_allclose(
        weighted.params, glmm(formula, data.loc[data.index.repeat(data.g % 3)]).fit().params
    )


def test_the_positions_of_identifiers_are_not_saved(data, tmp_path):
    results = glmm("y ~ as.numeric(factor(ki.67))", data).fit()
    with pytest.raises(ValueError, match="keeps 150 levels"):
        results.save(tmp_path / "fit")


def test_numpys_log_among_the_callers_variables_does_not_replace_rs(data):
    model = glmm("y ~ 0 + log(n * t, 2)", data, eval_env={"log": np.log})
    assert_allclose(model.exog[:, 0], 3 + np.log2(data.t))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ ar1(0 + f | g)", r"ar1\(\) is a covariance structure that is not fitted"),
        ("y ~ cs(x | g, hom = TRUE)", r"cs\(\) is a covariance structure"),
        ("y ~ diag(x | g, hom = TRUE)", r"One variance for all.*diag\(x \| g\)"),
        ("y ~ f %in% c('a', 'b')", r"Write I\(f %in% c"),
        ("y ~ rms::rcs(x, 4)", "no functions of rms"),
        ("y ~ data$x", r"as x for table\$x"),
        ("y ~ log(ki.68)", "Did you mean 'ki.67'"),
        ("y ~ relevel(factor(g), ref = 0)", "a number is a position from 1"),
        ("y ~ as.numeric(f)", r"as.numeric\(factor\(x\)\)"),
        ("y ~ ns(x, degree = 2)", "no argument 'degree', only 'x', 'df'"),
        ("y ~ cut(n, quantile(n))", "not all different"),
        ("y ~ I(x %in% 1:1e9)", "limit is 1,000,000"),
        ("y ~ ifelse(d, log(x), 0)", r"undefined \(NaN\) in rows"),
        *((f"y ~ {name}", "no column") for name in ("1st", "x²", "0x", "1_", "“x”", "x − g")),
        *((f"y ~ {name}", "column") for name in ("x?", "x \\ g", "x\0", "01a.b")),
        ("Surv(t, d) ~ 1 | x + frailty(g)", r"frailty\(\) is written as a bar"),
        ("Surv(t, d) ~ 1 | frailty.gaussian(g, df = 3)", "is written as a bar"),
        ("Surv(t, d) ~ 1 | x + cluster(g)", "give a cure model cluster="),
        ("Surv(t, d) ~ survival::pspline(x) | 1", r"Use ns\(x, df=4\)"),
        ("Surv(t, d) ~ 1 | tt(x)", "changes with time"),
        ("Surv(t, d) ~ 1 | ridge(x, theta = 1)", "penalizes single terms"),
        ("Surv(t, d, type = 'left') ~ 1 | x", "only right censoring"),
        ("Surv(entry, t, d, type = 'interval') ~ 1 | x", "only right censoring"),
    ],
)
def test_what_cannot_be_fitted_says_why(formula, message, data):
    with pytest.raises((PatsyError, ValueError), match=message):
        (mixture_cure if formula.startswith("Surv") else glmm)(formula, data)


@pytest.mark.parametrize("term", ["rank(x)", "I(g %in% hits)", "I(x * rep(1:2, 75))"])
def test_r_functions_of_other_rows_refuse_new_rows(term, data):
    with pytest.raises((ValueError, PatsyError), match="depends on the other rows"):
        glmm(f"y ~ {term}", data).fit().predict(data.head(1))
