"""Ordinal, beta-binomial and zero-inflated responses, and the dispersion, against R."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from patsy import PatsyError
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess
from statsmodels.tools.sm_exceptions import CollinearityWarning

import hetglmm
from _modelkit.design.collinearity import EstimabilityWarning
from _modelkit.mixed.integrals import PROPAGATION, Rule
from tests.hetglmm.test_lme4 import r_name
from tests.references import cases
from tests.references.tables import TABLES


def assert_agrees(fit, r):
    """Within a thousandth of an error, and in the errors and variances within 0.5%."""
    assert fit.converged
    assert fit.llf == pytest.approx(r["loglik"], abs=1e-4)
    table = (
        fit.summary_frame()
        .rename(r_name)
        .loc[[name.replace(" ", "") for name in r["coefficients"]]]
    )
    coefficients, errors = (np.array([*r[key].values()]) for key in ("coefficients", "std_errors"))
    assert len(table) == len(fit.summary_frame())
    assert np.all(np.abs(table["coef"] - coefficients) < np.maximum(1e-3 * errors, 1e-4))
    assert_allclose(table["std err"], errors, rtol=5e-3)
    variances = sorted(v for own in fit.cov_re.values() for v in np.diag(own))
    assert_allclose(variances, r["variances"] or [], rtol=5e-3, atol=1e-6)


@pytest.mark.parametrize("name", cases("ordinal"))
def test_an_ordinal_fit_matches_clmm(name):
    r = cases("ordinal")[name]
    model = hetglmm.glmm(r["formula"], TABLES[r["data"]](), family="ordinal", link=r["link"])
    assert_agrees(model.fit(n_quad=r["n_quad"]), r)


@pytest.mark.parametrize("name", cases("glmmtmb_parts"))
def test_the_other_parts_match_glmmtmb(name):
    r = cases("glmmtmb_parts")[name]
    settings = {key: r[key] for key in ("family", "link", "zero_inflation", "dispersion")}
    table = TABLES[r["data"]]()
    fit = hetglmm.glmm(r["formula"], table, **settings).fit(n_quad=1, reml=False)
    assert_agrees(fit, r)
    assert fit.n_params == r["n_params"]
    if "phi" in fit.params or "alpha" in fit.params:
        last = fit.params.iloc[-1] ** (-1 if "alpha" in fit.params else 1)
        assert last == pytest.approx(r["sigma"], rel=1e-4)
    rows = table.iloc[[0, 7, 14]]
    assert_allclose(fit.predict(rows), r["own_mean"], rtol=1e-4)
    fixed = fit.get_prediction(rows, "fixed")
    assert_allclose(fixed.predicted, r["fixed_mean"], rtol=1e-4)
    assert_allclose(fixed.se, r["fixed_error"], rtol=5e-3)


def test_a_linear_model_with_a_dispersion_is_fitted_by_reml_as_in_nlme():
    r = cases("dispersion_reml")["pups"]
    fit = hetglmm.glmm(r["formula"], TABLES[r["data"]](), dispersion="~ Treatment").fit()
    assert fit.reml and fit.llf == pytest.approx(r["loglik"], abs=1e-6)
    assert_allclose(fit.fe_params, list(r["coefficients"].values()), rtol=1e-4)
    sds = fit.predict({"Treatment": ["Control", "High", "Low"]}, "dispersion")
    assert_allclose(sds, r["sds"], rtol=1e-4)
    start = 1.02 * fit.params.to_numpy()
    slopes = optimize.approx_fprime(start, fit.model.loglike, 1e-8)
    assert_allclose(fit.model.score(start), slopes, rtol=1e-3, atol=1e-3)
    assert hetglmm.compare(fit.update(dispersion=None), fit).method.tolist() == ["REML"] * 2


def patients(n=360, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.normal(size=n), "g": np.arange(n) % 30})
    table = table.assign(h=rng.integers(8, size=n), arm=rng.choice(["a", "b"], n), n=8)
    eta = 0.5 * table.x + rng.normal(0, 0.7, 30)[table.g] + rng.normal(0, 0.4, 8)[table.h]
    codes = np.searchsorted([-1, 0, 1.5], eta + rng.logistic(size=n))
    mean = special.expit(eta)
    return table.assign(
        grade=pd.Categorical.from_codes(codes, ["PD", "SD", "PR", "CR"], ordered=True),
        count=rng.poisson(rng.gamma(3, np.exp(eta))) * (rng.random(n) > 0.3),
        k=rng.binomial(8, rng.beta(3 * mean, 3 * (1 - mean))),
        size=eta + rng.normal(0, np.exp(0.4 * table.x)),
    )


MODELS = {
    "ordinal": ("grade", {}),
    "betabinomial": ("cbind(k, n - k)", {"family": "betabinomial"}),
    "zeros": ("count", {"family": "negativebinomial", "zero_inflation": "~ x"}),
    "dispersion": ("size", {"dispersion": "~ x + arm"}),
}


def fit_of(name, table, bars="(1 | g)", n_quad=1, **more):
    response, settings = MODELS[name]
    return hetglmm.glmm(f"{response} ~ x + arm + {bars}", table, **settings, **more).fit(n_quad)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("bars", ["(1 | g)", "(1 | g) + (1 | h)"])
def test_order_units_and_frequencies_change_nothing(name, bars):
    table = patients().assign(copies=lambda rows: 1 + rows.h % 2)
    fit = fit_of(name, table, bars, freq_weights="copies")
    moved = table.assign(x=2e6 + 1e3 * table.x, size=1e5 * table["size"])
    repeated = moved.loc[moved.index.repeat(moved.copies)].sample(frac=1, random_state=0)
    other, unit = fit_of(name, repeated, bars), 1e5 if name == "dispersion" else 1.0
    assert fit.converged and other.converged
    # The restricted likelihood integrates over the fixed effects, in their own units.
    shift = other.nobs * np.log(unit) - fit.reml * (3 * np.log(unit) - np.log(1e3))
    assert other.llf + shift == pytest.approx(fit.llf, abs=1e-6)
    ours, theirs = fit.get_prediction(table.head()), other.get_prediction(moved.head())
    # A plain mean's limits take the least df of its columns, and the intercept's has moved.
    kept = 2 if name in ("betabinomial", "dispersion") else 4
    tables = (own.summary_frame().iloc[:, :kept] for own in (theirs, ours))
    assert_allclose(next(tables) / unit, next(tables), rtol=2e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_fits_whole_life(name, tmp_path):
    table = patients()
    fit = fit_of(name, table, n_quad="auto").update(reml=False)
    assert np.abs(fit.model.score(fit.params) * fit.bse).max() < 1e-3
    assert "Odds ratio" in str(fit.table()) or name in ("zeros", "dispersion")
    assert np.isfinite([fit.resid, fit.resid_pearson, fit.resid_deviance]).all()
    assert abs(fit.resid_pearson.std() - 0.95) < 0.15
    assert fit.simulate(2, rng=0).shape == (360, 2)
    assert 0.05 < fit.icc["g"] < 0.6
    assert fit.plot_diagnostics().axes and fit.plot_effects().axes
    tested = fit.summary_frame().index
    resampled = fit.bootstrap(60, rng=0)
    assert_allclose(resampled.bse_fe, fit.bse_fe, rtol=0.3)
    assert (resampled.bse[tested] > 0.7 * fit.bse[tested]).all()
    profile = fit.profile_conf_int(names=[tested[-1]], n_jobs=1).iloc[0]
    for limit in profile:
        start, free = fit.params.to_numpy(), fit.params.index != tested[-1]

        def depth(values, limit=limit, start=start, free=free):
            params = np.full(len(start), limit)
            params[free] = values
            return -fit.model.loglike(params), -fit.model.score(params)[free]

        fall = fit.llf + optimize.minimize(depth, start[free], jac=True).fun
        assert 1.92 - 1e-3 < fall < 2.15  # half of χ², or a little more for 30 groups
    assert hetglmm.compare(fit.update(". ~ . - x"), fit).pvalue.iloc[1] < 1e-3
    new = table.head().drop(columns="g")
    for own, rows in (fit, False), (fit, True), (resampled, False):
        own.save(tmp_path / "fit", rows=rows)
        loaded = hetglmm.load(tmp_path / "fit")
        assert_frame_equal(*(f.get_prediction(new).summary_frame() for f in (loaded, own)))
        assert_frame_equal(*(f.marginal_means("arm").contrasts() for f in (loaded, own)))
        assert_frame_equal(loaded.summary_frame(), own.summary_frame())


@pytest.mark.parametrize("name", ["ordinal", "zeros"])
def test_quadrature_and_propagation_agree_with_a_grid(name):
    table = patients()
    fit = fit_of(name, table, n_quad=15)
    nodes, (intercept, extras) = (
        np.linspace(-7, 7, 201),
        (fit.params.get("Intercept", 0), fit.params.to_numpy()[-3:]),
    )
    eta = intercept + fit.params["x"] * table.x + fit.params["arm[T.b]"] * (table.arm == "b")
    eta = eta.to_numpy()[:, None] + fit.params["sd(Intercept | g)"] * nodes
    if name == "ordinal":
        edges, k = np.r_[-np.inf, extras, np.inf], table.grade.cat.codes.to_numpy()[:, None]
        mass = special.expit(edges[k + 1] - eta) - special.expit(edges[k] - eta)
    else:
        zero, y = (
            special.expit(extras[0] + extras[1] * table[["x"]].to_numpy()),
            table[["count"]].to_numpy(),
        )
        mass = stats.nbinom.pmf(y, 1 / extras[2], 1 / (1 + extras[2] * np.exp(eta)))
        mass = zero * (y == 0) + (1 - zero) * mass
    joint = pd.DataFrame(np.log(mass)).groupby(table.g).sum() + special.log_softmax(-0.5 * nodes**2)
    assert fit.llf == pytest.approx(special.logsumexp(joint, axis=1).sum(), abs=1e-6)
    # A second factor without variance leaves the same integral to the other method.
    crossed = fit_of(name, table, "(1 | g) + (1 | h)", Rule(PROPAGATION))
    params = fit.params.reindex(crossed.params.index, fill_value=0.0)
    assert crossed.model.loglike(params) == pytest.approx(fit.llf, abs=2e-3)


def test_two_ordered_levels_are_the_binomial_model():
    table = patients().assign(y=lambda rows: 1 * (rows.grade > "SD"))
    ordinal, binary = (
        hetglmm.glmm("y ~ x + (1 | g)", table, family=f).fit() for f in ("ordinal", None)
    )
    assert_allclose(ordinal.params[["0|1", "x"]] * [-1, 1], binary.fe_params, rtol=1e-5)
    assert_allclose(ordinal.df[["0|1", "x"]], binary.df[:2])
    assert_allclose(ordinal.icc, binary.icc, rtol=1e-5)
    new = table.head(4).assign(g=[0, 1, 98, 99])
    for which in "mean", "fixed":
        ours, theirs = (fit.get_prediction(new, which).summary_frame() for fit in (ordinal, binary))
        ours = ours.xs(1, level="y")
        assert_allclose(ours.iloc[:, :2], theirs.iloc[:, :2], rtol=1e-3)
        # Their degrees of freedom are a contrast's own, and the least of the columns'.
        assert_allclose(ours.iloc[:, 2:], theirs.iloc[:, 2:], rtol=1e-2)
    ours, theirs = (fit.get_prediction(new, "marginal") for fit in (ordinal, binary))
    assert_allclose([ours.predicted[1], ours.se[1]], [theirs.predicted, theirs.se], rtol=1e-3)


def test_levels_keep_their_order_however_it_is_given():
    table = patients()
    fit = fit_of("ordinal", table)
    assert list(fit.predict()) == ["PD", "SD", "PR", "CR"]
    assert_allclose(fit.predict(which="marginal").sum(axis=1), 1)
    assert fit.simulate(rng=0)[0].dtype == table.grade.dtype
    text, right = table.assign(grade=table.grade.astype(str)), " ~ x + arm + (1 | g)"
    written = hetglmm.glmm("ordered(grade, levels=['PD', 'SD', 'NE', 'PR', 'CR'])" + right, text)
    assert_allclose(written.fit(1).params, fit.params)
    backwards = table.assign(grade=10 - 2.5 * table.grade.cat.codes)
    other = hetglmm.glmm("grade ~ 0 + x + arm + (1 | g)", backwards, family="ordinal").fit(1)
    assert_allclose(other.fe_params, -fit.fe_params, rtol=1e-5)
    for formula in "grade", "ordered(grade)":
        with pytest.raises(ValueError, match="have no order"):
            hetglmm.glmm(formula + right, text, family="ordinal")
    doses = pd.Categorical(np.array(["0", "5", "10", "20"])[text.index % 4], ordered=True)
    with pytest.raises(ValueError, match="their numbers contradict: '0', '10', '20', '5'"):
        hetglmm.glmm("grade" + right, table.assign(grade=doses))


@pytest.mark.parametrize("level", ["a", "b"])
def test_an_arm_that_is_all_at_one_end_is_separation(level):
    table = patients()
    table.loc[table.arm == level, "grade"] = "CR"
    with pytest.warns(Warning) as caught:
        fit = fit_of("ordinal", table)
    assert not fit.converged
    assert any("Separation: arm[T.b]" in str(warning.message) for warning in caught)


def test_an_ordinal_cell_without_rows_has_no_prediction():
    table = patients().assign(late=lambda rows: rows.h > 3).query("late or arm == 'b'")
    with pytest.warns(CollinearityWarning):
        fit = hetglmm.glmm("grade ~ arm * late + (1 | g)", table).fit()
    with pytest.warns(EstimabilityWarning):
        chances = fit.predict({"arm": ["a", "b"], "late": False})
    assert chances["CR"].isna().tolist() == [True, False]
    means = fit.marginal_means("arm", "late", "linear").summary_frame()
    assert means.estimate.isna().tolist() == [True, False, False, False]


def test_a_part_that_is_not_needed_runs_to_its_limit_and_says_so():
    table = patients().assign(count=lambda rows: rows["count"] + 1, k=lambda rows: 3 + rows.h % 2)
    plain = hetglmm.glmm("count ~ x + (1 | g)", table, family="poisson").fit(1)
    fit = plain.update(zero_inflation="~ 1")
    assert fit.converged and "No finite estimate for zero_inflation:Intercept" in str(fit.summary())
    assert_allclose([fit.params[:3], fit.bse[:3]], [plain.params, plain.bse], rtol=1e-4)
    assert_allclose(
        *(f.get_prediction(table.head(), "fixed").summary_frame() for f in (fit, plain)), rtol=1e-3
    )
    assert hetglmm.compare(plain, fit).pvalue.iloc[1] == 1
    assert "'~ 1'" in hetglmm.compare(plain, plain.update(zero_inflation="~ x")).note.iloc[1]
    assert "phi has no finite estimate" in str(fit_of("betabinomial", table).summary())


def test_arrays_give_the_formulas_fit():
    table = patients()
    X = table[["x"]].assign(const=1.0)
    W = X[["const"]].assign(h=table.h)
    arrays = hetglmm.GLMM(
        table["count"], X, table.g, family="nbinom2", zero_inflation=W, dispersion=X
    ).fit()
    settings = {"family": "nbinom2", "zero_inflation": "~ h", "dispersion": "~ x"}
    formula = hetglmm.glmm("count ~ x + (1 | g)", table, **settings).fit()
    assert_allclose(
        arrays.predict(X, groups=table.g, zero_inflation=W), formula.predict(), rtol=1e-4
    )
    assert_allclose(
        arrays.predict(X, "dispersion"), formula.predict(table[["x"]], "dispersion"), rtol=1e-4
    )
    with pytest.raises(ValueError, match="Give zero_inflation="):
        arrays.predict(X)


@pytest.mark.parametrize(
    ("response", "settings", "message"),
    [
        ("size", {"zero_inflation": "~ 1"}, "is for counts"),
        ("count", {"family": "poisson", "dispersion": "~ x"}, "negativebinomial"),
        ("count", {"family": "poisson", "zero_inflation": "~ (1 | g)"}, "fixed effects only"),
        ("count", {"family": "poisson", "zero_inflation": "count ~ x"}, "without a response"),
        ("count", {"family": "poisson", "zero_inflation": "~ log1p(count)"}, "is the response"),
        ("I(k > 3)", {"family": "betabinomial"}, "one trial in each row"),
        ("size", {"family": "ordinal"}, "levels of the ordinal response"),
    ],
)
def test_a_model_that_cannot_be_fitted_is_refused(response, settings, message):
    with pytest.raises((ValueError, PatsyError), match=message):
        hetglmm.glmm(f"{response} ~ x + (1 | g)", patients(), **settings)


@pytest.mark.parametrize(("size", "level", "sd"), [(2, 2.0, 1.0), (3, 1.2, 1.5), (2, 3.0, 1.2)])
@pytest.mark.parametrize("seed", range(4))
def test_small_groups_of_zeros_reach_the_exact_maximum(size, level, sd, seed):
    rng, g = np.random.default_rng(seed), np.arange(60).repeat(size)
    y = rng.poisson(np.exp(level + sd * rng.normal(size=60))[g]) * (rng.random(len(g)) > 0.4)
    nodes = np.linspace(-6, 6, 1501)

    def depth(params):
        mass, zero = (
            stats.poisson.pmf(y[:, None], np.exp(params[0] + params[1] * nodes)),
            special.expit(params[2]),
        )
        mass = (zero * (y[:, None] == 0) + (1 - zero) * mass).reshape(60, size, -1).prod(axis=1)
        return -np.log(mass @ special.softmax(-0.5 * nodes**2)).sum()

    fit = hetglmm.glmm(
        "y ~ (1 | g)", {"y": y, "g": g}, family="poisson", zero_inflation="~ 1"
    ).fit()
    assert fit.converged and fit.llf == pytest.approx(-depth(fit.params.to_numpy()), abs=0.02)
    slopes = approx_fprime(fit.params.to_numpy(), depth, centered=True)
    assert np.abs(slopes * fit.bse).max() < 0.05
    errors = np.sqrt(np.linalg.inv(approx_hess(fit.params.to_numpy(), depth)).diagonal())
    assert_allclose(fit.bse, errors, rtol=0.05)


def test_resamples_without_extra_zeros_do_not_swamp_the_errors_of_means():
    table = patients()
    rng = np.random.default_rng(0)
    table["count"] = rng.poisson(1.5, len(table)) * (rng.random(len(table)) > 0.06)
    fit = hetglmm.glmm("count ~ 1", table, family="poisson", zero_inflation="~ 1").fit()
    resampled = fit.bootstrap(100, rng=0)
    level, zeros = resampled.replicates.to_numpy().T
    assert zeros.min() < -15
    error = resampled.marginal_means().summary_frame().std_err.iloc[0]
    assert error == pytest.approx(np.std(np.exp(level) * special.expit(-zeros)), rel=0.1)


def test_a_polars_enum_is_ordered():
    table, levels = patients(), ["PD", "SD", "PR", "CR"]
    grade = pl.Series(table.grade.astype(str).tolist(), dtype=pl.Enum(levels))
    fit = hetglmm.glmm("grade ~ x", pl.DataFrame({"grade": grade, "x": table.x.to_numpy()})).fit()
    assert list(fit.predict()) == levels
