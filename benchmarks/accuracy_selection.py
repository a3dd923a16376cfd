"""What the default penalized fit selects, and how well it predicts a study it has not seen."""

import functools
import itertools
from collections.abc import Iterator

import pandas as pd

import hetglmm
from benchmarks.harness import FIRST_SEED, Row, benchmark, extra_data, mean_with_error, seeds
from benchmarks.speed_selection import basal
from hetglmm.datasets import simulate_expression, simulate_studies

# Effect, predictors, studies and SD, in the order of Tables 4 and 5 of Rashid et al. (2020).
CELLS = list(itertools.product((1.0, 2.0), (10, 50), (5, 10), (1.0, 2.0)))
PAPER_TRUE = [1.80, 1.44, 1.96, 1.71, 1.82, 1.47, 1.86, 1.51, 2, 1.88, 2, 1.97, 2, 1.94, 2, 1.97]
PAPER_MEAN_FALSE = 0.66


@functools.cache
def selections(cell: int) -> pd.DataFrame:
    """For each replicate: true and false variables, and the percentage of false slopes."""
    effect, p, k, sd = CELLS[cell]
    counts, true = [], {"x1", "x2"}
    for seed in seeds():
        table = simulate_studies(500, p, k, effects=[effect] * 2, sd=sd, rng=seed + 1000 * cell)
        scope = {"names": table.attrs["predictors"]}
        formula = "y ~ cols(names) + (cols(names) | study)"
        fit = hetglmm.penalized_glmm(formula, table, eval_env=scope).fit()
        kept, slopes = set(fit.selected), set(fit.selected_random)
        counts.append((len(kept & true), len(kept - true), 100 * len(slopes - true) / (p - 2)))
    return pd.DataFrame(counts, columns=["true", "false", "slopes"])


def overall(column: str) -> tuple[float, str]:
    return mean_with_error(pd.concat(map(selections, range(len(CELLS))))[column], 3)


@benchmark("A1")
def true_variables() -> Iterator[Row]:
    for cell, paper in enumerate(PAPER_TRUE):
        found = selections(cell)["true"]
        mean, text = mean_with_error(found, 2)
        task = "True variables of 2: effect {:g}, p = {}, K = {}, SD {:g}".format(*CELLS[cell])
        yield Row(task, text, f"{paper:.2f}", bool(mean + 2 * found.sem() >= paper), "the paper")
    mean, text = overall("true")
    yield Row("True variables of 2, all cells", text, "1.9", mean >= 1.9)


@benchmark("A2")
def false_variables() -> Iterator[Row]:
    mean, text = overall("false")
    limit = PAPER_MEAN_FALSE / 2
    peers = f"the paper {PAPER_MEAN_FALSE}"
    yield Row("False variables, all cells", text, f"{limit}", mean <= limit, peers)


@benchmark("A3")
def false_slopes() -> Iterator[Row]:
    mean, text = overall("slopes")
    yield Row("False random slopes (%), all cells", text, "1", mean <= 1.0, "glmmPen 2 to 7")


def mean_briers(formula: str, table: pd.DataFrame) -> pd.Series:
    scope = {"names": table.columns.drop([formula.split()[0], "study", "sample"], errors="ignore")}
    scores = hetglmm.leave_one_study_out(formula, table, eval_env=scope).scores
    return scores["brier"].groupby(level="method", sort=False).mean()


@benchmark("A5")
def held_out_studies() -> Iterator[Row]:
    table, name = basal()
    brier = mean_briers("basal ~ cols(names) + (cols(names) | study)", table)
    peers = "; ".join(f"{method} {value:.4f}" for method, value in brier.iloc[2:].items())
    for method, limit in [("glmm", min(0.150, brier["pooled"])), ("glmm_ridge", 0.125)]:
        task, value = f"Held-out Brier score, {name}, {method}", brier[method]
        yield Row(task, f"{value:.4f}", f"{limit:.4f}", bool(value <= limit), peers)

    table, name = extra_data(
        "glioma_gbm.csv.gz",
        lambda: simulate_expression(502, 324, 5, rng=FIRST_SEED).rename(columns={"basal": "label"}),
    )
    brier = mean_briers("label ~ tsp(names) + (tsp | study)", table)
    peers = "; ".join(f"{method} {value:.4f}" for method, value in brier.iloc[1:].items())
    value, limit = brier["glmm"], brier["pooled"]
    task = f"Held-out Brier score, {name}, glmm"
    yield Row(task, f"{value:.4f}", f"{limit:.4f}", bool(value <= limit), peers)
