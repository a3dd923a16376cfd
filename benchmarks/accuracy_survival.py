"""Selection in Cox models, on the design and the tumours of Heiling et al. (arXiv:2504.00755).

The design has 1,000 patients and five true predictors, whose slopes share three factors with the
studies' levels.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd

import hetglmm
from benchmarks.harness import FIRST_SEED, Row, benchmark, extra_data, selection_rates

N_TRUE = 5
LOADINGS = np.transpose([[1] * 6, [-1] * 3 + [1] * 3, [-1, 0, 1] * 2])
LOG_HAZARDS = {0.0: -1.5, 0.5: 1.0, 1.0: 2.7, 1.5: 3.7, 2.0: 6.8}
# The studies, the true effects, and the scale of the loadings.
CELLS = list(itertools.product((5, 10), (0.5, 1.0), (0.5, 0.75)))


def simulate(p: int, n_studies: int, effect: float, sd: float, seed: int) -> pd.DataFrame:
    design = {"effects": [effect] * N_TRUE, "loadings": LOADINGS, "log_hazards": LOG_HAZARDS}
    return hetglmm.datasets.simulate_survival(1000, p, n_studies, sd=sd, rng=seed, **design)


def fit(table: pd.DataFrame) -> hetglmm.PenalizedGLMMResults:
    formula, scope = "Surv(time, event) ~ cols(x) + (cols(x) | study)", {"x": table.columns[3:]}
    return hetglmm.penalized_glmm(formula, table, eval_env=scope).fit()


@benchmark("A17")
def selection(replicates: int = 12, first_seed: int = FIRST_SEED) -> Iterator[Row]:
    seeds = itertools.count(first_seed)
    for p in (100, 500):
        fits = (fit(simulate(p, *cell, next(seeds))) for cell in CELLS for _ in range(replicates))
        found, spurious, text = selection_rates(fits, range(1, N_TRUE + 1), p)
        yield Row(
            f"Survival selection, p = {p}, {len(CELLS)} designs, {replicates} replicates of each: "
            "% of true and of false variables",
            text,
            "97, 0.3",
            found >= 97 and spurious <= 0.3,
            "phmmPen (published) 81 to 100, 0.4 to 6.4",
        )


@benchmark("A18")
def held_out_studies() -> Iterator[Row]:
    def stand_in() -> pd.DataFrame:
        return hetglmm.datasets.simulate_survival(879, 168, 7, effects=[0.05] * 168, sd=0.05, rng=0)

    table, label = extra_data("pdac.csv.gz", stand_in)
    scope = {"genes": table.columns.drop(["study", "time", "event"])}

    def concordance(bar: str) -> float:
        formula = f"Surv(time, event) ~ cols(genes) + ({bar} | study)"
        validation = hetglmm.leave_one_study_out(
            formula, table, "glmm", n_jobs=1, progress=False, eval_env=scope
        )
        by_study = validation.scores.loc["glmm", "concordance"]
        return np.average(by_study, weights=table.groupby("study").event.sum()[by_study.index])

    for bar, effects in [("1", "intercept"), ("cols(genes)", "slopes")]:
        found = concordance(bar)
        yield Row(
            f"{label}, each study left out, random {effects}: concordance, weighted by events",
            f"{found:.3f}",
            "0.658 or more",
            bool(found >= 0.658) if label == "pdac" else None,
            "pooled lasso 0.637, pooled ridge 0.663 (recorded)",
        )
