"""Two-arm trials with repeated measures, by Satterthwaite's rule and by Kenward and Roger's.

Subjects drop out at random: the more often, the higher their last response. Each fit has the true
structure. The treatment does nothing, so that its tests show their size.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, special

import hetglmm
from benchmarks.calibration.mixed import band, log_uniform
from benchmarks.calibration.study import Measure, Study, Trial, held, size

FORMULA = "y ~ baseline + arm * C(visit)"
KINDS = dict.fromkeys(["us", "ar1", "cs", "toep", "independent"], 0.17)
KINDS |= dict.fromkeys(["ar1h", "csh", "toeph"], 0.05)
BARS = {"none": "", "centre": "(1 | centre)", "subject": "(1 | id)", "slope": "(visit | id)"}
METHODS = {"Satterthwaite": None, "Kenward-Roger": "kenward-roger"}
CONVERGED = Measure("Fits that converge", low=0.95)


class Design(NamedTuple):
    kind: str
    random: str
    subjects: int
    visits: int
    correlation: float
    dropout: float  # the share that has left by the last visit, roughly
    sd: float  # of the random effects


def draw_design(rng: np.random.Generator) -> Design:
    kind, visits = str(rng.choice(list(KINDS), p=list(KINDS.values()))), int(rng.integers(2, 11))
    choices = ["subject", "centre"] if kind == "independent" else ["none", "none", "centre"]
    if kind in ("independent", "ar1") and visits >= 4:
        choices += ["subject", "slope"]
    # A covariance for each pair of visits needs more completers than visits.
    fewest = max(10, 3 * visits) if kind in ("us", "toeph") else 10
    subjects, sd = round(log_uniform(rng, fewest, 2000)), rng.uniform(0, 1.5)
    correlation, dropout = rng.uniform(0, 0.85), rng.uniform(0, 0.4)
    return Design(kind, str(rng.choice(choices)), subjects, visits, correlation, dropout, sd)


def covariance(design: Design, rng: np.random.Generator) -> np.ndarray:
    kind, rho, lags = design.kind, design.correlation, np.arange(design.visits)
    by_lag = {"ar1": rho**lags, "cs": rho ** (lags > 0), "independent": 1.0 * (lags == 0)}
    square = linalg.toeplitz(by_lag.get(kind.removesuffix("h"), rho ** np.sqrt(lags)))
    if kind == "us":
        square += 0.3 * np.outer(*2 * [rng.standard_normal(design.visits)])
    sds = np.linspace(1, rng.uniform(1, 2) if kind.endswith(("h", "us")) else 1, design.visits)
    return square * np.outer(sds, sds)


def draw_sample(design: Design, rng: np.random.Generator) -> pd.DataFrame:
    """Every scheduled visit, with whether it is `seen`, and the truth about its mean."""
    n, times = design.subjects, np.arange(design.visits)
    centre = rng.integers(round(log_uniform(rng, 4, max(4, min(60, n / 4)))), size=n)
    baseline, effects = rng.standard_normal(n), design.sd * rng.standard_normal((n, 2))
    fixed = 0.5 * baseline[:, None] + 0.2 * times
    own = {"none": 0.0, "centre": effects[centre, :1], "subject": effects[:, :1]}
    mean = fixed + own.get(design.random, effects[:, :1] + effects[:, 1:] * times / design.visits)
    noise = rng.multivariate_normal(0 * times, covariance(design, rng), (2, n))
    y = mean + noise[0]
    scores = (y - y.mean(axis=0)) / y.std(axis=0)
    hazard = 1 - (1 - design.dropout) ** (1 / (design.visits - 1))
    leaves = rng.random(y.shape) < special.expit(special.logit(hazard) + 0.7 * scores)
    seen = np.cumsum(leaves, axis=1) - leaves == 0
    seen[:4] = True  # Each arm has every visit twice, so that each mean and variance is defined.
    by_subject = {"id": np.arange(n), "arm": np.arange(n) % 2, "centre": centre}
    columns = {name: v.repeat(design.visits) for name, v in by_subject.items()}
    by_row = {"y": y, "seen": seen, "fixed": fixed, "mean": mean, "again": mean + noise[1]}
    columns |= {name: values.ravel() for name, values in by_row.items()}
    return pd.DataFrame(columns).assign(
        baseline=baseline.repeat(design.visits), visit=np.tile(times, n)
    )


def judge(fit: hetglmm.GLMMResults, rows: pd.DataFrame, method: str) -> dict[Measure, float]:
    names, last = fit.fe_params.index, rows.visit.max()
    visits = [f"C(visit)[T.{visit}]" for visit in range(1, last + 1)]
    truth = pd.Series({"baseline": 0.5} | dict(zip(visits, 0.2 * np.arange(1, 10), strict=False)))
    limits = fit.conf_int().loc[names].to_numpy().T
    scores = held(f"coefficients, {method}", truth.reindex(names, fill_value=0.0), limits, True)
    scores |= held(f"the intercept, {method}", 0.0, limits[:, 0], True)
    final = fit.t_test(1.0 * fit.params.index.isin(["arm", f"arm:{visits[-1]}"]))
    scores |= size(f"the arms' difference at the last visit, {method}", float(final.pvalue))
    course = np.eye(len(fit.params))[np.flatnonzero(names.str.startswith("arm:"))]
    scores |= size(f"F for arm by visit, {method}", float(fit.f_test(course).pvalue))
    table = fit.get_prediction(rows, "fixed").summary_frame()
    scores |= held(f"a population's mean, {method}", rows.fixed, table, True)
    table = fit.get_prediction(rows).summary_frame()
    if fit.cov_re:
        scores |= held(f"a known group's mean, {method}", rows["mean"], table, True)
    return scores | held(
        f"a response, {method}", rows.again, (table.pi_lower, table.pi_upper), True
    )


def trial(rng: np.random.Generator) -> Trial:
    design = draw_design(rng)
    table = draw_sample(design, rng)
    formula = " + ".join(filter(None, [FORMULA, BARS[design.random]]))
    residual = None if design.kind == "independent" else f"{design.kind}(visit | id)"
    model = hetglmm.glmm(formula, table, table.seen, residual=residual)
    rows = table[table.id.isin(rng.choice(design.subjects, 4, replace=False))]
    features = {
        "structure": "ar1h, csh or toeph" if design.kind.endswith("h") else design.kind,
        "random effects": design.random,
        "subjects": band(design.subjects, [30, 100, 500]),
        "visits": band(design.visits, [4, 7]),
        "correlation": band(design.correlation, [0.3, 0.6]),
        "dropout": band(design.dropout, [0.1, 0.25]),
    }
    scores = {}
    for method, df in METHODS.items():
        fit = model.fit(df=df)
        scores[CONVERGED] = float(fit.converged)
        if not fit.converged:
            return Trial(features, scores)
        scores |= judge(fit, rows, method)
    smaller = fit.update(". ~ . - arm:C(visit)", df=None, reml=False)
    scores |= size("compare for arm by visit", hetglmm.compare(smaller, fit).pvalue.iloc[1])
    return Trial(features, scores)


STUDY = Study(trial, designs=2400)
