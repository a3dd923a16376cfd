"""Own estimates and signatures of ordinal fits, and of families with further parameters."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import hetglmm

DATA = hetglmm.datasets.simulate_studies(200, 2, 6, family="ordinal", sd=0.5, rng=0)
FORMULA = "y ~ x1 + x2 + (1 | study)"
LAWS = {"logit": special.expit, "probit": special.ndtr}


def penalized_maximum(rows, law):
    """The effect of x1 and its error, with the information found by differences."""
    y, X = np.unique(rows.y, return_inverse=True)[1], rows[["x2", "x1"]].to_numpy()
    count = y.max()

    def chances(params):
        edges = np.r_[-np.inf, params[:count], np.inf] - np.c_[X @ params[count:]]
        # From the nearer tail, or differences would be mostly rounding.
        return np.where(edges[:, :-1] > 0, -np.diff(law(-edges)), np.diff(law(edges)))

    def information(params):
        steps = 1e-4 * np.eye(len(params))
        slopes = np.array([chances(params + h) - chances(params - h) for h in steps]) / 2e-4
        return np.einsum("aik,bik->ab", slopes, slopes / chances(params).clip(min=1e-30))

    def ordered(free):
        return np.r_[np.append(free[0], np.exp(free[1:count])).cumsum(), free[count:]]

    def loss(free):
        params = ordered(free)
        own = chances(params)[np.arange(len(y)), y].clip(min=1e-30)
        return -np.log(own).sum() - 0.5 * np.linalg.slogdet(information(params))[1]

    best = ordered(optimize.minimize(loss, np.zeros(count + 2), jac="3-point").x)
    return best[-1], np.sqrt(np.linalg.inv(information(best))[-1, -1])


@pytest.mark.parametrize("link", LAWS)
def test_own_estimates_maximise_the_penalized_likelihood(link):
    data = DATA.copy()
    data.loc[(data.study == 2) & (data.y == 2), "y"] = 3
    data["x1"] = data.x1.mask(data.study == 3, 1.0 * (data.y > 2))
    data.loc[data.study == 4, "y"] = 2
    fit = hetglmm.glmm(FORMULA, data, family="ordinal", link=link).fit()
    studies = fit.heterogeneity("x1")
    for study in 1, 2, 3:  # an ordinary one, one that lacks a level, and one that is separated
        expected = penalized_maximum(data[data.study == study], LAWS[link])
        found = studies.studies.loc[study, ["estimate", "std_err"]].astype(float)
        assert_allclose(found, expected, rtol=1e-3)
    assert studies.studies.note[4] == "one outcome" and "events" not in studies.studies


@pytest.mark.parametrize("extra", ["", " + (1 | rater) + offset(x2 / 2)"])
def test_two_levels_give_the_binary_forest(extra):
    data = DATA.assign(y=1 * (DATA.y > 2), rater=np.arange(len(DATA)) % 12)
    own, plain = (
        hetglmm.glmm(FORMULA + extra, data, family=family).fit().heterogeneity("x1", factor="study")
        for family in ("ordinal", "binomial")
    )
    expected = plain.studies.drop(columns="events")
    pd.testing.assert_frame_equal(own.studies, expected, rtol=1e-4, atol=1e-5)
    assert_allclose(own.pooled, plain.pooled, atol=1e-4)
    assert_allclose(own.spread, plain.spread, atol=1e-3)


def test_the_plots_of_a_penalized_fit_and_the_term_that_has_none():
    fit = hetglmm.penalized_glmm(FORMULA, DATA).fit()
    assert fit.plot_forest("x1").axes and fit.plot_effects_by_group(own=True).axes
    with pytest.raises(ValueError, match="constant within each level"):
        fit.heterogeneity("Intercept")


def scores(signature, data):
    rows = signature.dropna(subset="effect")
    x = data.assign(Intercept=1.0)[rows.index]
    spread = (rows["sd"] * (x - rows["centre"])) ** 2 if "sd" in rows else 0 * x
    return x, (x @ rows["effect"]).to_numpy(), spread.sum(axis=1).to_numpy()


@pytest.mark.parametrize("group", [None, 1])
def test_an_ordinal_signature_gives_the_predictions(group):
    formula, new = "y ~ x1 + x2 + (x1 | study)", DATA.head(5).assign(study=group or 99)
    fit = hetglmm.glmm(formula, DATA, family="ordinal", link="probit").fit()
    signature = fit.signature(group)
    _, s, v = scores(signature, new)
    above = special.ndtr((s - np.c_[signature["threshold"].dropna()]) / np.sqrt(1 + v))
    assert_allclose(-np.diff(above.T, prepend=1, append=0), fit.predict(new), atol=1e-8)
    assert "s less that threshold" in signature.rule


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(0)
    data = hetglmm.datasets.simulate_studies(300, 2, 6, effects=[0.4], family="poisson", rng=rng)
    return data.assign(y=data.y * (rng.random(300) > special.expit(data.x2 - 1)))


def test_a_zero_inflated_signature_gives_the_predictions(counts):
    fit = hetglmm.glmm(
        "y ~ x1 + (1 | study)", counts, family="poisson", zero_inflation="~ x2"
    ).fit()
    signature, new = fit.signature(), counts.head(5).drop(columns="study")
    x, s, v = scores(signature, new)
    assert_allclose(
        np.exp(s + v / 2) / (1 + np.exp(x @ signature.zero_inflation)), fit.predict(new)
    )
    assert "1 + exp(z)" in " ".join(signature.rule.split())


@pytest.mark.parametrize(
    ("response", "options", "cause"),
    [
        ("y", {"family": "poisson", "zero_inflation": "~ 1"}, "zero_inflation="),
        ("x2", {"dispersion": "~ x1"}, "dispersion="),
        ("cbind(y, rest)", {"family": "betabinomial"}, "betabinomial"),
    ],
)
def test_other_families_are_refused(counts, response, options, cause):
    given = f"{response} ~ x1 + (1 | study)", counts.assign(rest=counts.y.max() - counts.y)
    fit = hetglmm.glmm(*given, **options).fit()
    for call in lambda: fit.heterogeneity("x1"), lambda: fit.plot_effects_by_group(own=True):
        with pytest.raises(ValueError, match=f"not available.*{cause}"):
            call()
    if "family" in options and len(options) == 1:
        with pytest.raises(ValueError, match="Use GLMM"):
            hetglmm.penalized_glmm(*given, **options)
