"""Ctrl-C during compiled code."""

import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from _modelkit.numerics.interrupts import interruptibly, plain_interrupts

ABANDONS_WORK = """
import signal, threading, time
from _modelkit.numerics.interrupts import interruptibly
from _modelkit.numerics.parallel import parallel_map

def work(seconds):
    if seconds:
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(seconds)
        print("finished", flush=True)

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.siginterrupt(signal.SIGINT, False)  # as polars does
try:
    {}
except {}:
    print("caught", flush=True)
"""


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


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("call", "caught", "status", "said"),
    [
        ("interruptibly(1e12, work, 0.5)", "KeyboardInterrupt", 0, "caught finished"),
        (
            "[*parallel_map(work, [0, 0.5], label='', n_jobs=2)]",
            "BaseException",
            0,
            "caught finished",
        ),
        ("interruptibly(1e12, work, 60)", "ValueError", -signal.SIGINT, ""),
    ],
)
def test_libraries_are_never_unloaded_under_abandoned_work(call, caught, status, said):
    command = [sys.executable, "-c", ABANDONS_WORK.format(call, caught)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (status, said.split())
