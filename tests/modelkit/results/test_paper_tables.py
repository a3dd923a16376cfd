"""Results in a journal's table, in notebooks and in stargazer's tables."""

import copy
import csv
import io
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from stargazer.stargazer import Stargazer
from statsmodels.iolib.summary2 import summary_col
from statsmodels.tools.sm_exceptions import (
    CollinearityWarning,
    ConvergenceWarning,
    PerfectSeparationWarning,
)

import curetree
import hetglmm
from _modelkit.results.tabulating import p_value, with_interval
from tests.saved.cases import edited, fitted, package, patients

SAVED = sorted(f for f in Path(__file__).parents[2].glob("saved/format-*/*") if f.suffix != ".json")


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
            for fit in fits:
                assert (f"({fit.bse[name]:.3f})" in page) == np.isfinite(fit.pvalues[name])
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


def rows(table):
    """Each row's estimate, by its labels."""
    return {" | ".join(filter(None, key)): cell for key, cell in table.iloc[:, 0].items()}


def estimates(table):
    return {key: cell.partition(" ")[0] for key, cell in rows(table).items()}


def notes(table):
    return " ".join(table.notes)


def counts(right, **options):
    """Odds of 1/4, 1 and 3 by stage in arm A, and of 1/2, 4 and 3/2 in arm B."""
    cells = {"stage": ["I", "II", "III"] * 2, "arm": list("AAABBB")}
    table = pd.DataFrame(cells | {"yes": [10, 20, 30, 10, 40, 30], "no": [40, 20, 10, 20, 10, 20]})
    table = table if "arm" in right else table[:3]
    return hetglmm.glmm(f"cbind(yes, no) ~ {right}", table, **options).fit()


def test_odds_ratios_are_woolfs():
    # exp(log 4 ± 1.96 sqrt(1/10 + 1/40 + 1/20 + 1/20)), and the same of 12.
    table = counts("stage").table()
    assert list(table.columns) == ["Odds ratio (95% CI)", "P"]
    assert rows(table) == {
        "stage | I": "1 (reference)",
        "stage | II": "4.00 (1.58 to 10.13)",
        "stage | III": "12.00 (4.43 to 32.50)",
    }
    assert list(table["P"]) == ["", "0.003", "<0.001"]
    assert table.notes == ["Ratios of the odds of yes.", "3 observations; 60 events in 130 trials."]
    other = counts("stage").table(0.1, digits=1)
    assert other.loc[("stage", "II"), "Odds ratio (90% CI)"] == "4.0 (1.8 to 8.7)"


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ("relevel(factor(stage), 'II')", {"II": "1", "I": "0.25", "III": "3.00"}),
        ("C(stage, Treatment('III'))", {"III": "1", "I": "0.08", "II": "0.33"}),
        ("C(stage, contr.SAS)", {"III": "1", "I": "0.08", "II": "0.33"}),
        # The geometric mean of the odds is 0.75 ** (1 / 3).
        ("C(stage, Sum)", {"I vs average": "0.28", "II vs average": "1.10"}),
        ("C(stage, Diff)", {"II vs I": "4.00", "III vs II": "3.00"}),
        # 12 ** (1 / sqrt 2), and 0.75 ** (1 / sqrt 6).
        ("ordered(stage)", {"linear trend": "5.80", "quadratic trend": "0.89"}),
        ("C(stage, Helmert)", {"contrast 1": "2.00", "contrast 2": "1.82"}),
        ("0 + stage", {"I": "0.25", "II": "1.00", "III": "3.00"}),
    ],
)
def test_each_coding_says_what_it_compares(right, expected):
    table = counts(right).table()
    assert list(estimates(table).items()) == [(f"stage | {k}", v) for k, v in expected.items()]
    assert ("reference" in str(table)) == ("1" in expected.values())
    assert ("ratio" in str(table).lower()) == (right != "0 + stage")


def test_interactions_and_nested_effects():
    crossed = counts("stage * arm").table()
    assert estimates(crossed)["stage × arm | (II vs I) × (B vs A)"] == "2.00"
    assert estimates(crossed)["stage × arm | (III vs I) × (B vs A)"] == "0.25"
    assert "ratio of ratios" in notes(crossed) and "A main effect holds" in notes(crossed)
    nested = counts("0 + stage / arm").table()
    assert estimates(nested)["arm, by stage | II: B vs A"] == "4.00"
    assert estimates(nested)["arm, by stage | III: B vs A"] == "0.50"
    assert estimates(nested)["stage (odds, not a comparison) | III"] == "3.00"
    assert "ratio of ratios" not in notes(nested)


@pytest.mark.parametrize(
    ("family", "link", "heading", "reference", "estimate"),
    [
        ("poisson", "log", "Rate ratio", "1", "3.00"),
        ("gamma", "log", "Ratio of means", "1", "3.00"),
        ("gaussian", "identity", "Difference", "0", "4.00"),
        ("gamma", "inverse", "Coefficient", "0", "-0.33"),
    ],
)
def test_the_measure_follows_the_link(family, link, heading, reference, estimate):
    data = pd.DataFrame({"y": [1, 2, 3, 4, 6, 8], "arm": list("AAABBB")})
    table = hetglmm.glmm("y ~ arm", data, family=family, link=link).fit().table()
    assert table.columns[0] == f"{heading} (95% CI)"
    assert (estimates(table)["arm | A"], estimates(table)["arm | B"]) == (reference, estimate)
    assert ("Intercept" in rows(table)) == (reference == "0")


def test_terms_read_naturally_and_in_the_formulas_order():
    data = patients().rename(columns={"age": "donor age", "w": "log(w)"})
    data["outcome"] = np.where(data["basal"], "relapse", "none")
    right = "I(`donor age` / 10) + ns(x, 3) + Q('log(w)') * I(dose > 2) + np.log(dose) + I(MYC^2)"
    fit = hetglmm.glmm(f"outcome ~ {right} + scale(TP53) + (1 | study)", data).fit()
    table = fit.table()
    assert list(rows(table)) == [
        *("donor age (per 10)", "x (spline)", "log(w)", "dose > 2 | No", "dose > 2 | Yes"),
        *("log(dose)", "MYC²", "TP53 (per SD)", "log(w) × (dose > 2) | Yes vs No"),
    ]
    assert list(table.loc[("x (spline)", "")]) == ["not shown", ""]
    assert "odds of outcome = relapse, within the same study" in notes(table)
    assert f"160 observations; {data['basal'].sum()} events; 6 groups (study)." in table.notes
    words = {"donor age": "Age", "dose": "Dose", "np.log(dose)": "Own", "study": "trial"}
    table = fit.table(labels=words | {("outcome", "relapse"): "Relapsed", "unused": "-"})
    assert {"Age (per 10)", "Dose > 2 | Yes", "Own"} <= set(rows(table))
    assert "outcome = Relapsed, within the same trial" in notes(table)


def test_random_effects_are_those_of_a_balanced_analysis_of_variance():
    # Mean squares of 32 between and 2 within: a variance of (32 - 2) / 2 between.
    data = pd.DataFrame({"y": [0.0, 2, 4, 6, 8, 10], "g": list("aabbcc")})
    table = hetglmm.glmm("y ~ 1 + (1 | g)", data).fit().table()
    assert "SD of random effects by g: intercept 3.87. Residual SD 1.41." in table.notes


def test_levels_that_were_dropped_are_said_to_join_the_reference():
    data = patients()
    with pytest.warns(CollinearityWarning):
        table = hetglmm.glmm("size ~ x + stage + I(stage == 'III')", data).fit().table()
    assert "pooled" not in notes(table) and "[T." not in str(table)
    data["size"] += 9 * (data["stage"] == "III")
    fit = hetglmm.penalized_glmm("size ~ x + stage + w", data, penalty="mcp").fit()
    assert list(rows(fit.table())) == ["Intercept", "x", "stage | I", "stage | III"]
    assert "pooled with the reference" in notes(fit.table())


def test_pairs_read_as_comparisons_of_genes():
    fit = hetglmm.load(SAVED[0].with_name("penalized_pairs.hetglmm"))
    assert estimates(fit.table(labels={"KRT5": "Keratin 5"})) == {"GATA6 > Keratin 5": "0.06"}
    term = "tsp(pairs=[('KRT5', 'GATA6'), ('MYC', 'EGFR')])"
    table = hetglmm.glmm(f"size ~ {term} * stage", patients()).fit().table()
    assert list(rows(table))[-4:] == [
        f"({pair}) × stage | {level} vs I"
        for pair in ("KRT5 > GATA6", "MYC > EGFR")
        for level in ("II", "III")
    ]


@pytest.fixture(scope="module")
def trial():
    """Arm B has a quarter of the odds of being uncured, and its events come twice as fast."""
    rng = np.random.default_rng(0)
    b = np.arange(1500) % 2
    uncured = rng.random(1500) < np.where(b, 1 / 3, 2 / 3)
    onset = np.where(uncured, rng.weibull(2, 1500) / (1 + b), np.inf)
    end = rng.uniform(4, 8, 1500)
    arm = np.array(["A", "B"])[b]
    return pd.DataFrame({"t": np.minimum(onset, end), "d": onset < end, "the arm": arm})


@pytest.mark.parametrize(
    ("latency", "part", "truth"),
    [("cox", "Hazard", 4), ("weibull", "Hazard", 4), ("lognormal", "Time", 0.5)],
)
def test_both_parts_of_a_cure_model_point_the_right_way(trial, latency, part, truth):
    table = (
        curetree.mixture_cure(f"Surv(t, d) ~ `the arm` | {latency}(`the arm`)", trial).fit().table()
    )
    found = estimates(table)
    assert len(found) == 4 and table.columns[0] == "Ratio (95% CI)"
    share = trial.groupby("the arm")["d"].mean()
    odds = share / (1 - share)
    assert found["Odds ratio of being uncured | the arm | B"] == f"{odds['B'] / odds['A']:.2f}"
    ratio = float(found[f"{part} ratio among the uncured | the arm | B"])
    assert ratio == pytest.approx(truth, rel=0.25)  # three standard errors of the hazard ratio
    sizes = f"1,500 patients; {trial['d'].sum()} events. Cure fraction {1 - share.mean():.1%}"
    assert sizes in notes(table)


def test_a_tree_gives_each_leafs_cure_rate(trial):
    fit = curetree.mixture_cure("Surv(t, d) ~ tree(`the arm`) | cox()", trial).fit()
    found = estimates(fit.table(labels={("the arm", "B"): "Drug"}))
    cured = 100 * (1 - trial.groupby("the arm")["d"].mean())
    for arm, word in ("A", "A"), ("B", "Drug"):
        cell = found[f"Probability of cure | the arm = {word} (n = 750)"]
        assert float(cell.removesuffix("%")) == pytest.approx(cured[arm], abs=0.2)


def test_a_label_for_a_column_called_and_leaves_the_rest_of_a_rule_alone():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(2, size=(400, 2)), columns=["and", "b"])
    uncured = rng.random(400) < 0.1 + 0.8 * table["and"] * table["b"]
    table = table.assign(d=uncured, t=np.where(uncured, rng.random(400), 9.0))
    fit = curetree.mixture_cure("Surv(t, d) ~ tree(`and`, b) | 1", table).fit()
    assert re.search("Arm = 1 and b = 1|b = 1 and Arm = 1", str(fit.table(labels={"and": "Arm"})))


def test_estimates_without_tests_stand_alone():
    table = cure("logit(fab, donor_age, penalty='lasso')").table()
    assert not re.search(r"\bP\b|CI|nan|donor_age", str(table).partition("Mixture")[0])
    assert "no interval or P value: these same data chose the terms" in notes(table)


def withheld(fit):
    """As a fit that keeps its errors, and gives no tests."""
    return edited(fit, untested=np.ones(len(fit.params), dtype=bool))


def test_no_export_shows_the_error_of_a_withheld_test(mixed):
    fit = withheld(mixed[0])
    summary, stars = fit.summary(), Stargazer([fit])
    pages = [str(summary), summary.as_latex(), summary.as_html(), summary.as_csv()]
    pages += [page.partition("Note:")[0] for page in (stars.render_html(), stars.render_latex())]
    for page in pages:
        assert re.search(r"\b" + f"{fit.params['x1']:.4f}"[:-2], page)
        assert not re.search(rf"nan|std err|\*\*|\(\)|{fit.bse['x1']:.3f}", page)
    assert "std err" in str(mixed[0].summary())
    assert "*" not in summary_col([fit], stars=True).tables[0].to_string()
    assert list(fit.table().columns) == ["Odds ratio"]


def test_failures_show_in_the_table():
    fit = edited(counts("stage"), converged=False)
    table = fit.table()
    assert table.columns[0].endswith("NOT converged") and "NOT converge" in table.notes[0]
    data = pd.DataFrame({"arm": list("ABC"), "yes": [5, 9, 0], "no": [5, 3, 9]})
    with pytest.warns((ConvergenceWarning, PerfectSeparationWarning)):
        table = hetglmm.glmm("cbind(yes, no) ~ arm", data).fit().table()
    assert list(table.loc[("arm", "C")]) == ["not estimable", ""]
    assert "Separation: arm (C vs A) can" in notes(table)


@pytest.mark.parametrize("file", SAVED, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_every_saved_fit_has_a_table(file):
    table = package(file.name.partition(".")[0]).load(file).table(0.2)
    assert len(table) or "No predictor was selected." in table.notes
    assert not re.search(r"\bnan\b|\[T\.|\b[CQI]\(|(incidence|latency):\w", str(table))


@pytest.mark.parametrize("name", ["glmm_bootstrap", "glmm_arrays", "logit_cox"])
def test_a_table_needs_no_rows(name):
    rowless = copy.copy(fitted(name))
    rowless.remove_data()
    assert str(rowless.table()) == str(fitted(name).table())


def test_a_bootstraps_table_has_its_limits():
    fit = fitted("glmm_bootstrap")
    low, high = np.exp(fit.conf_int(0.2).loc["x"])
    assert rows(fit.table(0.2))["x"].endswith(f"({low:.2f} to {high:.2f})")
    assert "6 resamples" in notes(fit.table())


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ([1.0031, 1.0012, 1.0049], "1.003 (1.001 to 1.005)"),
        ([0.0034, 2.1e-7, 0.52], "0.0034 (2.1e-07 to 0.52)"),
        ([12345.678, 3.0, 4.2e9], "12,345.68 (3.00 to 4.2e+09)"),
        ([2.0, 0.5, np.inf], "2.00 (0.50 to ∞)"),
        ([1.0, 1.0, 1.5], "1.00 (1.00 to 1.50)"),
        ([1.0004, np.nan, np.nan], "1.0004"),
    ],
)
def test_small_and_huge_ratios_stay_readable(values, text):
    assert with_interval(values, 2, 1.0) == text


def test_p_values_are_rounded_but_never_across_alpha():
    found = [p_value(p, 0.05) for p in (0.0, 0.00099, 0.0123, 0.04996, 0.0504, 0.256, 0.995)]
    assert found == ["<0.001", "<0.001", "0.012", "0.04996", "0.050", "0.26", ">0.99"]


def test_names_stay_text_in_every_export(tmp_path):
    odd = "=<script>a_%$&|"
    table = counts("stage").table(labels={"stage": odd, ("stage", "II"): "-1+a\nb", "yes": odd})
    for page in table.to_html(), table._repr_html_(), table.to_html(border=0):
        assert "<script>" not in page and "=&lt;script&gt;a_%<span>$</span>&amp;|" in page
    assert table.to_latex().count(r"=$<$script$>$a\_\%\$\&$|$") == 2
    assert table.to_markdown().count(r"=\<script>a\_%\$\&\|") == 2
    table.to_csv(tmp_path / "table.csv", sep=";")
    lines = list(
        csv.reader(io.StringIO((tmp_path / "table.csv").read_text("utf-8-sig")), delimiter=";")
    )
    assert lines[2] == [f"'{odd}", "'-1+a b", "4.00 (1.58 to 10.13)", "0.003"]
    assert [line[0] for line in lines[4:]] == table.notes
    table.to_latex(tmp_path / "table.tex", caption="$x$")
    assert (tmp_path / "table.tex").read_text().startswith("\\begin{table}\n\\caption{$x$}")


def test_a_table_prints_as_an_outline_and_stays_a_dataframe():
    table = counts("stage").table()
    assert str(table).splitlines()[2:5] == [
        "stage",
        "  I    1 (reference)",
        "  II   4.00 (1.58 to 10.13)    0.003",
    ]
    for derived in table.iloc[:2], table.drop(columns="P"), pickle.loads(pickle.dumps(table)):
        assert str(derived).endswith("130 trials.")
    beside = pd.concat({"one": table, "two": counts("stage + arm").table()}, axis=1)
    assert "two: Odds ratio" in str(beside) and "nan" not in beside.to_latex().lower()


@pytest.mark.parametrize(
    "setting",
    [{"alpha": 95}, {"digits": 1.5}, {"labels": ["a"]}, {"labels": {"stage": {"I": "a"}}}],
)
def test_bad_settings_are_named(setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        counts("stage").table(**setting)
