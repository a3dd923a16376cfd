"""Importance, partial dependence, and what the plots draw."""

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.text import Text
from numpy.testing import assert_allclose
from statsmodels.tools.sm_exceptions import CollinearityWarning

from curetree import MixtureCure, cross_validate, mixture_cure
from curetree.datasets import load_bmt

BMT = load_bmt()


@pytest.fixture(scope="module")
def res():
    formula = "Surv(t, d) ~ log(age) + donor_age + disease_group + fab | mtx"
    return mixture_cure(formula, BMT).fit()


def test_partial_dependence_is_the_mean_prediction(res):
    table = res.partial_dependence("age", "disease_group", grid={"age": [40, 20]})
    assert len(table) == 6
    for (age, group), cure in table.items():
        assert_allclose(cure, res.predict(BMT.assign(age=age, disease_group=group)).mean())
    with pytest.raises(ValueError, match="'mtx' is not a variable of the incidence"):
        res.partial_dependence("mtx")


def test_importance_is_the_spread_over_every_patients_value(res):
    importance = res.importance()
    assert importance.is_monotonic_decreasing
    for name, tolerance in ("disease_group", 1e-9), ("fab", 1e-9), ("donor_age", 0.05):
        counts = BMT[name].value_counts()
        cure = [res.predict(BMT.assign(**{name: value})) for value in counts.index]
        spread = np.sqrt(np.repeat(cure, counts, axis=0).var(axis=0).mean())
        assert_allclose(importance[name], spread, rtol=tolerance)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_importance_follows_a_variable_through_all_of_its_terms(link):
    table = BMT.assign(decade=BMT.age // 10 + 1)
    terms = "log(decade), disease_group, fab, fab:decade, I(decade * mtx), I(2 * fab)"
    with pytest.warns(CollinearityWarning):
        fit = mixture_cure(f"Surv(t, d) ~ {link}({terms}) | 1", table).fit()
    for name, importance in fit.importance().items():
        counts = table[name].value_counts()
        cure = [fit.predict(table.assign(**{name: value})) for value in counts.index]
        assert_allclose(importance, np.sqrt(np.repeat(cure, counts, axis=0).var(axis=0).mean()))


def test_a_tree_without_splits_has_no_important_variable():
    fit = mixture_cure("Surv(t, d) ~ tree(age, donor_age) | 1", BMT).fit()
    assert fit.importance().to_dict() == {"age": 0, "donor_age": 0}
    assert_allclose(fit.roc(rng=0).auc, 0.5, atol=0.1)


def test_arrays_and_weights_give_what_a_formula_on_repeated_rows_does():
    counts = 1 + BMT.index % 3
    arrays = MixtureCure(BMT.t, BMT[["mtx"]], BMT.d, BMT[["age", "fab"]], freq_weights=counts).fit()
    rows = mixture_cure("Surv(t, d) ~ age + fab | mtx", BMT.loc[BMT.index.repeat(counts)]).fit()
    assert_allclose(arrays.importance(), rows.importance(), rtol=1e-5)
    assert_allclose(arrays.partial_dependence("age"), rows.partial_dependence("age"), rtol=1e-5)
    for plot in "plot_cure", "plot_survival":
        ours, theirs = (getattr(fit, plot)().axes[0].lines[1].get_ydata() for fit in (arrays, rows))
        assert_allclose(ours[-1], theirs[-1], rtol=1e-5)


def test_plot_cure_draws_the_prediction_and_its_band(res):
    ax = res.plot_cure("age", at={"fab": 1, "disease_group": "ALL"}).axes[0]
    ages, drawn = ax.lines[0].get_data()
    patients = {"age": ages, "fab": 1, "disease_group": "ALL", "donor_age": BMT.donor_age.median()}
    expected = res.get_prediction(patients)
    assert_allclose(drawn, expected.predicted)
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose(np.unique(band), np.unique(expected.limits(0.05)))
    assert res.plot_cure("age", "donor_age").axes[0].name == "3d"
    assert len(res.plot_cure("disease_group", "age").axes[0].lines) == 3


def test_plot_survival_draws_each_patient(res):
    times, drawn = res.plot_survival(BMT[:2], given=100).axes[0].lines[1].get_data()
    assert_allclose(drawn, res.predict(BMT[1:2], "survival", times, given=100).iloc[0])
    with pytest.raises(ValueError, match="up to 12"):
        res.plot_survival(BMT)


@pytest.mark.parametrize("layout", [None, "constrained"])
def test_a_legend_stays_within_the_callers_figure(res, layout):
    figure, ax = pyplot.subplots(layout=layout)
    res.plot_survival(BMT[:2], ax=ax)
    figure.draw_without_rendering()
    corners = ax.get_legend().get_window_extent().corners()
    assert figure.bbox.count_contains(corners) == 4


def test_one_calibration_group_is_the_share_with_an_event(res):
    # Nobody is censored before day 200.
    point = res.plot_calibration(groups=1, horizon=200, rng=0).axes[0].lines[1]
    assert_allclose(point.get_ydata(), np.mean(BMT.t <= 200))


def test_names_stay_text_in_every_plot():
    odd = r"_a $\oops$"
    data = BMT.assign(**{odd: BMT.age, "g": BMT.fab.map({0: odd, 1: "b"})})
    formula = f"Surv(t, d) ~ Q({odd!r}) + donor_age + g | 1"
    fit, ax = mixture_cure(formula, data).fit(), pyplot.subplots()[1]
    assert fit.plot_roc(ax, rng=0) is ax.figure
    figures = [
        fit.plot_fit(by=data["g"].to_numpy()),
        fit.plot_cure(odd, "g"),
        fit.plot_cure("g"),
        fit.plot_cure(odd, "donor_age"),
        fit.plot_cure(odd, "donor_age", ax=ax),
        fit.plot_survival(data[:1]),
        fit.plot_importance(),
        cross_validate({odd: formula}, data, rng=0).plot(),
    ]
    for figure in figures:
        figure.draw_without_rendering()  # raises if a name is read as mathematics
        assert any(r"_a \$\oops\$" in text.get_text() for text in figure.findobj(Text))
