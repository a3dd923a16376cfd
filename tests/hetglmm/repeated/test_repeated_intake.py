"""The order of the visits, and what a model with correlated residuals refuses."""

import re

import numpy as np
import pandas as pd
import pytest
from patsy import PatsyError
from statsmodels.tools.sm_exceptions import SpecificationWarning

from hetglmm import GLMM, glmm
from tests.hetglmm.repeated.trials import trial

TABLE = trial()
WORDS = ["Screening", "Dosing", "Late", "End"]
WEEKS = [f"Week {week}" for week in (4, 8, 12, 16)]


def ar1(visits, code="visit"):
    return glmm("y ~ x", TABLE.assign(visit=visits), residual=f"ar1({code} | id)")


def labelled(labels):
    return np.array(labels)[TABLE.visit]


@pytest.mark.parametrize(
    "visits",
    [
        labelled(WEEKS),
        labelled(["Day -14", "Day -7", "Day 0", "Day 7"]),
        labelled(["V-9", "V-10", "V-11", "V-12"]),
        labelled([0.1, 0.2, 0.3, 0.4]),
        labelled(pd.date_range("2020-01-01", periods=4, freq="7D")),
        pd.Categorical(labelled(WORDS), ["Consent", *WORDS, "Follow-up"]),
        pd.Categorical(labelled([1, 2, 4, 12]), ordered=True),
    ],
)
def test_visits_are_put_in_order(visits):
    assert ar1(visits).fit().llf == pytest.approx(ar1(TABLE.visit).fit().llf)


def test_the_order_may_be_written_out():
    fit = ar1(labelled(WORDS), f"factor(visit, levels={WORDS})").fit()
    assert fit.llf == pytest.approx(ar1(TABLE.visit).fit().llf)
    assert list(fit.cov_resid) == WORDS


@pytest.mark.parametrize(
    ("visits", "doubt"),
    [
        (labelled([1, 2, 4, 12]), "unevenly spaced"),
        (labelled(["Week 1", "Week 2", "Week 4", "Week 12"]), "unevenly spaced"),
        (pd.Categorical(labelled(WORDS), [*WORDS[:2], "Interim", *WORDS[2:]]), "has 'Interim'"),
        (pd.Categorical(labelled(sorted(WORDS))), "alphabetical"),
    ],
)
def test_doubtful_steps_are_said(visits, doubt):
    with pytest.warns(SpecificationWarning, match=doubt):
        fit = ar1(visits).fit()
    assert fit.llf == pytest.approx(ar1(TABLE.visit).fit().llf)
    assert doubt in " ".join(fit.summary().notes)


@pytest.mark.parametrize(
    "visits",
    [
        labelled(WORDS),
        labelled(["V1.8", "V1.9", "V1.10", "V1.11"]),
        pd.Categorical(labelled(WEEKS)),
        pd.Categorical(labelled(["Baseline", *WEEKS[1:]])),
        pd.Categorical(TABLE.visit, [2, 0, 1, 3]),
    ],
)
def test_an_unknown_order_matters_only_to_lags(visits):
    with pytest.raises(ValueError, match=r"'visit'.*depends on the order.*pd\.Categorical"):
        ar1(visits)
    fits = (
        glmm("y ~ x", t, residual="us(visit | id)") for t in (TABLE, TABLE.assign(visit=visits))
    )
    assert np.ptp([model.fit().llf for model in fits]) < 1e-8


def test_incomplete_rows_are_dropped_and_the_table_is_left_alone():
    table = TABLE.assign(visit=TABLE.visit.mask(TABLE.x > 1.5), id=TABLE.id.mask(TABLE.x < -1.5))
    before = table.copy()
    fit = glmm("y ~ .", table[["y", "visit", "id"]], residual="us(visit | id)").fit()
    assert fit.llf == pytest.approx(fit.update(data=table.dropna()[["y", "visit", "id"]]).llf)
    assert list(fit.fe_params.index) == ["Intercept", "visit"] and fit.model.n_incomplete
    pd.testing.assert_frame_equal(table, before)


def test_labels_may_be_reused_between_centres():
    table = TABLE.assign(id=TABLE.groupby("centre").id.transform(lambda own: pd.factorize(own)[0]))
    with pytest.raises(ValueError, match=r"more than one row at visit = 0.*centre:id"):
        glmm("y ~ x", table, residual="us(visit | id)")
    fit = glmm("y ~ x", table, residual="us(visit | centre:id)").fit()
    assert fit.llf == pytest.approx(glmm("y ~ x", TABLE, residual="us(visit | id)").fit().llf)


@pytest.mark.parametrize(
    ("pasted", "written"),
    [
        ("us(week | id)", "us(week | id)"),
        ("us(0 + week | id)", "us(week | id)"),
        ("us(week | arm / id)", "us(week | arm / id)"),
        ("ar1(0 + week | id)", "ar1(week | id)"),
        ("cs(visit | id)", "cs(visit | id)"),
        ("toep(week + 0 | id)", "toep(week | id)"),
    ],
)
def test_a_pasted_structure_says_what_to_write(pasted, written):
    with pytest.raises(PatsyError, match=re.escape(f'residual="{written}"')):
        glmm(f"y ~ x + {pasted}", TABLE.assign(week=labelled(WEEKS)))


def test_a_pasted_us_of_numbers_stays_a_random_slope():
    with pytest.warns(SpecificationWarning, match=re.escape('residual="us(visit | id)"')):
        fit = glmm("y ~ x + us(visit | id)", TABLE).fit()
    assert fit.llf == pytest.approx(glmm("y ~ x + (visit | id)", TABLE).fit().llf)


APART = TABLE[TABLE.visit != np.where(TABLE.arm, 0, 3)]
LONE = TABLE[(TABLE.visit < 3) | (TABLE.id == TABLE.id[TABLE.visit == 3].iloc[0])]


@pytest.mark.parametrize(
    ("formula", "residual", "options", "message"),
    [
        ("y ~ x + (1 | id)", "us(visit | id)", {}, "'id' cannot be told from the residual"),
        ("y ~ x + (1 | id)", "cs(visit | id)", {}, "'id' cannot be told from the residual"),
        ("y ~ x + (1 | id)", "toep(visit | id)", {}, "'id' cannot be told from the residual"),
        ("y ~ (0 + visit | id)", "us(visit | id)", {}, "'id' cannot be told from the residual"),
        ("y ~ (1 | id)", "ar1(visit | id)", {"subset": TABLE.visit < 2}, "cannot be told"),
        ("y ~ (1 | visit)", "ar1(visit | id)", {}, "'visit' changes within subjects"),
        ("y ~ x", "us(visit | id)", {"data": APART}, r"No subject.*corr\(visit=0, visit=3\)"),
        ("y ~ x", "toep(visit | id)", {"data": APART}, r"No subject.*corr\(lag 3\)"),
        ("y ~ C(visit)", "csh(visit | id)", {"data": LONE}, r"cannot determine 'sd\(visit=3\)'"),
        ("y ~ x", "us(visit | id)", {"subset": TABLE.visit == 1}, "'visit' has one level"),
        ("y ~ x", "cs(visit | x)", {}, "Each level of 'x' has one row"),
        ("y ~ x", "ar1(x | id)", {}, "visits, but the limit is 100"),
        ("y ~ x", "us(I(round(x, 1)) | base)", {}, "parameters in us.*the limit is 500"),
        ("y ~ x", "us(visit | I(x > 0) / id)", {}, "more than one level"),
        ("y ~ x", "toep(I(round(x * 3, 1) % 6) | base)", {}, "for toep, but the limit is 50"),
        ("I(y > 0) ~ x", "us(visit | id)", {}, "for linear models"),
        ("y ~ x", "us(visit | id)", {"dispersion": "~ arm"}, "does not go with dispersion="),
        ("y ~ x", "us(visit | id)", {"freq_weights": 1 + TABLE.arm}, "would repeat a visit"),
        ("y ~ x", "sp_exp(visit | id)", {}, "'sp_exp' is not fitted"),
        ("y ~ x + ad(visit | id)", None, {}, "'ad' is not fitted"),
        ("y ~ x", "us", {}, "with the visit and the subject"),
        ("y ~ x", "us(visit + x | id)", {}, "one column of visits"),
        ("y ~ x", "us(vist | id)", {}, "Did you mean 'visit'"),
    ],
)
def test_refusals(formula, residual, options, message):
    with pytest.raises((ValueError, PatsyError), match=message):
        glmm(formula, **{"data": TABLE, **options}, residual=residual)


def test_arrays_need_subjects_and_visits():
    with pytest.raises(ValueError, match="visits= and subjects="):
        GLMM(TABLE.y, TABLE.x, residual="us", subjects=TABLE.id)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x + (1 | id)", {"reml": False}, "needs REML"),
        ("I(y > 0) ~ x + (1 | id)", {}, "for linear models"),
        ("y ~ x + (1 | id)", {"df": "kr"}, "kenward-roger"),
    ],
)
def test_kenward_roger_is_for_reml(formula, options, message):
    with pytest.raises(ValueError, match=message):
        glmm(formula, TABLE).fit(**{"df": "kenward-roger", **options})
