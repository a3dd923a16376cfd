"""How well the default tree recovers the probability of being uncured, on held-out rows."""

import functools
import time
from collections.abc import Iterator

import numpy as np
import pandas as pd

import curetree
from benchmarks.harness import FIRST_SEED, Row, benchmark, mean_with_error, seeds, speed_row
from benchmarks.reproduction.aselisewine import accuracy
from benchmarks.reproduction.published import published
from benchmarks.speed_cure import tree_formula
from curetree.datasets import simulate

REPLICATES = 200


@functools.cache
def held_out_scores(scenario: int) -> pd.DataFrame:
    """Each replicate has 600 rows to fit, and 300 to test."""
    return pd.DataFrame(accuracy("tree", (scenario, 900), seed) for seed in seeds(REPLICATES))


@benchmark("A6")
def squared_error() -> Iterator[Row]:
    paper = published("aselisewine-1")["uncured_mse cart"]
    for scenario, target in enumerate([0.009, 0.011, 0.022, 0.062], 1):
        mean, text = mean_with_error(held_out_scores(scenario).test_mse)
        task, peer = f"Tree, test MSE, scenario {scenario}", paper[scenario, 900]
        yield Row(task, text, str(target), mean <= target, f"the paper's tree {peer}")


@benchmark("A7")
def discrimination() -> Iterator[Row]:
    paper = published("aselisewine-2")["test_auc cart"]
    for scenario, target in enumerate([0.965, 0.93, 0.93, 0.925], 1):
        mean, text = mean_with_error(held_out_scores(scenario).test_auc)
        task, peer = f"Tree, test AUC, scenario {scenario}", paper[scenario, 900]
        yield Row(task, text, str(target), mean >= target, f"the paper's tree {peer}")


def noise_table(columns: int, seed: int) -> pd.DataFrame:
    """600 patients whose chance of cure depends on no covariate, though their hazard does."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(600, columns))).rename(columns=lambda j: f"z{j + 1}")
    onset = rng.exponential(size=600) / np.exp(0.5 * table.z1.to_numpy())
    onset[rng.random(600) < 0.45] = np.inf
    censoring = rng.uniform(0, 20, 600)
    return table.assign(time=np.minimum(onset, censoring), event=onset <= censoring)


@benchmark("A9")
def splits_on_noise() -> Iterator[Row]:
    for columns in 2, 10:
        tables = (noise_table(columns, seed) for seed in seeds(REPLICATES))
        trees = (curetree.mixture_cure(tree_formula(table), table).fit().tree for table in tables)
        share, text = mean_with_error((tree.n_leaves == 1 for tree in trees), 3)
        yield Row(f"Tree, no split on {columns} noise covariates", text, "0.9", share >= 0.9, "")


@benchmark("S13")
def large_sample() -> Iterator[Row]:
    small, table = simulate(4, 600, FIRST_SEED), simulate(4, 100_000, FIRST_SEED)
    rng = np.random.default_rng(FIRST_SEED + 1)
    table = table.assign(**{f"z{j}": rng.normal(size=len(table)) for j in range(6, 11)})
    curetree.mixture_cure(tree_formula(small), small).fit()  # loads the compiled code
    start = time.perf_counter()
    curetree.mixture_cure(tree_formula(table), table).fit()
    seconds = time.perf_counter() - start
    yield speed_row("Tree, 100,000 rows, scenario 4 with 5 noise covariates", seconds, 30, {})
