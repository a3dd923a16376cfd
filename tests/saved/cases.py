"""One small fit of each kind on simulated patients, and the questions to ask of it."""

import dataclasses
import functools
import warnings

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from statsmodels.tools.sm_exceptions import CollinearityWarning

import curetree
import hetglmm
from _modelkit.design.collinearity import EstimabilityWarning

GENES = ["KRT5", "GATA6", "HLA-A", "TP53", "EGFR", "MYC"]
ROUNDING = 0.0125  # of a saved baseline: an eighth of a standard error of at most 0.1
COX_TIMES = [0.5, 1, 3]
START = pd.Timestamp("2020-09-01")


def patients(n=160, seed=1):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(n, 8)), columns=["x", "w", *GENES])
    table.index = [f"patient-{seed}-{i}" for i in range(n)]
    study, site = rng.integers(6, size=n), rng.integers(9, size=n)
    table["study"], table["site"] = np.array(list("ABCDEF"))[study], site
    table["age"], table["dose"] = rng.uniform(20, 80, n), rng.uniform(1, 3, n)
    table["stage"] = pd.Categorical.from_codes(rng.integers(3, size=n), ["I", "II", "III"], True)
    x, w = table["x"], table["w"]
    shift = np.linspace(-1, 1, 6)[study] + x * np.cos(study) + 0.7 * np.sin(site)
    table["basal"] = 3 * (table["KRT5"] > table["GATA6"]) + shift + rng.logistic(size=n) > 1.5
    table["size"] = 1 + 2 * x + shift + rng.normal(size=n)
    table["count"] = rng.poisson(table["dose"] * np.exp(shift / 2) * rng.gamma(3, 1 / 3, n))
    uncured = rng.random(n) < np.where(x > 0, 0.85, 0.25)
    onset = np.where(uncured, rng.exponential(np.exp(-0.5 * w)), np.inf)
    censoring = rng.uniform(3, 12, n)
    table["t"], table["d"] = np.ceil(20 * np.minimum(onset, censoring)) / 20, onset < censoring
    table["entry"] = table["t"] * rng.uniform(0, 0.3, n)
    return _with_dates(table)


def new_patients():
    """With a new study and an incomplete row. Saved answers rest on these: never edit them."""
    waves = np.sin(np.arange(64).reshape(8, 8) ** 2)
    table = pd.DataFrame(waves, list("abcdefgh"), ["x", "w", *GENES])
    table.loc["b", "x"] = np.nan
    table["study"], table["site"] = ["elsewhere", *"ABCDEFA"], np.arange(8)
    table["age"], table["dose"] = np.linspace(30, 70, 8), np.linspace(1, 3, 8)
    table["stage"] = ["I", "II", "III", "I", "II", "III", "I", "II"]
    return _with_dates(table)


def _with_dates(table):
    visit = START + pd.to_timedelta(40 * table["site"], "D")
    day = (START + pd.to_timedelta(1 * (table["w"] > 0), "D")).dt.date
    return table.assign(visit=visit, day=day, year=visit.dt.to_period("Y"))


_SCOPE = {
    "genes": GENES,
    "cuts": (0, 40, 60, 100),
    "pd": pd,
    "ln": np.log,
    "start": START,
    "week": pd.Timedelta(days=7),
    "early": {"A", "B"},
    "scores": {site: site**2 for site in range(9)},
    "logistic": LogisticRegression(),
}


def _fitter(build):
    def fit(formula, settings=None, **options):
        return build(formula, patients(), eval_env=_SCOPE, **options).fit(**(settings or {}))

    return fit


def _mixed_arrays():
    table = patients().assign(const=1.0)
    return hetglmm.GLMM(
        table["count"],
        table[["const", "x"]],
        table["study"],
        table[["const", "x"]],
        "poisson",
        offset=np.log(table["dose"]),
    ).fit()


def _cure_arrays():
    table = patients()
    return curetree.MixtureCure(table["t"], table[["w"]], table["d"], table[["x", "age"]]).fit()


glmm, penalized = _fitter(hetglmm.glmm), _fitter(hetglmm.penalized_glmm)
cure = _fitter(curetree.mixture_cure)
_TRANSFORMS = (
    "center(x) + standardize(w) + bs(age, df=4) + poly(KRT5, 2) + cr(MYC, df=3, "
    "constraints='center') + C(stage, Sum) + np.log(dose) + I(TP53 > TP53.median())"
)
MIXED = {
    "glmm": lambda: glmm("basal ~ x + stage + (x | study)"),
    "glmm_transforms": lambda: glmm(f"size ~ {_TRANSFORMS} + (1 | study)"),
    "glmm_crossed_reml": lambda: glmm(
        "size ~ x + pd.cut(age, cuts) + (x || study) + (1 | site)", {"reml": True}
    ),
    "glmm_nested": lambda: glmm(
        "count ~ x + offset(log(dose)) + (1 | study/stage)", family="negativebinomial"
    ),
    "glmm_quadrature": lambda: glmm(
        "basal ~ x * I(stage > 'I') + (1 | site)", {"n_quad": 5}, family="binomial", link="probit"
    ),
    "glmm_dates": lambda: glmm(
        "size ~ I((visit - start) / week) + C(day) + C(year) + ln(dose) + site.map(scores) "
        "+ study.isin(early) + (1 | visit)"
    ),
    "glmm_redundant": lambda: glmm(
        "I(size + 2 * cos(site) > 3) ~ ns(age, 2) + scale(x) + I(2 * x) + (1 | study) + (1 | site)"
    ),
    "glm": lambda: glmm("dose ~ x", family="gamma", link="log"),
    "glmm_beta": lambda: glmm("I(1 / (1 + exp(-size / 3))) ~ x + (1 | study)", family="beta"),
    "glmm_arrays": _mixed_arrays,
    "glmm_bootstrap": lambda: fitted("glmm").bootstrap(6, rng=0),
    "penalized_pairs": lambda: penalized("basal ~ tsp(genes, top=3) + (tsp | study)"),
    "penalized_correlated": lambda: penalized("size ~ x + w + (x + w | study)", cov="unstructured"),
    "penalized_ridge": lambda: penalized("basal ~ cols(genes) + (1 | study)", penalty="ridge"),
    "penalized_glm": lambda: penalized("count ~ x + w + dose", family="poisson", penalty="lasso"),
    "penalized_cv": lambda: penalized(
        "size ~ x + w + (x + w | study)", {"criterion": "cv"}, cov="shared", unpenalized=["w"]
    ),
    "penalized_mcecm": lambda: penalized(
        "basal ~ x + (x | study)", {"method": "mcecm", "lam": (0.01, 0.01)}
    ),
    "penalized_vote": lambda: penalized(
        "basal ~ tsp(genes, top=3) + (tsp | study)", penalty="vote"
    ),
    "penalized_bootstrap": lambda: fitted("penalized_pairs").bootstrap(4, rng=0),
}
COX = {
    "cox": lambda: glmm("Surv(t, d) ~ w + stage + (w | study)"),
    "cox_strata": lambda: glmm(
        "Surv(entry, t, d) ~ x + strata(stage) + (1 | study) + (1 | site)", ties="breslow"
    ),
    "cox_penalized": lambda: penalized("Surv(t, d) ~ x + w + age + (x | study)", penalty="lasso"),
    "cox_vote": lambda: penalized(
        "Surv(t, d) ~ x + tsp(genes, top=3) + (tsp | study)", penalty="vote"
    ),
}
_GRADE = "cut(size, c(-Inf, 0, 1, 3, Inf), labels=c('PD', 'SD', 'PR', 'CR'), ordered_result=TRUE)"
_KENWARD_ROGER = {"df": "kenward-roger"}


def _visits(formula, settings=None, **options):
    table = patients().assign(id=np.arange(160) // 4, week=np.arange(160) % 4)
    table = table.assign(arm=table["id"] % 2, centre=table["id"] // 5)
    return hetglmm.glmm(formula, table, **options).fit(**(settings or {}))


ANALYSES = {
    "ordinal": lambda: glmm(f"{_GRADE} ~ x + stage + (1 | study)"),
    "ordinal_bootstrap": lambda: fitted("ordinal").bootstrap(4, rng=0),
    "ordinal_penalized": lambda: penalized(
        f"{_GRADE} ~ x + stage + tsp(genes, top=3) + (x | study)", unpenalized=["stage"]
    ),
    "ordinal_vote": lambda: penalized(
        f"{_GRADE} ~ stage + tsp(genes, top=3) + (tsp | study)", penalty="vote", unpenalized="stage"
    ).bootstrap(3, rng=0),
    "beta_binomial": lambda: glmm(
        "cbind(pmin(count, 6), 6 - pmin(count, 6)) ~ x + stage + (1 | study)", family="betabinomial"
    ),
    "zeros_dispersion": lambda: glmm(
        "I(count * (w < 1)) ~ x + stage + offset(log(dose)) + (1 | study) + (1 | site)",
        {"n_quad": 1},
        family="negativebinomial",
        zero_inflation="~ age",
        dispersion="~ x",
    ),
    "overdispersed": lambda: glmm("I(3 * count) ~ x * stage + (1 | study)", family="poisson"),
    "kenward_roger": lambda: glmm("size ~ stage * I(w > 0) + (x | study)", _KENWARD_ROGER),
    "unstructured": lambda: _visits(
        "size ~ x + stage", _KENWARD_ROGER, residual="us(week | arm / id)", weights="dose"
    ),
    "autoregressive": lambda: _visits(
        "size ~ x + stage + (1 | centre)", residual="ar1h(week | id)"
    ),
    "autoregressive_bootstrap": lambda: fitted("autoregressive").bootstrap(4, rng=0),
}
MIXED |= COX | ANALYSES
CURE = {
    "logit_cox": lambda: cure("Surv(t, d) ~ x + stage | w"),
    "logit_short": lambda: cure("Surv(pmin(t, 1), d & t <= 1) ~ x | w"),
    "probit_strata": lambda: cure(
        "Surv(entry, t, d) ~ probit(x) | cox(w, strata(stage), ties='efron')", tail="power"
    ),
    "cloglog_weibull": lambda: cure("Surv(t, d) ~ cloglog(x) | weibull(w)"),
    "logit_aft": lambda: cure("Surv(t, d) ~ x | aft(w)"),
    "logit_lasso": lambda: cure("Surv(t, d) ~ logit(x, w, age, penalty='lasso') | cox(w)"),
    "logit_redundant": lambda: cure("Surv(t, d) ~ x + I(2 * x) | w + I(w + 1)"),
    "cure_arrays": _cure_arrays,
    "tree": lambda: cure("Surv(t, d) ~ tree(x, age, stage) | cox(w)"),
    "tree_hard": lambda: cure("Surv(t, d) ~ tree(x, stage, splits='hard') | lognormal(w)"),
    "tree_levels": lambda: cure("Surv(t, d) ~ tree(I(x > 0), stage) | cox(w)"),
    "tree_cart": lambda: cure("Surv(t, d) ~ tree(x, splits='cart') | loglogistic(w)"),
    "tree_bootstrap": lambda: fitted("tree").bootstrap(4, rng=0),
    "spline": lambda: cure("Surv(t, d) ~ spline(x, stage) | cox(w)"),
    "forest": lambda: cure("Surv(t, d) ~ forest(x, age, n_trees=5) | cox()"),
    "boost": lambda: cure("Surv(t, d) ~ boost(x, stage, n_trees=5) | cox(w)"),
    "nn": lambda: cure("Surv(t, d) ~ nn(x, stage, layers=(3, 2)) | cox(w)"),
    "stack": lambda: cure("Surv(t, d) ~ stack(x, age) | cox(w)"),
    "learner": lambda: cure("Surv(t, d) ~ learner(logistic, x, stage) | cox(w)"),
}
CENTRES = {
    "centres": lambda: cure("Surv(t, d) ~ logit(x, (1 | study)) | cox(w, (1 | study))"),
    "centres_slope": lambda: cure("Surv(t, d) ~ probit(x, (x | site)) | lognormal(w, (1 | site))"),
    "centres_tree": lambda: cure("Surv(t, d) ~ tree(x, age, (1 | study)) | cox(w)"),
}
CURE |= CENTRES | {
    "cluster": lambda: cure("Surv(t, d) ~ x | w", cluster="site"),
    "cluster_bootstrap": lambda: fitted("cluster").bootstrap(4, rng=0),
}
_AGES = np.arange(0, 101, 5)
_LIFE_TABLE = curetree.LifeTable({"age": _AGES, "rate": 5e-5 * np.exp(0.09 * _AGES)})
TRIALS = {
    "tree_always": lambda: cure("Surv(t, d) ~ tree(x, age, always='stage') | gamma(w)"),
    "life_table": lambda: cure(
        "Surv(t, d) ~ x | flexible(w, df=2, shape='w')", background=_LIFE_TABLE, weights="dose"
    ),
    "non_mixture": lambda: cure(
        "Surv(entry, t, d) ~ x | gompertz(w)", mixture=False, background=np.full(160, 0.005)
    ),
    "no_cure": lambda: cure("Surv(t, d) ~ 0 | cox(w, x)"),
    "gengamma": lambda: cure("Surv(t, d) ~ x | gengamma(w)"),
}
CURE |= TRIALS
CASES = MIXED | CURE


@functools.cache
def fitted(name):
    with warnings.catch_warnings():
        for expected in CollinearityWarning, curetree.FollowUpWarning:
            warnings.simplefilter("ignore", expected)
        return CASES[name]()


def answers(name, results):
    """What a saved model must go on saying, as lists of numbers and lines of text."""
    new = new_patients()
    numbers = {
        "params": results.params,
        "bse": results.bse,
        "pvalues": results.pvalues,
        "limits": results.conf_int(0.2),
        "criteria": [results.llf, results.aic, results.bic, results.nobs],
    }
    if name in MIXED:
        given = {}
        if name == "glmm_arrays":
            given = {"groups": new["study"], "offset": np.log(new["dose"])}
            new = new.assign(const=1.0)[["const", "x"]]
        if name in COX:
            numbers["linear"], given = results.predict(new), {"times": COX_TIMES}
            numbers["survival"] = results.predict(new, "survival", **given)
        for which in () if name in COX else ("mean", "marginal", "fixed", "linear"):
            numbers[which] = results.predict(new, which, **given)
        bands = _bands(results, new, given)
        numbers["curves" if name in COX else "bands"] = bands
        numbers["variances"] = results.variance_components()
        if name in ANALYSES:
            numbers["means"] = results.marginal_means("stage").contrasts()
        if name in ANALYSES and not results.record.selects:
            numbers["anova"] = [results.anova(2), results.anova(3)]
        numbers["shares"] = [*results.icc, *results.r_squared]
        for factor, effects in results.random_effects.items():
            numbers[f"effects of {factor}"] = effects
    else:
        numbers["cure"] = results.get_prediction(new).summary_frame()
        numbers["survival"] = results.predict(new, "survival", times=[0.1, 1, 3, 50])
        numbers["given"] = results.predict(new, given=1.0)
        if name in CENTRES:
            numbers["variances"] = results.variance_components()
            numbers["new centre"] = results.cure_prediction_interval()
            numbers["centres"] = results.cure_by_centre()
        if results.tree is not None:
            numbers["leaves"] = results.tree.rules()[["size", "cure_rate", "cure_limit"]]
        if name in TRIALS:
            numbers["area"] = results.predict(new, "rmst", 2.0) / 2
        if name == "tree_always":
            numbers["leaf limits"] = results.tree.rules(0.2).iloc[:, -3:]
        if name == "life_table":
            numbers["life"] = results.get_prediction(new, "life_years").summary_frame()
        if results.path is not None:
            numbers["path"] = results.path.join(results.path_params)
        numbers["baseline"] = results.baseline_survival.iloc[::10]
    found = {key: np.asarray(values, float).ravel().tolist() for key, values in numbers.items()}
    return found | {"summary": _words(results.summary())}


def _bands(results, new, given):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "These same data|Effects that are", EstimabilityWarning)
        return results.get_prediction(new, "marginal", **given).summary_frame()


def _words(summary):
    """Without the layout, which later releases may change."""
    tables = [[table.title or "", *table.lines] for table in summary.tables]
    return [summary.title, summary.formula, tables, summary.notes]


def without_groups(name, results):
    """What the results should say once `remove_data` has dropped their groups."""
    if name in CENTRES:
        cure = results.get_prediction(new_patients().drop(columns=["study", "site"]))
        numbers = {"params": results.params, "cure": cure.summary_frame()}
        found = {key: np.asarray(own, float).ravel().tolist() for key, own in numbers.items()}
        return found | {"summary": _words(results.summary())[2][:-1]}  # The last names centres.
    if name not in MIXED:
        return answers(name, results)
    new = new_patients().assign(const=1.0)
    given = {"offset": np.log(new["dose"])} if name == "glmm_arrays" else {}
    given = {"times": COX_TIMES} if name in COX else given
    bands = _bands(results, new, given)
    numbers = {"params": results.params, "limits": results.conf_int(0.2)}
    numbers["curves" if name in COX else "bands"] = bands
    found = {key: np.asarray(values, float).ravel().tolist() for key, values in numbers.items()}
    return found | {"summary": _words(results.summary())[:-1]}


def assert_same(found, expected, rounded=False):
    """With `rounded`, curves may differ as those of a file without rows do."""
    assert found["summary"] == expected["summary"]
    for key in expected.keys() - {"summary"}:
        is_curve = key in ("survival", "given", "baseline", "curves", "area")
        atol = ROUNDING if rounded and is_curve else 1e-10
        np.testing.assert_allclose(found[key], expected[key], rtol=1e-7, atol=atol, err_msg=key)


def edited(results, **changes):
    """The same results with other values in some fields of their estimates."""
    estimates = dataclasses.replace(results.record.estimates, **changes)
    return type(results)(results.model, dataclasses.replace(results.record, estimates=estimates))


def package(name):
    return hetglmm if name in MIXED else curetree


def with_groups(name):
    """The arguments of `save` that keep all which `answers` asks about."""
    return {"group_effects": True} if name in MIXED | CENTRES else {}


def has_baseline(name):
    """Whether a file without rows may round the curves."""
    return name in CURE | COX
