"""How often default GLMM fits converge, and how often their intervals cover."""

import functools
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import expit

import hetglmm
from benchmarks.harness import Row, benchmark, mean_with_error, seeds

TRUTH = pd.Series({"Intercept": 0.3, "x": 0.5, "arm": -0.4})
KINDS = [
    ("binomial", "(x | g)"),
    ("poisson", "(x | g)"),
    ("gaussian", "(x | g)"),
    ("negativebinomial", "(1 | g)"),
    ("binomial", "(1 | g) + (1 | item)"),
]


def draw(family: str, bars: str, seed: int) -> pd.DataFrame:
    """20 to 50 groups of 10 to 30 rows. `x` varies within groups, and `arm` between them."""
    rng = np.random.default_rng(seed)
    n_groups = rng.integers(20, 51)
    g = np.repeat(np.arange(n_groups), rng.integers(10, 31, n_groups))
    x, item = rng.normal(size=len(g)), rng.integers(20, size=len(g))
    eta = TRUTH["Intercept"] + TRUTH["x"] * x + TRUTH["arm"] * (g % 2)
    eta += rng.normal(0, 0.7, n_groups)[g]
    eta += ("(x |" in bars) * rng.normal(0, 0.4, n_groups)[g] * x
    eta += ("item" in bars) * rng.normal(0, 0.5, 20)[item]
    y = {
        "binomial": rng.binomial(1, expit(eta)),
        "poisson": rng.poisson(np.exp(eta)),
        "gaussian": rng.normal(eta),
        "negativebinomial": rng.negative_binomial(2, 2 / (2 + np.exp(eta))),
    }[family]
    return pd.DataFrame({"y": y, "x": x, "arm": g % 2, "g": g, "item": item})


@functools.cache
def outcomes(family: str, bars: str) -> pd.DataFrame:
    """For each data set, whether the fit converged and whether each interval holds the truth."""
    rows = []
    for seed in seeds(1000):
        with warnings.catch_warnings(action="ignore"):
            fit = hetglmm.glmm(
                f"y ~ x + arm + {bars}", draw(family, bars, seed), family=family
            ).fit()
        limits = fit.conf_int().loc[TRUTH.index]
        rows.append({"converged": fit.converged, **TRUTH.between(limits[0], limits[1])})
    return pd.DataFrame(rows)


@benchmark("A11-glmm")
def coverage() -> Iterator[Row]:
    for family, bars in KINDS:
        covered = 100 * outcomes(family, bars)[TRUTH.index]
        text = "; ".join(f"{name} {mean_with_error(covered[name], 1)[1]}" for name in covered)
        met = covered.mean().between(92, 98).all()
        task = f"Coverage in %, {family}, {bars}".replace("|", r"\|")
        yield Row(task, text, "92 to 98", bool(met))


@benchmark("A12-glmm")
def convergence() -> Iterator[Row]:
    for family, bars in KINDS:
        count = int(outcomes(family, bars).converged.sum())
        task = f"Fits that converge, {family}, {bars}".replace("|", r"\|")
        yield Row(task, f"{count:,} of 1,000", "995", count >= 995)
