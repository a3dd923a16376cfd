"""The time to select in a Cox model, on the design of Heiling et al. (arXiv:2504.00755)."""

from collections.abc import Iterator

from benchmarks.accuracy_survival import CELLS, fit, simulate
from benchmarks.harness import FIRST_SEED, Row, benchmark, speed_row, timed


@benchmark("S18")
def speed() -> Iterator[Row]:
    for p, limit, hours in [(100, 2, 2), (500, 10, 14)]:
        tables = [simulate(p, *cell, FIRST_SEED) for cell in CELLS]
        runs = [timed(lambda t=table: fit(t), repeats=1) for table in tables]
        assert all(results.converged for _, results in runs)
        task = f"Survival selection, {p} random slopes, the slowest of {len(CELLS)} designs"
        peers = {"phmmPen (published, at its fastest)": 3600 * hours}
        yield speed_row(task, max(seconds for seconds, _ in runs), limit, peers)
