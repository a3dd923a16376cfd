"""Ctrl-C during compiled code."""

import signal
import threading

import pytest

from _modelkit.interrupts import interruptibly, plain_interrupts


def test_a_long_call_gives_its_result_or_its_error():
    assert interruptibly(1e12, divmod, 7, 2) == (3, 1)
    with pytest.raises(ZeroDivisionError):
        interruptibly(1e12, divmod, 7, 0)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_the_caller_does_not_wait_for_an_interrupted_call():
    released, finished = threading.Event(), threading.Event()

    def long_call():
        released.wait(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait(10)
        finished.set()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            interruptibly(1e12, long_call)
        assert not finished.is_set()
    finally:
        released.set()
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("cause", "seen"), [(KeyboardInterrupt, KeyboardInterrupt), (MemoryError, SystemError)]
)
def test_only_an_interrupt_is_unwrapped(cause, seen):
    with pytest.raises(seen), plain_interrupts():
        raise SystemError from cause
