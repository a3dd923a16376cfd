"""Separate study tables become one, or the message names what is wrong with them."""

import numpy as np
import pandas as pd
import pytest

import hetglmm
from hetglmm import combine_studies
from hetglmm.datasets import load_basal, simulate_expression
from tests.references import FOLDER, tables

GENES = ["G1", "G2", "G3", "G4", "G5", "G6"]


@pytest.fixture
def whole():
    table = simulate_expression(30, 6, 3, 1, rng=0)
    return table.set_axis([f"s{i}" for i in range(30)])


@pytest.fixture
def parts(whole):
    return {name: part.drop(columns="study") for name, part in whole.groupby("study")}


@pytest.mark.parametrize("outcome", ["basal", None])
def test_untidy_tables_give_the_table_they_came_from(outcome, whole, parts):
    parts["study1"] = parts["study1"].iloc[:, ::-1].assign(EXTRA=np.arange(10.0))
    parts["study2"] = parts["study2"].rename(columns={"G1": "g1", "G2": " G2 "})
    parts["study3"] = parts["study3"].astype({"basal": bool}).assign(G6=np.nan)
    before = {name: part.copy() for name, part in parts.items()}
    table = combine_studies(parts, outcome)
    expected = whole[["study", "basal", *GENES[:5]]]
    pd.testing.assert_frame_equal(table, expected, check_names=False)
    assert list(table.attrs["genes"]) == GENES[:5]
    assert dict(table.attrs["left_out"]) == {
        "EXTRA": "not measured in 'study2', 'study3'",
        "G6": "not measured in 'study3'",
    }
    assert "'g1', ' G2 '" in table.attrs["account"]
    assert all(parts[name].equals(part) for name, part in before.items())


@pytest.mark.parametrize(("rule", "added"), [("mean", 1), ("max", 2)])
def test_repeated_genes_are_merged_on_request(rule, added, whole, parts):
    parts["study1"] = parts["study1"].assign(g3=lambda t: t.G3 + 2)
    table = combine_studies(parts, "basal", repeated=rule)
    np.testing.assert_allclose(table.G3, whole.G3 + added * (whole.study == "study1"))
    assert f"by their {rule}: 'G3'" in table.attrs["account"]


def test_covariates_and_text_are_kept_but_are_not_genes(parts):
    parts = {name: part.assign(platform=name.upper()) for name, part in parts.items()}
    parts["study1"] = parts["study1"].assign(age=np.arange(10))
    table = combine_studies(parts, "basal", covariates=["age"])
    assert list(table) == ["study", "basal", "age", "platform", *GENES]
    assert list(table[table.attrs["genes"]]) == GENES
    assert table.age.isna().sum() == 20


def test_the_account_is_short_and_names_the_study_that_costs_most():
    rng = np.random.default_rng(0)
    names = np.array([f"G{j}" for j in range(400)])
    platforms = {"small": names[:38], "wide": names, "mid": names[:249], "other": names[:300]}
    studies = {
        name: pd.DataFrame(rng.normal(size=(n, len(own))), columns=own).assign(y=np.arange(n) % 2)
        for (name, own), n in zip(platforms.items(), (29, 40, 50, 60), strict=True)
    }
    for name in "wide", "mid", "other":  # none of these would be a gene
        studies[name] = studies[name].assign(site="x", age=rng.normal(size=len(studies[name])))
    account = combine_studies(studies, "y", covariates=["age"]).attrs["account"]
    assert "'small' costs the most genes: without its 29 patients" in account
    assert "211 more, or 249 in all" in account
    assert ["mid", "50", "249", "0"] in [line.split() for line in account.splitlines()]

    studies |= {
        f"s{k}": studies["wide"]
        .loc[:, [*names[rng.random(400) < 0.9], "y"]]
        .rename(columns=str.lower)
        for k in range(8)
    }
    account = combine_studies(studies, "y").attrs["account"]
    assert len(account.splitlines()) <= len(studies) + 6
    assert len(account) < 1200


def test_a_study_that_leaves_too_few_genes_is_named(parts):
    with pytest.raises(ValueError, match=r"share 1 genes.*'study2' costs the most.*5 more"):
        combine_studies({**parts, "study2": parts["study2"][["basal", "G1"]]}, "basal")


def test_the_account_foretells_what_gaps_cost(parts):
    parts["study1"].loc[["s0", "s1"], "G2"] = np.nan
    parts["study2"].loc["s10", GENES] = np.nan
    parts["study3"].loc["s20", ["basal", "G3"]] = np.nan
    table = combine_studies(parts, "basal")
    assert (len(table), list(table.attrs["genes"])) == (30, GENES)
    assert "1 of 6 genes ('G2')" in table.attrs["account"]
    assert "screening drops are 's10'." in table.attrs["account"]


def test_row_numbers_are_not_repeated_samples(parts):
    table = combine_studies({name: part.reset_index(drop=True) for name, part in parts.items()})
    assert list(table.index[9:11]) == ["study1:9", "study2:0"]


@pytest.mark.parametrize("outcome", ["basal", None])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.T, "genes in rows"),
        (lambda t: t.T.reset_index(), "genes in rows"),
        (lambda t: pd.concat([t, t[["G2"]]], axis=1), "'study2' has repeated columns: 'G2'"),
        (lambda t: t.rename(index={"s10": "s0"}), "'s0' are repeated.*'study1', 'study2'"),
        (lambda t: t.rename(index={"s10": "s11"}), "'s11' are repeated"),
        (lambda t: t.assign(basal=t.basal + 1), "code 'basal' differently.*1, 2 in 'study2'"),
        (lambda t: t.assign(basal=t.basal.map({0: "no", 1: "yes"})), "code 'basal' differently"),
        (lambda t: t.astype({"G4": str}), "numbers stored as text"),
        (lambda t: t.assign(G4=t.G4 * np.inf), "G4.*study2.*infinite"),
        (lambda t: t.rename(columns=lambda c: c.replace("G", "ENSG")), "share 0 genes"),
        (lambda t: t.iloc[:0], "'study2' is empty"),
    ],
)
def test_the_message_names_the_cause(spoil, message, outcome, parts):
    with pytest.raises(ValueError, match=message):
        combine_studies({**parts, "study2": spoil(parts["study2"])}, outcome)


def test_tables_that_all_have_genes_in_rows_are_refused(parts):
    with pytest.raises(ValueError, match="genes in rows"):
        combine_studies({name: part.T for name, part in parts.items()})


@pytest.mark.parametrize("convert", [pd.DataFrame, np.asarray])
def test_screening_refuses_genes_in_rows(convert, whole):
    with pytest.raises(ValueError, match="genes in rows"):
        hetglmm.screen_pairs(convert(whole[GENES].T), whole.basal, whole.study)


def test_tied_zeros_count_as_not_above_in_any_column_order():
    table = simulate_expression(200, 8, 3, 1, rng=1)
    ranks = table.iloc[:, 2:].rank(axis=1)
    counts = (ranks - 4).clip(lower=0)
    forward, backward = (
        hetglmm.penalized_glmm("basal ~ tsp(g) + (1 | study)", table, eval_env={"g": g}).fit()
        for g in (counts, counts.iloc[:, ::-1])
    )
    pd.testing.assert_frame_equal(forward.pairs, backward.pairs)
    pd.testing.assert_series_equal(forward.predict(counts), backward.predict(counts))
    all_tied = forward.predict(0 * counts.head(1), "linear")
    assert forward.selected
    assert all_tied.item() == forward.fe_params["Intercept"]


def test_awkward_gene_names_work_from_screening_to_prediction():
    table = simulate_expression(300, 6, 3, 3, rng=2)
    genes = ["1-Mar", "C", "HLA-A", "class", "donor age", "tsp"]
    awkward = table.set_axis(["basal", "study", *genes], axis=1)
    formula = "basal ~ tsp(g) + (tsp | study)"
    plain = hetglmm.penalized_glmm(formula, table, eval_env={"g": GENES}).fit()
    fit = hetglmm.penalized_glmm(formula, awkward, eval_env={"g": genes}).fit()
    pd.testing.assert_series_equal(fit.predict(awkward[genes]), plain.predict(table[GENES]))
    assert set(fit.signature()[["first", "second"]].iloc[1:].to_numpy().ravel()) == set(genes)
    with pytest.raises(ValueError, match="More than one column is named 'C'"):
        fit.predict(pd.concat([awkward, awkward[["C"]]], axis=1))


def test_a_file_laid_out_as_basal_gives_the_table_that_r_saved():
    expected = tables.pairs().iloc[::30, :5].reset_index(drop=True).rename(columns={"y": "basal"})
    pd.testing.assert_frame_equal(load_basal(FOLDER / "pairs.RData"), expected)


def graded(parts, orders):
    grades = [pd.Categorical(np.resize(order, 10), order, ordered=True) for order in orders]
    return {name: parts[name].assign(y=own) for name, own in zip(parts, grades, strict=True)}


@pytest.mark.parametrize("levels", [[1, 2, 3, 4], [4, 3, 2, 1], ["PD", "SD", "PR", "CR"]])
def test_an_outcome_keeps_its_order_where_studies_lack_levels(levels, parts):
    parts = graded(parts, [levels[1:], levels, levels[::2]])
    y = combine_studies(parts, "y").y
    assert y.cat.ordered and list(y.cat.categories) == levels
    assert list(y) == [grade for part in parts.values() for grade in part.y]


def test_orders_that_conflict_are_refused(parts):
    with pytest.raises(ValueError, match="do not settle the order of 'b', 'c' in 'y'"):
        combine_studies(graded(parts, [list("abc"), list("acb"), list("abc")]), "y")
    with pytest.raises(ValueError, match="code 'y' differently"):
        combine_studies(graded(parts, [[0, 1], [1, 2], [0, 1]]), "y")
