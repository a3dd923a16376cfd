"""How often the 95% intervals of the mixed models' default bootstrap hold the truth."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.harness import Row, benchmark, seeds
from hetglmm import GLMM, PenalizedGLMM
from hetglmm.datasets import simulate_studies


class Case(NamedTuple):
    penalized: bool
    studies: int
    rows: int
    sd: float
    replicates: int
    resamples: int


CASES = [
    Case(False, 4, 400, 1.0, 100, 20),
    Case(False, 50, 1000, 1.0, 100, 20),
    Case(True, 4, 400, 1.0, 100, 20),
    Case(True, 50, 1000, 1.0, 100, 20),
]


def covered(case: Case, seed: int) -> list[float]:
    """The share of intervals that hold the truth: Wald's, the bootstrap's, and those of the SDs.

    An effect that the fit left out has no interval, and counts as a miss.
    """
    table = simulate_studies(case.rows, 3, case.studies, sd=case.sd, rng=seed)
    if case.penalized:
        fit = PenalizedGLMM.from_formula("y ~ x1 + x2 + x3 + (x1 + x2 + x3 || study)", table).fit()
    else:
        fit = GLMM.from_formula("y ~ x1 + x2 + (x1 + x2 || study)", table).fit()
    limits = fit.bootstrap(case.resamples, rng=seed, progress=False).conf_int()
    effects = pd.Series(table.attrs["effects"])
    sds = pd.Series(table.attrs["sd"]).rename("sd({} | study)".format)
    return [
        truth.between(bounds.loc[truth.index, 0], bounds.loc[truth.index, 1]).mean()
        for truth, bounds in [(effects, fit.conf_int()), (effects, limits), (sds, limits)]
    ]


@benchmark("A11-mixed-bootstrap")
def mixed_bootstrap() -> Iterator[Row]:
    for case in CASES:
        shares = 100 * np.array([covered(case, seed) for seed in seeds(case.replicates)])
        means, errors = shares.mean(axis=0), shares.std(axis=0, ddof=1) / np.sqrt(len(shares))
        model = "PenalizedGLMM" if case.penalized else "GLMM"
        design = f"{case.studies} studies, SD {case.sd:g} ({case.replicates} x {case.resamples})"
        wald = "" if case.penalized else f"Wald {means[0]:.1f}%"
        for j, what, peer in [(1, "fixed effects", wald), (2, "SDs", "")]:
            measured, met = f"{means[j]:.1f} ± {errors[j]:.1f}%", bool(92 <= means[j] <= 98)
            yield Row(f"{model} bootstrap, {what}, {design}", measured, "92 to 98%", met, peer)
