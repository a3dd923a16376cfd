"""The time to fit a cure model with centres, for the whole public call."""

from collections.abc import Iterator

import curetree
from benchmarks.harness import FIRST_SEED, Row, benchmark, speed_row, timed
from curetree.datasets import simulate_centres

FORMULA = "Surv(t, d) ~ logit(arm, age, (1 | centre)) | cox(arm, age, (1 | centre))"


@benchmark("S23")
def effects_in_both_parts() -> Iterator[Row]:
    table = simulate_centres(5000, 50, FIRST_SEED)
    seconds, _ = timed(lambda: curetree.mixture_cure(FORMULA, table).fit())
    yield speed_row(
        "Cure with centre effects in both parts, 5,000 patients in 50", seconds, 0.5, {}
    )
