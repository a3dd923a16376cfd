"""The time to fit correlated residuals, for the whole public call, and for what follows a fit."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd

import hetglmm
from benchmarks.harness import Row, benchmark, run_r, speed_row, timed

FORMULA, RESIDUAL = "BCVA_CHG ~ RACE + BCVA_BL + ARMCD * AVISIT", "us(AVISIT | USUBJID)"
_TIMES_FASTER = 5
_METHODS = {
    "satterthwaite": {},
    "kenward-roger": {"method": "Kenward-Roger", "vcov": "Kenward-Roger-Linear"},
}


def _fit(table: pd.DataFrame, df: str | None = None) -> hetglmm.GLMMResults:
    return hetglmm.glmm(FORMULA, table, residual=RESIDUAL).fit(df=df)


@benchmark("S24")
def bcva() -> Iterator[Row]:
    table = pd.DataFrame(run_r("mmrm_bcva", pd.DataFrame({"none": [0]})))
    for df, options in _METHODS.items():
        peer = run_r("mmrm_fit", table, formula=f"{FORMULA} + {RESIDUAL}", repeats=3, **options)
        seconds, fit = timed(partial(_fit, table, df))
        task, theirs = f"Unstructured residuals, bcva_data, {df.title()}", peer["seconds"]
        row = speed_row(task, seconds, theirs / _TIMES_FASTER, {"mmrm": theirs})
        yield row._replace(met=row.met and fit.converged and fit.llf > peer["loglik"] - 1e-4)

    seconds, fit = timed(partial(_fit, table))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "fit"
        calls = {
            "summary": lambda: str(fit.summary()),
            "get_prediction of ten rows": lambda: fit.get_prediction(table[:10]).summary_frame(),
            "save": lambda: fit.save(path),
            "load": lambda: hetglmm.load(path),
        }
        for name, call in calls.items():
            yield speed_row(f"After it, {name}", timed(call)[0], seconds, {})
    more = pd.concat([table.assign(USUBJID=table.USUBJID + f"-{k}") for k in range(10)])
    yield speed_row("Ten times the subjects", timed(partial(_fit, more))[0], 13 * seconds, {})
