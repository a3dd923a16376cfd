"""Leaving out each study of an ordinal response."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hetglmm

DATA = hetglmm.datasets.simulate_studies(240, 3, 4, family="ordinal", sd=0.3, rng=0)
FORMULA = "y ~ x1 + x2 + x3 + (1 | study)"
NAMES = ["low", "mid", "high"]
TINY = pd.DataFrame(
    {
        "y": pd.Categorical.from_codes([0, 1, 2, 1, 0, 1, 1, 2], NAMES, ordered=True),
        "study": np.repeat(["a", "b"], 4),
    }
)
GIVEN = pd.DataFrame(
    [[0.5, 0.3, 0.2], [0.5, 0.3, 0.2], [0.1, 0.4, 0.5], [0.0, 0.2, 0.8]], columns=NAMES
)


def own(predict, data=TINY):
    methods = {"own": lambda _, new: predict(GIVEN.set_axis(new.index))}
    return hetglmm.leave_one_study_out("y ~ (1 | study)", data, methods)


@pytest.fixture(scope="module")
def validation():
    return hetglmm.leave_one_study_out(FORMULA, DATA)


def test_scores_worked_by_hand():
    found = own(lambda table: table[sorted(NAMES)]).scores
    rps = (0.25 + 0.04 + 0.25 + 0.04 + 0.01 + 0.25 + 0.0 + 0.64) / 8
    # Of five pairs at different levels, one is tied and one is the wrong way round.
    assert_allclose(found.loc["own", "a"], [rps, -np.log(0.5 * 0.3 * 0.5 * 0.2) / 4, 3.5 / 5])
    assert_allclose(found.loc["null", "a"], [3 / 16, 1.5 * np.log(2), 0.5])


def test_a_fold_is_the_fit_to_the_other_studies(validation):
    held = DATA.study == 2
    expected = hetglmm.penalized_glmm(FORMULA, DATA[~held]).fit().predict(DATA[held])
    assert_allclose(validation.probabilities["glmm"][held], expected, atol=1e-7)
    somers = stats.somersd(DATA.y.cat.codes[held], expected @ np.arange(4)).statistic
    assert validation.scores.concordance["glmm", 2] == pytest.approx((1 + somers) / 2)
    assert validation.beats_null(new_studies=False).all()
    assert set(validation.recurrence().index) <= {"x1", "x2", "x3"}
    assert "ranked probability score" in repr(validation)
    assert validation.plot().axes and validation.plot_scores(score="concordance").axes


def test_two_levels_give_the_binary_scores_and_intervals():
    data, formula = DATA.assign(y=1 * (DATA.y > 2)), FORMULA + " + offset(x3 / 3)"
    ordinal, binary = (
        hetglmm.leave_one_study_out(formula, data, ["glmm", "per_study"], family=family)
        for family in ("ordinal", "binomial")
    )
    expected = binary.intervals(by_study=True).drop("median_error", level="score")
    assert_allclose(ordinal.intervals(by_study=True), expected, atol=1e-6)
    expected = binary.differences().drop("median_error", level="score")
    assert_allclose(ordinal.differences(), expected, atol=1e-6)
    assert_allclose(ordinal.at_least(1).calibration(), binary.calibration(), atol=1e-4)


def test_one_threshold_is_a_binary_validation(validation):
    cuts = [validation.at_least(level) for level in (2, 3, 4)]
    assert_allclose(sum(cut.scores.brier for cut in cuts) / 3, validation.scores.rps)
    assert list(cuts[1].predictions.observed) == list(DATA.y >= 3)
    assert "y = 3 or higher" in cuts[1].summary(cutoff=0.5).as_text()
    assert cuts[1].plot_roc().axes and cuts[1].plot_calibration().axes
    for name in ("calibration", "classification", "plot_roc", "plot_calibration"):
        with pytest.raises(ValueError, match=rf"at_least\(4\).{name}"):
            getattr(validation, name)()
    with pytest.raises(ValueError, match="level must be one of 2, 3, 4"):
        validation.at_least(1)


@pytest.mark.parametrize("level", [1, 3, 4])
def test_a_level_that_one_study_alone_has(level):
    data = DATA[(DATA.y != level) | (DATA.study == 2)]
    found, held = hetglmm.leave_one_study_out(FORMULA, data, ["glmm", "per_study"]), data.study == 2
    expected = hetglmm.penalized_glmm(FORMULA, data[~held]).fit().predict(data[held])
    expected = expected.reindex(columns=[1, 2, 3, 4], fill_value=0.0)
    assert_allclose(found.probabilities["glmm"][held], expected, atol=1e-7)
    assert_allclose(found.probabilities["per_study"].sum(axis=1), 1.0)
    undefined = found.scores.isna().stack()
    assert set(undefined.index[undefined].droplevel(0)) == {(2, "log_loss")}
    assert "a level that no other study has" in " ".join(repr(found).split())
    intercepts = found.at_least(4).calibration(by_study=True).estimate["glmm", "intercept"]
    assert np.isnan(intercepts[2]) == (level == 4)


def test_shuffled_levels_score_as_chance():
    data = hetglmm.datasets.simulate_expression(400, 40, 4, 2, family="ordinal", rng=0)
    shuffled = data.grade.groupby(data.study).sample(frac=1, random_state=0)
    formula, scope = "grade ~ tsp(genes, top=8) + (1 | study)", data.attrs
    found = hetglmm.leave_one_study_out(
        formula, data.assign(grade=shuffled.array), ["glmm", "glmm_ridge"], eval_env=scope
    )
    # The error of the mean concordance is about 0.022.
    assert_allclose(found.scores.concordance.groupby("method").mean(), 0.5, atol=0.06)
    assert not found.beats_null().any()


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (lambda table: table["low"], "probability of each level"),
        (lambda table: table.to_numpy(), "alphabet"),
        (lambda table: table.set_axis([0, 1, 2], axis=1), "'y'|levels"),
        (lambda table: table.cumsum(axis=1), "sum to 1"),
        (lambda table: table.mask(table == 0), "missing"),
    ],
)
def test_unclear_predictions_are_refused(predict, message):
    with pytest.raises(ValueError, match=message):
        own(predict)


def test_an_array_may_have_the_training_levels_only():
    data = TINY.assign(y=pd.Categorical([1, 2, 3, 2, 1, 3, 4, 4], ordered=True))
    found = own(lambda table: table.to_numpy(), data).probabilities["own"]
    assert_allclose(found.iloc[[0, 4]], [[0.5, 0, 0.3, 0.2], [0.5, 0.3, 0.2, 0]])
