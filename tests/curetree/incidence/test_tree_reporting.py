"""Terms that always act beside a tree, and what is said of each leaf."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logit
from statsmodels.stats.proportion import proportion_confint
from statsmodels.tools.numdiff import approx_fprime

import curetree
from curetree import mixture_cure
from curetree.incidence.tree.evidence import Evidence


def trial(n=800, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"stage": rng.integers(2, size=n), "x": rng.normal(size=n)})
    table["arm"] = rng.choice(["control", "new"], n)
    uncured = rng.random(n) < expit(-1 + 2.5 * table.stage - 0.3 * (table.arm == "new"))
    onset = np.where(uncured, rng.exponential(size=n), np.inf)
    return table.assign(t=onset.clip(max=15), d=onset < 15)


TABLE = trial()


def fit(incidence, table=TABLE, latency="cox()", **options):
    return mixture_cure(f"Surv(t, d) ~ {incidence} | {latency}", table, **options).fit()


@pytest.mark.parametrize("splits", ["soft", "hard"])
def test_beside_one_split_it_is_the_regression_on_both(splits):
    res, plain = fit(f"tree(stage, x, always='arm', splits='{splits}')"), fit("stage + arm")
    name = "incidence:arm[T.new]"
    assert list(res.tree.rules().rule) == ["stage = 0", "stage = 1"]
    assert_allclose(res.summary_frame().loc[name], plain.summary_frame().loc[name], atol=0.02)
    odds = [logit(res.predict(TABLE.assign(arm=arm), "uncured")) for arm in ("control", "new")]
    assert_allclose(odds[1] - odds[0], res.params[name])
    assert "arm[T.new]" in str(res.summary()) and "control" in str(res.table())
    assert res.importance()["arm"] > 0 and name in res.bootstrap(5, rng=0).replicates


def test_the_held_rows_have_the_models_own_score():
    table = TABLE.assign(
        entry=(TABLE.t / 3).clip(upper=0.2), t=TABLE.t.clip(upper=4), d=TABLE.t < 4
    )
    formula = "Surv(entry, t, d) ~ tree(stage, always='arm + x') | weibull()"
    model = mixture_cure(formula, table, background=np.full(len(table), 0.02))
    res = model.fit()
    params = res.params.to_numpy() + 0.1
    numerical = approx_fprime(params, model.loglike, centered=True)
    assert_allclose(model.score(params), numerical, atol=1e-4)
    record, rows = res.record.on_rows, model.problem.rows
    held = record.incidence.held(rows, record.posterior, rows.weight)
    own = expit(record.log_odds - record.incidence.always @ record.incidence.slopes)
    assert_allclose(held.terms(own)[1] * own * (1 - own), record.posterior.residual, atol=1e-9)


def test_a_dot_arrays_and_another_reference_give_the_same_tree():
    res = fit("tree(stage, x, always='arm')")
    coded = TABLE.assign(arm=1 * (TABLE.arm == "control"))
    arrays = curetree.MixtureCure(
        coded.t, None, coded.d, coded[["arm", "stage", "x"]],
        incidence="tree", incidence_options={"always": "arm"},
    ).fit()  # fmt: skip
    assert_allclose(fit("tree(., always=['arm'])").params, res.params)
    assert_allclose(arrays.predict(coded), res.predict(TABLE), atol=1e-7)
    assert_allclose(arrays.params["incidence:arm"], -res.params["incidence:arm[T.new]"], atol=1e-6)


def test_a_plain_leaf_has_its_share_and_wilsons_limits():
    rules = fit("tree(stage)", tail="zero").tree.rules(alpha=0.1)
    cured = (~TABLE.d).groupby(TABLE.stage)
    assert_allclose(rules.kaplan_meier, cured.mean())
    limits = proportion_confint(cured.sum(), cured.size(), 0.1, "wilson")
    assert_allclose(rules[["ci_lower", "ci_upper"]].T, limits, atol=1e-3)


def test_a_split_that_barely_passed_does_not_exclude_no_difference():
    def limits(z):
        splits = np.array([[z, 3.0, 0.5]])
        return Evidence(np.array([[0.0], [0.606], [100.0]]), splits, 0.6, False).limits(0.05)

    assert limits(3.0)[0] < 0.5 < limits(8.0)[0]  # Beside as large a leaf at 0.394, z is 3.
    assert limits(3.0)[1] == limits(8.0)[1] and limits(-3.0)[1] > limits(8.0)[1]


def test_a_leaf_with_no_events_has_limits():
    table = TABLE.assign(d=TABLE.d & (TABLE.stage == 1), t=TABLE.t.where(TABLE.stage == 1, 15))
    leaf = fit("tree(stage)", table).tree.rules().iloc[0]
    assert 0.98 < leaf.ci_lower < 0.995 and leaf.ci_upper > 0.999 and leaf.kaplan_meier == 1


def test_a_leaf_that_disagrees_with_its_curve_is_named():
    # One stage is followed so briefly that its curve ends far above its cure rate.
    end = np.where(TABLE.stage == 1, 0.8, 15)
    res = fit("tree(stage)", TABLE.assign(t=TABLE.t.clip(upper=end), d=TABLE.t < end))
    for text in " ".join(res.summary().notes), str(res.tree), " ".join(res.table().notes):
        assert "leaf 2 (stage = 1)" in " ".join(text.split()) and "leaf 1 (" not in text
    assert "disagrees" not in str(fit("tree(stage)").tree)


def test_a_non_mixture_model_takes_a_tree():
    res, plain = (
        fit(own, latency="weibull()", mixture=False) for own in ("tree(stage, x)", "stage")
    )
    assert res.converged and res.tree.n_leaves == 2
    assert_allclose(res.predict(), plain.predict(), atol=1e-3)


@pytest.mark.parametrize(
    ("change", "right"),
    [
        (". ~ . - arm", "tree(stage, always='x') | weibull(x)"),
        (". ~ . - arm - x | .", "tree(stage) | weibull(arm + x, shape='arm')"),
        (". ~ logit(.) | .", "logit(stage + arm + x) | weibull(arm + x, shape='arm')"),
        (". ~ . | . - x", "tree(stage, always=['arm', 'x']) | weibull(arm, shape='arm')"),
    ],
)
def test_update_treats_the_terms_beside_as_terms(change, right):
    res = fit("tree(stage, always=['arm', 'x'])", latency="weibull(arm, x, shape='arm')")
    assert res.update(change).model.formula == f"Surv(t, d) ~ {right}"
