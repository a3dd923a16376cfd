import numpy as np
import pytest
from numpy.testing import assert_allclose

from hetglmm.datasets.studies import simulate_studies


def test_layout_and_seed():
    table = simulate_studies(rng=0)
    assert list(table) == ["y", "study", *table.attrs["predictors"]]
    assert table["study"].value_counts().sort_index().tolist() == [166, 84, 84, 83, 83]
    assert table.equals(simulate_studies(rng=0))


def test_each_study_follows_its_recorded_effects():
    table = simulate_studies(30_000, 3, 3, effects=(2.0, -1.0), family="gaussian", rng=0)
    means, deviations = table.attrs["effects"], table.attrs["study_effects"]
    for study, rows in table.groupby("study"):
        X = np.column_stack([np.ones(len(rows)), rows[["x1", "x2", "x3"]]])
        truth = [means[name] + deviations[name][study - 1] for name in means]
        assert_allclose(np.linalg.lstsq(X, rows["y"], rcond=None)[0], [*truth, 0.0], atol=0.04)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [({"n_predictors": 1}, "effects"), ({"n_samples": 4}, "rows"), ({"family": "t"}, "family")],
)
def test_bad_designs_are_named(arguments, named):
    with pytest.raises(ValueError, match=named):
        simulate_studies(**arguments)
