"""Selection with a factor model for the random effects, on the design of Heiling et al. (2024).

Biometrics 80(1), doi:10.1093/biomtc/ujae016: a binary response, 2,500 rows in 25 groups, and ten
true predictors. Their slopes and the intercept share three or five factors.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import expit

import hetglmm
from benchmarks.harness import FIRST_SEED, Row, benchmark, selection_rates, speed_row, timed
from hetglmm.results.penalized import PenalizedGLMMResults

N_ROWS, N_GROUPS, N_TRUE = 2500, 25, 10
_HALVES, _THIRDS = [0] + [-1] * 5 + [1] * 5, [-1, 0, 1] * 3
LOADINGS = {
    3: np.transpose([[1] * 11, _HALVES, [-2, 2, *_THIRDS]]),
    5: np.transpose(
        [
            [1] * 11,
            _HALVES,
            [-1, 1, *_THIRDS],
            [-1, 1, 1, -1] * 2 + [-1, 1, -1],
            [-1, -1, 0, 1, 1] * 2 + [-2],
        ]
    ),
}
MODERATE = {3: 0.75, 5: 0.8}
# glmmPen's percentages of true and false variables, by predictors, factors, effect and largeness.
PUBLISHED = {
    (100, 3, 1, False): (98.5, 2.0),
    (100, 3, 1, True): (95.5, 2.2),
    (100, 3, 2, False): (100, 2.5),
    (100, 3, 2, True): (100, 3.4),
    (100, 5, 1, False): (96.8, 2.0),
    (100, 5, 1, True): (90.4, 2.2),
    (500, 3, 1, False): (97.4, 1.0),
    (500, 3, 1, True): (88.5, 1.7),
}


def simulate(p: int, rank: int, effect: float, large: bool, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    x, study = rng.normal(size=(N_ROWS, p)), np.arange(N_ROWS) % N_GROUPS
    loadings = LOADINGS[rank] * (1.0 if large else MODERATE[rank])
    own = (rng.normal(size=(N_GROUPS, rank)) @ loadings.T)[study]
    eta = own[:, 0] + np.sum(x[:, :N_TRUE] * (effect + own[:, 1:]), axis=1)
    table = pd.DataFrame(x, columns=[f"x{j}" for j in range(p)])
    return table.assign(y=rng.binomial(1, expit(eta)), study=study)


def fit(table: pd.DataFrame) -> PenalizedGLMMResults:
    formula, scope = "y ~ cols(names) + (cols(names) | study)", {"names": table.columns[:-2]}
    return hetglmm.penalized_glmm(formula, table, cov="factor", eval_env=scope).fit()


@benchmark("S4")
def factor_path() -> Iterator[Row]:
    for p, limit, hours in [(100, 10, 2.05), (500, 60, 10.37)]:
        table = simulate(p, 3, 1, False, FIRST_SEED)
        seconds, results = timed(lambda t=table: fit(t), repeats=3)
        assert results.converged
        peers = {"glmmPen (published)": 3600 * hours}
        yield speed_row(f"Factor model, 2,500 rows, {p} random slopes", seconds, limit, peers)


@benchmark("A4")
def factor_selection() -> Iterator[Row]:
    seeds = itertools.count(FIRST_SEED)
    for p, replicates in [(100, 17), (500, 50)]:
        cells = [cell for cell in PUBLISHED if cell[0] == p]
        fits = (fit(simulate(*cell, next(seeds))) for cell in cells for _ in range(replicates))
        found, spurious, text = selection_rates(fits, range(N_TRUE), p)
        true, false = np.mean([PUBLISHED[cell] for cell in cells], axis=0)
        yield Row(
            f"Factor model, p = {p}, {len(cells)} designs, {replicates} replicates of each: "
            "% of true and of false variables",
            text,
            "95, 1",
            found >= 95 and spurious <= 1,
            f"glmmPen (published) {true:.1f}, {false:.1f}",
        )
