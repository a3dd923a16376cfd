"""Tables as R and spreadsheets save them, through every way into hetglmm."""

import csv
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot
from matplotlib.text import Text
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from patsy import PatsyError
from scipy.special import expit

import hetglmm

GENES = ["a", "b", "c", "d"]
RIGHT = "x + stage + tsp(genes, top=1) + (1 | study)"
MODELS = ["glmm", "penalized_glmm"]
every_model = pytest.mark.parametrize("entry", MODELS)
every_formula = pytest.mark.parametrize("entry", [*MODELS, "leave_one_study_out"])
every_entry = pytest.mark.parametrize("entry", [*MODELS, "leave_one_study_out", "screen_pairs"])


def clean():
    rng, n = np.random.default_rng(1), 240
    table = pd.DataFrame(rng.normal(size=(n, 5)), columns=[*GENES, "x"]).mul(64).round() / 64
    table["stage"], table["study"] = rng.choice(["stage I", "stage II"], n), np.arange(n) % 4 + 1
    eta = 2 * (table.a > table.b) + 1.5 * table.x + 0.6 * table.study - 2.5
    return table.assign(y=1 * (rng.random(n) < expit(eta)))


CLEAN = clean()


def run(entry, table, right=RIGHT, genes=GENES, **options):
    if entry == "screen_pairs":
        table = table.to_dict(as_series=False) if isinstance(table, pl.DataFrame) else table
        genes = pd.DataFrame(table)[genes]
        return hetglmm.screen_pairs(genes, table["y"], table["study"], top=2)
    options["eval_env"] = {"genes": genes, **options.get("eval_env", {})}
    if entry == "leave_one_study_out":
        return hetglmm.leave_one_study_out(f"y ~ {right}", table, methods=["pooled"], **options)
    return getattr(hetglmm, entry)(f"y ~ {right}", table, **options).fit()


def answer(entry, *arguments, **options):
    """Figures that do not depend on the order of the rows or the spelling of labels."""
    result = run(entry, *arguments, **options)
    if entry == "screen_pairs":
        return result.loglik
    return result.scores if entry == "leave_one_study_out" else [result.llf, *result.params]


def reread(table, **options):
    return pd.read_csv(io.BytesIO(table.to_csv(**options).encode("utf-8-sig")))


SHUFFLED = CLEAN.sample(frac=1, random_state=0)
SAME = {
    "logical": CLEAN.assign(y=CLEAN.y == 1),
    "yes and no": CLEAN.assign(y=np.where(CLEAN.y, "Yes", "no")),
    "1 and 2": CLEAN.assign(y=CLEAN.y + 1),
    "categorical": CLEAN.assign(y=pd.Categorical.from_codes(CLEAN.y, ["well", "ill"])),
    "nullable": CLEAN.convert_dtypes(),
    "arrow": CLEAN.convert_dtypes(dtype_backend="pyarrow"),
    "float32": CLEAN.astype(dict.fromkeys([*GENES, "x", "y", "study"], "float32")),
    "objects": CLEAN.astype(object),
    "polars": pl.DataFrame(CLEAN.to_dict("list")),
    "shuffled": SHUFFLED,
    "text index": SHUFFLED.rename(index="p{}".format),
    "repeated index": CLEAN.set_axis(CLEAN.index // 7),
    "text groups": CLEAN.astype({"study": str}),
    "unused groups": CLEAN.assign(study=pd.Categorical(CLEAN.study, range(9))),
    "unused gaps": CLEAN.assign(note=np.nan),
    "write.csv": reread(
        CLEAN.assign(y=np.where(CLEAN.y, "TRUE", "FALSE")).reindex(range(243)), na_rep="NA"
    ),
    "empty rows": reread(CLEAN.reindex(range(-2, 250)), index=False, na_rep="#N/A"),
}


@every_entry
def test_other_forms_of_the_table_give_the_clean_answer(entry):
    expected = answer(entry, CLEAN)
    for form, table in SAME.items():
        assert_allclose(answer(entry, table), expected, atol=1e-5, err_msg=form)


@every_formula
def test_outputs_keep_the_callers_index(entry):
    for table in SAME["text index"], SAME["repeated index"]:
        result = run(entry, table)
        output = result.predict(table) if entry in MODELS else result.predictions
        assert output.index.equals(table.index)


@every_entry
@pytest.mark.filterwarnings("ignore:Screening drops 1 sample")
def test_incomplete_rows_are_dropped_and_counted(entry):
    table = CLEAN.astype({"y": float, "study": float})
    table.loc[0, "y"] = table.loc[1, GENES] = table.loc[2, "study"] = np.nan
    assert_allclose(answer(entry, table), answer(entry, CLEAN[3:]))
    if entry != "screen_pairs":
        assert "3 rows" in " ".join(run(entry, table).summary().as_text().split())


def typed(column, value):
    return CLEAN.assign(**{column: CLEAN[column].astype(str).mask(CLEAN.index == 5, value)})


@every_entry
@pytest.mark.parametrize(
    ("table", "message"),
    [
        (typed("study", "2 "), "'study'.*'2', '2 '"),
        (typed("study", "2\u200b"), "'study'.*hidden"),
        (typed("study", "#REF!"), "'study'.*spreadsheet's error, '#REF!'"),
        (typed("y", "?"), r"'y'.*'\?'"),
        (typed("a", "1,234"), "'a'.*text: '1,234'.*thousands="),
        (typed("a", "1\u202f234,5"), "'a'.*234,5"),
        (typed("a", "#DIV/0!"), "'a'.*#DIV/0!"),
        (CLEAN.assign(a=CLEAN.a.mask(CLEAN.index == 5, -np.inf)), "'a' is infinite in rows 5"),
        (CLEAN.assign(y=np.nan), "No rows are left.*'y'"),
        (CLEAN[:0], "No rows are left|empty"),
        (CLEAN.assign(y=1), "'y' is 1 in every row"),
        (pd.concat([CLEAN, CLEAN.a], axis=1), "More than one column is named 'a'"),
    ],
)
def test_a_fault_in_the_table_is_named(entry, table, message):
    with pytest.raises(ValueError, match=message):
        run(entry, table)


@every_formula
@pytest.mark.parametrize(
    ("table", "right", "message"),
    [
        (typed("stage", "stage\xa0I"), RIGHT, r"'stage'.*xa0I"),
        (typed("stage", "Stage  I"), RIGHT, "'stage'.*'Stage  I'"),
        (typed("x", "\u22120.5"), RIGHT, "'x'.*text: '\u22120.5'"),
        (reread(CLEAN, sep=";"), RIGHT, "sep=';'"),
        (reread(CLEAN, header=["Trial"] + [""] * 7, index=False), RIGHT, "skiprows="),
        (CLEAN.rename(columns={"x": "x\xa0"}), RIGHT, r"Did you mean 'x\\xa0'"),
        (CLEAN, "stgae + (1 | study)", r"(?s)Did you mean 'stage'.*\^{5}"),
        (CLEAN, "x + (1 | study", r"(?s)never closed.*\^"),
        (CLEAN, "x + 1 | study", r"(?s)in parentheses.*\^"),
        (CLEAN, "df + (1 | study)", "no column 'df'.*whole table"),
        (CLEAN, "x[0] + (1 | study)", "one value for each row"),
        (CLEAN, "cols(`x`) + (1 | study)", "cannot read a column"),
    ],
)
def test_a_fault_in_the_headings_or_formula_is_named(entry, table, right, message):
    with pytest.raises((ValueError, PatsyError), match=message):
        run(entry, table, right, eval_env={"df": table})


@every_formula
def test_any_name_works_in_genes_and_cols_and_by_q(entry):
    expected, genes = answer(entry, CLEAN), ["1-Mar", "C", "HLA-A", "tsp"]
    for name, term in (
        ("class", "Q('class')"),
        ("donor age", "cols(['donor age'])"),
        ("µg", "I(µg)"),
    ):
        table = CLEAN.set_axis([*genes, name, "stage", "study", "y"], axis=1)
        assert_allclose(answer(entry, table, RIGHT.replace("x", term), genes), expected, atol=1e-7)


def test_rs_row_names_are_neither_a_predictor_nor_a_gene():
    saved, genes = reread(CLEAN), reread(CLEAN[["a", "b", "c"]])
    assert saved.columns[0] == "Unnamed: 0"
    right = ". + (1 | study)"
    assert_allclose(answer("glmm", saved, right), answer("glmm", CLEAN, right))
    assert len(hetglmm.screen_pairs(genes, CLEAN.y, CLEAN.study)) == 1
    assert len(run("glmm", CLEAN, "tsp(genes) + (1 | study)", genes).pairs) == 1
    studies = {k: reread(part[[*GENES, "y"]]) for k, part in CLEAN.groupby("study")}
    assert hetglmm.combine_studies(studies, "y").attrs["genes"] == GENES


@every_model
def test_each_fit_reads_the_table_and_the_variables_afresh(entry):
    table, names = CLEAN.copy(), ["x"]
    right = "cols(genes) + stage + (1 | study)"
    run(entry, table, right, names)
    table.loc[:99, "stage"], table["x"], names[0] = "stage III", table.x.astype(str), "a"
    fresh = reread(table).rename(columns={"stage": "grade"})
    assert_allclose(answer(entry, table, right, names), answer(entry, fresh, "a+grade+(1|study)"))
    with pytest.raises(ValueError, match="'x' holds numbers stored as text"):
        run(entry, table, right, ["x"])


@every_model
@pytest.mark.parametrize("text", [object, "string", "category"])
def test_the_caller_and_the_results_do_not_change_each_other(entry, text):
    def relabel(labels):
        labels[:] = labels.iloc[0]
        return np.cos(np.arange(len(labels)))

    table, genes, counts = CLEAN.astype({"stage": text}), list(GENES), np.ones(len(CLEAN))
    before = table.copy()
    res = run(entry, table, RIGHT, genes, freq_weights=counts)
    with_function = run(entry, table, f"f(stage) + {RIGHT}", eval_env={"f": relabel})
    assert "stage[T.stage II]" in with_function.fe_params
    assert_frame_equal(table, before)
    assert genes == GENES and (counts == 1).all()

    table.loc[:, ["x", "a"]], table.loc[:, "stage"], table.loc[:, "y"] = 0.0, "stage I", 0
    table.index.name, counts[:9] = "changed", 5
    genes.clear()
    expected = run(entry, before, freq_weights=np.ones(len(CLEAN)))
    assert_allclose(res.model.loglike(res.params), res.llf)
    assert_allclose(res.update(". ~ .").params, expected.params)
    assert_allclose(res.model.fit().params, expected.params)
    pd.testing.assert_series_equal(res.resid, expected.resid)


def test_combining_and_validating_change_no_table():
    studies = {k: part.drop(columns="study") for k, part in CLEAN.groupby("study")}
    before = studies[1].copy()
    combined = hetglmm.combine_studies(studies, "y")
    kept = combined.copy()
    run("leave_one_study_out", combined), run("screen_pairs", combined)
    assert_frame_equal(combined, kept)
    combined.loc[:, "a"] = 0.0
    assert_frame_equal(studies[1], before)


ODD = "=<script>_$\\bad$%&"


def assert_stays_text(report):
    assert "<script>" not in report.as_html() and "&lt;script&gt;" in report.as_html()
    assert (
        r"\bad" not in report.as_latex() and r"\_\$\textbackslash{}bad\$\%\&" in report.as_latex()
    )
    cells = [cell for row in csv.reader(io.StringIO(report.as_csv())) for cell in row]
    assert not any(cell.startswith("=") for cell in cells)


def assert_draws_as_text(figure):
    figure.canvas.draw()
    shown = [text.get_text() for text in figure.findobj(Text)]
    pyplot.close(figure)
    assert not any("$\\bad$" in text for text in shown)


def odd_table():
    table = CLEAN.assign(study=ODD + CLEAN.study.astype(str), y=np.where(CLEAN.y, ODD, "0"))
    return table.rename(columns={name: ODD + name for name in ["x", "study", "y", *GENES]})


ODD_Y, ODD_X, ODD_STUDY = (f"Q({ODD + name!r})" for name in ("y", "x", "study"))
ODD_FORMULA = f"{ODD_Y} ~ cols(x) + tsp(genes, top=1) + (cols(x) || {ODD_STUDY})"
ODD_SCOPE = {"x": [ODD + "x"], "genes": [ODD + name for name in GENES]}


@every_model
def test_names_and_levels_stay_text_everywhere(entry):
    res = getattr(hetglmm, entry)(ODD_FORMULA, odd_table(), eval_env=ODD_SCOPE).fit()
    assert_stays_text(res.summary())
    for page in res._repr_html_(), res.signature()._repr_html_().partition("<pre>")[0]:
        assert "<script>" not in page and "$\\bad$" not in page
    for name in sorted(set(dir(res)) - {"plot_forest", "plot_stability", "plot_survival"}):
        if name.startswith("plot_") and (entry != "glmm" or name != "plot_criterion"):
            assert_draws_as_text(getattr(res, name)())
    assert_stays_text(res.heterogeneity(ODD + "x").summary())
    assert_draws_as_text(res.plot_forest(ODD + "x"))
    assert_draws_as_text(res.bootstrap(3, rng=0, n_jobs=1).plot_stability())


@every_model
def test_names_and_levels_stay_text_in_a_cox_model(entry):
    table = odd_table().assign(**{ODD + "t": np.exp(CLEAN.d), "event": CLEAN.y})
    table["arm"] = np.where(CLEAN.d + CLEAN.a > 0, ODD, "0")
    formula = f"Surv(Q({ODD + 't'!r}), event) ~ {ODD_X} + arm + (1 | {ODD_STUDY})"
    res = getattr(hetglmm, entry)(formula, table).fit()
    assert_stays_text(res.summary())
    assert_draws_as_text(res.plot_survival())
    assert_draws_as_text(res.plot_survival(table.head(2)))


def test_names_stay_text_in_a_validation():
    result = hetglmm.leave_one_study_out(ODD_FORMULA, odd_table(), ["pooled"], eval_env=ODD_SCOPE)
    assert_stays_text(result.summary())
    assert_draws_as_text(result.plot())
