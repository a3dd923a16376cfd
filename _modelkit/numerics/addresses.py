"""Kernels that others call by address, so that each is compiled apart from its callers."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, cast

from numba import extending, types
from numba.core import cgutils

from _modelkit.numerics.compiled import Function, kernel, lean_kernel

VECTOR = types.CPointer(types.float64)  # what an array is passed as
_kept: list[Any] = []  # Machine code lives only as long as its kernel.


def address_of(function: Callable[..., float], inner: Any, arguments: tuple[Any, ...]) -> int:
    """Compile a function that was made around the kernel `inner`, under whose name it is cached."""
    function.__module__ = inner.__module__
    function.__name__ = function.__qualname__ = f"{inner.__name__}_{function.__name__}"
    _stamp_with(function, [inner])
    compiled: Any = kernel(function, _nrt=False, no_cpython_wrapper=True)
    compiled.compile(types.float64(*arguments))
    _kept.append(compiled)
    found = compiled.overloads[arguments]
    return found.library.get_pointer_to_function(found.fndesc.llvm_func_name)


def built_on(function: Function, *inner: Any) -> Function:
    """A lean kernel that was made around others, and is cached under their names."""
    parts = [f"{own.__module__.rpartition('.')[2]}_{own.__name__}" for own in inner]
    digest = hashlib.sha256(" ".join(parts).encode()).hexdigest()[:8]
    function.__name__ = function.__qualname__ = f"{function.__name__}_{digest}"
    _stamp_with(function, inner)
    return lean_kernel(function)


def _stamp_with(function: Any, inner: Sequence[Any]) -> None:
    """Its machine code holds theirs, so its cache must go stale with their sources."""
    further = (getattr(own.py_func, "sources", ()) for own in inner)
    function.sources = [own.__module__ for own in inner] + [m for some in further for m in some]


def _call_at(typing: Any, address: Any, arguments: Any) -> tuple[Any, Callable[..., Any]]:
    """In a kernel, call the function at `address` on a tuple. That function must not raise."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        kinds, values = list(arguments), cgutils.unpack_tuple(builder, given[1])
        for j, kind in enumerate(arguments):
            if isinstance(kind, types.Array):
                array = context.make_array(kind)(context, builder, values[j])
                kinds[j], values[j] = VECTOR, array.data
        pointer = context.call_conv.get_function_type(types.float64, kinds).as_pointer()
        function = builder.inttoptr(given[0], pointer)
        return context.call_conv.call_function(builder, function, types.float64, kinds, values)[1]

    return types.float64(address, arguments), emit


def _moved(typing: Any, pointer: Any, count: Any) -> tuple[Any, Callable[..., Any]]:
    """In a kernel, a pointer so many entries further on."""
    return pointer(pointer, count), lambda _, builder, __, given: builder.gep(given[0], given[1:])


call_at: Callable[[int, tuple[Any, ...]], float] = cast(Any, extending.intrinsic(_call_at))
moved: Callable[[Any, int], Any] = cast(Any, extending.intrinsic(_moved))
