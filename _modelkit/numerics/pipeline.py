"""How numba is driven, so that a first fit waits as little as it can.

Left alone, numba gives every kernel a Python wrapper, optimises it and makes machine code of it,
and then does the last two again inside each caller. Here only a kernel that Python calls gets that
far. One that another kernel calls stays as intermediate code, which its caller takes in.
"""

import functools
import gc
from typing import Any

from numba import types
from numba.core import codegen, compiler, registry, typing


class Kernel(registry.CPUDispatcher):
    """Called from Python as any numba function is, and from other kernels as a subroutine."""

    __name__: str
    _compiler: Any
    targetctx: Any

    def compile(self, sig: Any) -> Any:
        # The compiler makes millions of objects, and each collection visits all of the caller's.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile(sig)
        finally:
            if was_collecting:
                gc.enable()

    def get_call_template(self, args: Any, kws: Any) -> tuple[Any, ...]:
        """What type inference asks of a function that another one calls."""
        python_signature, args = self._compiler.fold_argument_types(args, kws)
        args = tuple(map(types.unliteral, args))
        if args not in self._subroutines:
            self._subroutines[args] = self._subroutine(args)
        signatures = [self._subroutines[args]]
        template = typing.make_concrete_template(self.__name__, self.__name__, signatures)
        return template, python_signature, args, {}

    def get_overload(self, sig: Any) -> Any:
        """The key under which `_subroutine` registers each signature."""
        return self

    @functools.cached_property
    def _subroutines(self) -> dict[tuple[Any, ...], Any]:
        return {}

    def _subroutine(self, args: tuple[Any, ...]) -> Any:
        flags = self.targetdescr.options.parse_as_flags(compiler.Flags(), self.targetoptions)
        flags.no_compile = flags.no_cpython_wrapper = True
        library = _Unfinished(self.targetctx.codegen(), self.py_func.__qualname__)
        found = compiler.compile_extra(
            self.typingctx, self.targetctx, self.py_func, args, None, flags, {}, library
        )
        self.targetctx.insert_user_function(self, found.fndesc, [library])
        return found.signature


class _Unfinished(codegen.JITCodeLibrary):
    """Intermediate code that is only ever linked into other code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
