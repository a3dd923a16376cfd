"""The Cox estimator keeps scikit-survival's conventions, and agrees with the formula interface."""

import pickle

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut, cross_validate
from sklearn.pipeline import make_pipeline

import hetglmm
from hetglmm.sklearn import GLMMSurvival, TopScoringPairs

TUMOURS = hetglmm.datasets.simulate_expression(300, 8, 3, 2, family="cox", rng=0)
TRIAL = hetglmm.datasets.simulate_survival(300, 2, 6, rng=0)
GENES, COLUMNS = TUMOURS.attrs["genes"], ["x1", "x2"]


def outcome(table):
    return np.rec.fromarrays([table.event == 1, table.time])


@pytest.fixture(scope="module")
def held_out():
    formula = "Surv(time, event) ~ tsp(GENES, top=3) + (tsp | study)"
    found = hetglmm.leave_one_study_out(formula, TUMOURS, "glmm", penalty="mcp")
    return found.scores.concordance["glmm"].to_numpy()


def pipeline(group):
    return make_pipeline(TopScoringPairs(3, group=group), GLMMSurvival("mcp", group=group))


def test_routed_groups_reach_every_step(held_out):
    with sklearn.config_context(enable_metadata_routing=True):
        routed = {"cv": LeaveOneGroupOut(), "params": {"groups": TUMOURS.study}}
        found = cross_validate(pipeline(None), TUMOURS[GENES], outcome(TUMOURS), **routed)
    assert_allclose(found["test_score"], held_out)


def test_a_grid_search_with_a_group_column(held_out):
    grid = {"topscoringpairs__top": [1, 3]}
    search = GridSearchCV(pipeline("study"), grid, cv=LeaveOneGroupOut())
    search.fit(TUMOURS[[*GENES, "study"]], outcome(TUMOURS), groups=TUMOURS.study)
    assert_allclose(search.cv_results_["mean_test_score"][1], held_out.mean())


@pytest.mark.parametrize("study", [1, 99])
def test_predictions_are_those_of_the_formula(study):
    res = hetglmm.glmm("Surv(time, event) ~ x1 + x2 + (x1 + x2 || study)", TRIAL).fit()
    model = clone(GLMMSurvival(None)).fit(TRIAL[COLUMNS], outcome(TRIAL), TRIAL.study)
    model, new = pickle.loads(pickle.dumps(model)), TRIAL.head(4).assign(study=study)
    X, times = new[COLUMNS], np.unique(TRIAL.time[TRIAL.event == 1])
    assert_allclose(model.coef_, res.fe_params, atol=1e-6)
    assert_allclose(model.unique_times_, times)
    assert_allclose(model.predict(X, new.study), res.predict(new), atol=1e-6)
    expected = res.predict(new, "survival", times=times).to_numpy()
    assert_allclose(model.predict_survival_function(X, True, new.study), expected, atol=1e-6)
    curve = model.predict_survival_function(X, groups=new.study)[2]
    assert_allclose(curve.y, expected[2], atol=1e-6)
    assert_allclose(curve([0.0, times[5] + 1e-9, 1e9]), [1, *expected[2, [5, -1]]], atol=1e-6)
    hazard = model.predict_cumulative_hazard_function(X, groups=new.study)[2]
    assert_allclose(hazard([0.0, times[9]]), [0, -np.log(curve(times[9]))])


def test_the_score_counts_concordant_pairs():
    X, y = TRIAL[COLUMNS].to_numpy(), outcome(TRIAL)
    model = GLMMSurvival(group=False).fit(X, y)
    risk, pairs = model.predict(X), y.f0[:, None] & (y.f1[:, None] < y.f1)
    assert_allclose(model.score(X, y), (risk[:, None] > risk)[pairs].mean())
    weight = np.arange(len(X)) % 3 / 2
    expected = np.average(risk[:, None] > risk, weights=pairs * np.outer(weight, weight))
    assert_allclose(model.score(X, y, sample_weight=weight), expected)


@pytest.mark.parametrize("estimator", [GLMMSurvival, TopScoringPairs])
def test_bad_input(estimator):
    X, y = TUMOURS[GENES], outcome(TUMOURS)
    with pytest.raises(ValueError, match="got no groups"):
        estimator().fit(X, y)
    with pytest.raises(ValueError, match="True or False for an event, then the time"):
        estimator(group=False).fit(X, np.rec.fromarrays([y.f1, y.f0]))
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        estimator(group=False).fit(X, y[1:])
    with pytest.raises(ValueError, match="negative"):
        estimator(group=False).fit(X, np.rec.fromarrays([y.f0, -y.f1]))
