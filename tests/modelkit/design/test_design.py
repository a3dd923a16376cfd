import pickle

import numpy as np
import pandas as pd
import patsy
import polars
import pytest
from numpy.testing import assert_allclose

from _modelkit.design.collinearity import independent_columns
from _modelkit.design.matrix import learn_design
from _modelkit.design.table import Table


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "x": rng.integers(4, 400, 40) / 4,
            "k": rng.integers(1, 4, 40),
            "a": rng.choice(["low", "mid", "top"], 40),
            "b": rng.choice(["f", "m"], 40),
            "flag": rng.random(40) < 0.5,
        }
    )


def build(text, data, scope=None, **rows):
    table = Table(data, text, scope)
    terms = table.terms(text)
    return learn_design(terms, table.frame(terms.codes, **rows))


def rebuild(design, data):
    rows = Table(data).new_rows(design.expressions)
    return rows.spread(design.matrix(rows), design.names)


TERMS = [
    "x + a * b + flag",
    "0 + a:b + x:a",
    "a:b + C(k, Sum) + np.log(x)",
    "center(x):C(k, Treatment(2)) + bs(x, df=4):b",
    "standardize(center(x)) + C(a, Poly) + cr(x, df=3)",
    "C(a, levels=['top', 'low', 'mid']) + I(x > 50)",
]


@pytest.mark.parametrize("text", TERMS)
def test_names_and_columns_are_patsys(text, data):
    design, matrix = build(text, data)
    expected = patsy.dmatrix(text, data)
    assert design.names == expected.design_info.column_names
    assert_allclose(matrix, expected)


@pytest.mark.parametrize("text", [*TERMS, "I((x - x.mean()) / sd(x)) + I(x > np.median(x))"])
def test_one_new_row_gets_its_row_of_the_matrix_even_after_pickling(text, data):
    design, matrix = build(text, data, {"np": np})
    assert_allclose(rebuild(pickle.loads(pickle.dumps(design)), data.iloc[[7]]), matrix[[7]])


def test_a_term_that_depends_on_other_rows_refuses_new_rows(data):
    design, _ = build("x.rank()", data)
    with pytest.raises(ValueError, match="depends on the other rows"):
        rebuild(design, data)


def test_r_operators_keep_their_r_meaning(data):
    _, matrix = build("0 + I(2 * k^2 + 1) + I(k^-1) + I(1 * (k == 1 | x > 50 & ~flag))", data)
    either = (data.k == 1) | ((data.x > 50) & ~data.flag)
    assert_allclose(matrix, np.column_stack([2 * data.k**2 + 1, 1 / data.k, either]))


@pytest.mark.parametrize(
    "convert",
    [
        lambda data: data.convert_dtypes(),
        lambda data: data.convert_dtypes(dtype_backend="pyarrow"),
        lambda data: data.astype({"x": "float32", "k": "uint8", "a": "category"}),
        lambda data: data.astype(object),
        lambda data: data.astype({"k": float}),
        lambda data: data.to_dict("list"),
        polars.from_pandas,
    ],
)
@pytest.mark.parametrize("gaps", [False, True])
def test_column_types_do_not_matter(convert, gaps, data):
    if gaps:
        data = data.assign(x=data.x.mask(data.index == 3), a=data.a.mask(data.index == 5))
    text = "log(x) + x + factor(k) + I(k^9) + a + flag + I(b == 'f')"
    design, matrix = build(text, convert(data))
    expected_design, expected = build(text, data.dropna())
    assert design.names == expected_design.names
    assert_allclose(matrix, expected)


def test_incomplete_rows_go_before_anything_is_learned(data):
    data.loc[0, ["x", "a", "b"]] = 1e6, "only here", " "
    data["unused"] = np.nan
    design, matrix = build("center(x) + a + b", data)
    expected_design, expected = build("center(x) + a + b", data.iloc[1:])
    assert design.names == expected_design.names
    assert_allclose(matrix, expected)


def test_transforms_learn_from_the_repeated_rows(data):
    counts = np.arange(40) % 3
    _, matrix = build("center(x)", data, freq_weights=counts)
    assert_allclose(matrix[:, 1], data.x[counts > 0] - np.average(data.x, weights=counts))


def test_a_callers_series_is_aligned_on_the_index(data):
    _, matrix = build("0 + outside", data, {"outside": data.x.sample(frac=1, random_state=0)})
    assert_allclose(matrix[:, 0], data.x)


def test_awkward_names(data):
    names = ["HLA-A", "1-Mar", "donor age", "class", "C", "Sepal.Length"]
    wide = data.assign(**{name: data.x + j for j, name in enumerate(names)})
    assert build("0 + cols(names)", wide, {"names": names})[0].names == names
    _, matrix = build("0 + Q('HLA-A') + class + log(C) + sqrt(Sepal.Length)", wide)
    assert_allclose(matrix.T, [data.x, data.x + 3, np.log(data.x + 4), np.sqrt(data.x + 5)])


def test_dot_leaves_out_what_is_transformed_or_subtracted(data):
    assert set(build(". + C(k) - flag - a", data)[0].term_columns) == {
        "Intercept",
        "x",
        "b",
        "C(k)",
    }


@pytest.mark.parametrize(
    ("change", "text", "message"),
    [
        ({}, "flagg", "Did you mean 'flag'"),
        ({}, "log(X)", "Did you mean 'x'"),
        ({}, "lg(x)", r"lg\(\) is not a function"),
        ({"HLA-A": 1.0}, "HLA-A", r"Q\('HLA-A'\)"),
        ({"x": np.inf}, "x", "'x' is infinite in rows 0, 1"),
        ({}, "log(x - 50)", "undefined"),
        ({"x": np.nan}, "x + k", "No rows are left.*'x' is missing in 40 of 40"),
        ({"b": ["f", "F "] * 20}, "I(b == 'f')", "'b' has labels.*'F ', 'f'"),
        ({"x": ["1,5", "2,5"] * 20}, "x", "'x' holds numbers stored as text: '1,5'"),
        ({"x": [*map(str, range(39)), "<5"]}, "x", "beside '<5'"),
        ({"id": [f"p{i}" for i in range(40)]}, ".", "'id'.*identifier"),
        ({"x": pd.Timestamp("2020-01-01")}, "x", "holds dates"),
    ],
)
def test_bad_input_is_named(change, text, message, data):
    with pytest.raises((ValueError, patsy.PatsyError), match=message):
        build(text, data.assign(**change))


def test_a_repeated_name_is_an_error_only_when_used(data):
    doubled = pd.concat([data, data.x], axis=1)
    assert build("k", doubled)[0].names == ["Intercept", "k"]
    with pytest.raises(ValueError, match="More than one column is named 'x'"):
        build("x", doubled)


def test_an_unseen_level_is_named(data):
    with pytest.raises(ValueError, match="'a' holds 'new'"):
        rebuild(build("a", data)[0], data.assign(a="new"))


def test_later_collinear_columns_are_left_out_but_distant_ones_are_not():
    x, z = np.random.default_rng(0).normal(size=(2, 30))
    matrix = np.column_stack([np.ones(30), x, 2 * x + 1, np.full(30, 0.1), 1e9 + z, 0 * x])
    assert independent_columns(matrix).tolist() == [True, True, False, False, True, False]
