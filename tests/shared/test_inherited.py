"""Every public name that comes from statsmodels works, or says in one line what to use."""

import contextlib
import copy
import inspect

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.base.model import LikelihoodModel, LikelihoodModelResults
from statsmodels.formula.api import ols
from statsmodels.stats.anova import anova_lm

import hetglmm
from _modelkit.design.collinearity import EstimabilityWarning
from _modelkit.numerics.resampling import percentile_limits, percentile_pvalues
from tests.saved.cases import fitted, patients

KINDS = ["glmm", "glmm_crossed_reml", "penalized_glm", "logit_cox", "cloglog_weibull"]


def public(cls):
    return [name for name in dir(cls) if not name.startswith("_")]


@contextlib.contextmanager
def works_or_advises():
    try:
        yield
    except (TypeError, ValueError) as error:
        assert "\n" not in str(error)
        assert "use " in str(error).lower() or "leave " in str(error), repr(error)


def calls(res, path):
    """For each inherited method, its needed arguments, and a value for each of its keywords."""
    one, values = f"{res.record.shown[-1]} = 0", res.params.to_numpy()
    given = {"cov_p": res.cov_params(), "invcov": [[1.0]]}
    column = {"column": [0], "r_matrix": np.eye(len(values))[0]}
    return {
        "conf_int": ((), {"alpha": 0.1, "cols": [0]}),
        "cov_params": ((), {**column, "cov_p": given["cov_p"], "scale": 2.0}),
        "f_test": ((one,), given),
        "initialize": ((res.model, res.params), {}),
        "load": ((path,), {}),
        "predict": ((), {"exog": patients()}),
        "remove_data": ((), {}),
        "save": ((path,), {"remove_data": True}),
        "summary": ((), {}),
        "t_test": ((one,), {"cov_p": given["cov_p"], "use_t": True}),
        "t_test_pairwise": (("stage",), {"method": "holm", "factor_labels": list("abc")}),
        "wald_test": ((one,), {**given, "use_f": True, "df_constraints": 1, "scalar": False}),
        "wald_test_terms": (
            (),
            {"skip_single": True, "extra_constraints": [("one", one)], "combine_terms": ["x"]},
        ),
    }


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", [*public(LikelihoodModelResults), "ssr"])
def test_each_inherited_name_of_results(kind, name, tmp_path):
    fitted(kind).save(tmp_path / "fit")
    with works_or_advises():
        if not inspect.ismethod(getattr(fitted(kind), name)):
            return
        arguments, keywords = calls(fitted(kind), tmp_path / "fit")[name]
        for extra in [{}, *({key: value} for key, value in keywords.items())]:
            with works_or_advises():
                getattr(copy.copy(fitted(kind)), name)(*arguments, **extra)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", public(LikelihoodModel))
def test_each_inherited_name_of_models(kind, name):
    res = fitted(kind)
    arguments = {"fit": (), "initialize": (), "from_formula": (res.model.formula, patients())}
    keywords = {"eval_env": {"pd": pd, "cuts": (0, 50, 99)}} if name == "from_formula" else {}
    with works_or_advises():
        if callable(found := getattr(res.model, name)):
            found(*arguments.get(name, (res.params,)), **keywords)


@pytest.mark.parametrize("kind", ["glmm", "logit_cox"])
@pytest.mark.parametrize("count", [1, 2])
def test_anova_lm_names_what_to_use(kind, count):
    with pytest.raises(TypeError, match="wald_test_terms"):
        anova_lm(*[fitted(kind)] * count)


@pytest.mark.parametrize("kind", ["glmm", "penalized_glm"])
def test_the_keywords_of_fit_and_predict(kind):
    res = fitted(kind)
    assert res.model.fit(disp=0).llf == res.llf
    assert_allclose(res.predict(patients(), transform=True), res.predict())
    for keyword, remedy in ("maxiter", "its own"), ("cov_type", "bootstrap"), ("nAGQ", "help"):
        with pytest.raises(TypeError, match=f"{keyword}.*{remedy}"):
            res.model.fit(**{keyword: 1})


@pytest.mark.parametrize("term", ["stage", "C(stage, Sum)", "C(study, Helmert)"])
def test_pairwise_tests_without_groups_are_those_of_least_squares(term):
    formula = f"size ~ x + {term}"
    ours = hetglmm.glmm(formula, patients()).fit(reml=True).t_test_pairwise(term).result_frame
    theirs = ols(formula, patients()).fit().t_test_pairwise(term).result_frame
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-4)


def test_use_t_chooses_the_law():
    res = fitted("glmm")
    z = abs(res.tvalues["x"])
    assert res.t_test("x = 0", use_t=False).pvalue == pytest.approx(2 * stats.norm.sf(z))
    assert res.t_test("x = 0").pvalue == pytest.approx(2 * stats.t.sf(z, res.df["x"]))


@pytest.mark.parametrize("resamples", [0, 40])
@pytest.mark.parametrize("kind", ["glmm_crossed_reml", "penalized_glm", "logit_cox", "logit_lasso"])
def test_one_question_has_one_answer(kind, resamples):
    res = fitted(kind).bootstrap(resamples, rng=0) if resamples else fitted(kind)
    has_variances = kind.startswith("glmm")
    with pytest.warns(EstimabilityWarning) if has_variances else contextlib.nullcontext():
        test = res.t_test(np.eye(len(res.params)))
    assert_allclose(test.conf_int(0.2), res.conf_int(0.2))
    assert_allclose(test.pvalue, res.pvalues)
    assert res.pvalues[(res.params == 0) | res.params.index.str.startswith("sd(")].isna().all()
    for name, pvalue in res.pvalues.dropna().items():
        assert res.wald_test(f"{name} = 0").pvalue == pytest.approx(pvalue)
        for alpha in 0.06, 0.3, 0.7:
            assert (res.conf_int(alpha).loc[name].prod() > 0) == (pvalue < alpha)


def test_a_variance_has_no_wald_interval():
    res = fitted("glmm_crossed_reml")
    assert res.conf_int().iloc[len(res.fe_params) :].isna().all(axis=None)


def test_percentile_pvalues_invert_the_limits():
    draws = np.random.default_rng(0).normal(np.linspace(-1.5, 1.5, 9), size=(99, 9))
    for column, pvalue in zip(draws.T, percentile_pvalues(draws), strict=True):
        assert np.abs(percentile_limits(column, pvalue)).min() < 1e-12
