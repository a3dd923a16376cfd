"""Cox models with random effects, beside coxme and coxph."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

import hetglmm
from benchmarks.harness import COXME_R, FIRST_SEED, Row, benchmark, run_r, speed_row, timed

# coxme takes about six minutes on this table, so it is timed once and not in every run.
_COXME_LARGE = 347.0


def centres(n_rows: int, n_groups: int, seed: int = FIRST_SEED) -> pd.DataFrame:
    """The level and the slope of `x` each vary with an SD of 0.3. Three in four have the event."""
    rng = np.random.default_rng(seed)
    g, x = rng.integers(n_groups, size=n_rows), rng.normal(size=n_rows)
    level, slope = rng.normal(0, 0.3, (2, n_groups))[:, g]
    time = rng.exponential(np.exp(-level - (0.4 + slope) * x))
    end = rng.exponential(3, n_rows)
    return pd.DataFrame({"t": np.minimum(time, end), "d": 1 * (time < end), "x": x, "g": g})


def _beside_coxme(task: str, table: pd.DataFrame, formula: str, own: str, times: float) -> Row:
    peer = run_r("coxme_fit", table, rscript=COXME_R, formula=own, repeats=3)
    seconds, fit = timed(lambda: hetglmm.glmm(formula, table).fit(), 15)
    row = speed_row(task, seconds, peer["seconds"] / times, {"coxme": peer["seconds"]})
    level = f"; log-likelihood {fit.llf:.3f} against {peer['loglik']:.3f}"
    return row._replace(peers=row.peers + level)


@benchmark("S16")
def eortc() -> Iterator[Row]:
    table = pd.DataFrame(run_r("coxme_eortc", pd.DataFrame({"none": [0]}), rscript=COXME_R))
    for bar, own, times in ("trt", "1 + trt", 50), ("1", "1", 2):
        formula, peer = (f"Surv(y, uncens) ~ trt + ({terms} | center)" for terms in (bar, own))
        yield _beside_coxme(f"Cox, eortc, ({bar} by center)", table, formula, peer, times)


@benchmark("S17")
def large() -> Iterator[Row]:
    table = centres(20_000, 200)
    seconds, _ = timed(lambda: hetglmm.glmm("Surv(t, d) ~ x + (x | g)", table).fit())
    task = "Cox, 20,000 rows in 200 groups, a random slope"
    yield speed_row(task, seconds, 0.3, {"coxme (recorded)": _COXME_LARGE})
    pairs = centres(4000, 2000)
    formula = "Surv(t, d) ~ x + (1 | g)"
    yield _beside_coxme("Cox, 4,000 rows in groups of two", pairs, formula, formula, 2)
    peer = run_r("coxph_fit", table, formula="Surv(t, d) ~ x", repeats=5)["seconds"]
    seconds, _ = timed(lambda: hetglmm.glmm("Surv(t, d) ~ x", table).fit())
    yield speed_row("Cox, 20,000 rows, no groups", seconds, peer / 2, {"coxph": peer})
