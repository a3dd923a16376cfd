"""Parametric cure models, with and without background mortality, against the truth."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

import curetree
from _modelkit.numerics.compiled import Floats
from benchmarks.calibration.cure_designs import band, pick
from benchmarks.calibration.study import Measure, Study, Trial, held, size

Scores = dict[Measure, float]

CONVERGED = Measure("Fits that converge, where identified", low=0.97)
_KINDS = ["exponential", "weibull", "gompertz", "lognormal", "loglogistic", "gamma", "gengamma"]
_OUTLASTING = {"too short": (0.25, 0.6), "marginal": (0.01, 0.25), "ample": (1e-5, 1e-3)}
_LONGEST = 25.0  # years of follow-up
_AGES = np.arange(111)
_RATES = 3e-5 * np.exp(0.095 * (_AGES + 0.5)) + 5e-4
_LIFE_TABLE = curetree.LifeTable({"age": _AGES, "rate": _RATES})
_POPULATION, _NEW_PATIENTS = 40_000, 10


class Truth(NamedTuple):
    """How a patient's survival follows from `arm`, `x` and `age`."""

    law: list[Any]  # for each arm, with a median of 1
    median: float
    is_proportional: bool
    is_mixture: bool
    incidence: Floats  # the intercept, arm and x
    latency: Floats
    has_background: bool

    def cure(self, rows: pd.DataFrame) -> Floats:
        return special.expit(
            -self.incidence[0] - rows[["arm", "x"]].to_numpy() @ self.incidence[1:]
        )

    def lasting(self, rows: pd.DataFrame, times: Floats) -> Floats:
        """1 − F, as rows by times."""
        linear = (rows[["arm", "x"]].to_numpy() @ self.latency)[:, None]
        scaled = times / self.median * np.exp(-linear * (not self.is_proportional))
        log = np.empty(scaled.shape)
        for arm, law in enumerate(self.law):
            log[rows.arm == arm] = law.logsf(scaled[rows.arm == arm] * law.median())
        return np.exp(log * np.exp(linear * self.is_proportional))

    def survival(self, rows: pd.DataFrame, times: Floats) -> Floats:
        cure, lasting = self.cure(rows)[:, None], self.lasting(rows, times)
        relative = cure + (1 - cure) * lasting if self.is_mixture else cure ** (1 - lasting)
        age = rows.age.to_numpy()[:, None]
        return relative * np.exp((_cumhaz(age) - _cumhaz(age + times)) * self.has_background)

    def when(self, rows: pd.DataFrame, failed: Floats) -> Floats:
        """When F reaches `failed`; never, if that is 1 or more."""
        linear = rows[["arm", "x"]].to_numpy() @ self.latency
        lasting = (1 - failed).clip(min=0.0) ** np.exp(-linear * self.is_proportional)
        time = np.choose(rows.arm, [law.isf(lasting) / law.median() for law in self.law])
        return self.median * time * np.exp(linear * (not self.is_proportional))

    def onsets(self, rng: np.random.Generator, rows: pd.DataFrame) -> Floats:
        cure, chance = self.cure(rows), rng.random(len(rows))
        failed = (1 - chance) / (1 - cure) if self.is_mixture else np.log(chance) / np.log(cure)
        edges = np.append(_AGES, 1000.0)
        reached = _cumhaz(rows.age.to_numpy()) + rng.exponential(size=len(rows))
        other = np.interp(reached, _cumhaz(edges), edges) - rows.age.to_numpy()
        return np.minimum(self.when(rows, failed), other if self.has_background else np.inf)


def _cumhaz(age: Floats) -> Floats:
    """Of the general population, from birth."""
    edges = np.append(_AGES, 1000.0)
    return np.interp(age, edges, np.append(0.0, np.cumsum(_RATES * np.diff(edges))))


def _law(kind: str, shape: float, q: float) -> Any:
    laws = {
        "exponential": stats.expon(),
        "gompertz": stats.gompertz(2 / shape**2),
        "lognormal": stats.lognorm(1 / shape),
        "loglogistic": stats.fisk(1 + shape),
        "gamma": stats.gamma(shape**2),
        "gengamma": stats.gengamma(q**-2, q * shape),
    }
    return laws.get(kind, stats.weibull_min(shape))


def trial(rng: np.random.Generator) -> Trial:
    kind = str(rng.choice([*_KINDS, "flexible"]))
    model = pick(rng, {"mixture": 5, "non-mixture": 2.5, "no cure": 2.5})
    n, cure = round(100 * 50 ** rng.random() ** 1.2), rng.uniform(0.1, 0.8)
    features = {
        "latency": kind,
        "model": model,
        "patients": band(n, 100, 250, 1000, 5000),
        "background": pick(rng, {"none": 1, "young": 1, "old": 1}),
        "follow-up": pick(rng, {"too short": 1, "marginal": 1, "ample": 2}),
        "entry": pick(rng, {"at 0": 5, "delayed": 1}),
        "shape": pick(rng, {"shared": 4, "by arm": kind != "exponential"}),
        "effects": pick(rng, {"none": 1, "weak": 1, "strong": 1}),
        "incidence": pick(rng, {"logit": 4, "tree": 1}) if model != "no cure" else "none",
    }
    # An indolent disease, or one that few die of
    is_faint = features["background"] != "none" and rng.random() < 0.25
    features["excess deaths"] = "few" if is_faint else "many"
    slowness = 15 if is_faint and (model == "no cure" or rng.random() < 0.3) else 1
    cure = 1 - (1 - cure) / 5 if is_faint and slowness == 1 else cure
    strength = {"none": 0.0, "weak": 0.3, "strong": 0.9}[features["effects"]]
    gamma, beta = strength * rng.choice([-1, 1], (2, 2)) * [[1.0], [0.6]]
    shape, q = rng.uniform(0.7, 2), rng.choice([-1, 1], p=[0.3, 0.7]) * rng.uniform(0.2, 1.2)
    ratio = rng.uniform(0.7, 1.4) if features["shape"] == "by arm" and strength else 1.0
    truth = Truth(
        [_law(kind, shape * k, q) for k in (1.0, ratio)],
        rng.uniform(0.5, 3) * slowness,
        kind in ("exponential", "weibull", "gompertz", "flexible"),
        model != "non-mixture",
        np.append(np.inf if model == "no cure" else special.logit(1 - cure), gamma),
        beta,
        features["background"] != "none",
    )
    pool, end = _followed(rng, truth, features)
    table, others = pool[:n], pool[n:]
    if not 10 <= table.d.sum() <= n - (model != "no cure" and not truth.has_background):
        return Trial(features, {})
    left = np.average(truth.lasting(others[:500], np.array([end])))
    features["follow-up"] = "ample" if left < 0.002 else "marginal" if left < 0.25 else "too short"

    def fitted(incidence: str, is_mixture: bool = True) -> Any:
        latency = f"{kind}(arm, x" + ", shape='arm'" * (features["shape"] == "by arm") + ")"
        formula = f"Surv(entry, t, d) ~ {incidence} | {latency}"
        background = _LIFE_TABLE if truth.has_background else None
        return curetree.mixture_cure(
            formula, table, background=background, mixture=is_mixture
        ).fit()

    parts = {"none": "0", "logit": "arm + x", "tree": "tree(x, always='arm')"}
    fit = fitted(parts[features["incidence"]], truth.is_mixture)
    identified = features["follow-up"] == "ample"
    scores = _intervals(truth, fit, others, min(truth.median, end / 2), identified, features)
    if identified:
        scores[CONVERGED] = fit.converged
    if model == "no cure" and (truth.has_background or not table.d.all()):
        for name, terms in ("one rate", "1"), ("groups", "arm + I(x > 0) + I(x > 1)"):
            pvalue = curetree.compare(fit, fitted(terms)).pvalue.iloc[1]
            scores |= size(f"the test of cure, with {name}", pvalue)
    return Trial(features, scores)


def _followed(
    rng: np.random.Generator, truth: Truth, features: dict[str, str]
) -> tuple[pd.DataFrame, float]:
    """Those who enter, and when follow-up ends."""
    age = rng.normal(70 if features["background"] == "old" else 45, 10, _POPULATION).clip(18, 95)
    pool = pd.DataFrame({"arm": rng.integers(2, size=len(age)), "x": rng.normal(size=len(age))})
    pool["age"] = age
    outlasting = np.exp(rng.uniform(*np.log(_OUTLASTING[features["follow-up"]])))
    end = np.quantile(truth.when(pool, rng.random(len(age))), 1 - outlasting)
    end = min(end * rng.uniform(1, 2) ** (features["follow-up"] == "ample"), _LONGEST)
    end = end / 3 if truth.median > _LONGEST / 4 else end
    onset = truth.onsets(rng, pool)
    censoring = end * rng.uniform(rng.choice([0.0, 0.5, 0.95]), 1, len(age))
    early = min(truth.median, end / 2) * (features["entry"] == "delayed")
    entry = rng.uniform(-early, early, len(age)).clip(min=0.0)
    pool = pool.assign(entry=entry, t=np.minimum(onset, censoring), d=onset <= censoring)
    return pool[pool.t > pool.entry].reset_index(drop=True), end


def _intervals(
    truth: Truth, fit: Any, others: pd.DataFrame, time: float, identified: bool,
    features: dict[str, str],
) -> Scores:  # fmt: skip
    new, arms = others[:_NEW_PATIENTS], [others.assign(arm=arm) for arm in (0, 1)]
    before, after = truth.survival(new, time * np.array([0.99999, 1.00001])).T
    found = {
        "a patient's survival": (before, fit.get_prediction(new, "survival", time)),
        "a patient's hazard": (
            np.log(before / after) / (0.00002 * time),
            fit.get_prediction(new, "hazard", time),
        ),
    }
    if 0 < (share := 1 - before[0]) < 1:
        found["a patient's quantile"] = time, fit.get_prediction(new[:1], "quantile", q=share)
    scores: Scores = {}
    for name, (value, prediction) in found.items():
        scores |= held(name, value, prediction.summary_frame(), identified)
    coefficients = {}
    if features["shape"] == "shared":
        coefficients = dict(zip(("latency:arm", "latency:x"), truth.latency, strict=True))
    if features["incidence"] != "none":
        coefficients["incidence:arm"] = truth.incidence[1]
        first, second = (truth.cure(rows).mean() for rows in arms)
        difference = fit.marginal_means("arm").contrasts()
        scores |= held("the difference in cure", second - first, difference, identified)
        limits = fit.cure_fraction_conf_int()
        scores |= held("the cure fraction", truth.cure(others).mean(), limits, identified)
    if coefficients:
        limits = fit.conf_int().loc[list(coefficients)].to_numpy().T
        scores |= held("coefficients", list(coefficients.values()), limits, identified)
    if truth.has_background:
        # Each patient is read at one random time, which makes the area one long mean.
        root = (np.arange(len(others)) + 0.5) / len(others)
        times = 100 * root[:, None] ** 2
        first, second = (np.mean(truth.survival(rows, times)[:, 0] * 200 * root) for rows in arms)
        means = fit.marginal_means("arm", which="life_years")
        gain = means.contrasts()
        scores |= held("an arm's life-years", [first, second], means.summary_frame(), identified)
        scores |= held("the difference in life-years", second - first, gain, identified)
        if features["effects"] == "none":
            scores |= size("the test of a difference in life-years", gain.pvalue.iloc[0])
    return scores


STUDY = Study(trial, 6_000)
