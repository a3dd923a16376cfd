"""How every numerical kernel is compiled, and the array types that kernels take."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import event
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    # Reordered sums let loops vectorise. NaN and infinity keep their meaning: guards rely on it.
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
}


def kernel(function: Function) -> Function:
    """Compile on first use, cache on disk, release the GIL, and divide by zero as NumPy does."""
    compiled: Any = numba.njit(**_OPTIONS)(function)
    # With no writable cache folder anywhere, each process compiles for itself.
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


def inlined(compiled: Function) -> Function:
    """Copy a kernel into its callers. For short loops, passing the arrays is most of the work."""
    compiled.targetoptions["forceinline"] = True  # type: ignore[attr-defined]
    return compiled


def floats(values: ArrayLike) -> Floats:
    """The one float layout kernels take: read-only or strided arrays would compile again."""
    array = np.asarray(values, np.float64, order="C")
    return array if array.flags.writeable else array.copy()


def ints(values: ArrayLike) -> Ints:
    """The one integer layout kernels take."""
    array = np.asarray(values, np.int64, order="C")
    return array if array.flags.writeable else array.copy()


class _CompileNotice(event.Listener):
    """Explains the pause of a first fit, once in a process."""

    shown = False

    def on_start(self, started: event.Event) -> None:
        package = str(started.data["dispatcher"].py_func.__module__).partition(".")[0]
        if package in ("hetglmm", "curetree") and not self.shown:
            self.shown = True
            print(f"{package}: compiling for this machine; later runs skip this.", file=sys.stderr)

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _CompileNotice())
