"""Rounding error, extreme values and empty cells leave the likelihood the true one."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_expit
from statsmodels.tools.sm_exceptions import CollinearityWarning

from _modelkit.design.collinearity import EstimabilityWarning
from curetree import load, mixture_cure
from curetree.incidence.regression import cloglog
from tests.curetree.latency.test_tails import fit, study

TABLE = study(effect=0.6)


@pytest.mark.parametrize("late", [False, True])
def test_times_that_differ_by_rounding_error_are_tied(late):
    table = TABLE.assign(t=np.ceil(10 * TABLE.t) / 10, start=np.round(2000 + 9 * TABLE.w, 1))
    table = table.assign(entry=0.3 * table.arm * late).query("t > entry + 0.01")
    table["stop"], table["seen"] = (np.round(table.start + table[k], 1) for k in ("t", "entry"))
    assert (table.stop - table.start).nunique() > table.t.nunique()
    clean, noisy = (
        fit("x | x", table, f"{k}, d") for k in ("entry, t", "seen - start, stop - start")
    )
    assert noisy.llf == pytest.approx(clean.llf, abs=1e-9) and "Efron" in str(noisy.summary())
    times = np.unique(table.t[table.d])
    assert_allclose(*(res.predict({"x": 0}, "survival", times) for res in (noisy, clean)))


def test_a_huge_censoring_time_ties_no_events():
    table = TABLE.assign(t=TABLE.t.where(TABLE.d, 1e9 * TABLE.t))
    assert fit("x | x", table).llf == pytest.approx(fit("x | x", TABLE).llf)


@pytest.mark.parametrize("ties", ["breslow", "efron"])
@pytest.mark.parametrize(("row", "sign"), [("first", 1), ("last", -1), ("cured", 1)])
def test_a_row_that_fills_its_risk_set_may_be_as_extreme_as_it_likes(row, sign, ties):
    events = TABLE.t[TABLE.d]
    label = {"first": events.idxmin(), "last": events.idxmax(), "cured": TABLE.t.idxmax()}[row]
    fits = []
    for value in 70, 999, 99999:
        table = TABLE.assign(x=TABLE.x.mask(TABLE.index == label, sign * value))
        fits.append(fit(f"arm | cox(x, ties={ties!r})", table, tail="zero"))
        assert fits[-1].converged and fits[-1].llf == pytest.approx(fits[0].llf, abs=1e-6)
        assert_allclose(fits[-1].params, fits[0].params, atol=1e-4)
        assert_allclose(fits[-1].bse, fits[0].bse, rtol=1e-3)


def test_an_extreme_row_pays_in_full_in_the_incidence():
    table = pd.DataFrame({"t": [1.0, 2, 3, 4], "d": [1, 1, 0, 0], "z": [-999.0, 1, 999, 2]})
    model = mixture_cure("Surv(t, d) ~ 0 + z | 1", table, tail="zero")
    model.fit()
    # The jumps are 1/2 and 1, and the two events' cumulative hazards sum to 2.
    expected = log_expit([-999, 1, -999, -2]).sum() + np.log(0.5) - 2
    assert model.loglike([1.0]) == pytest.approx(expected)
    assert_allclose(cloglog(np.array([-999.0, 20.0]))[0], [-999, np.exp(20)])


@pytest.mark.parametrize("right", ["f * k | x", "x | f * k", "x | f * k + strata(arm)"])
def test_an_empty_cell_has_no_prediction(right, tmp_path):
    table = TABLE.assign(f=np.resize(list("abc"), 400), k=np.resize(list("uuuvv"), 400))
    with pytest.warns(CollinearityWarning):
        res = fit(right, table.query("f != 'a' or k != 'v'"))
    res.save(tmp_path / "model")
    for one in res, load(tmp_path / "model"):
        with pytest.warns(EstimabilityWarning):
            curves = one.predict(table, "survival", [1])
        assert curves[1].isna().equals((table.f == "a") & (table.k == "v"))


def test_a_column_that_is_constant_within_strata_still_predicts():
    table = TABLE.assign(size=100.0 * TABLE.arm + 7)
    with pytest.warns(CollinearityWarning):
        res = fit("x | x + size + strata(arm)", table)
    expected = fit("x | x + strata(arm)", table).predict(table, "survival", [1])
    assert_allclose(res.predict(table, "survival", [1]), expected)


def test_a_survival_of_all_but_one_has_limits_there():
    res = fit("x | lognormal(x)", TABLE)
    lower, _ = res.get_prediction(TABLE, "survival", np.geomspace(1e-8, 1e-3, 30)).limits()
    assert lower.min(axis=None) > 0.99


def test_a_stratum_without_events_leaves_cure_given_survival_open():
    res = fit("x | x + strata(arm)", TABLE.assign(d=TABLE.d & (TABLE.arm == 0)))
    assert res.get_prediction({"x": 0, "arm": 1}, given=1.5).limits()[1].item() == 1
