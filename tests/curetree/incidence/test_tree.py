"""What the search finds, what it must not find, and how the tree reads."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from _modelkit.survival.followup import sort_rows
from _modelkit.survival.tail import Tail
from curetree import datasets, mixture_cure
from curetree.incidence.tree.conditions import Range
from curetree.incidence.tree.covariates import SplitVariable
from curetree.incidence.tree.rules import Branch, Tree, describe
from curetree.incidence.tree.search import TreeSettings, fit_tree
from curetree.latency.cox import start_cox
from curetree.plots.tree import draw_tree
from curetree.saving.migration import _tree
from tests.data import r_data


def follow(uncured, x, rng):
    onset = rng.exponential(size=len(x)) / np.exp(0.5 * x)
    onset[rng.random(len(x)) >= uncured] = np.inf
    censoring = rng.uniform(0, 20, len(x))
    return np.minimum(onset, censoring), onset <= censoring


def grow(time, event, z, variables=None, weight=None, resampled=False, **settings):
    """The fitted tree and its view, with the first column in the latency."""
    variables = variables or [SplitVariable(f"z{j + 1}") for j in range(z.shape[1])]
    rows = sort_rows(time, event, weight)
    z = z[rows.source]
    latency = start_cox(rows, z[:, :1], Tail(power=0.5), "breslow")
    estimate = fit_tree(rows, z, variables, latency, TreeSettings(**settings), resampled)
    assert estimate.converged
    return estimate.fit.incidence, describe(estimate.fit.incidence, rows, z, variables)


def scenario(number, n, seed):
    data = datasets.simulate(number, n, seed)
    return data.time.to_numpy(), data.event.to_numpy(), data.filter(regex=r"z\d").to_numpy()


@pytest.mark.parametrize(("number", "bound"), [(1, 0.015), (2, 0.011), (3, 0.022), (4, 0.075)])
def test_recovers_the_incidence_of_each_scenario(number, bound):
    formula = "Surv(time, event) ~ tree({0}) | cox({0})"
    new = datasets.simulate(number, 2000, 100)
    formula = formula.format(", ".join(new.filter(regex=r"z\d")))
    fits = [mixture_cure(formula, datasets.simulate(number, 600, seed)).fit() for seed in range(15)]
    errors = [fit.predict(new, which="uncured") - new.uncured_probability for fit in fits]
    assert np.mean(np.square(errors)) < bound


@pytest.mark.parametrize(("columns", "levels"), [(2, 0), (10, 0), (50, 0), (2, 30)])
def test_rarely_splits_on_noise(columns, levels):
    rng = np.random.default_rng(columns)
    variables = [SplitVariable(f"z{j}") for j in range(columns)]
    splits = 0
    for _ in range(60):
        z = rng.normal(size=(600, columns))
        if levels:
            z[:, 1] = rng.integers(levels, size=600)
            variables[1] = SplitVariable("centre", tuple(map(str, range(levels))))
        splits += grow(*follow(0.55, z[:, 0], rng), z, variables)[1].n_leaves > 1
    assert splits <= 6


def test_finds_a_pure_interaction_among_fifty_columns():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(600, 50))
    _, view = grow(*follow(expit(8 * z[:, 19] * z[:, 40]), z[:, 0], rng), z)
    assert view.n_leaves == 4
    assert all("z20" in rule and "z41" in rule for rule in view.rules().rule)


def test_the_latency_does_not_hide_a_cured_group():
    rng = np.random.default_rng(0)
    errors = []
    for _ in range(10):
        z = rng.normal(size=(600, 2))
        uncured = expit(3 - 2 * (z**2).sum(axis=1))
        tree, _ = grow(*follow(uncured, z[:, 0], rng), z)
        errors.append(np.mean((expit(tree.predict(z)) - uncured) ** 2))
    assert np.mean(errors) < 0.015


def test_levels_split_as_sets_and_two_valued_columns_as_yes_or_no():
    rng = np.random.default_rng(0)
    z = np.column_stack((rng.integers(2, size=3000), rng.integers(5, size=3000))).astype(float)
    uncured = np.where(np.isin(z[:, 1], (1, 3)), 0.9, np.where(z[:, 0], 0.4, 0.1))
    variables = [SplitVariable("treated"), SplitVariable("site", tuple("abcde"))]
    rules = grow(*follow(uncured, z[:, 0], rng), z, variables)[1].rules()
    assert list(rules.rule) == [
        "site in {a, c, e} and treated = 0",
        "site in {a, c, e} and treated = 1",
        "site in {b, d}",
    ]
    assert_allclose(rules.cure_rate, [0.9, 0.6, 0.1], atol=0.05)
    assert_allclose(rules.cure_rate, rules.cure_limit)


@pytest.mark.parametrize(("number", "n"), [(3, 500), (4, 500), (2, 21_000)])
def test_row_order_units_and_weights_do_not_matter(number, n):
    time, event, z = scenario(number, n, 1)
    time, rng = time.round(1), np.random.default_rng(0)
    counts = rng.integers(0, 4, n)
    weighted, _ = grow(time, event, z, weight=counts, max_leaves=8)
    repeated = rng.permutation(np.repeat(np.arange(n), counts))
    other, _ = grow(365 * time[repeated], event[repeated], 1e3 * z[repeated] + 2e3, max_leaves=8)
    assert_allclose(expit(other.predict(1e3 * z + 2e3)), expit(weighted.predict(z)), atol=1e-4)


def test_a_resample_grows_no_larger_tree_than_its_sample():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(600, 5))
    time, event = follow(0.55, z[:, 0], rng)
    draws = rng.multinomial(600, np.full(600, 1 / 600), 30)
    plain, strict = (
        np.mean([grow(time, event, z, weight=w, resampled=flag)[1].n_leaves for w in draws])
        for flag in (False, True)
    )
    assert strict < min(plain, 1.3)


def test_constant_columns_absent_levels_and_outliers_do_no_harm():
    time, event, z = scenario(2, 600, 0)
    z = np.column_stack((z, np.full(600, 7.0), np.ones(600)))
    z[0, 1] = 1e9
    variables = [*map(SplitVariable, "abc"), SplitVariable("d", ("x", "y", "z"))]
    rules = grow(time, event, z, variables)[1].rules()
    assert len(rules) == 4
    assert rules.cure_rate.max() > 0.8 > 0.2 > rules.cure_rate.min()


def test_settings_limit_the_tree():
    data = scenario(1, 600, 0)
    assert grow(*data)[1].rules().rule.str.contains("*", regex=False).any()
    assert not grow(*data, oblique=False)[1].rules().rule.str.contains("*", regex=False).any()
    for limit in 1, 2, 5:
        assert grow(*scenario(4, 900, 0), max_leaves=limit)[1].n_leaves == limit


@pytest.mark.parametrize(
    "setting", [{"max_leaves": 0}, {"max_leaves": 2.5}, {"oblique": "no"}, {"splits": "firm"}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        TreeSettings(**setting)


@pytest.mark.parametrize("number", [1, 3, 4])
def test_rules_applied_by_hand_give_the_table(number):
    time, event, z = scenario(number, 1500, 0)
    z = z * 12 + 50
    tree, view = grow(time, event, z)
    table = pd.DataFrame(z).rename(columns=lambda j: f"z{j + 1}")
    table["cure"] = expit(-tree.predict(z))
    for leaf in view.rules().itertuples():
        patients = table.query(leaf.rule.replace(" = ", " == "))
        assert len(patients) == leaf.size
        assert patients.cure.mean() == pytest.approx(leaf.cure_rate, nan_ok=True)
    assert view.rules()["size"].sum() == 1500
    assert view.rules()[["cure_rate", "cure_limit"]].corr().iloc[0, 1] > 0.8
    assert len(set(view.param_names)) == len(tree.params)


def test_nested_conditions_merge():
    age = ((1.0, "age"),)
    above, below = Range(age, 10, np.inf), Range(age, -np.inf, 40)
    assert str(above.narrow(below)) == "10 < age <= 40"
    assert str(above.narrow(Range(age, 25, np.inf))) == "age > 25"


def test_no_split_on_the_bone_marrow_data():
    tree = (
        mixture_cure("Surv(t, d) ~ tree(age, donor_age) | cox(age)", datasets.load_bmt()).fit().tree
    )
    assert list(tree.rules().rule) == ["all patients"]
    assert "no split" in str(tree)


def test_no_split_on_the_melanoma_data():
    formula = "Surv(time, status == 1) ~ tree(sex, age) | cox(sex, age)"
    assert mixture_cure(formula, r_data("MASS", "Melanoma")).fit().tree.n_leaves == 1


def test_histology_leads_the_wilms_tumour_tree():
    formula = "Surv(edrel, rel) ~ tree(histol, stage, age) | cox(histol, stage, age)"
    tree = mixture_cure(formula, datasets.load_nwtco()).fit().tree
    favourable, unfavourable = (branch for branch in tree.branches if branch.depth == 1)
    assert favourable.condition.startswith("histol = ")
    assert (favourable.size, unfavourable.size) == (3569, 459)
    assert favourable.cure > 0.85 > 0.6 > unfavourable.cure


@pytest.mark.parametrize("limit", [1, 12])
def test_print_and_plot_keep_long_and_odd_names_as_text(limit):
    names = [SplitVariable(rf"cost in $\frac{j}$ of the_first line of treatment") for j in range(5)]
    _, view = grow(*scenario(4, 1500, 0), names, max_leaves=limit)
    assert max(map(len, str(view).splitlines())) <= 100
    for ax in None, plt.subplots()[1]:
        figure = draw_tree(view, ax)
        figure.canvas.draw()  # raises if a name is read as mathematics
        boxes = [text.get_window_extent() for text in figure.axes[0].texts]
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)
        assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
        plt.close(figure)


def test_a_small_plot_stays_legible_and_says_what_it_merged():
    _, view = grow(*scenario(4, 1500, 0), [SplitVariable(f"z{j}") for j in range(5)], max_leaves=12)
    figure = draw_tree(view, plt.subplots(figsize=(4.5, 3))[1])
    texts = figure.axes[0].texts
    assert min(text.get_fontsize() for text in texts) >= 6
    assert any(f"{view.n_leaves} leaves, shown as" in text.get_text() for text in texts)
    sizes = [text.get_text() for text in texts if text.get_ha() == "right"]
    assert sum(int(size.replace(",", "")) for size in sizes if size != "Patients") == 1500
    plt.close(figure)


def test_the_notes_beside_the_rules_name_the_splits_that_are_not_yes_or_no():
    def branch(depth, condition, blend, limit=0.5):
        return Branch(0, depth, condition, condition, blend, 10.0, 0.5, limit, ())

    branches = (
        branch(0, "all patients", np.nan, np.nan),
        branch(1, "age <= 40", np.inf),
        branch(1, "age > 40", np.inf, np.nan),
        branch(2, "size <= 2", 0.314),
        branch(2, "size > 2", 0.314),
    )
    (note,) = Tree(branches, ()).notes
    assert "gradual: age <= 40; size <= 2." in note


def test_conditions_are_recovered_from_a_file_that_has_only_their_words():
    rng = np.random.default_rng(1)
    table = pd.DataFrame(rng.normal(size=(2500, 2)), columns=["the age", "w"])
    table["g"] = rng.choice(["a, b", "c and d", "(0, 10]", "z"], 2500)
    table["flag"] = rng.random(2500) < 0.5
    score = table["the age"] - 0.7 * table.w + 1.5 * table.flag - 2 * (table.g == "z")
    uncured = 3 * score + rng.logistic(size=2500) > 0
    table = table.assign(d=uncured, t=np.where(uncured, rng.random(2500), 9.0))
    res = mixture_cure("Surv(t, d) ~ tree(`the age`, w, g, flag) | 1", table).fit()
    words = [b._asdict() | {"cure_rate": b.cure, "cure_limit": b.limit} for b in res.tree.branches]
    found = _tree(
        {"branches": words, "params": (), "is_typical": False}, res.record.spec.incidence.columns
    )
    assert any("* [" in leaf.rule for leaf in found.leaves)
    assert [b.conditions for b in found.branches] == [b.conditions for b in res.tree.branches]
