"""Monte Carlo ECM: its time, and how closely it agrees with the default."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

import hetglmm
from benchmarks.harness import FIRST_SEED, Row, benchmark, seeds, speed_row, timed
from benchmarks.speed_selection import paper_design
from hetglmm.datasets import simulate_studies


def model(table: pd.DataFrame, family: str = "binomial") -> hetglmm.PenalizedGLMM:
    formula = "y ~ cols(names) + (cols(names) | study)"
    return hetglmm.penalized_glmm(
        formula, table, family=family, eval_env={"names": table.columns[2:]}
    )


def sampled_path(table: pd.DataFrame) -> hetglmm.PenalizedGLMMResults:
    return model(table).fit(method="mcecm", rng=FIRST_SEED)


@benchmark("S5")
def monte_carlo_path() -> Iterator[Row]:
    for k, glmmpen in [(5, 236), (10, 443)]:
        table, name = paper_design(10, k)
        seconds, fit = timed(partial(sampled_path, table), 3)
        assert fit.converged
        yield speed_row(f"MCECM path, {name}", seconds, 12.0, {"glmmPen (recorded)": glmmpen})
    for family in ("gaussian", "binomial"):
        yield agreement(family)


def agreement(family: str, replicates: int = 20) -> Row:
    """Each fit's largest gap. Laplace is exact for a Gaussian response, and nearly so otherwise."""
    gaps, same = [], 0
    for seed in seeds(replicates):
        both = model(simulate_studies(500, 10, 5, family=family, rng=seed), family=family)
        lam = both.fit().lam
        laplace, sampled = both.fit(lam=lam), both.fit(lam=lam, method="mcecm", rng=seed)
        gaps.append(((sampled.params - laplace.params) / laplace.bse).abs().max())
        same += sampled.converged and (sampled.params != 0).equals(laplace.params != 0)
    return Row(
        f"MCECM against Laplace at one λ, {family}: largest gap in standard errors",
        f"median {np.median(gaps):.3f}, worst {max(gaps):.3f}; same effects in {same}/{replicates}",
        "0.2",
        bool(max(gaps) <= 0.2),
    )
