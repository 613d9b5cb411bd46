"""Numba's compiler, arranged so that each kernel is optimised and assembled once.

`@njit` optimises and assembles every helper alone and then again inside each of its callers,
which takes most of a kernel's compile time. Here a helper stays unoptimised IR until its kernel
is whole. The kernel then becomes an object file, which is all that is needed to run it.
"""

import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, overload

from llvmlite import binding, ir
from numba import _dynfunc
from numba.core import cgutils, config, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.environment import Environment
from numba.core.llvm_bindings import create_pass_builder
from numba.core.registry import cpu_target
from numba.core.typing.templates import signature

from cpukernels.jit.core import LLVM_TUNING
from cpukernels.jit.pipeline import lower_into
from cpukernels.jit.target import TARGET
from cpukernels.jit.tracing import DRY_RUN, Callee, emit, from_numba, to_numba
from cpukernels.jit.types import BYTE_POINTER, VOID, SpanType

COMPILER_LOCK = global_compiler_lock
_STACK_ALIGNMENT = 16  # bytes, by the calling conventions
_SETTINGS = vars(config)

# Who calls a compiled function: other compiled code, the launcher (see `_add_launch_entry`), C,
# or Python, which either keeps the GIL or lets go of it.
Caller = Literal["kernel", "launcher", "C", "Python", "Python without the GIL"]


@functools.cache
def _machine() -> Any:
    """LLVM's code generator for the target's level, with the options of Numba's."""
    cpu_target.target_context.codegen()  # which starts LLVM, and names Numba's helpers in C to it
    if TARGET.compiles_only:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(TARGET.triple).create_target_machine(
        cpu=TARGET.level.model,
        features=",".join(f"+{each}" for each in TARGET.level.extras),
        opt=_SETTINGS["OPT"],
        reloc="static" if TARGET.is_x86 else "pic" if "ppc" in TARGET.triple else "default",
        jit=True,
    )
    machine.set_asm_verbosity(True)
    return machine


@functools.cache
def _loader() -> Any:
    """Holds the object files that this process has loaded."""
    machine, own_memory = _machine(), _SETTINGS["USE_LLVMLITE_MEMORY_MANAGER"]
    loader = binding.create_mcjit_compiler(binding.parse_assembly(""), machine, own_memory)
    if _SETTINGS["ENABLE_PROFILING"]:
        loader.enable_jit_events()
    return loader


@functools.cache
def _data_layout() -> str:
    return str(_machine().target_data)


def _for_target(module: Any) -> Any:
    module.triple, module.data_layout = TARGET.triple, _data_layout()
    return module


class _Library:
    """A function's unoptimised IR, and the libraries that it calls. To Numba, a `CodeLibrary`."""

    recorded_timings = None

    def __init__(self) -> None:
        self._modules: list[Any] = []
        self._callees: dict[Any, None] = {}
        self._reload_init: set[Any] = set()

    def create_ir_module(self, name: str) -> Any:
        return _for_target(ir.Module(cgutils.normalize_ir_text(name)))

    def add_ir_module(self, module: Any) -> None:
        """Align each frame for vectors. LLVM spills them unaligned, and a spill that straddles two
        pages, as it does at some depths of the stack, can double a kernel's time."""
        for function in (each for each in module.functions if not each.is_declaration):
            if LLVM_TUNING:  # llvmlite lacks the attribute's name
                set.add(function.attributes, f'"tune-cpu"="{LLVM_TUNING}"')
            if TARGET.vector_bytes > _STACK_ALIGNMENT:
                function.attributes.add("uwtable")  # llvmlite omits an alignment that stands alone
                function.attributes.alignstack = TARGET.vector_bytes
        parsed = binding.parse_assembly(cgutils.normalize_ir_text(str(_for_target(module))))
        parsed.verify()
        self._modules.append(parsed)

    def add_linking_library(self, library: Any) -> None:
        self._callees[library] = None

    def linked(self) -> Any:
        """One module with all the IR. The optimiser may drop a callee once it has inlined it."""
        whole, libraries = _for_target(binding.parse_assembly("")), [self]
        for library in libraries:
            if isinstance(library, _Library):
                libraries += [each for each in library._callees if each not in libraries]
                for module in library._modules:
                    whole.link_in(module, preserve=True)
        for function in whole.functions:
            if not function.is_declaration and b"alwaysinline" in b" ".join(function.attributes):
                function.linkage = "linkonce_odr"
        for library in libraries:
            if not isinstance(library, _Library):  # Numba's own, such as that of `min`
                whole.link_in(_for_target(library._get_module_for_linking().clone()))
        return whole

    _get_module_for_linking = linked  # for an `@njit` function that calls a helper

    def _ensure_finalized(self) -> None:
        pass


class Inline(Callee):
    """A helper with run-time loops or branches, compiled by Numba into each of its callers."""

    def __init__(self, function: Callable[..., Any], fastmath: Iterable[str] = ()) -> None:
        super().__init__(function)
        self._fastmath = tuple(fastmath)
        self._compiled: dict[tuple[Any, ...], tuple[Any, _Library]] = {}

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
            library = _Library()
            descriptor = lower_into(
                library, self.function, argument_types, self._fastmath, forceinline=True
            )
            self._compiled[argument_types] = descriptor, library
        return self._compiled[argument_types][0].restype

    def lower(self, context: Any, builder: Any, call: Any, arguments: Sequence[Any]) -> Any:
        descriptor, library = self._compiled[call.args]
        if builder.module.name != DRY_RUN:
            context.add_linking_libs([library])
        return context.call_internal_no_propagate(builder, descriptor, call, arguments)[1]


@overload
def inline(function: Callable[..., Any], /) -> Inline: ...
@overload
def inline(*, fastmath: Iterable[str]) -> Callable[[Callable[..., Any]], Inline]: ...
def inline(function: Any = None, /, *, fastmath: Iterable[str] = ()) -> Any:
    """Declare a helper for kernels. It has the LLVM `fastmath` flags that it names, and no more."""
    return Inline(function, fastmath) if function else lambda each: Inline(each, fastmath)


def _add_launch_entry(library: _Library, descriptor: Any) -> str:
    """A C function of one array of pointers: each is a span, or the place of a tuple's numbers."""
    context, kinds = cpu_target.target_context, descriptor.argtypes
    module, name = library.create_ir_module("launch"), f"launch.{descriptor.mangled_name}"
    entry = ir.Function(module, ir.FunctionType(VOID, [BYTE_POINTER.as_pointer()]), name)
    builder, arguments = ir.IRBuilder(entry.append_basic_block()), []
    for position, kind in enumerate(kinds):
        value = builder.load(builder.gep(entry.args[0], [ir.IntType(32)(position)]))
        if not isinstance(kind, SpanType):
            value = builder.load(builder.bitcast(value, context.get_value_type(kind).as_pointer()))
        arguments.append(value)
    body = context.declare_function(module, descriptor)
    context.call_conv.call_function(
        builder, body, descriptor.restype, kinds, arguments, attrs=("noinline",)
    )
    builder.ret_void()
    library.add_ir_module(module)
    return name


def _optimised(module: Any) -> Any:
    options = (_SETTINGS[each] for each in ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE"))
    builder = create_pass_builder(_machine(), *options)
    builder.getModulePassManager().run(module, builder)
    return module


class MachineCode(NamedTuple):
    """A compiled function, as strings and bytes that another process can load."""

    object_file: bytes
    symbol: str  # of the entry for its `Caller`
    environment: str  # the symbol of what Numba's wrapper for Python reads
    bitcode: bytes = b""  # only for `assembly`, so a wheel leaves it out

    @classmethod
    def compile(
        cls,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        caller: Caller,
        fastmath: Iterable[str] = (),
    ) -> "MachineCode":
        library = _Library()
        names = lower_into(
            library,
            function,
            arguments,
            fastmath,
            no_cfunc_wrapper=caller != "C",
            no_cpython_wrapper=not caller.startswith("Python"),
            release_gil=caller == "Python without the GIL",
        )
        if caller == "launcher":
            symbol = _add_launch_entry(library, names)
        else:
            symbols = {"kernel": names.mangled_name, "C": names.llvm_cfunc_wrapper_name}
            symbol = symbols.get(caller, names.llvm_cpython_wrapper_name)
        # The code and its listing both start from this, so that they are the very same.
        bitcode = _optimised(library.linked()).as_bitcode()
        object_file = _machine().emit_object(binding.parse_bitcode(bitcode))
        return cls(object_file, symbol, names.env_name, bitcode)

    def load(self) -> int:
        """Put the code in memory, and return its address. What is never run gets a stand-in."""
        if TARGET.compiles_only:
            return 1
        _loader().add_object_file(binding.ObjectFileRef.from_data(self.object_file))
        return int(_loader().get_function_address(self.symbol))

    def entry_point(self, address: int) -> Callable[..., Any]:
        """Make a builtin that unboxes its arguments, unchecked, and runs the loaded code."""
        if TARGET.compiles_only:
            return lambda *arguments: 0
        environment = Environment(globals())
        place = _loader().get_global_value_address(self.environment)
        ctypes.c_void_p.from_address(place).value = id(environment)
        return _dynfunc.make_function(types, "kernel", "", address, environment, ())

    def assembly(self) -> str:
        """List the code, with LLVM's comments, which mark each spill and reload."""
        return str(_machine().emit_assembly(binding.parse_bitcode(self.bitcode)))
