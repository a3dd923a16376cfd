"""How the time and memory of a call grow when its input is ten times as large."""

import copy
import functools
import gc
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt

from benchmarks.harness import Row, duration

TIME_GROWTH, MEMORY_GROWTH = 13, 10
# Quick calls are repeated for this long, and the quickest counts.
PATIENCE = 0.2


class Cost(NamedTuple):
    seconds: float
    megabytes: float


@functools.cache
def cost(call: Callable[[], Any]) -> Cost:
    """Processor time, and the peak of what Python, NumPy and the compiled kernels allocate."""
    gc.collect()
    tracemalloc.start()
    try:
        call()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    seconds: list[float] = []
    while sum(seconds) < PATIENCE:
        start = time.process_time()
        call()
        seconds.append(time.process_time() - start)
    return Cost(min(seconds), peak / 2**20)


def afresh(results: Any) -> Any:
    """The same results, without what earlier calls have worked out."""
    return type(results)(results.model, copy.copy(results.record))


def drawn(figure: Any) -> None:
    figure.canvas.draw()
    plt.close(figure)


def saved_and_loaded(results: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        results.save(path := Path(folder) / "model")
        return results.load(path)


def growth_row(
    task: str, usual: Callable[[], Any], tenfold: Callable[[], Any], *, power: int = 1
) -> Row:
    """The same call at a usual size and at ten times it, against the rule for growth.

    The job itself needs work that grows as this `power` of the size.
    """
    most_time, most_memory = (limit * 10 ** (power - 1) for limit in (TIME_GROWTH, MEMORY_GROWTH))
    usual()  # Compiling and importing are not part of the cost.
    small, large = cost(usual), cost(tenfold)
    slower, bigger = large.seconds / small.seconds, large.megabytes / small.megabytes
    return Row(
        task,
        f"{slower:.1f}x time, {bigger:.1f}x memory",
        f"{most_time}x, {most_memory}x",
        round(slower, 1) <= most_time and round(bigger, 1) <= most_memory,
        f"{duration(small.seconds)} to {duration(large.seconds)}; "
        f"{small.megabytes:.3g} to {large.megabytes:.3g} MB",
    )
