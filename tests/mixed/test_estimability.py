"""What the fitted rows cannot determine gets no number."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hetglmm
from _modelkit.collinearity import EstimabilityWarning
from hetglmm import glmm

pytestmark = pytest.mark.filterwarnings("ignore:Left out")
CELLS = pd.DataFrame(itertools.product("abc", "uv"), columns=["f", "k"])


def visits():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.repeat(np.arange(20), 12), "x": rng.normal(size=240)})
    data = data.assign(f=rng.choice(list("abc"), 240), k=rng.choice(list("uv"), 240))
    shift = rng.normal(size=20)[data.g]
    return data.assign(arm=data.g % 2, shift=shift, y=data.x + shift + rng.normal(size=240))


@pytest.mark.parametrize("empty", [0, 1, 5])
@pytest.mark.parametrize("terms", ["f * k", "C(f, Sum) * k", "0 + k:f"])
def test_an_empty_cell_is_nan_and_the_others_do_not_depend_on_the_coding(terms, empty, tmp_path):
    f, k = CELLS.iloc[empty]
    data = visits()[lambda rows: (rows.f != f) | (rows.k != k)]
    res = glmm(f"y ~ {terms} + (1 | g)", data).fit(reml=False)
    by_cell = glmm("y ~ 0 + cell + (1 | g)", data.assign(cell=data.f + data.k)).fit(reml=False)
    res.save(tmp_path / "fit")
    for fit in res, hetglmm.load(tmp_path / "fit"):
        with pytest.warns(EstimabilityWarning, match="1 of 6 predictions"):
            predicted, bands = fit.predict(CELLS), fit.get_prediction(CELLS).summary_frame()
        assert_allclose(predicted, np.insert(by_cell.fe_params, empty, np.nan), atol=1e-5)
        assert bands.isna().all(axis=1).tolist() == predicted.isna().tolist()


def test_contrasts_across_an_empty_cell_are_nan():
    res = glmm("y ~ f * k + (1 | g)", visits().query("f != 'a' or k != 'u'")).fit()
    with pytest.warns(EstimabilityWarning, match="2 of 3"):
        pairs = res.t_test_pairwise("f").result_frame
    cells = res.predict(CELLS.query("k == 'u' and f != 'a'"))
    assert_allclose(pairs["coef"], [np.nan, np.nan, cells.diff().iloc[1]])
    with pytest.warns(EstimabilityWarning):
        assert np.isnan(res.t_test("f[T.c]:k[T.v] = 0").pvalue)


@pytest.mark.filterwarnings("ignore::_modelkit.collinearity.EstimabilityWarning")
def test_a_row_must_relate_collinear_columns_as_the_fitted_rows_did():
    data = visits().assign(inches=lambda rows: 1e6 + rows.x / 2.54, site=3.0)
    res = glmm("y ~ x + inches + site + (1 | g)", data).fit()
    assert_allclose(res.predict(data), res.predict())
    assert_allclose(res.predict(data[["x", "g"]]), res.predict())
    assert res.predict(data.assign(site=4.0)).isna().all()
    assert res.predict(data.assign(inches=data.inches + 0.5)).isna().all()
    columns = data[["x", "inches"]].assign(one=1.0)[["one", "x", "inches"]]
    from_arrays = hetglmm.GLMM(data.y, columns, data.g).fit()
    assert from_arrays.predict([[1, 0, 1e6], [1, 1, 1e6]]).isna().tolist() == [False, True]


@pytest.mark.parametrize("build", [glmm, hetglmm.penalized_glmm])
@pytest.mark.parametrize("response", ["shift", "I(shift > 0)"])
def test_a_response_that_is_constant_within_groups_is_refused(build, response):
    with pytest.raises(ValueError, match="never varies within a level of 'g'"):
        build(f"{response} ~ x + (1 | g)", visits())


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("C(g) + (1 | g)", "already give each level"),
        ("x * C(g) + (0 + x | g)", "already give each level"),
        ("arm + (arm | g)", "cannot tell apart"),
        ("I(2 * arm - 1) + (I(2 * arm - 1) || g)", "cannot tell apart"),
    ],
)
def test_variances_that_no_response_could_determine_are_refused(terms, message):
    with pytest.raises(ValueError, match=message):
        glmm(f"y ~ {terms}", visits())


def test_each_arm_can_have_its_own_variance():
    res = glmm("y ~ arm + (0 + C(arm) || g)", visits()).fit()
    assert res.converged and (res.variance_components().estimate > 0.3).all()
