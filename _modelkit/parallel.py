"""Ordered parallel maps with a progress bar."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from joblib import Parallel, delayed
from tqdm.auto import tqdm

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
) -> Iterator[Outcome]:
    """Yield `work(item)` in order, on threads unless `joblib.parallel_config` says otherwise."""
    run = Parallel(n_jobs=n_jobs, prefer="threads", return_as="generator")
    return with_progress(run(delayed(work)(item) for item in items), len(items), label, progress)
