"""Yes/no rules, the paper's CART, delayed entry, and what the rules tell a reader."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from statsmodels.tools.numdiff import approx_fprime

from _modelkit.numerics.compiled import ints
from curetree import datasets, mixture_cure
from curetree.incidence.tree.cart import COMPLEXITIES, platt_scaling, stand_ins
from curetree.incidence.tree.fitting import TreeRows, score_and_information
from curetree.incidence.tree.structure import Nodes


@pytest.fixture(scope="module")
def box():
    rng, n = np.random.default_rng(0), 1200
    age, site = 5 * rng.integers(4, 16, n), rng.choice(list("abcd"), n)
    uncured = np.where(np.isin(site, ["a", "c"]), 0.9, np.where(age > 63, 0.6, 0.05))
    onset = np.where(rng.random(n) < uncured, rng.exponential(size=n), np.inf)
    end = rng.uniform(0, 20, n)
    columns = {"age": age, "site": site, "uncured": uncured}
    return pd.DataFrame({"t": np.minimum(onset, end), "d": onset <= end, **columns})


@pytest.mark.parametrize("splits", ["hard", "cart"])
def test_yes_no_rules_find_a_set_of_levels_and_a_threshold(box, splits):
    fit = mixture_cure(f"Surv(t, d) ~ tree(age, C(site), splits='{splits}') | 1", box).fit()
    rules, uncured = fit.tree.rules(), fit.predict(box, which="uncured")
    assert fit.converged
    assert list(rules.rule) == [
        "site in {a, c}",
        "site in {b, d} and age <= 62",
        "site in {b, d} and age > 62",
    ]
    assert np.mean((uncured - box.uncured) ** 2) < 0.002
    assert rules.cure_rate[1] == pytest.approx(1 - uncured[box.site.isin(["a", "c"])].mean())


def test_pruning_matches_scikit_learn():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(400, 1))
    label = rng.random(400) < expit(2 * z[:, 0])
    model = DecisionTreeClassifier(min_samples_leaf=4)
    full = model.fit(z, label).tree_
    risk, leaf = full.impurity * full.n_node_samples / 400, model.apply(z)
    table = stand_ins(ints(full.children_left), ints(full.children_right), risk, COMPLEXITIES)
    for complexity, stand_in in zip(COMPLEXITIES, table, strict=True):
        pruned = DecisionTreeClassifier(min_samples_leaf=4, ccp_alpha=complexity).fit(z, label)
        assert_allclose(full.value[stand_in[leaf], 0, 1], pruned.predict_proba(z)[:, 1])


def test_platt_scaling_is_a_logistic_fit_to_smoothed_labels():
    outputs, labels = np.linspace(0, 1, 8), np.array([0, 0, 1, 0, 0, 1, 0, 1.0])
    target = np.where(labels, 4 / 5, 1 / 7)
    model = LogisticRegression(C=1e12, tol=1e-10)
    model.fit(np.tile(outputs, 2)[:, None], np.repeat([1, 0], 8), np.r_[target, 1 - target])
    expected = model.intercept_[0], model.coef_[0, 0]
    assert_allclose(platt_scaling(outputs, labels), expected, atol=1e-3)


def test_delayed_entry_conditions_on_being_event_free():
    event, failed, missed = np.array([[1, 0, 0], [1, 0.8, 0.5], [0.3, 0.6, 0.0]])
    rows = TreeRows.whole(np.ones((1, 3)), event.copy(), failed.copy(), np.ones(3), missed)

    def loglik(logit):
        p = expit(logit[0])
        return np.log(p / (1 - 0.3 * p) * (1 - 0.8 * p) / (1 - 0.6 * p) * (1 - 0.5 * p))

    slope, p = approx_fprime(np.array([0.4]), loglik, centered=True)[0], expit(0.4)
    assert_allclose(score_and_information(Nodes.leaf(0.4, 1), rows)[0], slope - 0.4 / 25, 1e-6)
    assert_allclose(rows.terms(np.full(3, p))[1].sum() * p * (1 - p), slope, 1e-6)


def test_the_rules_show_that_stage_matters_with_favourable_histology():
    formula = "Surv(edrel, rel) ~ tree(center(age), histol, C(stage)) | cox(histol)"
    tree = mixture_cure(formula, datasets.load_nwtco()).fit().tree
    rules = tree.rules()
    assert (rules.rule + rules.within).str.contains("stage").all()
    assert rules["size"].min() > 0
    assert "C(stage)" not in str(tree)


@pytest.mark.parametrize("splits", ["soft", "hard"])
def test_a_tree_allows_for_those_who_failed_before_they_could_enter(splits):
    rng, n = np.random.default_rng(0), 5000
    z, entry = rng.normal(size=n), rng.uniform(0, 1.2, n) * (rng.random(n) < 0.8)
    onset = np.where(rng.random(n) < np.where(z > 0, 0.8, 0.3), rng.exponential(size=n), np.inf)
    end = entry + rng.uniform(0, 20, n)
    table = pd.DataFrame({"entry": entry, "t": np.minimum(onset, end), "d": onset <= end, "z": z})
    formula = f"Surv(entry, t, d) ~ tree(z, splits='{splits}') | cox(z)"
    fit = mixture_cure(formula, table[onset > entry]).fit()
    uncured = fit.predict(pd.DataFrame({"z": [-1.0, 1.0]}), which="uncured")
    assert_allclose(uncured, [0.3, 0.8], atol=0.04)  # ignoring entry gives about 0.22 and 0.72


def test_carts_that_find_no_split_give_one_cure_rate():
    bmt = datasets.load_bmt()
    fit = mixture_cure("Surv(t, d) ~ tree(male, splits='cart') | cox(age)", bmt).fit(rng=0)
    assert fit.tree.n_leaves == 1
    assert list(fit.params.index) == ["latency:age"]
    assert fit.cure_fraction == pytest.approx(0.35, abs=0.05)  # Kaplan–Meier ends at 0.35
