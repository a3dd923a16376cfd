"""What the default penalized fit selects, and how well it predicts a study it has not seen."""

import functools
from collections.abc import Iterator

import pandas as pd

import hetglmm
from benchmarks.harness import FIRST_SEED, Row, benchmark, extra_data, mean_with_error, seeds
from benchmarks.reproduction.published import published
from benchmarks.reproduction.rashid import unknown_variables
from benchmarks.speed_selection import basal
from hetglmm.datasets import simulate_expression

# By effect, predictors, studies and SD.
PAPER = pd.concat(map(published, ["rashid-4", "rashid-5"])).astype(float)


@functools.cache
def selections(cell: tuple) -> pd.DataFrame:
    """For each replicate: true and false variables, and the percentage of false slopes."""
    scores = pd.DataFrame(unknown_variables("glmm", cell, seed) for seed in seeds())
    return scores.assign(slopes=100 * scores.false_slopes / (cell[1] - 2))


def overall(column: str) -> tuple[float, str]:
    return mean_with_error(pd.concat(map(selections, PAPER.index))[column], 3)


@benchmark("A1")
def true_variables() -> Iterator[Row]:
    for cell, paper in PAPER["true mcecm"].items():
        found = selections(cell)["true"]
        mean, text = mean_with_error(found, 2)
        task = "True variables of 2: effect {:g}, p = {}, K = {}, SD {:g}".format(*cell)
        yield Row(task, text, f"{paper:.2f}", bool(mean + 2 * found.sem() >= paper), "the paper")
    mean, text = overall("true")
    yield Row("True variables of 2, all cells", text, "1.9", mean >= 1.9)


@benchmark("A2")
def false_variables() -> Iterator[Row]:
    mean, text = overall("false")
    paper = round(PAPER["false mcecm"].mean(), 2)
    limit, peers = paper / 2, f"the paper {paper}"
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
