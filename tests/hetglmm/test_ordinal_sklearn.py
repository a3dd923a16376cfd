"""The classifier of ordered classes keeps scikit-learn's contract, and the classes' order."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from statsmodels.tools.sm_exceptions import SpecificationWarning

import hetglmm
from hetglmm.sklearn import GLMMOrdinalClassifier, TopScoringPairs

LEVELS = ["low", "mid", "high"]
DATA = hetglmm.datasets.simulate_expression(300, 10, 4, 2, family="ordinal", n_levels=3, rng=0)
DATA["grade"] = DATA.grade.cat.rename_categories(LEVELS)
X = DATA.drop(columns="grade")


# The checks fit classes that are perfectly separated, and text that has no order.
@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ModelWarning")
@pytest.mark.parametrize(
    "estimator", [GLMMOrdinalClassifier(group=False), TopScoringPairs(group=False, ordinal=True)]
)
def test_scikit_learns_checks(estimator):
    check_estimator(estimator, on_skip=None)


@pytest.mark.filterwarnings("ignore:This fit keeps the order")
@pytest.mark.parametrize(("y", "levels"), [(DATA.grade, None), (np.asarray(DATA.grade), LEVELS)])
def test_a_pipeline_is_the_formulas_fit(y, levels):
    pairs = TopScoringPairs(3, group="study", ordinal=True, levels=levels)
    pipeline = make_pipeline(pairs, GLMMOrdinalClassifier(group="study", levels=levels)).fit(X, y)
    formula = "grade ~ tsp(genes, top=3) + (tsp | study)"
    fit = hetglmm.penalized_glmm(formula, DATA, penalty="mcp", eval_env=DATA.attrs).fit()
    assert list(pipeline.classes_) == sorted(LEVELS) and list(pipeline[-1].levels_) == LEVELS
    assert_allclose(pipeline.predict_proba(X), fit.predict()[pipeline.classes_], atol=1e-6)
    assert list(pipeline.predict(X)) == list(fit.predict().idxmax(axis=1))
    assert_allclose(pipeline[-1].coef_, fit.fe_params, atol=1e-5)
    assert_allclose(pipeline[-1].thresholds_, fit.params[-2:], atol=1e-5)


def test_the_order_of_text_is_never_guessed_in_silence():
    few, y = X[["G01", "study"]], np.asarray(DATA.grade)
    with pytest.warns(SpecificationWarning, match="alphabet"):
        GLMMOrdinalClassifier(None, group="study", random_slopes=False).fit(few, y)
    with pytest.raises(ValueError, match="'high', which levels= must list"):
        GLMMOrdinalClassifier(group="study", levels=LEVELS[:2]).fit(few, y)


def test_tools_that_renumber_the_classes_are_named():
    few, settings = X[["G01", "study"]], {"group": "study", "random_slopes": False}
    with pytest.warns(SpecificationWarning, match="cross_val_predict"):
        direct = GLMMOrdinalClassifier(None, **settings).fit(few, DATA.grade)
    listed = GLMMOrdinalClassifier(None, levels=LEVELS, **settings)
    with pytest.raises(ValueError, match=r"y\.cat\.codes"):
        cross_val_predict(listed, few, DATA.grade, method="predict_proba")
    codes, rows = DATA.grade.cat.codes, np.arange(len(few))
    found = cross_val_predict(
        GLMMOrdinalClassifier(None, **settings),
        few,
        codes,
        cv=[(rows, rows)],
        method="predict_proba",
    )
    assert_allclose(found[:, np.argsort(LEVELS)], direct.predict_proba(few))
