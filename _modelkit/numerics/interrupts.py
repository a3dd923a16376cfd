"""Ctrl-C, which Python sees only between calls of compiled code."""

import atexit
import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, TypeVar

Result = TypeVar("Result")

# Multiplications that take some hundredths of a second, beside which a thread costs nothing.
_LONG = 1e8
_PATIENCE = 0.05  # seconds

_exiting = threading.Event()
_at_work: list[threading.Thread] = []


def interruptibly(work: float, function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function of about `work` multiplications: if that is long, wait for it in a thread.

    An interrupted call runs on to its end unseen, so it must write to no array that outlives it.
    """
    _stop_if_exiting()
    if work < _LONG:
        return function(*arguments)
    outcome: futures.Future[Result] = futures.Future()

    def call() -> None:
        try:
            outcome.set_result(finished_before_exit(function, *arguments))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    # Importing polars makes the system resume any wait without a limit after Ctrl-C.
    while not outcome.done():
        futures.wait([outcome], _PATIENCE)
    return outcome.result()


def finished_before_exit(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function in a thread that Ctrl-C may leave behind.

    OpenBLAS frees its buffers as the process exits, which crashes or hangs a thread still in it.
    """
    thread = threading.current_thread()
    _at_work.append(thread)
    try:
        _stop_if_exiting()
        return function(*arguments)
    finally:
        _at_work.remove(thread)


def _stop_if_exiting() -> None:
    if _exiting.is_set() and threading.current_thread() in _at_work:
        raise KeyboardInterrupt


@atexit.register
def _wait_for_abandoned_work() -> None:
    # A script that leaves Ctrl-C uncaught ends by that signal, and no library frees anything.
    is_uncaught = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    if not _at_work or (is_uncaught and not hasattr(sys, "ps1")):
        return
    _exiting.set()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so a second Ctrl-C ends it in that way too
    while any(thread.is_alive() for thread in _at_work.copy()):
        time.sleep(_PATIENCE)
    _exiting.clear()  # Other exit handlers may fit models.


@contextlib.contextmanager
def plain_interrupts() -> Iterator[None]:
    """numba reports Ctrl-C as a SystemError if it comes while a kernel makes an array to return."""
    try:
        yield
    except SystemError as error:
        cause: BaseException | None = error
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise
