"""Prediction, the bootstrap and the plots."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from curetree import mixture_cure
from curetree.datasets import load_bmt, simulate
from curetree.design import incidences
from curetree.incidence.tree.search import fit_tree

matplotlib.use("agg")

BMT = load_bmt()
TIMES = [730, 0, 100, 5000, 2204]  # the last event is at 2204


@pytest.fixture(scope="module", params=["zero", "power"])
def res(request):
    formula = "Surv(t, d) ~ C(fab) + center(donor_age) | bs(age, df=3) + disease_group"
    return mixture_cure(formula, BMT, tail=request.param).fit()


@pytest.mark.parametrize("which", ["cure", "uncured", "survival", "latency", "cumhaz"])
def test_one_row_alone_is_that_row_of_all(res, which):
    times = None if which in ("cure", "uncured") else TIMES
    alone = res.predict(BMT.drop(columns=["t", "d"]).loc[[50]], which, times, given=30)
    assert list(alone.index) == [50]
    assert_allclose(alone, res.predict(None, which, times, given=30).loc[[50]])


def test_the_kinds_of_prediction_obey_the_model(res):
    cure = res.predict(BMT).to_numpy()[:, None]
    survival, latency, cumhaz = (
        res.predict(BMT, which, TIMES) for which in ("survival", "latency", "cumhaz")
    )
    assert list(survival.columns) == TIMES
    assert_allclose(res.predict(BMT, "uncured"), 1 - cure[:, 0])
    assert_allclose(survival, cure + (1 - cure) * latency)
    assert_allclose(np.exp(-cumhaz), survival)
    assert cure.mean() == pytest.approx(res.cure_fraction)
    assert (survival[0] == 1).all()
    assert (np.diff(res.predict(which="survival")) <= 0).all()


def test_beyond_the_last_event_the_tail_applies(res):
    latency = res.predict(BMT, "latency", TIMES)
    if res.tail == "zero":
        assert (latency[5000] == 0).all()
    else:
        hazard = -np.log(res.predict(BMT, "latency", [2204, 4408, 8816]))
        assert_allclose(hazard[8816] / hazard[4408], (hazard[4408] / hazard[2204]).iloc[0])
        assert (latency[5000] < latency[2204]).all()


def test_conditioning_is_bayes_rule(res):
    survival = res.predict(BMT, "survival", [365, 730])
    later = res.predict(BMT, "survival", [100, 730], given=365)
    assert (later[100] == 1).all()
    assert_allclose(later[730], survival[730] / survival[365])
    assert_allclose(res.predict(BMT, given=365), res.predict(BMT) / survival[365])
    censored = BMT[BMT.d == 0]
    uncured = res.predict(censored, "uncured", given="t")
    assert_allclose(uncured, res.posterior_uncured[censored.index], atol=1e-12)
    late = res.predict(BMT, "survival", [3000, 4000])
    assert_allclose(res.predict(BMT, "survival", [4000], given=3000)[4000], late[4000] / late[3000])


def test_incomplete_rows_are_nan_only_where_it_matters(res):
    table = BMT[:3].assign(age=[np.nan, 30, 30], donor_age=[30, np.nan, 30])
    assert list(res.predict(table).isna()) == [False, True, False]
    assert list(res.predict(table, "latency", 9)[9].isna()) == [True, False, False]
    assert list(res.predict(table, given=[1, 1, np.nan]).isna()) == [True, True, True]
    assert res.predict(BMT[:0], "survival", TIMES).shape == (0, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"exog": {"fab": 7, "donor_age": 30}}, r"'C\(fab\)' holds 7"),
        ({"which": "density"}, "which must be one of"),
        ({"times": [365]}, "takes no times"),
        ({"which": "survival", "times": [-1]}, "times cannot be negative"),
        ({"given": [1, 2]}, "one value for each"),
    ],
)
def test_bad_predictions(res, arguments, message):
    with pytest.raises(ValueError, match=message):
        res.predict(**arguments)


def test_bootstrap_agrees_with_the_information_and_ignores_n_jobs():
    patients = simulate(1, 600, rng=0)
    res = mixture_cure("Surv(time, event) ~ z1 + z2 | z1 + z2", patients, tail="power").fit()
    boot = res.bootstrap(200, rng=0)
    assert_allclose(boot.bse, res.bse, rtol=0.3)
    assert boot.cure_fraction_se == pytest.approx(res.cure_fraction_se, rel=0.2)
    assert_allclose(boot.cure_fraction_conf_int(), res.cure_fraction_conf_int(), atol=0.02)
    assert res.replicates is None and boot.cov_type == "bootstrap"
    pd.testing.assert_frame_equal(
        res.bootstrap(20, rng=0, n_jobs=2).replicates, boot.replicates[:20]
    )


def test_bootstrap_regrows_the_tree(monkeypatch):
    res = mixture_cure("Surv(time, event) ~ tree(z1, z2) | z1 + z2", simulate(2, 400, rng=0)).fit()
    assert res.plot_tree().axes[0].texts
    grown = []
    monkeypatch.setattr(incidences, "fit_tree", lambda *args: grown.append(args) or fit_tree(*args))
    boot = res.bootstrap(20, rng=0)
    assert len(grown) == 20 and all(rows.weight.max() > 1 for rows, *_ in grown)
    assert list(boot.replicates) == ["latency:z1", "latency:z2", "cure_fraction"]
    assert boot.bse.filter(like="incidence").isna().all()
    assert_allclose(boot.bse[-2:], res.bse[-2:], rtol=0.6)
    assert "tree regrown" in boot.summary().as_text()


def test_resamples_that_lose_a_level_or_all_events_are_counted():
    table = pd.DataFrame({"t": range(1, 13), "d": [1, 1] + [0] * 10, "rare": [1, 0, 1] + [0] * 9})
    boot = mixture_cure("Surv(t, d) ~ rare | 1", table).fit().bootstrap(100, rng=0)
    assert set(boot.failed_resamples) == {
        "had no events",
        "lost a level or had an infinite coefficient",
    }
    failed = sum(boot.failed_resamples.values())
    assert failed + len(boot.replicates) == 100
    assert f"{failed} of 100 resamples failed" in boot.summary().as_text()


def test_plot_fit_draws_each_groups_mean_prediction(res):
    lines = res.plot_fit(by="fab").axes[0].lines
    times, drawn = [line for line in lines if line.get_linestyle() == "--"][1].get_data()
    assert_allclose(drawn, res.predict(BMT[BMT.fab == 1], "survival", times).mean())
    assert len(res.plot_fit(by=BMT.hospital).axes[0].lines) == 4 * 3
    with pytest.raises(ValueError, match="no tree"):
        res.plot_tree()
