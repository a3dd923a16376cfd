"""Awkward but ordinary tables, formulas and arrays give the clean fit or a clear error."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from patsy import PatsyError

from hetglmm import GLMM, glmm


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(1), 300
    x, g = rng.normal(size=n), rng.integers(1, 13, n)
    stages = ["low", "mid", "high"]
    return pd.DataFrame(
        {
            "y": (rng.logistic(size=n) < x + rng.normal(size=13)[g]).astype(int),
            "x": x,
            "k": rng.integers(1, 5, n),
            "g": g,
            "stage": pd.Categorical(rng.choice(stages, n), stages, ordered=True),
        }
    )


def fit(term, data, response="y"):
    return glmm(f"{response} ~ {term} + (1 | g)", data).fit()


@pytest.mark.parametrize("term", ["I(stage > 'low')", "stage.cat.codes", "poly(x, 3)"])
@pytest.mark.parametrize("kind", ["category", str])
def test_one_row_keeps_what_the_fit_learned(data, term, kind):
    results = fit(term, data)
    for _, row in data.groupby("stage").head(1).groupby("stage"):
        new = row.drop(columns="y").astype({"stage": str}).astype({"stage": kind})
        np.testing.assert_allclose(results.predict(new), results.predict()[row.index])


@pytest.mark.parametrize("term", ["pd.cut(k, 2, labels=False)", "k.astype('category').cat.codes"])
def test_terms_that_depend_on_the_range_or_levels_refuse_new_rows(data, term):
    with pytest.raises(ValueError, match="depends on the other rows"):
        fit(term, data).predict(data.head(1))


def test_conditions_add_up_and_negate_as_in_r(data):
    built = glmm("y ~ I((x > 0) + (k > 2)) + I(!x > 0 & k != 1)", data).matrices.fixed.values
    np.testing.assert_array_equal(built[:, 1], (data.x <= 0) & (data.k != 1))
    np.testing.assert_array_equal(built[:, 2], 1 * (data.x > 0) + 1 * (data.k > 2))


def test_poly_gives_the_tabulated_orthogonal_polynomials():
    table = {"y": [1.0, 3, 2, 5, 9], "x": [2001, 2002, 2003, 2004, 2005]}
    tabulated = np.array([[-2, -1, 0, 1, 2], [2, -1, -2, -1, 2], [-1, 2, 0, -2, 1]]).T
    built = glmm("y ~ 0 + poly(x, 3)", table).exog
    np.testing.assert_allclose(built, tabulated / np.linalg.norm(tabulated, axis=0), atol=1e-11)


def test_relevel_sets_the_reference(data):
    names = glmm("y ~ relevel(factor(k), ref=3)", data).exog_names
    assert [name[-5:] for name in names[1:]] == ["[T.1]", "[T.2]", "[T.4]"]


def test_a_spline_names_its_range(data):
    with pytest.warns(UserWarning, match=r"covers -2.7.* to 3.1.*Boundary.knots"):
        fit("bs(x, df=4)", data).predict(data.head(1).assign(x=9.0))


def test_groups_stay_known_when_their_type_changes(data):
    expected = fit("x", data).predict()
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(data.g, "D")
    dates = [(days.dt.as_unit(unit), days.astype(str)) for unit in ("s", "ns")]
    for fitted, new in [((data.g / 10).astype("float32"), data.g / 10), *dates]:
        predicted = fit("x", data.assign(g=fitted)).predict(data.assign(g=new))
        np.testing.assert_allclose(predicted, expected)
    with pytest.raises(ValueError, match="the model knows '0"):
        fit("x", data.assign(g=data.g.map("{:03d}".format))).predict(data)


def test_unusable_groups_are_refused(data):
    with pytest.raises(ValueError, match="'g' is infinite"):
        fit("x", data.assign(g=data.g.replace(1, np.inf)))
    with pytest.raises(PatsyError, match="is the response"):
        glmm("y ~ x + (1 | y)", data)
    with pytest.raises(PatsyError, match="reset_index"):
        fit("x", data.set_index("g"))


@pytest.mark.parametrize(
    ("response", "sign"), [("word", 1), ("factor(word)", 1), ("factor(y, levels=c(1, 0))", -1)]
)
def test_the_success_is_the_level_that_r_would_take(data, response, sign):
    worded = data.assign(word=data.y.map({0: "no", 1: "Yes"}))
    expected = sign * fit("x", data).fe_params
    np.testing.assert_allclose(fit("x", worded, response).fe_params, expected, atol=1e-6)


def test_a_factor_response_with_many_levels_is_not_taken_for_numbers(data):
    with pytest.raises(ValueError, match="binomial response has two values"):
        fit("x", data, "factor(k)")


def test_new_arrays_are_matched_by_name_and_may_be_one_row(data):
    X = data[["x", "k"]].assign(const=1.0)
    results = GLMM(data.y, X, data[["g"]]).fit()
    expected = results.predict(which="marginal").iloc[0]
    for new in [X.iloc[0], X.to_numpy()[0], pl.DataFrame(X.iloc[:1, ::-1].to_dict("list"))]:
        np.testing.assert_allclose(results.predict(new), [expected])
    with pytest.raises(ValueError, match="lacks the columns 'k'"):
        results.predict(X.rename(columns={"k": "K"}))


def test_arrays_of_the_wrong_kind_are_named(data):
    with pytest.raises(TypeError, match="groups needs one entry for each row"):
        GLMM(data.y, data[["x"]], "g")
    with pytest.raises(ValueError, match="dates or durations in 'stay'"):
        GLMM(data.y, data[["x"]].assign(stay=pd.to_timedelta(data.k, "D")))
    with pytest.raises(TypeError, match="not Series"):
        glmm("y ~ x", pl.Series([0, 1]))
