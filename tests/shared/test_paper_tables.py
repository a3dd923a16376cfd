"""Results in notebooks and in stargazer's tables."""

import pytest
from stargazer.stargazer import Stargazer

import curetree
import hetglmm


@pytest.fixture(scope="module")
def mixed():
    table = hetglmm.datasets.simulate_studies(500, 6, 12, rng=1)
    table = table.assign(arm=["<b>", "a_%"] * 250, **{"y&<i>": table.y})
    return [
        hetglmm.glmm("Q('y&<i>') ~ x1 + arm + (1 | study)", table).fit(),
        hetglmm.penalized_glmm("Q('y&<i>') ~ x1 + x2 + x6 + (1 | study)", table).fit(),
    ]


def cure(incidence):
    bmt = curetree.datasets.load_bmt()
    return curetree.mixture_cure(f"Surv(t, d) ~ {incidence} | cox(age)", bmt).fit()


def test_stargazer_shows_each_fits_coefficients_and_errors(mixed):
    for fits, name in [(mixed, "x1"), ([cure("fab"), cure("tree(fab)")], "latency:age")]:
        for page in (Stargazer(fits).render_html(), Stargazer(fits).render_latex()):
            assert all(f"{fit.params[name]:.3f}" in page for fit in fits)
            assert all(f"({fit.bse[name]:.3f})" in page for fit in fits)
            assert "Residual Std. Error" not in page


def test_stargazer_leaves_out_dropped_effects(mixed):
    assert mixed[1].params["x6"] == 0
    assert "x6" not in Stargazer(mixed).cov_names


@pytest.mark.parametrize("escape", [False, True])
def test_names_stay_text_in_stargazer(mixed, escape):
    page, latex = Stargazer(mixed).render_html(), Stargazer(mixed).render_latex(escape=escape)
    assert "<i>" not in page
    assert "y&amp;&lt;i&gt;" in page
    assert r"T.a\_\%" in latex
    assert r"y\&$<$i$>$" in latex


def test_a_coefficient_without_a_p_value_gets_no_stars():
    fit = cure("logit(fab, donor_age, penalty='lasso')")
    assert fit.pvalues.isna().all()
    body = Stargazer([fit]).render_html().partition("Note:")[0]
    assert "*" not in body


def test_a_notebook_shows_the_summary(mixed):
    for fit in [*mixed, cure("fab")]:
        assert fit._repr_html_() == fit.summary().as_html()
        assert f"{fit.llf:.2f}" in repr(fit)
