"""Selection among 1,000 covariates in each part of a cure model."""

import time
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import expit

import curetree
from benchmarks.harness import Row, benchmark, mean_with_error, seeds, speed_row

INCIDENCE = {"g0": 1.2, "g10": -1.2, "g20": 1.0, "g30": -1.0}
LATENCY = {"g0": 0.6, "g40": -0.6, "g50": 0.5, "g60": -0.5}
TRUE = {f"incidence:{name}" for name in INCIDENCE} | {f"latency:{name}" for name in LATENCY}


def simulate(seed: int, n: int = 500, p: int = 1000) -> pd.DataFrame:
    """Neighbouring genes have correlation 0.5. About 40% are cured, and half have an event."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(n, p))
    for j in range(1, p):
        values[:, j] = 0.5 * values[:, j - 1] + np.sqrt(0.75) * values[:, j]
    genes = pd.DataFrame(values).add_prefix("g")
    uncured = rng.random(n) < expit(0.6 + genes[list(INCIDENCE)] @ pd.Series(INCIDENCE))
    risk = np.exp(genes[list(LATENCY)] @ pd.Series(LATENCY))
    event_time = np.where(uncured, (rng.exponential(size=n) / risk) ** (1 / 1.5), np.inf)
    censoring = rng.uniform(0, 10, n)
    return genes.assign(t=np.minimum(event_time, censoring), d=event_time <= censoring)


@benchmark("sparse")
def many_covariates() -> Iterator[Row]:
    tables = [simulate(seed) for seed in seeds(20)]
    for penalty in ("mcp", "scad", "lasso"):
        formula = f"Surv(t, d) ~ logit(., penalty={penalty!r}) | cox(., penalty={penalty!r})"
        seconds, selections = [], []
        for table in tables:
            start = time.perf_counter()
            results = curetree.MixtureCure.from_formula(formula, table).fit()
            seconds.append(time.perf_counter() - start)
            selections.append(set(results.selected))
        task = f"{penalty}, n = 500, 1,000 covariates in each part"
        yield speed_row(f"{task}: formula to tuned fit", float(np.median(seconds)), 10, {})
        found, found_text = mean_with_error((len(chosen & TRUE) for chosen in selections), 2)
        false, false_text = mean_with_error((len(chosen - TRUE) for chosen in selections), 2)
        yield Row(f"{task}: true found, of 8 (20 data sets)", found_text, "≥ 7", found >= 7)
        yield Row(f"{task}: false, of 1,992", false_text, "≤ 2", false <= 2)
