"""Penalized cure models, against reductions and numerical optimality conditions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.tools.sm_exceptions import PerfectSeparationWarning

from curetree import MixtureCure

PENALTIES = ["lasso", "mcp", "scad"]
TRUE = ["incidence:g0", "incidence:g1", "latency:g0", "latency:g2"]


def simulate(n=400, p=6, seed=0):
    rng = np.random.default_rng(seed)
    genes = pd.DataFrame(rng.normal(size=(n, p))).add_prefix("g")
    uncured = rng.random(n) < expit(0.5 + 1.5 * genes.g0 - 1.2 * genes.g1)
    time = np.where(uncured, rng.exponential(np.exp(0.6 * genes.g0 - 0.8 * genes.g2)), np.inf)
    censoring = rng.uniform(0, 15, n)
    return genes.assign(t=np.minimum(time, censoring).round(2) + 0.01, d=time <= censoring)


def fit(data, first="", second=None, **keywords):
    second = first if second is None else second
    formula = f"Surv(t, d) ~ logit(., {first}) | cox(., {second})".replace(", )", ")")
    return MixtureCure.from_formula(formula, data, **keywords).fit()


def slope(penalty, lam, size):
    """The derivatives as Zhang (2010) and Fan and Li (2001) give them."""
    if penalty == "mcp":
        return max(lam - size / 3, 0)
    return lam if penalty == "lasso" or size <= lam else max(3.7 * lam - size, 0) / 2.7


@pytest.mark.parametrize("penalty", PENALTIES)
def test_a_zero_penalty_gives_the_ordinary_fit(penalty):
    data = simulate()
    penalized, plain = fit(data, f"penalty={penalty!r}, lam=0"), fit(data)
    assert_allclose(penalized.params, plain.params, atol=1e-5)
    assert_allclose(penalized.llf, plain.llf, atol=1e-8)


def test_the_path_starts_at_the_least_penalty_that_selects_nothing():
    data = simulate()
    top = fit(data, "penalty='lasso'").path.iloc[0]
    empty = MixtureCure.from_formula("Surv(t, d) ~ 1 | 1", data).fit()
    lams = top[["lam_incidence", "lam_latency"]].to_numpy(dtype=float)
    at, below = (
        fit(data, *(f"penalty='lasso', lam={lam}" for lam in factor * lams)) for factor in (1, 0.99)
    )
    assert (at.params.iloc[1:] == 0).all()
    assert_allclose([at.llf, top.llf], empty.llf, atol=1e-8)
    assert at.n_params == 1
    assert below.selected


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize(("ties", "tail"), [("breslow", "zero"), ("efron", "power")])
def test_optimality_conditions_hold_by_numerical_derivatives(penalty, ties, tail):
    data = simulate(seed=1)
    data["g1"] *= 50
    settings = f"penalty={penalty!r}, lam=0.015"
    res = fit(data, settings, f"{settings}, ties={ties!r}", tail=tail)
    assert res.converged
    assert 4 < len(res.selected) < 12
    share = data.d.mean()
    for name, value in res.params.items():
        role, column = name.split(":")
        spread = data[column].std(ddof=0) if column in data else 1.0
        step = 1e-4 / spread * (res.params.index == name)
        rise = res.model.loglike(res.params + step) - res.model.loglike(res.params - step)
        score = rise / 2e-4 / len(data)
        curvature = share * (1 - share) if role == "incidence" else share
        pull = slope(penalty, 0.015, curvature * spread * abs(value)) * (column in data)
        if value == 0:
            assert abs(score) <= pull
        else:
            assert score == pytest.approx(np.sign(value) * pull, abs=1e-6)


@pytest.mark.parametrize("penalty", PENALTIES)
def test_strong_covariates_are_found_among_more_than_there_are_patients(penalty):
    res = fit(simulate(p=500), f"penalty={penalty!r}")
    assert res.converged
    assert set(TRUE) <= set(res.selected)
    assert len(res.selected) <= len(TRUE) + 2
    assert (res.params != 0).sum() == res.n_params == len(res.selected) + 1


def test_the_criterion_is_the_bic_of_the_refitted_set_plus_the_search():
    data = simulate(p=30)
    res = fit(data, "penalty='lasso'")
    assert res.selected == TRUE
    refit = MixtureCure.from_formula("Surv(t, d) ~ g0 + g1 | g0 + g2", data).fit()
    chosen = res.path[res.path.chosen].squeeze()
    assert chosen.ebic == res.path.ebic.min() == pytest.approx(refit.bic + 4 * np.log(30))
    assert_allclose(res.path_params.loc[chosen.name], res.params)


def test_tuned_mcp_reports_the_ordinary_fit_of_its_choice():
    data = simulate(p=30)
    res = fit(data, "penalty='mcp'")
    refit = MixtureCure.from_formula("Surv(t, d) ~ g0 + g1 | g0 + g2", data).fit()
    assert_allclose(res.params[res.params != 0], refit.params, atol=1e-5)


def test_weights_are_repeated_rows_and_units_and_order_do_not_matter():
    data = simulate(n=200)
    counts = np.random.default_rng(0).integers(0, 4, len(data))
    weighted = fit(data, "penalty='lasso'", freq_weights=counts)
    repeated = data.loc[data.index.repeat(counts)].iloc[::-1].reset_index(drop=True)
    other = fit(repeated.assign(g2=1000 * repeated.g2 + 5), "penalty='lasso'")
    assert other.selected == weighted.selected
    assert_allclose(other.predict(data.assign(g2=1000 * data.g2 + 5)), weighted.predict(data), 1e-5)
    assert 1000 * other.params["latency:g2"] == pytest.approx(weighted.params["latency:g2"], 1e-5)


@pytest.mark.parametrize("penalty", PENALTIES)
def test_copies_and_constants_change_nothing(penalty):
    data = simulate()
    plain = fit(data, f"penalty={penalty!r}, lam=0.04")
    padded = fit(data.assign(copy=-2 * data.g0, constant=3.0), f"penalty={penalty!r}, lam=0.04")
    assert padded.converged
    assert "incidence:copy" in padded.params
    assert_allclose(padded.predict(), plain.predict(), atol=1e-5)


def test_unpenalized_terms_and_parts_are_kept():
    data = simulate()
    res = fit(data, "penalty='mcp', lam=10, unpenalized=['g4']", "")
    plain = MixtureCure.from_formula("Surv(t, d) ~ g4 | .", data).fit()
    assert_allclose(res.params[res.params != 0], plain.params, atol=1e-5)
    assert res.selected == []


def test_selection_allows_for_delayed_entry_and_strata():
    data = simulate(n=600, p=10)
    data["entry"] = np.random.default_rng(1).uniform(0, 0.7, len(data))
    data = data[data.entry < data.t].assign(site=lambda rows: rows.index % 2)
    genes = " + ".join(f"g{j}" for j in range(10))
    part = f"{genes}, penalty='lasso', lam=0.01"
    formula = f"Surv(entry, t, d) ~ logit({part}) | cox(strata(site), {part})"
    res = MixtureCure.from_formula(formula, data).fit()
    params = res.params.iloc[1:]
    spreads = data[params.index.str.split(":").str[1]].std(ddof=0).to_numpy()
    pull = res.model.score(res.params)[1:] / spreads / len(data)
    assert 0 < (params == 0).sum() < len(params)
    assert_allclose(pull[params != 0], 0.01 * np.sign(params[params != 0]), atol=1e-6)
    assert (np.abs(pull[params == 0]) < 0.01).all()


def test_a_penalized_latency_stands_beside_a_tree():
    formula = "Surv(t, d) ~ tree(g0, g1) | cox(., penalty='mcp')"
    res = MixtureCure.from_formula(formula, simulate(p=50)).fit()
    assert res.converged
    assert res.tree.n_leaves > 1
    assert res.selected == TRUE[2:]


def test_errors_come_only_from_a_bootstrap_that_selects_afresh():
    res = fit(simulate(n=150, p=20), "penalty='mcp'")  # so few that the choice is in doubt
    assert res.bse.isna().all()
    summary = str(res.summary())
    assert "bootstrap()" in summary
    assert "g19" not in summary
    boot = res.bootstrap(12, rng=0, n_jobs=1)
    assert (boot.bse[TRUE] > 0).all()
    assert len((boot.replicates != 0).drop_duplicates()) > 1


def test_a_selected_covariate_with_no_finite_effect_is_named():
    data = simulate()
    data["spared"] = 1.0 * (~data.d & (data.index % 2 == 0))
    with pytest.warns(PerfectSeparationWarning, match="incidence:spared"):
        MixtureCure.from_formula("Surv(t, d) ~ logit(., penalty='mcp') | g0 + g2", data).fit()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("penalty='ridge'", "lasso"),
        ("lam=0.1", "need a penalty"),
        ("penalty='mcp', lam=-1", "lam must be"),
        ("penalty='mcp', unpenalized='age'", "'age'"),
        ("penalty='lasso', lam=1e-5", "lam is too small"),
    ],
)
def test_bad_settings_are_explained(settings, message):
    with pytest.raises(ValueError, match=message):
        fit(simulate(n=40, p=60), settings)
