"""Agreement with recorded fits to data sets that no Python package ships."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pandas as pd

import curetree
import hetglmm
from benchmarks.harness import EXTRA_DATA, Row, benchmark
from hetglmm.datasets import load_basal
from tests.references import cases

Case = dict[str, Any]


def pairs_gap(case: Case, table: pd.DataFrame) -> float:
    return max(
        abs(hetglmm.glmm(f"basal ~ {pair} + ({pair} | study)", table).fit(n_quad=1).llf - loglik)
        for pair, loglik in case["loglik_polished"].items()
    )


def lasso_gap(case: Case, table: pd.DataFrame) -> float:
    model = hetglmm.penalized_glmm("basal ~ .", table.drop(columns="study"), penalty="lasso")
    return max(
        abs(model.fit(lam=(float(lam), 0.0)).llf - loglik) for lam, loglik in case["loglik"].items()
    )


def counts_gap(case: Case, table: pd.DataFrame) -> float:
    fit = hetglmm.glmm(case["formula"], table, family="negativebinomial").fit(n_quad=1)
    return abs(fit.llf - case["loglik"])


def cure_gap(case: Case, table: pd.DataFrame) -> float:
    fit = curetree.mixture_cure(case["formula"], table).fit()
    parts = ("incidence", "latency")
    gaps = [fit.params[f"{part}:{name}"] - b for part in parts for name, b in case[part].items()]
    return max(map(abs, gaps + ([fit.llf - case["loglik"]] if "loglik" in case else [])))


def gap_row(task: str, case: Case, gap: Callable[[Case, pd.DataFrame], float], most: float) -> Row:
    path = EXTRA_DATA / case["data"]
    software = case["software"]
    if isinstance(software, dict):
        software = " ".join(next(iter(software.items()))) + ", corrected" * ("modified" in software)
    row = partial(Row, f"Largest gap, {task}", target=f"{most:.0e}", peers=f"{software} (recorded)")
    if not path.exists():
        return row(f"needs {path.name} in the folder EXTRA_DATA", met=None)
    found = gap(case, load_basal(path) if path.suffix == ".RData" else pd.read_csv(path))
    return row(f"{found:.1e}", met=found <= most)


@benchmark("agreement")
def recorded_fits() -> Iterator[Row]:
    fits = cases("recorded/extra_data")
    yield gap_row("log-likelihoods of the 50 basal pairs", fits["basal_pairs"], pairs_gap, 1e-5)
    yield gap_row("log-likelihoods of the basal lasso", fits["basal_lasso"], lasso_gap, 1e-4)
    yield gap_row("negative binomial log-likelihood", fits["salamanders"], counts_gap, 1e-4)
    for name, case in fits["cure"].items():
        yield gap_row(f"cure model with {name}", case, cure_gap, 1e-4 if name == "aft" else 1e-5)
