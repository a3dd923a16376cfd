"""What the fitted rows cannot determine gets no number."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import curetree
import hetglmm
from _modelkit.design.collinearity import EstimabilityWarning
from _modelkit.mixed.covariance import block_entries
from hetglmm import glmm
from hetglmm.design import identifiability
from hetglmm.design.variances import unknown_variances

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


@pytest.mark.filterwarnings("ignore::_modelkit.design.collinearity.EstimabilityWarning")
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
    ("response", "bars", "options"),
    [
        ("I(shift + 2 * x)", "(1 | g)", {}),
        ("I(1e6 + shift + 2 * x)", "(1 | g)", {}),
        ("I(shift * x + g)", "(x | g)", {}),
        ("I(shift + (f == 'a'))", "(1 | g) + (1 | f)", {}),
        ("exp(shift + x)", "(1 | g)", {"family": "gamma", "link": "log"}),
        ("exp(shift + x)", "(1 | g)", {"family": "gaussian", "link": "log"}),
    ],
)
@pytest.mark.parametrize("reml", [None, False])
@pytest.mark.filterwarnings("ignore:The fit did NOT")
def test_a_response_that_the_effects_reproduce_has_no_fit(response, bars, options, reml):
    try:
        assert not glmm(f"{response} ~ x + {bars}", visits(), **options).fit(reml=reml).converged
    except ValueError as error:
        assert "exactly" in str(error)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("C(g) + (1 | g)", "already give each level"),
        ("x * C(g) + (0 + x | g)", "already give each level"),
        ("arm + (arm | g)", "cannot tell apart"),
        ("I(2 * arm - 1) + (I(2 * arm - 1) || g)", "cannot tell apart"),
        ("f + (f | g) + (1 | g:f)", "'Intercept' by 'g:f' and of 'Intercept', .* by 'g' cannot"),
        ("(0 + f || g) + (1 | g:f)", "one term can stand in for another"),
        ("I(x * (g == 0)) + (I(x * (g == 0)) | g)", "0 in all levels but 1"),
        ("I(x * (g == 0)) + (I(x * (g == 0) + 5) | g)", "fixed effects leave too little"),
    ],
)
def test_variances_that_no_response_could_determine_are_refused(terms, message):
    with pytest.raises(ValueError, match=message):
        glmm(f"y ~ {terms}", visits())


def test_each_arm_can_have_its_own_variance():
    res = glmm("y ~ arm + (0 + C(arm) || g)", visits()).fit()
    assert res.converged and (res.variance_components().estimate > 0.3).all()


def three_by_three(order="uvw"):
    """The reference cell is empty, so the column that is left out follows the levels' order."""
    data = visits()
    k = np.random.default_rng(1).choice(list("uvw"), len(data))
    return data.assign(k=pd.Categorical(k, list(order))).query("f != 'a' or k != 'u'")


@pytest.mark.parametrize("response", ["y", "I(y > 0)"])
def test_a_term_is_tested_by_its_estimable_part(response, tmp_path):
    data = three_by_three()
    by_cell = glmm(f"{response} ~ 0 + c + (1 | g)", data.assign(c=data.f + data.k.astype(str)))
    by_cell = by_cell.fit()
    both = [f"c[{f}w] - c[{f}v] = c[aw] - c[av]" for f in "bc"]
    asked = ["c[bu] = c[cu]", "c[av] = c[aw]", [*both, "c[bv] - c[bu] = c[cv] - c[cu]"]]
    expected = [by_cell.wald_test(one, use_f=False).statistic for one in asked]
    tables = []
    for order in "uvw", "uwv":
        glmm(f"{response} ~ f * k + (1 | g)", three_by_three(order)).fit().save(tmp_path / "fit")
        res = hetglmm.load(tmp_path / "fit")
        with pytest.warns(EstimabilityWarning):
            table = res.wald_test_terms().table
        assert table.df_constraint.tolist() == [0, 1, 1, 3]
        chi2 = table.statistic * (table.df_constraint if res.use_t else 1)
        assert_allclose(chi2, [np.nan, *expected], rtol=1e-3)
        alone = [test("f[T.b]").pvalue for test in (res.wald_test, res.t_test)]
        assert_allclose(alone, res.pvalues["f[T.b]"])
        tables.append(table)
    assert_allclose(*tables, rtol=1e-3)


@pytest.mark.parametrize("unit", [1e-9, 2.54, 1e9])
def test_collinear_columns_are_tested_together_in_any_units(unit):
    data = visits().assign(x2=lambda rows: unit * rows.x)
    res, plain = (glmm(f"y ~ {x} + f + (1 | g)", data).fit() for x in ("x + x2", "x"))
    with pytest.warns(EstimabilityWarning):
        found = res.wald_test_terms(combine_terms=["x"]).table.statistic
        shifted = res.wald_test("x = 1, x2 = 0").statistic
    expected = plain.wald_test_terms().table.statistic
    assert_allclose(found["x"], [np.nan, expected["x"]])
    assert_allclose(found["f"], expected["f"])
    assert_allclose(shifted, plain.wald_test("x = 1").statistic)


def test_a_cure_models_terms_do_not_depend_on_the_column_left_out():
    tables = []
    for order in "uvw", "uwv":
        data = three_by_three(order)
        onset = np.random.default_rng(2).exponential(size=len(data))
        data = data.assign(t=np.where(data.y > -0.5, onset, 20.0), d=data.y > -0.5)
        res = curetree.mixture_cure("Surv(t, d) ~ f * k | f * k", data).fit()
        with pytest.warns(EstimabilityWarning):
            tables.append(res.wald_test_terms().table)
    assert tables[0].df_constraint.tolist() == [0, 1, 1, 3, 1, 1, 3]
    assert_allclose(*tables, rtol=1e-3)


def test_a_variance_for_each_visit_needs_something_to_show_the_residual():
    data = visits().assign(g=np.arange(240) // 3, visit=np.arange(240) % 3, twice=2)
    bar = "(0 + C(visit) || g)"
    for response in "y", "I(y > 0)":
        with pytest.raises(ValueError, match=r"visit.* by 'g' cannot be told from residual"):
            glmm(f"{response} ~ C(visit) + {bar}", data)
    glmm(f"y ~ {bar}", data, weights=np.exp(data.x))
    glmm(f"y ~ {bar}", data, freq_weights="twice")
    glmm(f"I(1 * (y > 0)) ~ {bar}", data, family="poisson")


@pytest.mark.parametrize(
    "z", ["x + 1e9", "x * 1e-12", "x + 1e10 * (x == x.max())", "x * (g > 997)"]
)
def test_awkward_columns_that_determine_their_variances_are_kept(z):
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=4000), np.arange(4000) // 4
    data = pd.DataFrame({"g": g, "x": x, "y": rng.normal(size=4000)})
    glmm("y ~ z + (z | g)", data.assign(z=data.eval(z, engine="python")))


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.CollinearityWarning")
def test_the_check_is_the_rank_of_the_covariances_written_out(monkeypatch):
    for name in "check_factors", "check_enough_groups":
        monkeypatch.setattr(identifiability, name, lambda *_: None)
    rng, verdicts = np.random.default_rng(1), []
    fixed = ["1", "x", "C(h)", "x * C(h)", "C(g)"]
    first = ["(1 | g)", "(x | g)", "(x || g)", "(C(h) | g)"]
    second = ["1", "(1 | h)", "(0 + x | h)", "(1 | g:h)"]
    for _ in range(150):
        n = rng.integers(7, 16)
        data = pd.DataFrame({k: rng.permutation(n) % rng.integers(2, 4) for k in "ghx"})
        terms = [rng.choice(part) for part in (fixed, first, second)]
        matrices = glmm("y ~ " + " + ".join(terms), data.assign(y=rng.normal(size=n))).matrices
        X, (Z, about) = matrices.fixed.values, matrices.random
        parts = [P := np.eye(n) - X @ np.linalg.pinv(X)]
        for i, j in block_entries(matrices.blocks):
            codes = matrices.codes[about[i].factor]
            V = np.outer(Z[:, i], Z[:, j]) * np.equal.outer(codes, codes)
            parts.append(P @ (V + V.T) @ P)
        verdicts.append(np.linalg.matrix_rank(np.reshape(parts, (-1, n * n)), 1e-8) == len(parts))
        assert (unknown_variances(matrices) is None) == verdicts[-1], terms
    assert 0.2 < np.mean(verdicts) < 0.8
