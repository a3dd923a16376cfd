"""How often default penalized fits converge. `calibration/mixed.py` judges the unpenalized."""

import warnings
from collections.abc import Iterator

import hetglmm
from benchmarks.harness import Row, benchmark, seeds

PENALIZED = [
    ("binomial", "mcp", "diagonal"),
    ("poisson", "mcp", "diagonal"),
    ("gaussian", "mcp", "diagonal"),
    ("binomial", "ridge", "shared"),
]


def penalized_fit_converges(family: str, penalty: str, cov: str, seed: int) -> bool:
    table = hetglmm.datasets.simulate_studies(300, 6, 5, sd=0.5, family=family, rng=seed)
    slopes = " + ".join(table.attrs["predictors"])
    formula = f"y ~ {slopes} + ({slopes} | study)"
    with warnings.catch_warnings(action="ignore"):
        model = hetglmm.penalized_glmm(formula, table, family=family, penalty=penalty, cov=cov)
        return model.fit().converged


@benchmark("A12-penalized")
def penalized_convergence() -> Iterator[Row]:
    for model in PENALIZED:
        count = sum(penalized_fit_converges(*model, seed) for seed in seeds(1000))
        task = f"Fits that converge, {', '.join(model)}"
        yield Row(task, f"{count:,} of 1,000", "995", count >= 995)
