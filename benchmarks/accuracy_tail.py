"""The soft tail beside the zero tail: it must help a tree without leaving a real plateau."""

from collections.abc import Iterator

import numpy as np

import curetree
from benchmarks.harness import Row, benchmark, mean_with_error, seeds
from benchmarks.speed_cure import e1684, tree_formula
from curetree.datasets import simulate
from curetree.solver.kaplan_meier import kaplan_meier

TAILS = ("soft", "zero")


def squared_error(tail: str, seed: int) -> float:
    table = simulate(1, 900, seed)
    fit = curetree.mixture_cure(tree_formula(table), table[:600], tail=tail).fit()
    test = table[600:]
    return np.mean((fit.predict(test, which="uncured") - test.uncured_probability) ** 2)


@benchmark("tail")
def tails() -> Iterator[Row]:
    """The targets are the figures of a tuned rule that multiplies the last hazard by 1.3."""
    soft, zero = (mean_with_error(squared_error(tail, s) for s in seeds()) for tail in TAILS)
    task = "Soft tail: tree's test MSE, scenario 1"
    yield Row(task, soft[1], "0.0078", soft[0] <= 0.0078, f"zero tail {zero[1]}")

    table, name = e1684()
    terms = "TRT, SEX, AGE"
    for incidence in "tree", "logit":
        formula = f"Surv(FAILTIME, FAILCENS) ~ {incidence}({terms}) | cox({terms})"
        models = [curetree.mixture_cure(formula, table, tail=tail) for tail in TAILS]
        with_soft, with_zero = (model.fit().cure_fraction for model in models)
        plateau = kaplan_meier(models[0].problem.rows).survival[-1]
        yield Row(
            f"Soft tail: cure fraction on {name}, {incidence}",
            f"{with_soft:.3f}",
            f"as near the plateau ({plateau:.2f}) as 0.25, to two decimals",
            abs(round(with_soft, 2) - plateau) <= abs(0.25 - plateau),
            f"zero tail {with_zero:.3f}",
        )
