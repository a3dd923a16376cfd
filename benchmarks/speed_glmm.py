"""The time to fit unpenalized mixed models, with standard errors."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import expit

import hetglmm
from benchmarks.harness import Row, benchmark, peak_megabytes, run_peer, speed_row, timed

LARGE = "y ~ x1 + x2 + x3 + x4 + x5 + x6 + x7 + x8 + x9 + x10 + (x1 + x2 + x3 + x4 | g)"


def large_logistic() -> pd.DataFrame:
    """100,000 rows in 200 groups: the very draws on which glmmTMB was timed."""
    draws = np.random.RandomState(2020)
    x, effects = draws.standard_normal((100_000, 10)), draws.standard_normal((200, 5))
    effects = effects @ np.linalg.cholesky(0.075 + 0.175 * np.eye(5)).T
    group = np.repeat(np.arange(200), 500)
    eta = -0.5 + x @ [0.5, -0.5, 0.5, -0.5, 0.25, -0.25, 0.25, -0.25, 0, 0]
    eta += effects[group, 0] + (effects[group, 1:] * x[:, :4]).sum(axis=1)
    table = pd.DataFrame(x, columns=[f"x{j + 1}" for j in range(10)])
    return table.assign(y=1 * (draws.random_sample(100_000) < expit(eta)), g=group.astype(str))


@benchmark("S6")
def large_model() -> Iterator[Row]:
    table = large_logistic()
    seconds, fit = timed(lambda: hetglmm.glmm(LARGE, table).fit())
    peer = run_peer("glmm_fit", table, formula=LARGE, family="binomial")
    peers = {"glmm": peer["seconds"], "glmmTMB (recorded)": 86.6}
    yield speed_row("Logistic GLMM, 100,000 rows, 5 effects", seconds, peer["seconds"] / 10, peers)
    likelihoods = f"glmm {peer['loglik']:.4f}; glmmTMB (recorded) -53214.6614"
    is_as_high = fit.llf > peer["loglik"] - 1e-4
    yield Row("Its log-likelihood", f"{fit.llf:.4f}", "no lower", is_as_high, likelihoods)
    peak = peak_megabytes(
        "from benchmarks.speed_glmm import *; hetglmm.glmm(LARGE, large_logistic()).fit()"
    )
    yield Row(
        "Its peak memory", f"{peak:.0f} MB", "400 MB", peak <= 400, "glmmTMB (recorded) 1,240 MB"
    )
