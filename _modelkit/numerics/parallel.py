"""Ordered parallel maps with a progress bar."""

import contextlib
import io
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from joblib import Parallel, delayed, wrap_non_picklable_objects
from tqdm import tqdm

from _modelkit.numerics.interrupts import finished_before_exit

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def with_progress(
    items: Iterable[Item], total: int, label: str, progress: bool | None
) -> Iterator[Item]:
    """Yield `items` under a bar. By default it shows in terminals and notebooks, after a second."""
    is_open = _is_open(sys.stderr)
    is_terminal = is_open and getattr(sys.stderr, "isatty", bool)()
    shown = (is_terminal or "ipykernel" in sys.modules) if progress is None else progress
    if is_open and shown:
        delay = 1.0 if progress is None else 0.0
        items = tqdm(items, total=total, desc=label, delay=delay, leave=False)
    yield from items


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
    if not (_is_open(sys.stdout) and _is_open(sys.stderr)):
        prefer = "threads"  # joblib's worker processes do not start without these streams
    try:
        run = Parallel(n_jobs, backend, prefer=prefer, return_as="generator")
    except ValueError:
        # The multiprocessing backend returns only lists, and pickles no local functions.
        shared = _Shared(wrap_non_picklable_objects(work, keep_wrapper=False))
        sent = with_progress(items, len(items), label, progress)
        return iter(Parallel(n_jobs)(delayed(_Shared.apply)(shared, item) for item in sent))
    shared = _Shared(work)
    with contextlib.ExitStack() as stand_ins:  # for callers who insist on processes
        if not _is_open(sys.stdout):
            stand_ins.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if not _is_open(sys.stderr):
            stand_ins.enter_context(contextlib.redirect_stderr(io.StringIO()))
        outcomes = run(delayed(_Shared.apply)(shared, item) for item in items)
    return with_progress(outcomes, len(items), label, progress)


def _is_open(stream: Any) -> bool:
    """Under pythonw, and in some services, a standard stream is None."""
    return stream is not None and not getattr(stream, "closed", False)


class _Shared:
    """Work as an argument. Dask sends a function with every task, but a large argument once."""

    def __init__(self, work: Callable[[Any], Any]) -> None:
        self.work = work

    def __sizeof__(self) -> int:
        # Large enough for joblib to scatter it, and too small to tie all tasks to one worker.
        return 10_000

    def apply(self, item: Any) -> Any:
        return finished_before_exit(self.work, item)
