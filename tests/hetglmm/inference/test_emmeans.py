"""Marginal means and tests of terms, against emmeans, lmerTest and car."""

import functools
import warnings

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hetglmm
from _modelkit.design.collinearity import EstimabilityWarning
from tests.references import cases
from tests.references.tables import TABLES

R = cases("emmeans")


@functools.cache
def fitted(data, formula, family=None, zero_inflation=None):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Left out as")
        model = hetglmm.glmm(formula, TABLES[data](), family=family, zero_inflation=zero_inflation)
    return model.fit(n_quad=1)


def fit_like(r):
    return fitted(r["data"], r["formula"], r.get("family"), r.get("zero_inflation"))


def assert_same(table, r, is_linear, limits=True, tolerance=0.0):
    """R has z tests in the other families, where ours allow for the number of groups."""
    r = pd.DataFrame(r).apply(pd.to_numeric, errors="coerce")
    error = r["std_err"].to_numpy()
    assert_allclose((table["estimate"] - r["estimate"].to_numpy()) / error, 0 * error, atol=1e-3)
    assert_allclose(table["std_err"], error, rtol=5e-3)
    if not is_linear:
        return
    assert_allclose(table["df"], r["df"], rtol=5e-3)
    for end in ("ci_lower", "ci_upper") * limits:
        assert_allclose((table[end] - r[end].to_numpy()) / error, 0 * error, atol=5e-3 + tolerance)
    if "pvalue" in table:
        assert_allclose(table["pvalue"], r["pvalue"], rtol=5e-3, atol=1e-9 + tolerance / 10)


@pytest.mark.parametrize("name", R["means"])
def test_means_and_contrasts_match_emmeans(name):
    r = R["means"][name]
    fit, by = fit_like(r), [column for column in r["by"] if column != "rating"]
    asked = {"variables": r["variables"], "by": by, "at": r["at"] or {}}
    means, is_linear = fit.marginal_means(**asked, which=r["which"]), "family" not in r
    assert_same(means.summary_frame(), r["means"], is_linear)
    # Off the link's scale, emmeans gives a difference the lesser df of its two means.
    assert_same(means.contrasts("pairwise"), r["differences"], is_linear=False)
    is_ratio = name in ("logged", "herds", "counts", "rates")
    means = fit.marginal_means(**asked, which="linear") if is_ratio else means
    # Beside a pair that cannot be estimated, emmeans rounds the df of Tukey's p-values.
    pairs = means.contrasts(ratio=is_ratio).drop(columns=["pvalue"] * (name == "oats"))
    assert_same(pairs, r["pairs"], is_linear)
    assert_same(means.contrasts(adjust="holm", ratio=is_ratio), r["holm"], is_linear)
    # R's integral is random, and takes one whole number of df for a family.
    if r["control"]:
        control = means.contrasts("control", ratio=is_ratio)
        assert_same(control, r["control"], is_linear, tolerance=0.02)


@pytest.mark.parametrize(
    ("name", "kind"), [(name, kind) for name, r in R["anova"].items() for kind in r["types"]]
)
def test_anova_matches_lmertest_and_car(name, kind):
    r = R["anova"][name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EstimabilityWarning)
        table = fit_like(r).anova(kind)
    expected = pd.DataFrame(r["types"][kind]).set_index("term")
    assert sorted(table.index) == sorted(expected.index)
    assert_allclose(table.loc[expected.index, expected.columns], expected, rtol=5e-3, atol=1e-12)
