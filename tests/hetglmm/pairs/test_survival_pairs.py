"""Screening against survival, against risk sets written out in full."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import optimize
from scipy.special import expit, xlogy
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.tools.sm_exceptions import SpecificationWarning

import hetglmm
from hetglmm.datasets import simulate_expression
from hetglmm.pairs import search, shortlist
from hetglmm.pairs.hazard_bounds import hazard_bounds
from hetglmm.pairs.scores import fit_pairs

SCREENS = ["likelihood", "association"]


def tumours(n=240, n_genes=16, n_studies=3, n_pairs=2, rng=0, **options):
    options = {"effect": 0.9, "family": "cox"} | options
    table = simulate_expression(n, n_genes, n_studies, n_pairs, rng=rng, **options)
    return table.assign(start=0.0, sex=0)


def awkward(rng=1):
    """Tied times and genes, late entry, strata, and a study without events."""
    table, draw = tumours(300, n_studies=4, rng=rng), np.random.default_rng(rng)
    table[list(genes(table))] = genes(table).rank(axis=1) // 3
    table["time"] = np.ceil(8 * table.time)
    table["start"] = np.floor(table.time * draw.uniform(-0.6, 0.9, 300).clip(0))
    return table.assign(sex=draw.integers(0, 2, 300), event=table.event * (table.study != "study2"))


def genes(table):
    return table.filter(regex="^G")


def screen(table, **options):
    outcome = table[["start", "time", "event"]]
    return hetglmm.screen_pairs(genes(table), outcome, table.study, strata=table.sex, **options)


def risk_sets(table, ties="efron"):
    """For each event, its study and the weight of each row in its risk set."""
    for (study, sex, time), dead in table[table.event == 1].groupby(["study", "sex", "time"]):
        own = (table.study == study) & (table.sex == sex)
        at_risk = (own & (table.start < time) & (table.time >= time)).to_numpy(float)
        for k in range(len(dead)):
            yield study, at_risk - (ties == "efron") * k / len(dead) * table.index.isin(dead.index)


def every_pair(table):
    """The names of all columns that vary, their events and exposures by study, and the totals."""
    exposure = sum(weights / weights.sum() for _, weights in risk_sets(table))
    studies = table.study[table.event == 1].unique()
    cells = np.array([(table.study == k) * own for k in studies for own in (table.event, exposure)])
    values = genes(table)
    columns = pd.DataFrame({(a, b): values[a] > values[b] for a in values for b in values})
    columns = columns.loc[:, columns[exposure > 0].nunique() > 1]
    counts, rest = (cells @ own.to_numpy(float) for own in (columns, ~columns))
    # Summed so that a side without rows has exactly nothing.
    return list(columns), counts.T, (counts + rest).T


def greedy(names, values, top, disjoint):
    kept = {}
    for j in np.argsort(-values, kind="stable"):
        pair = frozenset(names[j])
        if pair not in kept and not (disjoint and any(pair & other for other in kept)):
            kept[pair] = values[j]
    return dict(list(kept.items())[:top])


def unordered(found):
    return [frozenset(pair) for pair in zip(found["first"], found["second"], strict=True)]


def laplace(term, n_studies):
    """Maximise over the mean and SD. `term` gives the studies' log-likelihoods and derivatives."""

    def loss(params):
        mean, variance, modes = params[0], params[1] ** 2, np.zeros(n_studies)
        for _ in range(40):
            value, score, information = term(modes)
            modes += ((mean - modes + variance * score) / (1 + variance * information)).clip(-1, 1)
        return -np.sum(value - variance * score**2 / 2 - np.log1p(variance * information) / 2)

    found = optimize.minimize(loss, [0.0, 0.5], method="Nelder-Mead", tol=1e-7)
    return -found.fun, found.x[0], abs(found.x[1])


CASES = {
    "signal": tumours,
    "noise": lambda: tumours(n_pairs=0),
    "one study": lambda: tumours(100, n_studies=1),
    "twenty studies": lambda: tumours(300, n_studies=20),
    "awkward": awkward,
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    table = CASES[request.param]()
    return table, *every_pair(table)


@pytest.mark.parametrize("disjoint", [True, False])
@pytest.mark.parametrize("held", [1, 2**18])
def test_search_equals_brute_force(case, held, disjoint, monkeypatch):
    monkeypatch.setattr(search, "_MOST_PAIRS_HELD", held)
    monkeypatch.setattr(shortlist, "_TILE_GENES", 7)
    table, names, counts, totals = case
    expected = greedy(names, fit_pairs(counts, totals, is_survival=True).loglik, 6, disjoint)
    found = screen(table, top=6, disjoint=disjoint)
    assert unordered(found) == list(expected)
    null = -sum(np.log(weights.sum()) for _, weights in risk_sets(table))
    assert_allclose(found.loglik - null, list(expected.values()), atol=1e-4, rtol=0)


def test_association_ranks_by_observed_less_expected_events(case):
    table, names, counts, totals = case
    expected, total = counts[:, 1::2], totals[:, 1::2]
    events, share = counts[:, ::2], expected / total
    observed = events * (1 - share) ** 2 + (totals[:, ::2] - events) * share**2
    variance = (2 * total * share * (1 - share) + observed).sum(axis=1) / 3
    z = (events - expected).sum(axis=1) / np.sqrt(variance + 1e-12)
    found = screen(table, top=6, screen="association")
    assert unordered(found) == list(greedy(names, abs(z), 6, True))


@pytest.mark.parametrize("kind", SCREENS)
def test_one_early_death_does_not_outrank_a_real_pair(kind):
    table = tumours(600, n_pairs=1, heterogeneity=0.0)
    is_first = table.time == table.time[table.event == 1].min()
    found = screen(table.assign(Ga=np.where(is_first, 1e9, -1e9)), top=1, screen=kind)
    assert list(found.index) == [">".join(table.attrs["pairs"][0])]


def test_the_score_is_a_poisson_model_with_free_levels(case):
    _, _, counts, totals = case
    scores = fit_pairs(counts, totals, is_survival=True).loglik
    for j in np.argsort(-scores)[[0, 20]]:
        y, n, share = counts[j, ::2], totals[j, ::2], counts[j, 1::2] / totals[j, 1::2]

        def term(modes, y=y, n=n, share=share):
            level = 1 - share + share * np.exp(modes)
            p = share * np.exp(modes) / level
            return y * modes - n * np.log(level), y - n * p, n * p * (1 - p)

        assert scores[j] == pytest.approx(laplace(term, len(y))[0], abs=1e-6)


@pytest.mark.parametrize("size", [3, 40, 2000])
@pytest.mark.parametrize("n_studies", [1, 4, 30])
def test_bounds_are_above_free_hazard_ratios_and_scores(n_studies, size):
    rng = np.random.default_rng([n_studies, size])
    events, shape = rng.integers(1, size, n_studies), (300, n_studies)
    logits = rng.normal(size=shape) * rng.choice([0.3, 2, 20], (300, 1))
    exposure = np.round(expit(logits) * events * 2**20).astype(int)
    share = exposure / (events * 2**20)
    ratios = np.exp(rng.normal(size=shape) * rng.choice([0, 0.3, 3], (300, 1)))
    y = rng.binomial(events, share * ratios / (1 - share + share * ratios))
    counts = np.stack([y, exposure], axis=2).reshape(300, -1)
    totals = np.column_stack([events, events * 2**20]).ravel()
    free = sum(xlogy(d, d / events) - xlogy(d, p) for d, p in [(y, share), (events - y, 1 - share)])
    narrow = counts.T[None].astype(np.int32, order="C")
    (rough,), (close,) = (hazard_bounds(narrow, totals, floor) for floor in (np.inf, -np.inf))
    scores = fit_pairs(counts, totals, is_survival=True).loglik
    assert (scores > -1e-6).all()
    assert (scores <= np.minimum(close, free.sum(axis=1)) + 1e-7).all()
    assert (free.sum(axis=1) <= rough + 1e-7).all()
    if n_studies == 30 and size > 3:
        assert (rough - close > 4).mean() > 0.3
    assert_array_equal(fit_pairs(totals - counts, totals, is_survival=True).loglik, scores)


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_one_study_has_coxs_hazard_ratio(ties):
    table = awkward().assign(study="one", start=0.0)
    for pair in screen(table, top=3, ties=ties).itertuples():
        x = (table[[pair.first]] > table[[pair.second]].to_numpy()).astype(float)
        cox = PHReg(table.time, x, table.event, strata=table.sex, ties=ties).fit()
        assert pair.effect == pytest.approx(cox.params[0], abs=1e-5)
        assert np.isnan(pair.effect_sd)


@pytest.mark.parametrize("make", [awkward, lambda: tumours(n_studies=5, heterogeneity=1.0)])
def test_effects_maximise_the_integrated_partial_likelihood(make):
    table = make()
    studies, weights = map(np.array, zip(*risk_sets(table), strict=True))
    labels, study = np.unique(studies, return_inverse=True)
    found = screen(table, top=3)
    assert found.effect_sd.max() > 0.3
    for pair in found.itertuples():
        x = table[pair.first] > table[pair.second]
        y = (x * table.event).groupby(table.study).sum()[labels].to_numpy()
        above, below = weights @ x, weights @ ~x

        def term(modes, y=y, above=above, below=below):
            total = below + above * np.exp(modes[study])
            p = 1 - below / total
            sums = [np.bincount(study, own) for own in (np.log(total), p, p * (1 - p))]
            return y * modes - sums[0], y - sums[1], sums[2]

        _, mean, sd = laplace(term, len(labels))
        assert_allclose([pair.effect, pair.effect_sd], [mean, sd], atol=1e-3)
        signs = np.sign(term(np.zeros(len(labels)))[1])
        assert (pair.n_agree, pair.n_studies) == ((signs == np.sign(mean)).sum(), len(labels))


def test_a_pair_that_orders_the_deaths_has_an_infinite_effect():
    values = pd.DataFrame({"A": [2, 2, 2, 0, 0, 0], "B": 1})
    found = hetglmm.screen_pairs(values, np.c_[1:7, np.ones(6)], np.zeros(6))
    assert found.effect.to_dict() == {"A>B": np.inf}


@pytest.mark.parametrize("kind", SCREENS)
@pytest.mark.parametrize("marks", ["study", "sex"])
def test_marking_a_study_or_stratum_is_worth_nothing(kind, marks):
    table = tumours(n_genes=6, n_pairs=0).assign(sex=np.arange(240) % 2)
    marked = table[marks] == table[marks][0]
    table["time"] = np.where(marked, table.time**3 / 100, table.time + 1)
    table["G1"] = np.where(marked, 1e9, -1e9)
    found = screen(table, disjoint=False, screen=kind)
    has_marker = found.index.str.contains("G1")
    assert not has_marker[:5].any()
    null = -sum(np.log(weights.sum()) for _, weights in risk_sets(table))
    assert_allclose(found.loglik[has_marker], null, atol=1e-5)
    assert found.effect[has_marker].isna().all()
    assert (found.n_studies[has_marker] == 0).all()


@pytest.mark.parametrize("kind", SCREENS)
def test_clocks_scales_and_orders_change_nothing(kind):
    table = awkward()
    expected = screen(table, top=5, screen=kind)
    power = pd.factorize(table.study)[0] + 1.0
    table = table.assign(time=table.time**power, start=table.start**power)
    table[list(genes(table))] = np.exp(genes(table)).mul(np.arange(1, 301), axis=0)
    table = table.sample(frac=1, random_state=0).iloc[:, ::-1]
    assert_frame_equal(screen(table, top=5, screen=kind), expected)


@pytest.mark.parametrize("kind", SCREENS)
def test_splitting_follow_up_changes_nothing(kind):
    table = tumours()
    cut = 0.4 * table.time
    split = pd.concat([table.assign(time=cut, event=0), table.assign(start=cut)], ignore_index=True)
    expected = screen(table, top=5, screen=kind)
    assert_frame_equal(screen(split, top=5, screen=kind), expected, atol=1e-4)


@pytest.mark.parametrize("kind", SCREENS)
def test_the_term_with_weights_equals_repeated_rows(kind):
    table = awkward().assign(n=np.arange(300) % 4)
    expected = screen(table.loc[table.index.repeat(table.n)].reset_index(), top=4, screen=kind)
    names = {"g": list(genes(table)), "kind": kind, "chosen": expected}
    for term in "tsp(g, top=4, screen=kind)", "tsp(pairs=chosen)":
        formula = f"Surv(start, time, event) ~ {term} + strata(sex) + (1 | study)"
        model = hetglmm.glmm(formula, table, freq_weights="n", eval_env=names)
        assert_frame_equal(model.fit().pairs, expected, atol=1e-5)


def test_records_arrays_and_tables_agree():
    table = tumours()
    expected, values = screen(table, top=3), genes(table).set_axis(table.index + 1000)
    records = np.rec.fromarrays([table.event == 1, table.time], names="status,days")
    labelled = table[["time", "event"]].set_axis(values.index)[::-1]
    for y in records, table[["time", "event"]].to_numpy(), labelled:
        assert_frame_equal(hetglmm.screen_pairs(values, y, table.study.to_numpy(), 3), expected)


def test_gaps_cost_the_gene_or_the_row():
    table = tumours()
    expected = screen(table.drop(index=5, columns="G03"), top=3)
    table.loc[table.study == "study2", "G03"] = table.loc[5, "time"] = np.nan
    with pytest.warns(SpecificationWarning, match="a whole study lacks them.*G03"):
        assert_frame_equal(screen(table, top=3), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"y": t[["event", "time"]]}, r"The order is Surv\(time, event\)"),
        (lambda t: {"y": t[["time"]].assign(event=0)}, "There are no events"),
        (lambda t: {"y": t[["sex", "start", "time", "event"]]}, "y has the columns time and event"),
        (lambda t: {"y": t.event, "strata": t.sex}, "strata= is for Cox models"),
        (lambda t: {"expression": genes(t).T}, "rows"),
    ],
)
def test_bad_input_is_explained(change, message):
    table = tumours()
    given = {"expression": genes(table), "y": table[["time", "event"]], "study": table.study}
    with pytest.raises(ValueError, match=message):
        hetglmm.screen_pairs(**given | change(table))
