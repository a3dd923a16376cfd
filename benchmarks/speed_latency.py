"""The time to fit cure models to many rows, and with a Weibull latency."""

from collections.abc import Iterator

import curetree
from benchmarks.harness import FIRST_SEED, Row, benchmark, duration, run_peer, speed_row, timed
from benchmarks.speed_cure import e1684, tree_formula
from curetree.datasets import simulate


@benchmark("S12")
def many_rows() -> Iterator[Row]:
    for n, limit, peers in (10_000, 0.1, {"smcure (recorded)": 77.0}), (1_000_000, 15, {}):
        table = simulate(1, n, FIRST_SEED)

        def fit(table=table):
            return curetree.mixture_cure(tree_formula(table, "logit"), table).fit()

        seconds, result = timed(fit, repeats=5 if peers else 1)
        row = speed_row(f"Logit and Cox, {n:,} rows", seconds, limit, peers)
        yield row._replace(met=row.met and result.converged)


@benchmark("S14")
def weibull() -> Iterator[Row]:
    covariates = ["TRT", "SEX", "AGE"]
    table, name = e1684()
    table = table[["FAILTIME", "FAILCENS", *covariates]].dropna()
    formula = "Surv(FAILTIME, FAILCENS) ~ TRT + SEX + AGE | weibull(TRT, SEX, AGE)"
    seconds, result = timed(lambda: curetree.mixture_cure(formula, table).fit(), repeats=21)
    peer = run_peer(
        "weibull_cure", table, time_name="FAILTIME", event_name="FAILCENS", covariates=covariates
    )
    ratio, gain = peer["seconds"] / seconds, result.llf - peer["loglik"]
    yield Row(
        f"Weibull cure model, {name}",
        f"{duration(seconds)}: {ratio:.1f}x",
        "20x",
        ratio >= 20 and gain > -1e-6,
        f"lifelines {duration(peer['seconds'])}, log-likelihood lower by {gain:.1e}",
    )
