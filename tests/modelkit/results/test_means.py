"""Contrasts of the means of a one-way layout, for which SciPy has each adjustment."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.stats.multitest import multipletests

from _modelkit.results.means import IDENTITY, MarginalMeans, Means

SAMPLES = [np.random.default_rng(k).normal(5 + k / 2, size=n) for k, n in enumerate([9, 14, 6, 11])]
DF = sum(map(len, SAMPLES)) - len(SAMPLES)


def layout(values=None, labels=("a", "$b$", "_c", "d")):
    variance = sum(np.var(sample) * len(sample) for sample in SAMPLES) / DF
    means = Means(
        pd.DataFrame({"arm": labels}),
        pd.DataFrame(index=[0]),
        np.array(values or [sample.mean() for sample in SAMPLES]),
        np.diag([variance / len(sample) for sample in SAMPLES]),
        IDENTITY,
        lambda slopes: np.full(len(slopes), float(DF)),
        "Mean",
        "least squares",
    )
    return MarginalMeans(means)


def test_pairs_are_tukeys():
    found, theirs = layout().contrasts(), stats.tukey_hsd(*SAMPLES)
    pairs = np.triu_indices(4, 1)[::-1]
    assert list(found.index[:3]) == ["$b$ - a", "_c - a", "d - a"]
    assert_allclose(found.estimate, theirs.statistic[pairs])
    assert_allclose(found.pvalue, theirs.pvalue[pairs], rtol=1e-6)
    assert_allclose(found.ci_lower, theirs.confidence_interval().low[pairs], rtol=1e-6)


def test_a_control_is_dunnetts():
    found = layout().contrasts("control", reference="_c", alpha=0.1)
    others = [SAMPLES[k] for k in (0, 1, 3)]
    theirs = stats.dunnett(*others, control=SAMPLES[2], random_state=1)
    assert_allclose(found.pvalue, theirs.pvalue, atol=1e-3)
    assert_allclose(found.ci_upper, theirs.confidence_interval(0.9).high, atol=5e-3)


def test_holms_limits_are_bonferronis():
    plain, holm = (layout().contrasts(adjust=name) for name in ("none", "holm"))
    assert_allclose(holm.pvalue, multipletests(plain.pvalue, method="holm")[1])
    assert_allclose(holm.ci_lower, layout().contrasts(adjust="none", alpha=0.05 / 6).ci_lower)


def test_a_mean_that_cannot_be_estimated_spoils_only_its_own_contrasts():
    found = layout([1.0, np.nan, 2.0, 3.0]).contrasts("control")
    assert found.pvalue.isna().tolist() == found.estimate.isna().tolist() == [True, False, False]


def test_weights_of_your_own():
    means = layout()
    found = means.contrasts({"trend": [-3, -1, 1, 3]}).loc["trend"]
    frame = means.summary_frame()
    assert_allclose(found.estimate, frame.estimate @ [-3, -1, 1, 3])
    assert_allclose(found.std_err**2, frame.std_err**2 @ [9, 1, 1, 9])


def test_labels_stay_text_in_the_plot():
    ax = layout().plot().axes[0]
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["a", r"\$b\$", "_c", "d"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "control", "reference": "z"}, "the levels are"),
        ({"method": "control", "adjust": "tukey"}, "for all pairs"),
        ({"method": {"short": [1, -1]}}, "a weight for each"),
        ({"adjust": "scheffe"}, "adjust must be"),
    ],
)
def test_bad_requests(arguments, message):
    with pytest.raises(ValueError, match=message):
        layout().contrasts(**arguments)
