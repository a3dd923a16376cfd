"""Every interval and test of a cure model with centres, against the truth."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import optimize

import curetree
from _modelkit.numerics.compiled import Floats
from benchmarks.calibration.cure_designs import REGRESSIONS, Law, band, pick
from benchmarks.calibration.study import Measure, Study, Trial, coverage, size

Scores = dict[Measure, float]

CONVERGED = Measure("Fits that converge", low=0.97)
NOISE = Measure("Trees that split on a centre's noise", high=0.08)
TERMS = ["arm", "x", "size"]  # `size` is the centre's own, and has no effect
_MOST_PATIENTS, _LEAST_PATIENTS = 3000, 120
_POPULATION, _NEW_PATIENTS = 40_000, 12
_PRINTED_ZERO = 5e-4


class Truth(NamedTuple):
    """A centre's effects are on both intercepts, and then on `arm` in both parts."""

    link: Any
    intercept: float
    gamma: Floats
    beta: Floats
    root: Floats  # of the effects' covariance
    is_step: bool
    law: Law

    def effects(self, rng: np.random.Generator, count: int) -> Floats:
        return rng.normal(size=(count, 4)) @ self.root.T

    def cure(self, rows: pd.DataFrame, effects: Floats) -> Floats:
        """`effects` has a row for each of `rows`, or an axis of centres before that."""
        arm, x = rows.arm.to_numpy(), rows.x.to_numpy()
        fixed = self.gamma[0] * arm + self.gamma[1] * (2.0 * (x > 0.3) if self.is_step else x)
        return 1 - self.link(self.intercept + fixed + effects[..., 0] + effects[..., 2] * arm)

    def linear(self, rows: pd.DataFrame, effects: Floats) -> Floats:
        fixed = rows[["arm", "x"]].to_numpy() @ self.beta
        return fixed + effects[..., 1] + effects[..., 3] * rows.arm.to_numpy()

    def survival(self, rows: pd.DataFrame, effects: Floats, time: float) -> Floats:
        cure = self.cure(rows, effects)
        return cure + (1 - cure) * np.exp(-self.law.cumhaz(time, self.linear(rows, effects)))


class Design(NamedTuple):
    features: dict[str, str]
    formula: str
    table: pd.DataFrame
    effects: Floats
    truth: Truth
    sds: dict[str, float]  # of the random effects in the formula
    population: pd.DataFrame  # more patients, each from a centre of their own

    @classmethod
    def draw(cls, rng: np.random.Generator) -> Self:
        count, mean = 1, 1.0
        while not _LEAST_PATIENTS <= count * mean <= _MOST_PATIENTS:
            count, mean = round(4 * 75 ** rng.random()), 2 * 100 ** rng.random()
        is_even = rng.random() < 0.5
        shares = np.exp(rng.normal(0, 0.0 if is_even else 0.9, count))
        sizes = np.round(shares / shares.mean() * mean).clip(1).astype(int)
        model = pick(rng, {"random effects": 5, "tree": 1.5, "cluster": 3.5})
        link = "logit" if model == "tree" else pick(rng, {"logit": 4, "probit": 1, "cloglog": 1})
        latency = pick(rng, {"cox": 6, "weibull": 1.5, "lognormal": 1.25, "loglogistic": 1.25})
        varying = pick(
            rng, {"both": 5, "incidence": 2, "latency": 1, "slope": 2 * (model != "tree")}
        )
        present = {"both": [0, 1], "incidence": [0], "latency": [1]}.get(varying)
        present = present or pick(rng, {(0, 2): 2, (0, 1, 2): 1, (0, 1, 3): 1})
        spread = pick(rng, {0.0: 1, rng.uniform(0.1, 0.5): 1.5, rng.uniform(0.5, 1.3): 1.5})
        unit = 1.0 if link == "logit" else 0.6
        sds = spread * np.isin(range(4), present) * [unit, 0.5, 0.6 * unit, 0.3]
        shared = rng.uniform(-0.8, 0.8, 4)
        root = np.linalg.cholesky(np.outer(shared, shared) + np.diag(1 - shared**2)) * sds[:, None]
        name = "weibull" if latency == "cox" else latency
        law = Law(name, rng.uniform(1, 2) + (name == "loglogistic"), 1.0, name != "weibull")
        gamma, beta = (
            np.array([pick(rng, {0.0: 1, effect: 1}), effect * rng.uniform(-1, 1)])
            for effect in (0.8 * unit, 0.4)
        )
        is_step = model == "tree" and rng.random() < 0.5
        truth = Truth(REGRESSIONS[link], 0.0, gamma, beta, root, is_step, law)
        population = _patients(rng, np.arange(_POPULATION))
        cured, effects = rng.uniform(0.2, 0.7), truth.effects(rng, _POPULATION)

        def miss(intercept: float) -> float:
            return (
                truth._replace(intercept=intercept).cure(population[:4000], effects[:4000]).mean()
                - cured
            )

        truth = truth._replace(intercept=optimize.brentq(miss, -9, 9, xtol=1e-3))
        features = {
            "model": model,
            "centres": band(count, 4, 7, 15, 50, 300),
            "patients in a centre": band(mean, 2, 6, 25, 200),
            "sizes": "even" if is_even else "uneven",
            "SD": band(spread, 0.1, 0.5, 1.3) if spread else "0",
            "effects": varying,
            "link": link,
            "latency": latency,
            "follow-up": pick(rng, {"ample": 4, "marginal": 1}),
            "entry": pick(rng, {"at 0": 5, "delayed": 1}),
            "baseline": pick(rng, {"plain": 4, "ties": 1, "strata": 1})
            if latency == "cox"
            else "law",
        }
        onset = law.time(rng.exponential(size=_POPULATION), truth.linear(population, effects))
        end = np.quantile(
            onset, 0.9995 if features["follow-up"] == "ample" else rng.uniform(0.85, 0.98)
        )
        effects = truth.effects(rng, count)
        table = _followed(rng, sizes, effects, truth, end, features)
        if model == "cluster":  # whose truth is the limit of its own estimates
            population = _followed(
                rng,
                np.ones(_POPULATION, int),
                truth.effects(rng, _POPULATION),
                truth,
                end,
                features,
            )
        names = ["incidence:Intercept", "latency:Intercept", "incidence:arm", "latency:arm"]
        own = {names[j]: sds[j] for j in present if model != "cluster"}
        return cls(features, _formula(features, own), table, effects, truth, own, population)


def _patients(rng: np.random.Generator, centre: Any) -> pd.DataFrame:
    n, sizes = len(centre), rng.normal(size=centre.max() + 1)
    columns = {"arm": 1.0 * rng.integers(2, size=n), "x": rng.normal(size=n), "size": sizes[centre]}
    return pd.DataFrame({**columns, "centre": centre, "stratum": rng.integers(3, size=n)})


def _followed(
    rng: np.random.Generator, sizes: Any, effects: Floats, truth: Truth, end: float, features: Any
) -> pd.DataFrame:
    """Each centre's first patients to enter, with what is seen of them."""
    is_delayed = features["entry"] == "delayed"
    pool = _patients(rng, np.arange(len(sizes)).repeat(sizes * (1 + 3 * is_delayed)))
    n, own = len(pool), effects[pool.centre]
    onset = truth.law.time(rng.exponential(size=n), truth.linear(pool, own))
    onset[rng.random(n) < truth.cure(pool, own)] = np.inf
    censoring = np.minimum(end * rng.uniform(0.5, 1.3, n), rng.exponential(8, n) + 0.6)
    entry = rng.uniform(-0.5, 0.5, n).clip(0) * is_delayed
    if features["baseline"] == "ties":
        onset, entry, censoring = (
            np.ceil(onset * 12) / 12,
            *np.floor([entry * 12, censoring * 12]) / 12,
        )
    pool = pool.assign(entry=entry, t=np.minimum(onset, censoring), d=onset <= censoring)
    pool = pool[pool.t > pool.entry]
    return pool[pool.groupby("centre").cumcount() < sizes[pool.centre]].reset_index(drop=True)


def _formula(features: dict[str, str], sds: dict[str, float]) -> str:
    parts = []
    kinds = "tree" if features["model"] == "tree" else features["link"], features["latency"]
    for role, kind in zip(("incidence", "latency"), kinds, strict=True):
        terms = TERMS if role == "incidence" else TERMS[:2]
        terms = terms + ["strata(stratum)"] * (
            role == "latency" and features["baseline"] == "strata"
        )
        if f"{role}:Intercept" in sds:
            terms = [*terms, f"({'arm' if f'{role}:arm' in sds else 1} | centre)"]
        parts.append(f"{kind}({', '.join(terms)})")
    return f"Surv({'entry, ' * (features['entry'] == 'delayed')}t, d) ~ {' | '.join(parts)}"


def trial(rng: np.random.Generator) -> Trial:
    design = Design.draw(rng)
    is_clustered = design.features["model"] == "cluster"
    cluster = "centre" if is_clustered else None
    fit = curetree.mixture_cure(design.formula, design.table, cluster=cluster).fit()
    scores: Scores = {CONVERGED: fit.converged}
    pairs = _by_cluster(design, fit) if is_clustered else _with_effects(design, fit, rng)
    for name, (truth, (lower, upper)) in pairs.items():
        lower, upper = np.ravel(lower), np.ravel(upper)
        if (printed := ~np.isnan(lower)).any():
            holds = (lower - _PRINTED_ZERO <= truth) & (truth <= upper + _PRINTED_ZERO)
            # No data show that centres are exactly alike, so limits for their rates stay apart.
            is_point = design.features["SD"] == "0" and name.endswith("centre's cure rate")
            is_identified = design.features["follow-up"] == "ample" and not is_point
            scores |= coverage(name, holds[printed].mean(), is_identified)
    return Trial(design.features, scores | _tests(design, fit))


def _coefficients(fit: Any, truth: dict[str, float]) -> dict[str, Any]:
    limits, pairs = fit.conf_int(), {}
    between = ["incidence:Intercept", "incidence:size"]
    within = [f"{role}:{term}" for role in ("incidence", "latency") for term in TERMS[:2]]
    for label, names in ("between centres", between), ("within centres", within):
        if names := [name for name in names if name in limits.index and name in truth]:
            values = np.array([truth[name] for name in names])
            pairs[f"coefficients {label}"] = values, limits.loc[names].to_numpy().T
    return pairs


def _by_cluster(design: Design, fit: Any) -> dict[str, Any]:
    """Against the same model fitted to a population, in which it is as wrong."""
    tail = None if fit.tail == "parametric" else "zero"
    table, truth = design.population, design.truth
    if design.features["follow-up"] != "ample":
        table = table.assign(t=np.nan)[:0]
    limit = curetree.mixture_cure(design.formula, table, tail=tail).fit() if len(table) else None
    if limit is None:
        effects = truth.effects(np.random.default_rng(0), len(design.population))
        cured = truth.cure(design.population, effects).mean()
        return {"the cure fraction, by cluster": (cured, fit.cure_fraction_conf_int())}
    new = design.population[:_NEW_PATIENTS]
    pairs = _coefficients(fit, dict(limit.params)) | {
        "the cure fraction": (limit.cure_fraction, fit.cure_fraction_conf_int()),
        "a patient's cure": (limit.predict(new).to_numpy(), fit.get_prediction(new).limits()),
        "a patient's survival": (
            limit.predict(new, "survival", 1.0).to_numpy().ravel(),
            fit.get_prediction(new, "survival", 1.0).limits(),
        ),
    }
    return {f"{name}, by cluster": pair for name, pair in pairs.items()}


def _with_effects(design: Design, fit: Any, rng: np.random.Generator) -> dict[str, Any]:
    truth, table, population = design.truth, design.table, design.population
    others = truth.effects(rng, len(population))
    known, new = table.sample(_NEW_PATIENTS, random_state=rng), population[:_NEW_PATIENTS]
    new, own, some = new.drop(columns="centre"), design.effects[known.centre], others[:4000, None]
    params = {"latency:arm": truth.beta[0], "latency:x": truth.beta[1]}
    if fit.tree is None:
        names = (f"incidence:{term}" for term in ["Intercept", *TERMS])
        params |= zip(names, [truth.intercept, *truth.gamma, 0.0], strict=True)
    both = pd.concat((known, new))
    cure, survival = (
        np.array(fit.get_prediction(both, *which).limits()).reshape(2, 2, -1)
        for which in (["cure"], ["survival", 1.0])
    )
    sds = fit.variance_components()[["ci_lower", "ci_upper"]]
    sds = sds.loc[[f"sd({name} | centre)" for name in design.sds]]
    pairs = _coefficients(fit, params) | {
        "the cure fraction": (truth.cure(population, others).mean(), fit.cure_fraction_conf_int()),
        "standard deviations": (np.array([*design.sds.values()]), sds.to_numpy().T),
        "cure in a known centre": (truth.cure(known, own), cure[:, 0]),
        "cure in a new centre": (truth.cure(new, some).mean(axis=0), cure[:, 1]),
        "survival in a known centre": (truth.survival(known, own, 1.0), survival[:, 0]),
        "survival in a new centre": (truth.survival(new, some, 1.0).mean(axis=0), survival[:, 1]),
    }
    if "incidence:Intercept" in design.sds:
        rates = fit.cure_by_centre()
        pairs["each centre's cure rate"] = (
            truth.cure(table, design.effects[rates.index, None]).mean(axis=1),
            (rates.ci_lower, rates.ci_upper),
        )
        pairs["a new centre's cure rate"] = (
            truth.cure(table, others[:200, None]).mean(axis=1),
            np.repeat(np.c_[list(fit.cure_prediction_interval())], 200, axis=1),
        )
    return pairs


def _tests(design: Design, fit: Any) -> Scores:
    features, scores = design.features, dict[Measure, float]()
    how = ", by cluster" * (features["model"] == "cluster")
    if fit.tree is not None:
        return {NOISE: fit.importance()["size"] > 0}
    scores |= size(f"the test of a centre's covariate{how}", fit.pvalues["incidence:size"])
    if design.truth.gamma[0] == 0 == design.truth.beta[0] and not (
        how and features["effects"] == "slope"
    ):
        joint = fit.wald_test("incidence:arm = 0, latency:arm = 0")
        scores |= size(f"a joint Wald test{how}", float(joint.pvalue))
    if features["effects"] != "slope" and (features["SD"] == "0") and not how:
        smaller = curetree.mixture_cure(_formula(features, {}), design.table).fit()
        scores |= size("the test of the variances", curetree.compare(smaller, fit).pvalue.iloc[1])
    elif features["effects"] == "incidence":
        table = curetree.compare(fit.update(". ~ . - size | ."), fit)
        scores |= size(f"compare's test of a centre's covariate{how}", table.pvalue.iloc[1])
    return scores


STUDY = Study(trial, 1500)
