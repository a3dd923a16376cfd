"""Survival studies with a cured share, drawn over the range that users bring."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import optimize, special

from _modelkit.numerics.compiled import Floats

TERMS = ["arm", "x", "noise"]
REGRESSIONS = {
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
}
_LEARNERS = ["spline", "forest", "boost", "nn", "stack"]
_INCIDENCES = {"logit": 45, "probit": 8, "cloglog": 8, "tree": 29, "mcp": 5, "learned": 5}
_LONGEST_LEARNED = 1500  # patients; a learner takes seconds beyond that
_STEPS = {"exact": 0.0, "days": 1 / 365, "months": 1 / 12, "years": 1.0}
# The share of the uncured who are still event-free when follow-up ends.
_OUTLASTING = {"too short": (0.25, 0.6), "marginal": (0.01, 0.25), "ample": (1e-5, 1e-3)}


def pick(rng: np.random.Generator, weights: Mapping[Any, float]) -> Any:
    shares = np.array(list(weights.values()), dtype=float)
    return list(weights)[rng.choice(len(shares), p=shares / shares.sum())]


def band(value: float, *edges: float) -> str:
    """The name of the range, between two of `edges`, that holds `value`."""
    upper = min(int(np.searchsorted(edges, value, "right")), len(edges) - 1)
    return f"{edges[upper - 1]:,g} to {edges[upper]:,g}"


class Law(NamedTuple):
    """The event times of the uncured, at a linear predictor of 0."""

    name: str
    shape: float
    median: float
    accelerated: bool  # whether covariates stretch time, or else multiply the hazard

    def time(self, cumhaz: Floats, linear: Floats) -> Floats:
        """When the cumulative hazard reaches `cumhaz`."""
        cumhaz = cumhaz if self.accelerated else cumhaz * np.exp(-linear)
        if self.name == "weibull":
            standard = np.log(cumhaz / np.log(2))
        elif self.name == "lognormal":
            standard = -special.ndtri_exp(-cumhaz)
        else:
            standard = cumhaz + np.log(-np.expm1(-cumhaz))
        log_time = standard / self.shape + linear * self.accelerated
        return self.median * np.exp(np.minimum(log_time, 50.0))

    def cumhaz(self, time: float, linear: Floats) -> Floats:
        standard = self.shape * (np.log(time / self.median) - linear * self.accelerated)
        if self.name == "weibull":
            base = np.log(2) * np.exp(standard)
        elif self.name == "lognormal":
            base = -special.log_ndtr(-standard)
        else:
            base = np.logaddexp(0.0, standard)
        return base if self.accelerated else base * np.exp(linear)


class Design(NamedTuple):
    """What was drawn. `table` has the truth in `cure` and `linear`, which no formula reads.

    `cure_other` and `linear_other` are those under the other arm.
    """

    features: dict[str, str]
    formula: str
    table: pd.DataFrame
    others: pd.DataFrame  # many more patients of the same population
    law: Law
    params: dict[str, float]  # the true value of each coefficient that has one
    time: float  # early in follow-up, for checking curves
    step: float  # between visits; 0 for exact times

    @property
    def is_identified(self) -> bool:
        return self.features["follow-up"] == "ample" and self.features["cured"] != "nobody"

    @property
    def has_data(self) -> bool:
        """Whether anyone would fit a cure model to it."""
        return bool(5 <= self.table.d.sum() < len(self.table))

    @classmethod
    def draw(
        cls,
        rng: np.random.Generator,
        incidences: Mapping[str, float] = _INCIDENCES,
        largest: int = 20_000,
    ) -> Self:
        incidence = pick(rng, incidences)
        largest = _LONGEST_LEARNED if incidence == "learned" else largest
        n = round(80 * (largest / 80) ** rng.random() ** 1.4)
        cure = 0.0 if rng.random() < 0.1 else rng.uniform(0.05, 0.9)
        hazard = pick(rng, {"rising": 1, "falling": 1, "humped": 1})
        latency = pick(rng, {"cox": 82, "parametric": 18})
        law = _law(rng, hazard, latency)
        n_strata = 1
        if latency == "cox" and rng.random() < 0.45:
            n_strata = round(2 * (min(100, n / 5) / 2) ** rng.random() ** 0.7)
        strengths = [pick(rng, {"none": 1, "weak": 1, "strong": 1}) for _ in range(2)]
        gamma, beta = (
            size[strength] * rng.choice([-1, 1], 3) * [1, 1, 0]
            for size, strength in zip(
                ({"none": 0, "weak": 0.3, "strong": 1.2}, {"none": 0, "weak": 0.25, "strong": 0.8}),
                strengths,
                strict=True,
            )
        )

        size = max(12 * n, 20_000)
        pool = pd.DataFrame(rng.normal(size=(size, 3)), columns=TERMS)
        pool["arm"], pool["centre"] = 1.0 * (pool.arm > 0), rng.integers(n_strata, size=size)
        both = pd.concat((pool, pool.assign(arm=1 - pool.arm)))
        effect = both[TERMS].to_numpy() @ gamma
        if incidence in ("tree", "learned") and rng.random() < 0.5:
            x, arm = both.x.to_numpy(), both.arm.to_numpy()
            effect = 2 * gamma[1] * (x > 0.3) + 1.5 * gamma[0] * arm * (x < 0.3)
        link, intercept = REGRESSIONS.get(incidence, special.expit), np.inf
        if cure:
            intercept = optimize.brentq(lambda a: link(a + effect[:5000]).mean() - 1 + cure, -9, 9)
        pool["cure"], pool["cure_other"] = np.split(1 - link(intercept + effect), 2)
        levels = rng.normal(0, pick(rng, {0.0: 1, 0.4: 1}), n_strata) * (n_strata > 1)
        linear = both[TERMS].to_numpy() @ beta + levels[both.centre]
        pool["linear"], pool["linear_other"] = np.split(linear, 2)

        features = {
            "patients": band(n, 80, 200, 600, 3000, 20_000),
            "cured": band(cure, 0.05, 0.25, 0.6, 0.9) if cure else "nobody",
            "follow-up": pick(rng, {"too short": 1, "marginal": 1, "ample": 2}),
            "censoring": pick(rng, {"staggered": 1, "late": 1, "at one time": 1}),
            "hazard": hazard,
            "times": pick(rng, {"exact": 2, "days": 1, "months": 1, "years": 1}),
            "strata": band(n_strata, 2, 6, 21, 100) if n_strata > 1 else "none",
            "entry": pick(rng, {"at 0": 4, "delayed": 1}),
            "incidence effects": strengths[0],
            "latency effects": strengths[1],
            "incidence": incidence,
            "latency": latency,
        }
        pool, time, step = _follow(rng, pool, law, features)
        params = dict(zip((f"latency:{term}" for term in TERMS), beta, strict=True))
        if incidence in REGRESSIONS and cure:
            names = (f"incidence:{term}" for term in ["Intercept", *TERMS])
            params |= zip(names, [intercept, *gamma], strict=True)
        formula = _formula(rng, features, law)
        return cls(features, formula, pool[:n], pool[n:], law, params, time, step)


def _law(rng: np.random.Generator, hazard: str, latency: str) -> Law:
    median = rng.uniform(1, 4)
    if hazard != "humped":
        shape = rng.uniform(1, 2.5) if hazard == "rising" else rng.uniform(0.5, 1)
        return Law("weibull", shape, median, False)
    name, shape = pick(
        rng, {("lognormal", rng.uniform(0.8, 2)): 1, ("loglogistic", rng.uniform(1.5, 3.5)): 1}
    )
    return Law(name, shape, median, latency == "parametric")


def _follow(
    rng: np.random.Generator, pool: pd.DataFrame, law: Law, features: Mapping[str, str]
) -> tuple[pd.DataFrame, float, float]:
    """The patients who enter, with what is seen of them; a time early in follow-up; the step."""
    size, linear = len(pool), pool.linear.to_numpy()
    onset = law.time(rng.exponential(size=size), linear)
    uncured = rng.random(size) >= pool.cure
    outlasting = np.exp(rng.uniform(*np.log(_OUTLASTING[features["follow-up"]])))
    end = np.quantile(onset[uncured], 1 - outlasting)
    end *= rng.uniform(1, 2) if features["follow-up"] == "ample" else 1
    earliest = {"staggered": 0.0, "late": 0.5, "at one time": 1.0}[features["censoring"]]
    censoring = end * rng.uniform(earliest, 1, size)
    # Up to a quarter drop out, at times like those of the events.
    leaves = rng.random(size) < rng.uniform(0, 0.25)
    censoring = np.minimum(censoring, np.where(leaves, rng.permutation(onset), np.inf))
    time = min(law.median, end / 2)
    entry = rng.uniform(-time, time, size).clip(0) * (features["entry"] == "delayed")
    onset = np.where(uncured, onset, np.inf)
    # An event is found at the next visit, and follow-up ends at the last one.
    if step := min(_STEPS[features["times"]], end / 3):
        onset, time = np.ceil(onset / step) * step, np.ceil(time / step) * step
        entry, censoring = (np.floor(t / step + 1e-9) * step for t in (entry, censoring))
    pool = pool.assign(entry=entry, t=np.minimum(onset, censoring), d=onset <= censoring)
    return pool[pool.t > pool.entry].reset_index(drop=True), time, step


def _formula(rng: np.random.Generator, features: Mapping[str, str], law: Law) -> str:
    terms, kind = ", ".join(TERMS), features["incidence"]
    incidence = f"{rng.choice(_LEARNERS) if kind == 'learned' else kind}({terms})"
    if kind == "mcp":
        incidence = f"logit({terms}, penalty='mcp')"
    strata = "" if features["strata"] == "none" else ", strata(centre)"
    latency = f"{'cox' if features['latency'] == 'cox' else law.name}({terms}{strata})"
    entry = "entry, " if features["entry"] == "delayed" else ""
    return f"Surv({entry}t, d) ~ {incidence} | {latency}"
