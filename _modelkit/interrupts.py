"""Ctrl-C, which Python sees only between calls of compiled code."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")

# Multiplications that take some hundredths of a second, beside which a thread costs nothing.
_LONG = 1e8


def interruptibly(work: float, function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function of about `work` multiplications: if that is long, wait for it in a thread.

    An interrupted call runs on to its end unseen, so it must write to no array that outlives it.
    """
    if work < _LONG:
        return function(*arguments)
    outcome: Future[Result] = Future()

    def call() -> None:
        try:
            outcome.set_result(function(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    # An executor's thread would hold up the exit of the program.
    threading.Thread(target=call, daemon=True).start()
    return outcome.result()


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
