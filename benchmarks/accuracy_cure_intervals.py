"""How often 95% intervals of cure models hold the truth, and how often default fits converge."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import curetree
from benchmarks.harness import Row, benchmark, seeds
from benchmarks.speed_cure import tree_formula
from curetree.datasets import simulate

LOGIT = "Surv(time, event) ~ z1 + z2 | z1 + z2"
WEIBULL = "Surv(time, event) ~ z1 + z2 | weibull(z1, z2)"
TREE = "Surv(time, event) ~ tree(z1, z2) | z1 + z2"
PATIENTS, NEW_PATIENTS, RESAMPLES = 600, 100, 40
SURVIVAL_TIME = 0.5

Design = Callable[[int, int], pd.DataFrame]


class Case(NamedTuple):
    label: str
    formula: str
    design: Design
    replicates: int
    resampled: bool


def logistic_study(longest: float, n: int, seed: int) -> pd.DataFrame:
    """A logistic incidence. A typical uncured patient has the event by time 3, 98 times in 100."""
    rng, shape, coefficients = np.random.default_rng(seed), 1.2, {"z1": 0.5, "z2": -0.3}
    table = pd.DataFrame(rng.standard_normal((n, 2)), columns=list(coefficients))
    uncured, risk = expit(0.4 + table.z1 - table.z2), np.exp(table @ pd.Series(coefficients))
    onset = (rng.exponential(size=n) / risk) ** (1 / shape)
    onset, end = np.where(rng.random(n) < uncured, onset, np.inf), rng.uniform(0, longest, n)
    table = table.assign(time=np.minimum(onset, end), event=onset <= end)
    table = table.assign(uncured_probability=uncured)
    table.attrs = {"latency_params": coefficients, "shape": shape}
    return table


def follow_up(longest: float) -> Design:
    return functools.partial(logistic_study, longest)


def scenario(number: int) -> Design:
    return lambda n, seed: simulate(number, n, seed)


def covered(case: Case, seed: int) -> list[float]:
    """The share of intervals that hold the truth: for β, and for new patients' π and survival."""
    table = case.design(PATIENTS + NEW_PATIENTS, seed)
    with warnings.catch_warnings(action="ignore"):  # Doubtful fits are scored with the rest.
        fit = curetree.mixture_cure(case.formula, table[:PATIENTS]).fit()
    new = table[PATIENTS:]
    fit = fit.bootstrap(RESAMPLES, rng=seed, progress=False) if case.resampled else fit
    beta, uncured = pd.Series(table.attrs["latency_params"]), new.uncured_probability
    cumhaz = SURVIVAL_TIME ** table.attrs["shape"] * np.exp(new[beta.index] @ beta)
    pairs = [
        (beta, fit.conf_int().loc["latency:" + beta.index].to_numpy().T),
        (uncured, fit.get_prediction(new, "uncured").limits()),
        (
            1 + uncured * np.expm1(-cumhaz),
            fit.get_prediction(new, "survival", SURVIVAL_TIME).limits(),
        ),
    ]
    return [
        np.mean((np.ravel(lower) <= truth) & (truth <= np.ravel(upper)))
        for truth, (lower, upper) in pairs
    ]


@benchmark("A11-cure")
def coverage() -> Iterator[Row]:
    cases = [
        Case("Logit, Wald, long follow-up", LOGIT, follow_up(15), 300, False),
        Case("Logit, bootstrap, long follow-up", LOGIT, follow_up(15), 300, True),
        Case("Logit, Wald, scenario 1", LOGIT, scenario(1), 300, False),
        Case("Logit, bootstrap, scenario 1", LOGIT, scenario(1), 300, True),
        Case("Logit, Wald, follow-up of 6", LOGIT, follow_up(6), 300, False),
        Case("Logit, Wald, follow-up of 3", LOGIT, follow_up(3), 300, False),
        Case("Logit and Weibull, Wald, scenario 1", WEIBULL, scenario(1), 300, False),
        *(Case(f"Tree, bootstrap, scenario {k}", TREE, scenario(k), 100, True) for k in (1, 2, 3)),
    ]
    for case in cases:
        shares = 100 * np.array([covered(case, seed) for seed in seeds(case.replicates)])
        for name, share in zip(("β", "π", "S(t)"), shares.T, strict=True):
            mean, error = share.mean(), share.std(ddof=1) / np.sqrt(len(share))
            text = f"{mean:.1f} ± {error:.1f}%"
            yield Row(f"{case.label}: {name}", text, "92 to 98%", 92 <= mean <= 98)


@benchmark("A12-cure")
def convergence() -> Iterator[Row]:
    """The four scenarios in turn, at the paper's three sizes of training set."""
    for kind in ("logit", "tree"):
        converged = []
        for seed in seeds(1000):
            table = simulate(1 + seed % 4, (200, 400, 600)[seed % 3], seed)
            formula = tree_formula(table).replace("tree(", f"{kind}(")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                converged.append(curetree.mixture_cure(formula, table).fit().converged)
        share = 100 * np.mean(converged)
        yield Row(f"Default {kind} fits that converge", f"{share:.1f}%", "99.5%", share >= 99.5)
