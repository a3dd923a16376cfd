"""How numba is driven, so that a first fit waits as little as it can.

Left alone, numba gives every kernel a Python wrapper, optimises it and makes machine code of it,
and then does the last two again inside each caller. Here only a kernel that Python calls gets that
far. One that another kernel calls stays as intermediate code, which its caller takes in.
"""

import functools
import gc
from typing import Any

import llvmlite.binding as llvm
from numba import types
from numba.core import codegen, compiler, registry, typing
from numba.core.compiler_lock import global_compiler_lock


class Kernel(registry.CPUDispatcher):
    """Called from Python as any numba function is, and from other kernels as a subroutine."""

    __name__: str
    _compiler: Any
    targetctx: Any

    @global_compiler_lock  # so that no other thread reads the collector's state meanwhile
    def compile(self, sig: Any) -> Any:
        # The compiler makes millions of objects, and each collection visits all of the caller's.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile(sig)
        finally:
            if was_collecting:
                gc.enable()

    # CPython maps and unmaps memory whenever a call crosses the end of a 16 kB block of frames, as
    # the compiler's do by the ten thousand. A large frame opens a block with room for all of them.
    compile.__wrapped__.__code__ = compile.__wrapped__.__code__.replace(co_stacksize=2**16)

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
        steps = Compiler(self.typingctx, self.targetctx, library, args, None, flags, {})
        found = steps.compile_extra(self.py_func)
        self.targetctx.insert_user_function(self, found.fndesc, [library])
        return found.signature


class Compiler(compiler.Compiler):
    """numba's own, with short cuts for a kernel that counts no references."""

    def define_pipelines(self) -> Any:
        state, generator = self.state, self.state.targetctx.codegen()
        if not state.flags.nrt:
            state.typingctx = _Typing(state.typingctx)
            # Before numba had `_pass_builder`, it drove LLVM through another interface.
            if state.library is None and hasattr(generator, "_pass_builder"):
                state.library = _Lean(generator, state.func_id.func_qualname)
                state.library.options = getattr(state.func_id.func, "tuning", {})
                state.library.enable_object_caching()
        return super().define_pipelines()


class _Typing:
    """A typing context that tries an operator's dozens of templates once for each set of types."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, args: Any, kws: Any) -> Any:
        if getattr(getattr(function, "typing_key", function), "__module__", "") == "_operator":
            return _signature(self._context, function, tuple(args))
        return self._context.resolve_function_type(function, args, kws)


@functools.cache
def _signature(context: Any, operator: Any, args: tuple[Any, ...]) -> Any:
    return context.resolve_function_type(operator, args, {})


class _Lean(codegen.JITCodeLibrary):
    """Code that counts no references, and so needs no round of passes to prune the counting."""

    options: dict[str, bool]

    def _optimize_functions(self, module: Any) -> None:
        if module.name != "wrapper":  # which only unpacks Python's arguments
            super()._optimize_functions(module)

    def _optimize_final_module(self) -> None:
        tuning = llvm.create_pipeline_tuning_options(speed_level=3)
        # Unrolling adds copies of every loop, which take long to compile and seldom gain speed.
        tuning.loop_unrolling = self.options.get("loop_unrolling", False)
        tuning.loop_vectorization = self.options.get("loop_vectorization", True)
        builder = llvm.create_pass_builder(self._codegen._tm, tuning)
        builder.getModulePassManager().run(self._final_module, builder)


class _Unfinished(codegen.JITCodeLibrary):
    """Intermediate code that is only ever linked into other code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
