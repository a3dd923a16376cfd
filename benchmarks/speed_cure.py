"""The time to fit and bootstrap cure models, for the whole public call."""

from collections.abc import Iterator

import pandas as pd

import curetree
from benchmarks.harness import FIRST_SEED, Row, benchmark, extra_data, seeds, speed_row, timed
from curetree.datasets import simulate


def tree_formula(table: pd.DataFrame, incidence: str = "tree") -> str:
    covariates = ", ".join(table.filter(regex=r"^z\d+$"))
    return f"Surv(time, event) ~ {incidence}({covariates}) | cox({covariates})"


def e1684() -> tuple[pd.DataFrame, str]:
    def stand_in() -> pd.DataFrame:
        names = {"time": "FAILTIME", "event": "FAILCENS", "z1": "TRT", "z2": "SEX", "z3": "AGE"}
        return simulate(4, 284, FIRST_SEED).rename(columns=names)

    return extra_data("e1684.csv", stand_in)


@benchmark("S10")
def logit_and_cox() -> Iterator[Row]:
    table, name = e1684()
    formula = "Surv(FAILTIME, FAILCENS) ~ TRT + SEX + AGE | TRT + SEX + AGE"
    seconds, _ = timed(lambda: curetree.mixture_cure(formula, table).fit())
    yield speed_row(f"Logit and Cox, {name}", seconds, 0.025, {"smcure (recorded)": 0.698})
    seconds, _ = timed(lambda: curetree.mixture_cure(formula, table).fit().bootstrap(100, rng=0))
    yield speed_row("The same with 100 bootstraps", seconds, 0.39, {"smcure (recorded)": 39.5})


@benchmark("S11")
def regrown_trees() -> Iterator[Row]:
    for scenario, limit, paper in [(1, 2, 403), (2, 1.5, 158), (3, 2.5, 178), (4, 12, 273)]:
        tables = [simulate(scenario, 600, seed) for seed in seeds(3)]

        def fit_all(tables: list[pd.DataFrame] = tables) -> None:
            for table in tables:
                curetree.mixture_cure(tree_formula(table), table).fit().bootstrap(100, rng=0)

        seconds = timed(fit_all, repeats=1)[0] / len(tables)
        task = f"Tree with 100 regrown bootstraps, scenario {scenario}"
        yield speed_row(task, seconds, limit, {"the paper (published)": paper})
