"""The scikit-learn estimators keep its contract, and never lose their groups in silence."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import hetglmm
from hetglmm.sklearn import GLMMClassifier, GLMMRegressor, TopScoringPairs

ESTIMATORS = [TopScoringPairs, GLMMClassifier, GLMMRegressor]
TUMOURS = hetglmm.datasets.simulate_expression(400, 10, 4, 2, rng=5)
X, Y, STUDY = TUMOURS.iloc[:, 2:], TUMOURS.basal, TUMOURS.study


# The checks fit without groups, and to classes that are perfectly separated.
@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ModelWarning")
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_scikit_learns_checks(estimator):
    check_estimator(estimator(group=False), on_skip=None)


@pytest.fixture(scope="module")
def held_out():
    """Each study's probabilities, by the formula interface on the other studies."""
    predictions = []
    for _, new in TUMOURS.groupby("study"):
        rest = TUMOURS.drop(new.index)
        formula, scope = "basal ~ tsp(genes, top=3) + (tsp | study)", {"genes": X.columns}
        fit = hetglmm.penalized_glmm(formula, rest, penalty="mcp", eval_env=scope).fit()
        predictions.append(fit.predict(new))
    return np.concatenate(predictions)


def cross_validated(group, data, **passing):
    pipeline = make_pipeline(TopScoringPairs(3, group=group), GLMMClassifier(group=group))
    settings = {"cv": LeaveOneGroupOut(), "method": "predict_proba"}
    return cross_val_predict(pipeline, data, Y, **settings, **passing)[:, 1]


def test_routed_groups_reach_every_step(held_out):
    with sklearn.config_context(enable_metadata_routing=True):
        assert_allclose(cross_validated(None, X, params={"groups": STUDY}), held_out, atol=1e-6)


@pytest.mark.parametrize("group", ["study", -1])
def test_a_group_column_reaches_every_step(group, held_out):
    assert_allclose(cross_validated(group, X.join(STUDY), groups=STUDY), held_out, atol=1e-6)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_groups_never_go_missing_in_silence(estimator):
    with pytest.raises(ValueError, match="got no groups"):
        cross_val_predict(
            make_pipeline(estimator(), GLMMRegressor())
            if estimator is TopScoringPairs
            else estimator(),
            X,
            Y,
            groups=STUDY,
            cv=LeaveOneGroupOut(),
        )
    with pytest.raises(ValueError, match="got no groups"):
        estimator().fit(X.to_numpy(), Y)
    with pytest.raises(ValueError, match="no column of X"):
        estimator(group="study").fit(X, Y)
    with pytest.raises(ValueError, match="no group"):
        estimator().fit(X, Y, STUDY.mask(STUDY == "study1"))
    assert estimator(group=False).fit(X, Y).n_features_in_ == 10


def test_without_a_penalty_it_is_the_glmm():
    model = GLMMRegressor(None, family="poisson", random_slopes=False).fit(X[["G01"]], Y, STUDY)
    fit = hetglmm.glmm("basal ~ G01 + (1 | study)", TUMOURS, family="poisson").fit()
    assert_allclose([model.intercept_, *model.coef_], fit.fe_params)
    assert_allclose(model.predict(X[["G01"]], STUDY), fit.fittedvalues)


def test_pairs_are_named_after_their_genes():
    step = TopScoringPairs(2).fit(X.to_numpy(), Y, STUDY)
    planted = {">".join(pair) for pair in TUMOURS.attrs["pairs"]}
    assert set(step.get_feature_names_out(X.columns)) == planted


@pytest.mark.parametrize("output", ["default", "pandas"])
@pytest.mark.parametrize("group", ["study", False])
def test_a_pipeline_charges_its_pairs_for_their_screening(output, group):
    table = hetglmm.datasets.simulate_expression(300, 100, n_pairs=1, rng=0)
    steps = TopScoringPairs(20, group=group), GLMMClassifier(group=group)
    X = table.drop(columns=["basal"] + ["study"] * (not group))
    pipeline = make_pipeline(*steps).set_output(transform=output).fit(X, table.basal)
    assert list(np.flatnonzero(pipeline[-1].coef_)) == [0]
