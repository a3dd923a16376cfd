"""What the default's accuracy costs: where Laplace's approximation is enough, and where not."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

import hetglmm
from benchmarks.harness import FIRST_SEED, Row, benchmark, duration, extra_data, speed_row, timed
from benchmarks.speed_glmm import CONTRACEPTION, LARGE, VERBAGG, large_logistic
from benchmarks.speed_public import REPEATS, public_table

ORDINARY = [
    ("mlmRev", "Contraception", "binomial", CONTRACEPTION.replace("age2", "I(age**2)")),
    ("lme4", "VerbAgg", "binomial", VERBAGG),
    ("MASS", "epil", "poisson", "y ~ lbase * trt + lage + V4 + (1 | subject)"),
    ("lme4", "grouseticks", "poisson", "TICKS ~ HEIGHT + C(YEAR) + (1 | BROOD)"),
]


def like_toenail() -> pd.DataFrame:
    """294 patients at seven visits, most of whom never change their outcome."""
    rng = np.random.default_rng(FIRST_SEED)
    patient, time = np.repeat(np.arange(294), 7), np.tile([0, 1, 2, 3, 6, 9, 12], 294)
    level, slope = rng.normal(0, [[8.0], [0.8]], (2, 294))[:, patient]
    outcome = rng.random(len(time)) < expit(2.6 + level + (0.8 + slope) * time)
    table = {"outcome": outcome, "time": time, "treatment": patient % 2, "patientID": patient}
    return pd.DataFrame(table)


def fitted(formula: str, table: pd.DataFrame, family: str, n_quad: int | str) -> Any:
    return hetglmm.glmm(formula, table, family=family).fit(n_quad)


@benchmark("S26")
def two_effects() -> Iterator[Row]:
    table, name = extra_data("toenail.csv", like_toenail)
    model = hetglmm.glmm("outcome ~ time * treatment + (time | patientID)", table)
    seconds, fit = timed(lambda: fitted(model.formula, table, "binomial", "auto"), repeats=3)
    yield speed_row(f"Quadrature with two effects, {name}", seconds, 1, {})
    exact = model.fit(n_quad=50)
    off = ((fit.params - exact.params) / exact.bse).abs().max()
    is_close = bool(fit.converged and off < 0.1)
    yield Row("Its distance from 50 × 50 nodes, in standard errors", f"{off:.3f}", "0.1", is_close)


@benchmark("S7-default")
def where_laplace_is_enough() -> Iterator[Row]:
    models = {
        name: (f, public_table(p, name, family, f), family) for p, name, family, f in ORDINARY
    }
    for name, model in (models | {"100,000 rows": (LARGE, large_logistic(), "binomial")}).items():
        repeats = REPEATS if name in models else 5
        laplace, _ = timed(functools.partial(fitted, *model, 1), repeats)
        seconds, fit = timed(functools.partial(fitted, *model, "auto"), repeats)
        yield Row(
            f"{name}: the default's time over that of n_quad=1",
            f"{seconds / laplace:.2f}",
            "1.25",
            fit.n_quad == 1 and seconds <= 1.25 * laplace,
            f"n_quad=1 {duration(laplace)}",
        )
