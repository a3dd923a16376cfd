"""How every numerical kernel is compiled, and the array types that kernels take."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, event
from numpy.typing import ArrayLike, NDArray

from _modelkit.numerics.kernel_cache import KernelCache
from _modelkit.numerics.pipeline import Kernel, Pipeline

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {
    "nopython": True,
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    # Reordered sums let loops vectorise. NaN and infinity keep their meaning: guards rely on it.
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
}
_ADDRESSED: list[Any] = []  # Machine code lives only as long as its kernel.


def kernel(function: Function, **options: Any) -> Function:
    """Compile on first use, cache on disk, release the GIL, and divide by zero as NumPy does."""
    compiled: Any = Kernel(function, targetoptions=_OPTIONS | options, pipeline_class=Pipeline)
    # numba has no public way to supply a cache. If it ever ignored this one it would only compile
    # more, and a test would fail.
    with contextlib.suppress(OSError):  # sources that cannot be read cannot be stamped
        compiled._cache = KernelCache(function)
    return compiled


def lean_kernel(function: Function) -> Function:
    """A kernel that neither makes nor returns an array, and so need not count references.

    With groups of a few rows, counting references to array views takes most of the time.
    """
    return kernel(function, _nrt=False)


def inlined(compiled: Function) -> Function:
    """Copy a kernel into its callers. For short loops, passing the arrays is most of the work."""
    compiled.targetoptions["forceinline"] = True  # type: ignore[attr-defined]
    return compiled


def address_of(loop: Callable[..., float], row: Any, arguments: tuple[Any, ...]) -> int:
    """Compile a `loop` around the kernel `row` as a C function, for `call_at`.

    It is cached under the name and the sources of `row`.
    """
    loop.__module__, loop.__name__ = row.__module__, f"{row.__name__}_{loop.__name__}"
    loop.__qualname__ = loop.__name__
    compiled: Any = kernel(loop, _nrt=False, no_cfunc_wrapper=False, no_cpython_wrapper=True)
    compiled.compile(types.float64(*arguments))
    _ADDRESSED.append(compiled)
    found = compiled.overloads[arguments]
    return found.library.get_pointer_to_function(found.fndesc.llvm_cfunc_wrapper_name)


def _call_at(typing: Any, address: Any, arguments: Any) -> tuple[Any, Callable[..., Any]]:
    """In a kernel, call the C function at `address` on a tuple, with arrays as pointers."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        values = [
            context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Array)
            else value
            for kind, value in zip(arguments, cgutils.unpack_tuple(builder, given[1]), strict=True)
        ]
        function = ir.FunctionType(ir.DoubleType(), [value.type for value in values])
        return builder.call(builder.inttoptr(given[0], function.as_pointer()), values)

    return types.float64(address, arguments), emit


def _moved(typing: Any, pointer: Any, count: Any) -> tuple[Any, Callable[..., Any]]:
    """In a kernel, a pointer so many entries further on."""
    return pointer(pointer, count), lambda _, builder, __, given: builder.gep(given[0], given[1:])


moved: Callable[[Any, int], Any] = cast(Any, extending.intrinsic(_moved))
call_at: Callable[[int, tuple[Any, ...]], float] = cast(Any, extending.intrinsic(_call_at))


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
