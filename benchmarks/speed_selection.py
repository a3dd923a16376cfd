"""The time to select effects and to screen pairs, for the whole public call."""

from collections.abc import Iterator

import pandas as pd

import hetglmm
from benchmarks.harness import (
    FIRST_SEED,
    Row,
    benchmark,
    extra_data,
    run_peer,
    run_r,
    speed_row,
    timed,
)
from hetglmm.datasets import simulate_expression, simulate_studies


def paper_design(p: int, k: int) -> tuple[pd.DataFrame, str]:
    return extra_data(
        f"sim/logistic_n500_p{p}_k{k}.csv", lambda: simulate_studies(500, p, k, rng=FIRST_SEED)
    )


def basal() -> tuple[pd.DataFrame, str]:
    def stand_in() -> pd.DataFrame:
        table = simulate_studies(938, 50, 4, effects=[1.0] * 8, sd=0.5, rng=FIRST_SEED)
        return table.assign(**(table.iloc[:, 2:] > 0).astype(int)).rename(columns={"y": "basal"})

    return extra_data("basal.csv", stand_in)


def glioma() -> tuple[pd.DataFrame, str]:
    return _expression("glioma_gbm.csv.gz", "label", 502, 324, 5)


def immunotherapy() -> tuple[pd.DataFrame, str]:
    return _expression("immunotherapy.csv.gz", "response", 357, 1719, 8)


def _expression(file: str, response: str, *shape: int) -> tuple[pd.DataFrame, str]:
    return extra_data(
        file,
        lambda: simulate_expression(*shape, rng=FIRST_SEED).rename(columns={"basal": response}),
    )


def path_seconds(table: pd.DataFrame) -> float:
    formula = f"{table.columns[0]} ~ cols(names) + (cols(names) | study)"
    scope = {"names": table.columns[2:]}
    seconds, fit = timed(lambda: hetglmm.penalized_glmm(formula, table, eval_env=scope).fit())
    assert fit.converged
    return seconds


@benchmark("S1")
def ten_predictors() -> Iterator[Row]:
    for k, glmmpen in [(5, 236), (10, 443)]:
        table, name = paper_design(10, k)
        peers = {"glmmPen (recorded)": glmmpen, "glmmsel (recorded)": 0.8}
        yield speed_row(f"Tuned path, {name}", path_seconds(table), 0.2, peers)


@benchmark("S2")
def fifty_predictors() -> Iterator[Row]:
    table, name = paper_design(50, 10)
    peers = {"glmmPen (published)": 8 * 3600, "glmmsel (recorded)": 29}
    yield speed_row(f"Tuned path, {name}", path_seconds(table), 0.5, peers)


@benchmark("S3")
def basal_path() -> Iterator[Row]:
    table, name = basal()
    yield speed_row(f"Tuned path, {name}", path_seconds(table), 1.0, {})


@benchmark("S21")
def resampled_signature() -> Iterator[Row]:
    table, name = immunotherapy()
    scope = {"names": table.columns.drop(["response", "study", "sample"], errors="ignore")}
    formula = "response ~ tsp(names) + (tsp | study)"
    seconds, fit = timed(lambda: hetglmm.penalized_glmm(formula, table, eval_env=scope).fit())
    yield speed_row(f"The default fit, {name}", seconds, 0.3, {})
    seconds, _ = timed(lambda: fit.bootstrap(200, rng=FIRST_SEED, progress=False), repeats=1)
    yield speed_row("200 bootstrap resamples of it", seconds, 60, {})


@benchmark("S8")
def screening() -> Iterator[Row]:
    n_pairs = 302 * 301 // 2
    for planted in (10, 0):
        table = simulate_expression(1000, 302, n_pairs=planted, rng=FIRST_SEED)
        genes = table.iloc[:, 2:]
        seconds, best = timed(lambda t=table, g=genes: hetglmm.screen_pairs(g, t.basal, t.study))
        columns = {
            f"p{j}": (genes[a] > genes[b]).astype(float)
            for j, (a, b, *_) in enumerate(best.itertuples(index=False))
        }
        sample = pd.DataFrame({"y": table.basal, "study": table.study, **columns})
        peers = {
            "glmm (50 pairs, scaled up)": n_pairs * run_peer("glmm_pairs", sample)["seconds"],
            "lme4 (50 pairs, scaled up)": n_pairs * run_r("lme4_pairs", sample)["seconds"],
        }
        yield speed_row(
            f"Screen 302 genes, 1,000 samples, {planted} true pairs", seconds, 0.5, peers
        )
