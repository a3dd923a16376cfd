"""A platform that lacks genes is told which, and the refit equals a fit on those that it has."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas.testing import assert_series_equal
from patsy import PatsyError
from statsmodels.tools.sm_exceptions import SpecificationWarning

import hetglmm

TABLE = hetglmm.datasets.simulate_expression(400, 14, 4, 2, rng=1)
TABLE["age"] = np.random.default_rng(0).normal(size=400)
GENES = list(TABLE.attrs["genes"])
LOST = TABLE.attrs["pairs"][0][0]
KEPT = [gene for gene in GENES if gene != LOST]
PAIRS = list(zip(GENES[::2], GENES[1::2], strict=True))
SCREENED = "tsp(genes, top=3) + age + (1 | study)"


def fit(right=SCREENED, genes=GENES, model=hetglmm.glmm, table=TABLE, **options):
    scope = {"genes": genes, "clinical": ["age"]}
    return model(f"basal ~ {right}", table, eval_env=scope, **options).fit()


@pytest.fixture(scope="module")
def screened():
    return fit()


@pytest.mark.parametrize("method", ["predict", "get_prediction"])
def test_the_error_names_every_gene_and_the_remedy(method):
    results = fit("tsp(pairs=genes) + (1 | study)", PAIRS)
    new = TABLE.drop(columns=GENES[:8]).rename(columns={"G09": " g09"}).assign(G10=None, G11=np.nan)
    with pytest.raises(PatsyError) as error:
        getattr(results, method)(new)
    assert [gene for gene in GENES if repr(gene) in str(error.value)] == GENES[:11]
    for words in "11 of the signature's 14", "rename ' g09' to 'G09'", "update(genes=":
        assert words in str(error.value)
    with pytest.raises(PatsyError, match="genes in rows"):
        getattr(results, method)(TABLE[GENES].T)


def test_the_error_names_every_absent_column_of_cols():
    with pytest.raises(PatsyError) as error:
        fit("cols(genes) + (1 | study)").predict(TABLE[["age"]])
    assert all(repr(gene) in str(error.value) for gene in GENES)


@pytest.mark.parametrize(
    ("right", "genes", "kept"),
    [
        (SCREENED, GENES, KEPT),
        (SCREENED, TABLE[GENES], KEPT),
        ("tsp(pairs=genes) + (1 | study)", PAIRS, [pair for pair in PAIRS if LOST not in pair]),
        ("tsp(genes[:], top=3) + cols(clinical) + (1 | study)", GENES, KEPT),
        ("cols(genes) + cols(clinical) + (1 | study)", GENES, KEPT),
    ],
)
def test_the_refit_is_the_fit_on_those_genes_and_stays_so(right, genes, kept):
    refit, direct = fit(right, genes).update(genes=[*KEPT, "other"]), fit(right, kept)
    assert_series_equal(refit.params, direct.params)
    assert "another platform" in " ".join(refit.summary().as_text().split())
    change = ". ~ . + I(age**2)"
    assert_series_equal(refit.update(change).update().params, direct.update(change).params)
    assert_series_equal(refit.update(genes=GENES).params, direct.params)


def test_a_dot_does_not_take_in_the_genes_that_left():
    refit = fit("tsp(genes, top=2) + . + (1 | study)").update(genes=KEPT)
    assert [name for name in refit.fe_params.index if ">" not in name] == ["Intercept", "age"]


def test_any_form_of_the_genes_will_do(screened):
    expected, empty = fit(genes=KEPT).params, TABLE.assign(**{LOST: np.nan})
    names = iter(KEPT), set(KEPT), np.array(KEPT), pd.Index(KEPT), pd.Series(KEPT), pl.Series(KEPT)
    for genes in *names, empty, empty.iloc[0], pl.DataFrame(empty.to_dict("list")):
        assert_series_equal(screened.update(genes=genes).params, expected)
    assert LOST in screened.update().pairs[["first", "second"]].to_numpy()


@pytest.mark.parametrize(
    ("model", "options"),
    [(hetglmm.glmm, {}), (hetglmm.penalized_glmm, {"penalty": "scad", "unpenalized": ["age"]})],
)
def test_a_refit_saves_loads_bootstraps_and_refits_again(model, options, tmp_path):
    direct = fit(genes=KEPT[1:], model=model, **options)
    first = fit(model=model, **options).update(genes=set(GENES) - {KEPT[0]})
    first.save(tmp_path / "first", rows=True)
    draws = direct.bootstrap(3, rng=0, n_jobs=1).replicates
    for results in first, hetglmm.load(tmp_path / "first"), pickle.loads(pickle.dumps(first)):
        refit = results.update(genes=KEPT)
        assert_series_equal(refit.params, direct.params)
        pd.testing.assert_frame_equal(refit.bootstrap(3, rng=0, n_jobs=1).replicates, draws)
        refit.save(tmp_path / "refit")
        panel = TABLE[[*KEPT[1:], "age"]]
        assert_series_equal(hetglmm.load(tmp_path / "refit").predict(panel), direct.predict(panel))
    with pytest.raises(ValueError, match="rows=True"):
        hetglmm.load(tmp_path / "refit").update(genes=KEPT)


def test_a_refit_that_cannot_be_made_says_why(screened):
    with pytest.raises(TypeError, match="list of names"):
        screened.update(genes="G01")
    with pytest.raises(ValueError, match=r"0 of the fit's 14 genes.*'ENSG1'"):
        screened.update(genes=["ENSG1"])
    with pytest.warns(SpecificationWarning, match=f"rename '{LOST.lower()}' to '{LOST}'"):
        screened.update(genes=[*KEPT, LOST.lower()])
    with pytest.raises(ValueError, match="needs a formula with tsp"):
        fit("age + (1 | study)").update(genes=KEPT)
    with pytest.raises(ValueError, match=f"also uses '{LOST}'"):
        fit(f"cols(genes) + {LOST}:age + (1 | study)").update(genes=KEPT)
