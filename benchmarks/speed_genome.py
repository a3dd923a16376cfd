"""The time and memory to screen every pair of a whole genome, and in many studies."""

import math
import time
from collections.abc import Iterator

import pandas as pd

import hetglmm
from benchmarks.harness import FIRST_SEED, Row, benchmark, peak_megabytes, speed_row


def screen(
    n_genes: int, n_jobs: int, n_studies: int = 4, n_pairs: int = 10
) -> tuple[float, pd.DataFrame]:
    """The seconds that the public call takes, and its pairs."""
    table = hetglmm.datasets.simulate_expression(1000, n_genes, n_studies, n_pairs, rng=FIRST_SEED)
    start = time.perf_counter()
    pairs = hetglmm.screen_pairs(table.iloc[:, 2:], table.basal, table.study, n_jobs=n_jobs)
    return time.perf_counter() - start, pairs


@benchmark("S9")
def whole_genome(n_genes: int = 20_000) -> Iterator[Row]:
    screen(200, 1)
    (one_core, pairs), (two_cores, same_pairs) = screen(n_genes, 1), screen(n_genes, 2)
    pd.testing.assert_frame_equal(pairs, same_pairs)
    task = f"Screen {n_genes:,} genes ({math.comb(n_genes, 2) / 1e6:.0f} million pairs)"
    yield speed_row(f"{task}, 1,000 samples, one core", one_core, 60, {})
    ratio = one_core / two_cores
    yield Row("The same on two cores", f"{ratio:.2f}x ({two_cores:.3g} s)", "1.7x", ratio >= 1.7)
    peak = peak_megabytes(f"from benchmarks.speed_genome import screen\nscreen({n_genes}, 2)")
    yield Row("Peak memory, with the table", f"{peak / 1024:.2f} GB", "1.5 GB", peak <= 1.5 * 1024)


@benchmark("S20")
def many_studies(n_genes: int = 2000) -> Iterator[Row]:
    screen(200, 1)
    seconds, _ = screen(n_genes, 1, n_studies=20, n_pairs=0)
    task = f"Screen {n_genes:,} genes, 1,000 samples in 20 studies, 0 true pairs, one core"
    yield speed_row(task, seconds, 5, {})
