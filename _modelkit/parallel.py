"""Ordered parallel maps with a progress bar."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from joblib import Parallel, delayed
from tqdm import tqdm

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def with_progress(
    items: Iterable[Item], total: int, label: str, progress: bool | None
) -> Iterator[Item]:
    """Yield `items` under a bar. By default it shows in terminals and notebooks, after a second."""
    shown = (sys.stderr.isatty() or "ipykernel" in sys.modules) if progress is None else progress
    delay = 1.0 if progress is None else 0.0
    yield from tqdm(items, total=total, desc=label, disable=not shown, delay=delay, leave=False)


def parallel_map(
    work: Callable[[Item], Outcome],
    items: Sequence[Item],
    *,
    label: str,
    n_jobs: int | None = None,
    progress: bool | None = None,
    prefer: str = "threads",
) -> Iterator[Outcome]:
    """Yield `work(item)` in order, on `prefer` unless `joblib.parallel_config` says otherwise.

    Keep the data in `work` and the items small: a cluster gets `work` once for each worker.
    """
    # The dask backend ignores n_jobs, and would spread the loops inside a task over the cluster.
    backend = "sequential" if n_jobs == 1 else None
    run = Parallel(n_jobs, backend, prefer=prefer, return_as="generator")
    shared = _Shared(work)
    outcomes = run(delayed(_Shared.apply)(shared, item) for item in items)
    return with_progress(outcomes, len(items), label, progress)


class _Shared:
    """Work as an argument. Dask sends a function with every task, but a large argument once."""

    def __init__(self, work: Callable[[Any], Any]) -> None:
        self.work = work

    def __sizeof__(self) -> int:
        # Large enough for joblib to scatter it, and too small to tie all tasks to one worker.
        return 10_000

    def apply(self, item: Any) -> Any:
        return self.work(item)
