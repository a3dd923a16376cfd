"""The printed rule gives `predict`'s number, and the figures show the fit's."""

import itertools
import math
import re
from statistics import NormalDist

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from numpy.testing import assert_allclose

import hetglmm
from hetglmm.datasets import simulate_expression, simulate_studies
from tests.data import r_data

NORMAL = ", with Phi the standard normal distribution function"


@pytest.fixture(scope="module")
def tumours():
    return simulate_expression(900, 12, 6, 3, heterogeneity=1.2, rng=3)


@pytest.fixture(scope="module")
def fit(tumours):
    scope = {"genes": tumours.attrs["genes"]}
    return hetglmm.penalized_glmm(
        "basal ~ tsp(genes) + (tsp | study)", tumours, eval_env=scope
    ).fit()


def by_hand(table, sample):
    """Follow the printed steps with a calculator."""
    rule, s, d = " ".join(table.rule.split()), 0.0, {}
    for name, row in table.iterrows():
        if isinstance(row.get("first"), str):
            x = sample[row["first"]] > sample[row["second"]]
        else:
            x = 1 if name == "Intercept" else sample[name]
        s += row["effect"] * x
        d[name] = row.get("sd", 0) * (x - row.get("centre", 0))
    together = table.get("together", dict.fromkeys(d, 0))
    v = sum(value**2 for name, value in d.items() if not together[name])
    v += sum(together[name] * value for name, value in d.items()) ** 2
    for a, b in itertools.combinations(d, 2):
        v += 2 * table.loc[a].get(f"corr({b})", 0) * d[a] * d[b]
    if terms := re.findall(r"([\d.]+) \* Phi\(s / sqrt\(([\d.]+) \+ v\)\)", rule):
        return sum(float(w) * NormalDist().cdf(s / math.sqrt(float(a) + v)) for w, a in terms)
    last = rule.rpartition(" is ")[2].rstrip(".").removesuffix(NORMAL)
    return eval(last, {"s": s, "v": v, "Phi": NormalDist().cdf, **vars(math)})


def test_a_new_studys_samples_are_scored_by_hand(fit, tumours):
    table, new = fit.signature(), tumours.drop(columns="study").head(60)
    scores = [by_hand(table, sample) for _, sample in new.iterrows()]
    assert fit.selected_random
    assert_allclose(scores, fit.predict(new), atol=1e-4, rtol=0)
    assert list(table.index) == ["Intercept", *fit.selected]
    assert table["se"].isna().all()
    assert_allclose(
        table["sd"][1:] ** 2, np.diag(fit.cov_re["study"].loc[fit.selected, fit.selected])
    )
    assert table.rule in repr(table)


def test_a_known_studys_samples_are_scored_exactly(fit, tumours):
    table, known = fit.signature("study2"), tumours[tumours.study == "study2"].head(20)
    assert_allclose([by_hand(table, s) for _, s in known.iterrows()], fit.predict(known))
    with pytest.raises(ValueError, match="not 'study9'"):
        fit.signature("study9")


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ x1 + x2 + (x1 + x2 | study)", "binomial"),
        ("y ~ x1 + (0 + x2 | study)", "binomial"),
        ("y ~ 0 + x1 + (x1 | study)", "binomial"),
        ("y ~ x1 + x2", "binomial"),
        ("y ~ x1 + x2 + (x1 + x2 | study)", "poisson"),
        ("y ~ x1 + (x1 | study)", "gaussian"),
    ],
)
def test_the_rule_holds_for_every_model_and_far_from_the_data(formula, family):
    data = simulate_studies(1200, 2, 15, rng=4)
    data = data.assign(x1=data.x1 + 3)
    res, new = hetglmm.glmm(formula, data, family=family).fit(), 4 * data[["x1", "x2"]].head(25) - 6
    table = res.signature()
    limits = {"atol": 1e-4, "rtol": 0} if family == "binomial" else {"rtol": 1e-6}
    assert_allclose([by_hand(table, s) for _, s in new.iterrows()], res.predict(new), **limits)


@pytest.mark.parametrize(
    ("family", "link"),
    [
        ("binomial", "probit"),
        ("binomial", "cloglog"),
        ("negativebinomial", "log"),
        ("gamma", "log"),
        ("gamma", "inverse"),
    ],
)
def test_the_rule_follows_the_link(family, link):
    kind = "binomial" if family == "binomial" else "poisson"
    data = simulate_studies(600, 2, 8, effects=[0.2, 0.2], sd=0.25, family=kind, rng=4)
    data["y"] += family == "gamma"
    res = hetglmm.glmm("y ~ x1 + (1 | study)", data, family=family, link=link).fit()
    known, new = data.head(5), data[["x1"]].head(5)
    table = res.signature(1)
    assert_allclose([by_hand(table, s) for _, s in known.iterrows()], res.predict(known))
    if link in ("cloglog", "inverse"):
        with pytest.raises(ValueError, match="no formula"):
            res.signature()
    else:
        table = res.signature()
        assert_allclose([by_hand(table, s) for _, s in new.iterrows()], res.predict(new))


def test_there_is_no_rule_for_several_factors():
    plates = r_data("lme4", "Penicillin")
    res = hetglmm.glmm("diameter ~ (1 | plate) + (1 | sample)", plates).fit()
    with pytest.raises(ValueError, match="one grouping factor"):
        res.signature()


def test_the_heat_map_shows_each_pair_by_study_and_outcome(fit, tumours):
    ax = fit.plot_pairs().axes[0]
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert labels[:2] == ["study", "basal"]
    assert set(labels[2:]) == set(fit.selected)
    image = ax.images[0].get_array()
    is_basal = np.isclose(image[1], to_rgb("#B2182B")).all(axis=1)
    assert list(is_basal) == list(tumours.sort_values(["study", "basal"]).basal == 1)
    for label, row in zip(labels[2:], image[2:], strict=True):
        assert (row[is_basal, 0] < 0.5).sum() == len(tumours.query(f"basal == 1 and {label}"))


def test_the_figures_show_the_fitted_effects(fit):
    own = fit.random_effects["study"][fit.selected] + fit.fe_params[fit.selected]
    assert_allclose(fit.plot_effects_by_group().axes[0].images[0].get_array()[:, :-1], own.T)
    ax = fit.plot_heterogeneity().axes[0]
    rows = fit.signature().loc[[label.get_text() for label in ax.get_yticklabels()]]
    bands = [(bar.get_center()[0], bar.get_width() / 3.92) for bar in ax.patches]
    assert_allclose(bands, rows[["effect", "sd"]], rtol=1e-4)
    drawn = [bars.lines[0].get_xdata() for bars in fit.plot_random_effects().axes[0].containers]
    deviations = fit.random_effects["study"].to_numpy()
    assert_allclose(np.sort(np.ravel(drawn).astype(float)), np.sort(deviations[deviations != 0]))


def test_the_star_marks_the_lowest_criterion(fit):
    ax = fit.plot_criterion().axes[0]
    column, row = ax.lines[0].get_xydata()[0].astype(int)
    assert ax.images[0].get_array()[row, column] == 0


def test_a_random_intercepts_error_is_the_textbook_one():
    res = hetglmm.glmm("Reaction ~ Days + (1 | Subject)", r_data("lme4", "sleepstudy")).fit()
    precision = 1 / res.cov_re["Subject"].iloc[0, 0] + 10 / res.scale
    assert_allclose(res.random_effects_se["Subject"], precision**-0.5)


@pytest.mark.parametrize("plot", ["pairs", "random_effects", "heterogeneity", "effects_by_group"])
def test_a_plot_says_what_the_model_lacks(plot, tumours):
    with pytest.raises(ValueError, match="The model has no"):
        getattr(hetglmm.glmm("basal ~ I(G01 > G02)", tumours).fit(), f"plot_{plot}")()


@pytest.mark.parametrize(
    "settings", [{"cov": "unstructured"}, {"cov": "factor"}, {"cov": "shared", "penalty": "ridge"}]
)
def test_the_rule_holds_for_every_covariance(settings):
    data = simulate_studies(600, 3, 10, rng=6)
    res = hetglmm.penalized_glmm("y ~ . + (. | study)", data, **settings).fit()
    table, new = res.signature(), data.drop(columns="study").head(20)
    assert res.selected_random
    assert_allclose([by_hand(table, s) for _, s in new.iterrows()], res.predict(new), atol=1e-4)
