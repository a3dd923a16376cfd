"""How well the stack recovers the probability of being uncured, on held-out rows."""

import functools
from collections.abc import Iterator

import numpy as np
from joblib import parallel_config

import curetree
from _modelkit.numerics.parallel import parallel_map
from benchmarks.harness import Row, benchmark, mean_with_error, seeds
from benchmarks.speed_cure import tree_formula
from curetree.datasets import simulate

REPLICATES = 100


def held_out_error(scenario: int, seed: int) -> tuple[float, bool]:
    """The MSE on 300 rows after a fit to 600, and whether that fit converged."""
    table = simulate(scenario, 900, seed)
    test = table[600:]
    fit = curetree.mixture_cure(tree_formula(table).replace("tree(", "stack("), table[:600]).fit()
    error = np.mean((fit.predict(test, which="uncured") - test.uncured_probability) ** 2)
    return error, fit.converged


@benchmark("A8")
def squared_error() -> Iterator[Row]:
    cases = [(1, 0.004, 0.018), (2, 0.005, 0.0223), (3, 0.012, 0.0651), (4, 0.047, 0.0477)]
    for scenario, target, paper in cases:
        work = functools.partial(held_out_error, scenario)
        with parallel_config("loky"):
            scores = list(parallel_map(work, list(seeds(REPLICATES)), label="stack", n_jobs=2))
        errors, converged = np.transpose(scores)
        mean, text = mean_with_error(errors)
        task = f"Stack, test MSE, scenario {scenario} ({converged.sum():.0f} fits converged)"
        yield Row(task, text, str(target), mean <= target, f"the paper's best {paper}")
