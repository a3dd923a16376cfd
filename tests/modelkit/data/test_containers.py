"""Whatever holds the values gives one result, through every interface of both packages."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import curetree
import hetglmm
from _modelkit.design.matrix import learn_design
from _modelkit.design.table import Table
from curetree.sklearn import MixtureCureEstimator
from hetglmm.sklearn import GLMMRegressor

RNG, N = np.random.default_rng(0), 96
CODES = np.arange(N) % 8
X = RNG.integers(-20, 20, N) / 8
Y = X + 2 * RNG.normal(size=8)[CODES] + RNG.normal(size=N)
EVENT = RNG.random(N) < 0.6
TIME = np.where(EVENT, RNG.exponential(size=N), 9.0)
ARM = RNG.choice(["b", "a", "c"], N).tolist()
# Neighbours are one number as floats. The first row has none.
IDS = [None, *(2**60 + int(code) for code in CODES[1:])]
COLUMNS = {"y": Y.tolist(), "t": TIME.tolist(), "d": EVENT.tolist(), "x": X.tolist(), "arm": ARM}
PLAIN = pd.DataFrame({**COLUMNS, "id": np.where(np.arange(N), CODES, np.nan)})
POLARS = pl.DataFrame({**COLUMNS, "id": IDS})
DECIMALS = [None if value is None else Decimal(value) for value in IDS]
HUGE = [None if value is None else value + 2**63 for value in IDS]

TABLES = {
    "polars": POLARS,
    "lazy": POLARS.lazy(),
    "polars series": POLARS.to_dict(),
    "polars decimal": POLARS.cast({"id": pl.Decimal(25, 0), "x": pl.Decimal(9, 3)}),
    "polars wide": POLARS.cast({"id": pl.Int128, "arm": pl.Categorical, "x": pl.Float32}),
    "polars unsigned": POLARS.with_columns(id=pl.Series(HUGE, dtype=pl.UInt64)),
    "polars enum": POLARS.cast({"arm": pl.Enum(["a", "b", "c", "unused"]), "id": pl.String}),
    "polars nested": POLARS.with_columns(pair=pl.struct("x", "y"), row=pl.concat_arr("x", "y")),
    "arrow": POLARS.to_arrow(),
    "arrow batch": pa.record_batch({**COLUMNS, "id": IDS}),
    "arrow arrays": {name: pa.array(values) for name, values in POLARS.to_dict().items()},
    "arrow decimal": pa.table({**COLUMNS, "id": DECIMALS}),
    "arrow dictionary": pa.table({**COLUMNS, "id": pa.array(IDS).dictionary_encode()}),
    "lists": {**COLUMNS, "id": IDS},
    "nullable": PLAIN.convert_dtypes().assign(id=pd.array(IDS, dtype="Int64")),
    "unsigned": PLAIN.assign(id=pd.array(HUGE, dtype="UInt64")),
    "categorical": PLAIN.assign(id=pd.array(IDS, dtype="Int64")).astype({"id": "category"}),
    "decimal": PLAIN.assign(id=DECIMALS, x=list(map(Decimal, X))),
    "pandas on arrow": POLARS.to_pandas(use_pyarrow_extension_array=True),
    "sparse": PLAIN.astype({"x": pd.SparseDtype(float, 0.0), "d": pd.SparseDtype(bool)}),
}
each_table = pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)


def column(table, name):
    return table.collect()[name] if isinstance(table, pl.LazyFrame) else table[name]


def columns(table, *names):
    if isinstance(table, dict):
        return pd.DataFrame({name: np.asarray(table[name]) for name in names})
    return table[list(names)] if isinstance(table, pd.DataFrame) else table.select(names)


def by_formula(table):
    mixed = hetglmm.glmm("y ~ x + I(x * d) + arm + (1 | id)", table).fit()
    cure = curetree.mixture_cure("Surv(t, d) ~ arm | cox(log(x + 3), C(id))", table).fit()
    return [mixed.llf, *mixed.predict(table), cure.llf, *cure.predict(table, "survival", times=1)]


def by_arrays(table):
    y, t, d, groups = (column(table, name) for name in ("y", "t", "d", "id"))
    x = columns(table, "x")
    mixed = hetglmm.GLMM(y, x, groups).fit()
    cure = curetree.MixtureCure(t, x, status=d, exog_incidence=x).fit()
    return [mixed.llf, *mixed.predict(x, groups=groups), cure.llf, *cure.predict(x)]


@each_table
@pytest.mark.parametrize("answers", [by_formula, by_arrays])
def test_fits_and_predictions(answers, table):
    assert_allclose(answers(table), answers(PLAIN), rtol=1e-6)


@pytest.mark.parametrize("name", ["polars", "lazy", "polars decimal", "arrow", "pandas on arrow"])
def test_scikit_learn(name):
    def answers(table):
        table = table[1:] if isinstance(table, pd.DataFrame) else table.slice(1)
        x, both, y = columns(table, "x"), columns(table, "x", "id"), column(table, "y")
        inside = GLMMRegressor(None, group="id", random_slopes=False).fit(both, y)
        beside = GLMMRegressor(None, random_slopes=False).fit(x, y, column(table, "id"))
        covariates = columns(table, "x", "arm")
        cure = MixtureCureEstimator("logit").fit(
            covariates, np.rec.fromarrays([EVENT[1:], TIME[1:]])
        )
        return (
            inside.predict(both),
            beside.predict(x, column(table, "id")),
            cure.predict(covariates),
        )

    assert_allclose(answers(TABLES[name]), answers(PLAIN), rtol=1e-6)


@pytest.mark.parametrize("hold", [pl.Series, pa.array, list])
def test_a_column_without_labels_goes_by_position_beside_a_labelled_table(hold):
    shuffled = PLAIN.set_axis(RNG.permutation(N))
    counts, chosen = (1 + CODES % 2).tolist(), (np.arange(N) > 9).tolist()
    expected = hetglmm.glmm("y ~ x + (1 | id)", PLAIN, subset=chosen, freq_weights=counts).fit().llf
    rows = {"subset": hold(chosen), "freq_weights": hold(counts), "eval_env": {"g": hold(IDS)}}
    assert_allclose(hetglmm.glmm("y ~ x + (1 | g)", shuffled, **rows).fit().llf, expected)
    found = hetglmm.GLMM(shuffled.y, shuffled[["x"]], {"g": hold(IDS)}).fit().llf
    assert_allclose(found, hetglmm.GLMM(PLAIN.y, PLAIN[["x"]], PLAIN.id).fit().llf)


@pytest.mark.parametrize("name", ["polars", "arrow"])
def test_genes_and_studies(name):
    genes = pd.DataFrame(np.random.default_rng(1).normal(size=(N, 6))).add_prefix("g")
    held = pl.from_pandas(genes).lazy() if name == "polars" else pa.table(genes)
    found = hetglmm.screen_pairs(held, TABLES[name]["d"], TABLES[name]["id"], top=2)
    pd.testing.assert_frame_equal(found, hetglmm.screen_pairs(genes, PLAIN.d, PLAIN.id, top=2))
    names = [
        hetglmm.glmm(
            "d ~ tsp(genes, top=2) + (1 | id)", PLAIN, eval_env={"genes": given}
        ).exog_names
        for given in (held, genes)
    ]
    assert names[0] == names[1]


@pytest.mark.parametrize(
    "convert",
    [pl.from_pandas, pa.table, lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype)],
)
def test_times_and_categories_keep_their_meaning(convert):
    start = pd.Series(pd.date_range("2020-01-31 23:00", periods=6, freq="29D", tz="America/Lima"))
    data = pd.DataFrame({"start": start, "stay": pd.to_timedelta([36, 5, 70, None, 9, 1], "h")})
    data["day"] = start.dt.date
    data["dose"] = pd.Categorical(["10", "20", "5"] * 2)

    def matrix(table):
        table = Table(table)
        terms = table.terms("stay + start.dt.month + I(day - min(day)) + dose + as.numeric(dose)")
        return learn_design(terms, table.frame(terms.codes))[1]

    assert_allclose(matrix(convert(data)), matrix(data))
