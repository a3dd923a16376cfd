"""The scikit-learn estimator."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import curetree

TABLE = curetree.datasets.simulate(2, 300, rng=0)
X, Y = TABLE[["z1", "z2"]], np.rec.fromarrays([TABLE.event == 1, TABLE.time])
Estimator = curetree.sklearn.MixtureCureEstimator


def test_it_is_the_formulas_model():
    table = X.assign(arm=np.resize(["a", "b"], len(X)))
    model = Estimator("logit", "cox(z1)").fit(table, Y)
    res = curetree.mixture_cure("Surv(time, event) ~ z1 + z2 + arm | z1", TABLE.join(table.arm))
    res = res.fit()
    assert_allclose(model.predict_cure_probability(table), res.predict())
    times = [0, 0.5, 3]
    curves = [curve(times) for curve in model.predict_survival_function(table)]
    assert_allclose(curves, res.predict(None, "survival", times))
    assert_allclose(
        np.exp(-model.predict_cumulative_hazard_function(table, return_array=True)),
        res.predict(None, "survival", model.unique_times_),
    )


def test_a_step_function_has_its_steps_and_takes_one_time():
    model = Estimator("logit").fit(X, Y)
    curve = model.predict_survival_function(X)[7]
    assert_allclose(curve.y, model.predict_survival_function(X, return_array=True)[7])
    assert curve(-1) == 1 and curve(curve.x[3]) == curve.y[3] and curve(1e9) == curve.y[-1]


def test_the_score_counts_concordant_pairs():
    model = Estimator().fit(X, Y)
    risk, time = model.predict(X), TABLE.time.to_numpy()
    comparable = Y.f0[:, None] & (time[:, None] < time)
    assert model.score(X, Y) == pytest.approx((risk[:, None] > risk)[comparable].mean())
    assert model.score(X, Y) > 0.75


def test_a_grid_search_over_a_pipeline_finds_the_interaction():
    grid = {"mixturecureestimator__incidence": ["logit", "tree(., max_leaves=6)"]}
    search = GridSearchCV(make_pipeline(StandardScaler(), Estimator()), grid, cv=3).fit(X, Y)
    assert search.best_estimator_[-1].results_.tree.n_leaves > 1


def test_bad_input():
    with pytest.raises(NotFittedError):
        Estimator().predict(X)
    with pytest.raises(ValueError, match="structured array"):
        Estimator().fit(X, TABLE.time)
    model = Estimator("logit").fit(X, Y)
    with pytest.raises(ValueError, match="feature names"):
        model.predict(X[["z2", "z1"]])
    with pytest.raises(ValueError, match="missing values"):
        model.predict(X.assign(z1=np.nan))
