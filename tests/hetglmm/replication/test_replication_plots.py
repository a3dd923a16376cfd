"""No plot shows an assumption as an observation, and stability counts each pair once."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.text import Text
from numpy.testing import assert_allclose

import hetglmm
from _modelkit.results.records import Covariance
from hetglmm.datasets import simulate_expression, simulate_studies
from hetglmm.inference.fitted import Resampling
from tests.saved.cases import edited

PLOTS = ["effects", "effects_by_group", "heterogeneity", "random_effects"]


def words(figure):
    figure.canvas.draw()
    return " ".join(text.get_text() for text in figure.findobj(Text))


def bars(ax):
    names = [label.get_text() for label in ax.get_yticklabels()]
    return dict(zip(names, (bar.get_width() for bar in ax.patches), strict=True))


@pytest.fixture(scope="module")
def data():
    return simulate_studies(600, 3, 6, rng=6)


@pytest.fixture(scope="module")
def fit(data):
    return hetglmm.glmm("y ~ x1 + x2 + (x1 || study)", data).fit(n_quad=1)


@pytest.fixture(scope="module")
def pairs():
    tumours = simulate_expression(300, 8, 3, 2, rng=0)
    formula, scope = "basal ~ tsp(genes) + (1 | study)", {"genes": tumours.attrs["genes"]}
    return hetglmm.penalized_glmm(formula, tumours, penalty="mcp", eval_env=scope).fit()


@pytest.mark.parametrize("plot", PLOTS)
def test_an_effect_without_a_slope_is_marked_as_assumed_equal(plot, fit, data):
    assert "Assumed equal" in words(getattr(fit, f"plot_{plot}")())
    varying = hetglmm.glmm("y ~ x1 + (x1 || study)", data).fit(n_quad=1)
    assert "ssumed" not in words(getattr(varying, f"plot_{plot}")())


def test_it_gets_neither_cells_nor_an_sd(fit):
    cells = fit.plot_effects_by_group().axes[0].images[0].get_array()
    assert cells.mask.tolist() == [[False] * 7, [True] * 6 + [False]]
    ax = fit.plot_heterogeneity().axes[0]
    assert len(ax.patches) == 1
    assert ax.child_axes[0].get_yticklabels()[1].get_text() == "assumed equal"


def test_the_heat_map_can_show_own_estimates(fit):
    cells = fit.plot_effects_by_group(own=True).axes[0].images[0].get_array()
    assert_allclose(cells[1, :-1].filled(np.nan), fit.heterogeneity("x2").studies["estimate"])


@pytest.mark.parametrize("plot", ["effects", "heterogeneity"])
def test_no_legend_claims_a_missing_interval(plot, fit):
    assert "95% interval" in words(getattr(fit, f"plot_{plot}")())
    fit = edited(fit, covariance=Covariance())
    assert "95% interval" not in words(getattr(fit, f"plot_{plot}")())


@pytest.mark.parametrize("plot", PLOTS[:3])
def test_a_fit_that_selects_nothing_says_so(plot, data):
    res = hetglmm.penalized_glmm("y ~ . + (1 | study)", data, penalty="mcp").fit(lam=(10, 10))
    text = " ".join(words(getattr(res, f"plot_{plot}")()).split())
    assert "no predictor was selected" in text
    assert "odds ratio" not in text


def test_stability_needs_a_bootstrap_of_a_selection(pairs, fit):
    with pytest.raises(ValueError, match=r"bootstrap\(\).plot_stability"):
        pairs.plot_stability()
    with pytest.raises(ValueError, match="selects nothing"):
        fit.plot_stability()


def test_a_loaded_fit_draws_its_frequencies(pairs, tmp_path):
    resampled = pairs.bootstrap(4, rng=0, n_jobs=1)
    resampled.save(tmp_path / "fit")
    variables, genes = map(bars, hetglmm.load(tmp_path / "fit").plot_stability().axes)
    assert variables == resampled.selection_frequency[lambda share: share > 0].to_dict()
    assert genes == resampled.gene_frequency[lambda share: share > 0].to_dict()


def test_a_pair_counts_once_and_is_drawn_among_hundreds(pairs):
    kept, (first, second) = pairs.selected[0], pairs.selected[0].split(">")
    chosen = pd.DataFrame(True, range(10), [f"a{j}>b{j}" for j in range(300)])
    chosen[kept], chosen[f"{second}>{first}"] = chosen.index < 2, chosen.index.isin([1, 2, 3])
    genes = pd.Series(0.4, [first, second])
    pairs = edited(
        pairs, resampling=Resampling(False, pd.Series(), None, {}, chosen, chosen.mean(), genes)
    )
    drawn = bars(pairs.plot_stability(pyplot.subplots()[1], top=10).axes[0])
    assert len(drawn) == 11
    assert drawn[kept] == 0.4


@pytest.mark.parametrize(("term", "kind"), [("", "pairs"), ("+ I(age > 50)", "variables")])
def test_a_comparison_of_a_covariate_is_not_called_a_pair(term, kind):
    table = simulate_expression(300, 8, 3, 2, rng=0)
    table["age"], scope = 30 + np.arange(300) % 40, {"genes": table.attrs["genes"]}
    fit = hetglmm.glmm(
        f"basal ~ tsp(genes, top=2) {term} + (1 | study)", table, eval_env=scope
    ).fit()
    title = fit.bootstrap(3, rng=0, n_jobs=1).plot_stability().axes[0].get_title()
    assert title.endswith(f"{kind} ever selected")


def test_a_pair_that_may_be_luck_has_no_pooled_interval():
    table = hetglmm.datasets.simulate_expression(500, 60, 5, 1, rng=0)
    scope = {"genes": table.attrs["genes"]}
    fit = hetglmm.glmm("basal ~ tsp(genes, top=2) + (1 | study)", table, eval_env=scope).fit()
    planted, lucky = (fit.heterogeneity(pair) for pair in fit.pairs.index)
    assert planted.term == ">".join(table.attrs["pairs"][0])
    assert planted.pooled["ci_lower"].notna().all() and lucky.pooled["ci_lower"].isna().all()
    assert "in noise" in " ".join(lucky.notes) and "nan" not in str(lucky)
    assert not any("nan" in text.get_text() for text in lucky.plot().axes[0].texts)
