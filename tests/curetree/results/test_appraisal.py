"""The table and the plots that compare extrapolations."""

import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import stats

import curetree
from curetree import LifeTable, compare, mixture_cure, plot_comparison
from tests.references.tables import deaths

AGES = np.arange(40, 101)
LIFE = LifeTable({"age": AGES, "rate": 2e-5 * np.exp(0.1 * AGES)})
TABLE = deaths().assign(age=50 + np.arange(929) % 25)


def fit(right, **options):
    return mixture_cure(f"Surv(years, status) ~ {right}", TABLE, **options).fit()


def test_the_table_has_each_fits_cure_and_life_years():
    fits = [fit("1 | lognormal(treated)", background=LIFE, mixture=own) for own in (True, False)]
    table = compare(fit("0 | lognormal(treated)", background=LIFE), *fits, horizon=5)
    assert table.index.is_unique and table.index[2].endswith("(non-mixture)")
    assert_allclose(table.cure_fraction, [0, *(one.cure_fraction for one in fits)])
    assert_allclose(table.life_years[1:], [one.predict(which="life_years").mean() for one in fits])
    assert_allclose(table.rmst.iloc[1], fits[0].predict(which="rmst", times=5).mean())
    assert (table.life_years_lower < table.life_years).all()
    chi2 = 2 * (table.llf.iloc[1] - table.llf.iloc[0])
    assert_allclose(table.pvalue.iloc[1], stats.chi2.sf(chi2, 1) / 2)
    with pytest.raises(ValueError, match="background mortality"):
        compare(fits[0], fit("1 | lognormal(treated)"))


def test_cure_is_tested_with_one_rate_unless_the_incidence_has_a_few_groups():
    none = fit("0 | weibull(treated)")
    one, arms, sloped, tree = (
        compare(none, fit(f"{part} | weibull(treated)")).iloc[1]
        for part in ("1", "treated", "treated + age", "tree(node4)")
    )
    assert (one.df, arms.df) == (1, 2) and arms.chi2 > one.chi2
    assert_allclose([sloped.chi2, tree.chi2], one.chi2)
    assert compare(none, fit("treated + node4 | weibull(treated)")).df.iloc[1] == 4
    assert sloped.note.endswith("with one cure rate")


@pytest.mark.filterwarnings("ignore")
def test_a_fit_that_finds_no_cure_is_no_evidence_of_it():
    times = stats.weibull_min(2).ppf((np.arange(300) + 0.5) / 300)
    table = {"t": times.clip(max=1.5), "d": times < 1.5}
    fits = (mixture_cure(f"Surv(t, d) ~ {part} | exponential()", table).fit() for part in "01")
    assert compare(*fits).pvalue.iloc[1] == 1


@pytest.mark.parametrize(
    ("smaller", "larger", "df"),
    [
        ("1 | weibull(node4)", "1 | gengamma(node4)", 1),
        ("1 | exponential(node4)", "treated | flexible(node4)", 4),
        ("1 | weibull(node4)", "1 | weibull(node4, shape='node4')", 1),
        ("1 | weibull(node4)", "1 | lognormal(node4, treated)", None),
        ("1 | flexible(df=1)", "1 | flexible(df=3)", 2),
        ("1 | flexible(df=2)", "1 | flexible(df=3)", None),
        ("1 | weibull(node4, shape='node4')", "1 | weibull(node4, treated, age)", None),
        ("0 | cox(node4)", "1 | cox(node4)", None),
    ],
)
@pytest.mark.filterwarnings("ignore::curetree.FollowUpWarning")
def test_only_nested_distributions_are_tested(smaller, larger, df):
    test = compare(fit(smaller), fit(larger)).iloc[1]
    assert test.df == df if df else test.note.startswith("no test")


def test_the_numbers_at_risk_and_the_marks_are_the_datas():
    ax = fit("treated | cox()").plot_fit(by="treated").axes[0]
    ticks = ax.get_xticks()
    assert list(ticks) == [0, 2, 4, 6, 8]
    texts = [text.get_text() for text in ax.texts]
    for arm, own in TABLE.groupby("treated"):
        counts = [str((own.years >= tick).sum()) for tick in ticks]
        assert texts[1 + 6 * arm :][:6] == [*counts, f"treated = {arm}"]
        marks = ax.collections[1 + 2 * arm].get_offsets()[:, 0]
        assert_allclose(marks, np.unique(own.years[own.status == 0]))


def test_the_numbers_at_risk_stay_within_a_callers_plain_figure():
    figure, ax = pyplot.subplots()
    fit("treated | cox()").plot_fit(ax, by="treated")
    assert (ax.get_tightbbox().p0 >= 0).all() and figure.get_layout_engine() is None


def test_curves_go_beyond_follow_up_and_are_the_mean_predictions():
    fits = [fit(f"{part} | weibull(treated)", background=LIFE) for part in ("0", "treated")]
    ax = plot_comparison(*fits).axes[0]
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == ["Kaplan–Meier", "Weibull, no cure", "Weibull"]
    for res, line in zip(fits, ax.lines[1:], strict=False):
        times, survival = line.get_data()
        assert_allclose(survival, res.predict(which="survival", times=times).mean())
    assert survival[-1] < 0.01 < survival[times < 30].min()
    assert fits[1].plot_fit(times=30).axes[0].get_xlim() == (0, 30)


@pytest.mark.parametrize("latency", ["cox(node4)", "gompertz(node4)"])
@pytest.mark.parametrize("which", ["survival", "hazard"])
def test_a_loaded_fit_draws_its_curves(tmp_path, latency, which):
    fit(f"treated | {latency}").save(tmp_path / "fit")
    loaded, new = curetree.load(tmp_path / "fit"), {"treated": [0, 1], "node4": [1, 1]}
    ax = loaded.plot_survival(new, which, times=[0, 20]).axes[0]
    times, drawn = ax.lines[1].get_data()
    assert times[-1] == 20
    assert_allclose(drawn, loaded.predict(new, which, times).iloc[1])
