"""How every numerical kernel is compiled, and the array types that kernels take."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numba.core import event
from numpy.typing import ArrayLike, NDArray

from _modelkit.numerics.kernel_cache import KernelCache
from _modelkit.numerics.pipeline import Compiler, Kernel

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Arrays = tuple[np.ndarray, ...]  # numba takes a plain tuple sooner than a named one

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {
    "nopython": True,
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    # Reordered sums let loops vectorise. NaN and infinity keep their meaning: guards rely on it.
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
}


def kernel(function: Function, **options: Any) -> Function:
    """Compile on first use, cache on disk, release the GIL, and divide by zero as NumPy does."""
    compiled: Any = Kernel(function, targetoptions=_OPTIONS | options, pipeline_class=Compiler)
    # numba has no public way to supply a cache. If it ever ignored this one it would only compile
    # more, and a test would fail.
    with contextlib.suppress(OSError):  # sources that cannot be read cannot be stamped
        compiled._cache = KernelCache(function)
    return compiled


def lean_kernel(function: Function) -> Function:
    """A kernel that makes no array, and so need not count references. It may return an argument.

    With groups of a few rows, counting references to array views takes most of the time.
    """
    return kernel(function, _nrt=False)


def inlined(compiled: Function) -> Function:
    """Copy a kernel into its callers. For short loops, passing the arrays is most of the work."""
    compiled.targetoptions["forceinline"] = True  # type: ignore[attr-defined]
    return compiled


def tuned(**options: bool) -> Callable[[Function], Function]:
    """Set LLVM's `loop_unrolling` or `loop_vectorization` for a lean kernel that Python calls."""

    def mark(compiled: Function) -> Function:
        compiled.py_func.tuning = options  # type: ignore[attr-defined]
        return compiled

    return mark


# For loops that carry a running sum or scatter, where vectors take time to compile and gain none.
sequential = tuned(loop_vectorization=False)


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
        if package in ("_modelkit", "curetree", "hetglmm") and not self.shown:
            self.shown = True
            notice = "Compiling for this machine; later runs skip this.\n"
            # The stream may be None, as under pythonw, or closed, or a broken pipe.
            with contextlib.suppress(AttributeError, OSError, ValueError):
                sys.stderr.write(notice)

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _CompileNotice())
