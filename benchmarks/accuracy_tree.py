"""How well the default tree recovers the probability of being uncured, on held-out rows."""

import functools
from collections.abc import Iterator

import numpy as np
from sklearn.metrics import roc_auc_score

import curetree
from benchmarks.harness import Row, benchmark, mean_with_error, seeds
from benchmarks.speed_cure import tree_formula
from curetree.datasets import simulate

REPLICATES = 200


@functools.cache
def held_out_scores(scenario: int) -> np.ndarray:
    """MSE and AUC for each replicate: 600 rows to fit, and 300 to test."""
    scores = []
    for seed in seeds(REPLICATES):
        table = simulate(scenario, 900, seed)
        test = table[600:]
        fit = curetree.mixture_cure(tree_formula(table), table[:600]).fit()
        uncured = fit.predict(test, which="uncured")
        error = np.mean((uncured - test.uncured_probability) ** 2)
        scores.append((error, roc_auc_score(1 - test.cured, uncured)))
    return np.transpose(scores)


@benchmark("A6")
def squared_error() -> Iterator[Row]:
    cases = [(1, 0.009, 0.0675), (2, 0.011, 0.0357), (3, 0.022, 0.0651), (4, 0.062, 0.0620)]
    for scenario, target, paper in cases:
        mean, text = mean_with_error(held_out_scores(scenario)[0])
        task = f"Tree, test MSE, scenario {scenario}"
        yield Row(task, text, str(target), mean <= target, f"the paper's tree {paper:.4f}")


@benchmark("A7")
def discrimination() -> Iterator[Row]:
    cases = [(1, 0.965, 0.903), (2, 0.93, 0.884), (3, 0.93, 0.872), (4, 0.925, 0.876)]
    for scenario, target, paper in cases:
        mean, text = mean_with_error(held_out_scores(scenario)[1])
        task = f"Tree, test AUC, scenario {scenario}"
        yield Row(task, text, str(target), mean >= target, f"the paper's tree {paper}")
