"""Numba's compiler, arranged so that each kernel is optimised and assembled once.

`@njit` optimises and assembles every helper alone and then again inside each of its callers,
which takes most of a kernel's compile time. Here a helper stays unoptimised IR until its kernel
is whole. The calls into Numba's private interface for code libraries all stand in this file.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, overload

from llvmlite import ir
from numba import _dynfunc
from numba.core import compiler, config, cpu, types
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock
from numba.core.environment import Environment
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.typing.templates import signature

from cpukernels.jit.target import TARGET
from cpukernels.jit.tracing import DRY_RUN, Callee, emit, from_numba, to_numba
from cpukernels.jit.types import BYTE_POINTER, VOID, SpanType

COMPILER_LOCK = global_compiler_lock
_STACK_ALIGNMENT = 16  # bytes, by the calling conventions

# Who calls a compiled function: other compiled code, the launcher (see `_add_launch_entry`), C,
# or Python, which either keeps the GIL or lets go of it.
Caller = Literal["kernel", "launcher", "C", "Python", "Python without the GIL"]


class _LevelCodegen(JITCPUCodegen):
    """Generates code for the target's level, where Numba's own does so for the very CPU."""

    def _get_host_cpu_name(self) -> str:
        return TARGET.level.model

    def _get_host_cpu_features(self) -> str:
        return ",".join(f"+{each}" for each in TARGET.level.extras)


@functools.cache
def _codegen() -> Any:
    cpu_target.target_context.codegen()  # which tells LLVM where Numba's helpers in C are
    return _LevelCodegen("cpukernels")


class _KernelLibrary(JITCodeLibrary):
    """One run of the optimiser, without the passes for reference counts: kernels have none."""

    _final_module: Any

    def add_linking_library(self, library: Any) -> None:
        if library is not rtsys.library:
            super().add_linking_library(library)

    def add_ir_module(self, module: Any) -> None:
        """Align each frame for vectors. LLVM spills them unaligned, and a spill that straddles two
        pages, as it does at some depths of the stack, can double a kernel's time."""
        for function in module.functions:
            if TARGET.vector_bytes > _STACK_ALIGNMENT and not function.is_declaration:
                function.attributes.add("uwtable")  # llvmlite omits an alignment that stands alone
                function.attributes.alignstack = TARGET.vector_bytes
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)
        # Generating code rewrites a module. So that `assembly` lists the very code that runs, both
        # start from a clone of this one.
        self._shared_module, self._final_module = self._final_module, self._final_module.clone()


class _HelperLibrary(_KernelLibrary):
    """IR that is only ever linked into a kernel."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@contextmanager
def _jit_enabled() -> Iterator[None]:
    """Lift `NUMBA_DISABLE_JIT`. Kernels cannot be interpreted, and Numba's own `min`, `max` and
    the like are built with `@jit`."""
    config.reload_config()  # now, or the compiler might do it and undo this
    settings = vars(config)
    disabled, settings["DISABLE_JIT"] = settings["DISABLE_JIT"], 0
    try:
        yield
    finally:
        settings["DISABLE_JIT"] = disabled


def _compile(
    function: Callable[..., Any], arguments: Sequence[Any], library: Any, **options: Any
) -> Any:
    flags: Any = compiler.Flags()
    flags.error_model = "numpy"  # an exception on a worker thread would be lost
    flags.no_compile = flags.no_cfunc_wrapper = flags.no_cpython_wrapper = True
    for name, value in options.items():
        setattr(flags, name, value)
    typing, target = cpu_target.typing_context, cpu_target.target_context
    with _jit_enabled():
        return compiler.compile_extra(typing, target, function, arguments, None, flags, {}, library)


def _fastmath(flags: Iterable[str]) -> Any:
    return cpu.FastMathOptions(set(flags))


class Inline(Callee):
    """A helper with run-time loops or branches, compiled by Numba into each of its callers."""

    def __init__(self, function: Callable[..., Any], fastmath: Iterable[str] = ()) -> None:
        super().__init__(function)
        self._fastmath = _fastmath(fastmath)
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *args: Any) -> Any:
        """Call it from a traced function."""
        values = [to_numba(each) for each in args]
        kinds = tuple(self.argument_type(each.type) for each in values)
        call = signature(self.result_type(kinds), *kinds)
        result = self.lower(emit.context, emit.builder, call, [each.llvm for each in values])
        return from_numba(call.return_type, result)

    def argument_type(self, numba_type: Any) -> Any:
        return types.unliteral(numba_type)  # or each literal would cost a compilation

    def result_type(self, argument_types: tuple[Any, ...]) -> Any:
        if argument_types not in self._compiled:
            library = _HelperLibrary(_codegen(), self.__qualname__)
            self._compiled[argument_types] = _compile(
                self.function,
                argument_types,
                library,
                fastmath=self._fastmath,
                forceinline=True,
            )
        return self._compiled[argument_types].signature.return_type

    def lower(self, context: Any, builder: Any, call: Any, arguments: Sequence[Any]) -> Any:
        compiled = self._compiled[call.args]
        if builder.module.name != DRY_RUN:
            context.add_linking_libs([compiled.library])
        return context.call_internal_no_propagate(builder, compiled.fndesc, call, arguments)[1]


@overload
def inline(function: Callable[..., Any], /) -> Inline: ...
@overload
def inline(*, fastmath: Iterable[str]) -> Callable[[Callable[..., Any]], Inline]: ...
def inline(function: Any = None, /, *, fastmath: Iterable[str] = ()) -> Any:
    """Declare a helper for kernels. It has the LLVM `fastmath` flags that it names, and no more."""
    return Inline(function, fastmath) if function else lambda each: Inline(each, fastmath)


def _add_launch_entry(library: Any, compiled: Any) -> str:
    """A C function of one array of pointers: each is a span, or the place of a tuple's numbers."""
    context, call = compiled.target_context, compiled.signature
    module, name = library.create_ir_module("launch"), f"launch.{compiled.fndesc.mangled_name}"
    entry = ir.Function(module, ir.FunctionType(VOID, [BYTE_POINTER.as_pointer()]), name)
    builder, arguments = ir.IRBuilder(entry.append_basic_block()), []
    for position, kind in enumerate(call.args):
        value = builder.load(builder.gep(entry.args[0], [ir.IntType(32)(position)]))
        if not isinstance(kind, SpanType):
            value = builder.load(builder.bitcast(value, context.get_value_type(kind).as_pointer()))
        arguments.append(value)
    body = context.declare_function(module, compiled.fndesc)
    context.call_conv.call_function(
        builder, body, call.return_type, call.args, arguments, attrs=("noinline",)
    )
    builder.ret_void()
    library.add_ir_module(module)
    return name


class MachineCode(NamedTuple):
    """A compiled function, loaded and ready to run."""

    library: Any
    symbol: str  # of the entry for its `Caller`
    environment: str

    @classmethod
    def compile(
        cls,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        caller: Caller,
        fastmath: Iterable[str] = (),
    ) -> "MachineCode":
        library = _KernelLibrary(_codegen(), function.__qualname__)
        library.enable_object_caching()
        compiled = _compile(
            function,
            tuple(arguments),
            library,
            fastmath=_fastmath(fastmath),
            no_cfunc_wrapper=caller != "C",
            no_cpython_wrapper=not caller.startswith("Python"),
            release_gil=caller == "Python without the GIL",
        )
        names = compiled.fndesc
        if caller == "launcher":
            symbol = _add_launch_entry(library, compiled)
        else:
            symbols = {"kernel": names.mangled_name, "C": names.llvm_cfunc_wrapper_name}
            symbol = symbols.get(caller, names.llvm_cpython_wrapper_name)
        library.finalize()
        return cls(library, symbol, names.env_name)

    def dump(self) -> tuple[Any, ...]:
        """Strings and bytes from which `load` rebuilds this in another process."""
        return (self.library.serialize_using_object_code(), *self[1:])

    @classmethod
    def load(cls, dumped: tuple[Any, ...]) -> "MachineCode":
        return cls(_codegen().unserialize_library(dumped[0]), *dumped[1:])

    def address(self) -> int:
        return int(self.library.get_pointer_to_function(self.symbol))

    def entry_point(self) -> Callable[..., Any]:
        """Make a builtin that unboxes its arguments, unchecked, and runs the code."""
        environment = Environment(globals())
        self.library.codegen.set_env(self.environment, environment)
        kept = (self.library,)
        return _dynfunc.make_function(types, "kernel", "", self.address(), environment, kept)

    def assembly(self) -> str:
        """List the code, with LLVM's comments, which mark each spill and reload."""
        module = self.library._get_module_for_linking().clone()
        self.library.codegen._tm.set_asm_verbosity(True)
        return str(self.library.codegen._tm.emit_assembly(module))
