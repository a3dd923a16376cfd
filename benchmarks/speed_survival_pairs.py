"""The time to screen every pair of a whole genome against survival."""

import time
from collections.abc import Iterator

import hetglmm
from benchmarks.harness import FIRST_SEED, Row, benchmark, speed_row


def screen(n_genes: int, n_studies: int, n_pairs: int, effect: float) -> float:
    """The seconds that the public call takes on one core."""
    table = hetglmm.datasets.simulate_expression(
        1000, n_genes, n_studies, n_pairs, effect=effect, family="cox", rng=FIRST_SEED
    )
    start = time.perf_counter()
    hetglmm.screen_pairs(table.iloc[:, 3:], table[["time", "event"]], table.study, n_jobs=1)
    return time.perf_counter() - start


@benchmark("S19")
def whole_genome(n_genes: int = 20_000) -> Iterator[Row]:
    screen(200, 4, 0, 0.0)
    for signal, n_studies, n_pairs, effect in (
        ("10 true pairs", 4, 10, 1.0),
        ("10 weak pairs", 4, 10, 0.4),
        ("no signal", 4, 0, 0.0),
        ("no signal", 20, 0, 0.0),
    ):
        task = f"Screen {n_genes:,} genes against survival, 1,000 samples in {n_studies} studies"
        seconds = screen(n_genes, n_studies, n_pairs, effect)
        yield speed_row(f"{task}, {signal}, one core", seconds, 60, {})
