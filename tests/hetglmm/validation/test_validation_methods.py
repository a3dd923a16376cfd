"""Users' own functions in `leave_one_study_out`, and the recurrence of signatures."""

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from hetglmm import leave_one_study_out
from hetglmm.datasets import simulate_studies
from hetglmm.validation.recurrence import gene_recurrence, variable_recurrence

FORMULA = "y ~ x1 + x2 + (1 | study)"


@pytest.fixture
def table():
    return simulate_studies(120, 3, 3, rng=0).sample(frac=1.0, random_state=0)


def marker(training, new):
    return expit(new.x1)


def test_functions_get_the_rows_in_use_whatever_the_index(table):
    table = table.assign(row=np.arange(120)).set_axis(["a", "b"] * 60)
    table.iloc[3, table.columns.get_loc("x2")] = np.nan
    used, seen = table[(table.row != 3) & (table.row < 100)], []

    def spy(training, new):
        seen.append((training, new))
        return marker(training, new)

    result = leave_one_study_out(FORMULA, table, spy, subset=table.row < 100)
    for study, (training, new) in enumerate(seen, start=1):
        pd.testing.assert_frame_equal(training, used[used.study != study])
        pd.testing.assert_frame_equal(new, used[used.study == study].drop(columns="y"))
    np.testing.assert_array_equal(result.predictions.spy, expit(used.x1))


@pytest.mark.parametrize(
    ("response", "options", "hidden"),
    [
        ("cbind(y, other)", {}, {"y", "other"}),
        ("I(x3 - x1)", {}, {"x3"}),
        ("y", {"freq_weights": "other"}, {"y", "other"}),
        ("outside", {}, set()),
    ],
)
def test_the_held_out_table_lacks_whatever_tells_the_response(table, response, options, hidden):
    table["other"] = 2 - table.y

    def spy(training, new):
        assert set(new) == set(table) - hidden
        assert ("outside" in training) == (response == "outside")
        return marker(training, new)

    formula, scope = f"{response} ~ x1 + (1 | study)", {"outside": table.y.to_numpy()}
    leave_one_study_out(formula, table, spy, eval_env=scope, **options)


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_functions_change_nothing_and_mix_with_names(table, backend):
    def vandal(training, new):
        for rows in (training, new):
            rows.loc[:, "x1"] = 0.0
        return [0.5] * len(new)

    before = table.copy()
    methods = [vandal, "null", {"reversed": lambda a, b: marker(a, b)[::-1], "mean": "null"}]
    with joblib.parallel_config(backend=backend):
        result = leave_one_study_out(FORMULA, table, methods, n_jobs=2)
    pd.testing.assert_frame_equal(table, before)
    assert result.methods == ["vandal", "reversed", "mean", "null"]
    np.testing.assert_array_equal(result.predictions.reversed, expit(table.x1))
    np.testing.assert_array_equal(result.predictions["mean"], result.predictions["null"])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: p[1:], "one prediction for each"),
        (lambda p: None, "NoneType"),
        (lambda p: np.c_[1 - p, p], r"\[:, 1\]"),
        (lambda p: p.reset_index(drop=True), "index is not"),
        (lambda p: p.where(p > 0.5), "missing or infinite"),
        (lambda p: p.astype("Float64").where(p > 0.5), "missing or infinite"),
        (lambda p: p - 0.5, "between 0 and 1"),
        (lambda p: np.where(p > 0.5, "1", "0"), "must return numbers"),
    ],
)
def test_bad_predictions_are_explained(table, spoil, message):
    with pytest.raises(ValueError, match=message) as caught:
        leave_one_study_out(FORMULA, table, {"mine": lambda a, b: spoil(marker(a, b))})
    assert "'mine', with study 1 held out" in caught.value.__notes__[0]


def test_a_pair_recurs_in_either_direction():
    def signature(**effects):
        rows = {">".join(pair): [*pair, effect] for pair, effect in effects.items()}
        rows["Intercept"] = [None, None, 1.0]
        return pd.DataFrame(rows.values(), list(rows), ["first", "second", "effect"])

    empty = signature()[["effect"]]
    signatures = {"p": signature(CD=3.0, AB=1.0), "q": signature(BA=-2.0, CE=1.0), "r": empty}
    pairs, genes = variable_recurrence(signatures), gene_recurrence(signatures)
    assert pairs.folds.to_dict() == {"A>B": 2, "C>D": 1, "C>E": 1}
    np.testing.assert_allclose(pairs.iloc[0], [2, 2 / 3, 1.0, 2.0, np.nan])
    assert genes.folds.to_dict() == {"A": 2, "B": 2, "C": 2, "D": 1, "E": 1}
    assert variable_recurrence({"r": empty}).empty
