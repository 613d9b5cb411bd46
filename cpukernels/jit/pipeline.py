"""From a Python function to LLVM IR, by as few of Numba's passes as a kernel needs.

A kernel has no arrays, no reference counts and no exceptions. Much of the time in Numba's own
pipeline goes to those: it finds the lifetime of each variable again and again, and gives each a
place in memory, which LLVM then has to take away.
"""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from llvmlite.ir import InsertValue, IRBuilder
from numba.core import analysis, bytecode, compiler, config, cpu, funcdesc, ir, ir_utils, types
from numba.core.fastmathpass import rewrite_module
from numba.core.interpreter import Interpreter
from numba.core.lowering import Lower
from numba.core.registry import cpu_target
from numba.core.rewrites import rewrite_registry
from numba.core.ssa import reconstruct_ssa
from numba.core.targetconfig import ConfigStack
from numba.core.typed_passes import PreLowerStripPhis
from numba.core.typeinfer import TypeInferer

# The modules of `numba.cpython` that implement scalars, ranges and tuples.
_SCALARS = "builtins", "iterators", "mathimpl", "numbers", "rangeobj", "slicing", "tupleobj"


class _Operator(types.Function):
    """One of Python's operators. Numba would try dozens of templates at every `+`."""

    def __init__(self, templates: Any) -> None:
        super().__init__(templates)
        self._signatures: dict[tuple[Any, ...], Any] = {}

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        if tuple(args) not in self._signatures:
            self._signatures[tuple(args)] = super().get_call_type(context, args, kws)
        return self._signatures[tuple(args)]


_operator_type = functools.cache(_Operator)  # Numba holds its types only weakly


@functools.cache
def _typing_context() -> Any:
    """Numba's own, but for the types of operators."""

    def resolve_value_type(value: Any) -> Any:
        kind = cpu_target.typing_context.resolve_value_type(value)
        is_operator = getattr(value, "__module__", None) == "_operator"
        return _operator_type(kind.templates) if is_operator else kind

    context = copy.copy(cpu_target.typing_context)
    context.resolve_value_type = resolve_value_type
    return context


def _target_context(flags: Any) -> Any:
    """Numba's own, without the half second that it takes to import all that it implements."""
    context = cpu_target.target_context
    modules = {name: import_module(f"numba.cpython.{name}") for name in _SCALARS}
    context.install_registry(modules["mathimpl"].registry)
    context.load_additional_registries = lambda: None
    try:
        context.refresh()
    finally:
        del context.load_additional_registries
    ours = context.subtarget(typing_context=_typing_context(), refresh=lambda: None)
    ours = compiler._make_subtarget(ours, flags)

    def post_lowering(module: Any, library: Any) -> None:
        if flags.fastmath:  # and no more: Numba's would compile and link its reference counting
            rewrite_module(module, flags.fastmath)

    ours.post_lowering = post_lowering
    return ours


class _Builder(IRBuilder):
    """Takes a field straight from where it was put into its tuple, which LLVM is slow to do."""

    def extract_value(self, aggregate: Any, index: Any, name: str = "") -> Any:
        while isinstance(aggregate, InsertValue) and len(aggregate.indices) == 1:
            if aggregate.indices[0] == index:
                return aggregate.value
            if not isinstance(index, int):
                break
            aggregate = aggregate.aggregate
        return super().extract_value(aggregate, index, name)


class _Lower(Lower):
    """Keeps a variable that is assigned only once as an LLVM value, and not in memory."""

    def setup_function(self, descriptor: Any) -> None:
        super().setup_function(descriptor)
        self.builder: Any = _Builder(self.entry_block)
        self.call_helper = self.call_conv.init_call_helper(self.builder)

    def _find_singly_assigned_variable(self) -> None:
        assignments = (x for block in self.blocks.values() for x in block.find_insts(ir.Assign))
        counts = Counter(each.target.name for each in assignments)
        self._singly_assigned_vars = {name for name, count in counts.items() if count == 1}
        self._blk_local_varmap: dict[str, Any] = {}

    def lower_function_body(self) -> Any:
        """In SSA form, this order of blocks has each such variable's assignment before its uses."""
        order = analysis.compute_cfg_from_blocks(self.blocks).topo_order()
        self.blkmap = {x: self.function.append_basic_block(f"B{x}") for x in sorted(order)}
        self.pre_lower()
        entry = self.builder.basic_block
        for label in order:
            self.builder.position_at_end(self.blkmap[label])
            for statement in self.blocks[label].body:
                self.loc = statement.loc
                self.lower_inst(statement)
        self.post_lower()
        return entry


def _outline(kind: Any) -> Any:
    """As much of an argument's type as can rule out a branch."""
    if isinstance(kind, types.BaseTuple):
        return types.UniTuple(types.pyobject, len(kind))
    is_constant = isinstance(kind, types.NoneType | types.Omitted | types.Literal)
    return kind if is_constant else types.pyobject


@functools.cache
def _to_ssa(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Numba's IR, without the branches that the arguments rule out."""
    identity = bytecode.FunctionIdentity.from_function(function)
    code = Interpreter(identity).interpret(bytecode.ByteCode(identity))
    analysis.rewrite_semantic_constants(code, arguments)
    analysis.dead_branch_prune(code, arguments)
    state = SimpleNamespace(func_ir=code, typemap=None, calltypes=None)
    rewrite_registry.apply("before-inference", state)
    code._definitions = ir_utils.build_definitions(reconstruct_ssa(code).blocks)
    analysis.dead_branch_prune(code, arguments)
    return code


def _infer_types(context: Any, code: Any, arguments: tuple[Any, ...]) -> Any:
    """The types of the variables, of the result and of the calls."""
    warnings = SimpleNamespace(catch_warnings=lambda **place: nullcontext())
    inferer = TypeInferer(context.typing_context, code, warnings)
    with context.typing_context.callstack.register(
        context.target, inferer, code.func_id, arguments
    ):
        for position, (name, kind) in enumerate(zip(code.arg_names, arguments, strict=True)):
            inferer.seed_argument(name, position, kind)
        inferer.build_constraint()
        inferer.propagate()
        return inferer.unify()


def _lower_briefly(
    function: Callable[..., Any], arguments: tuple[Any, ...], library: Any, flags: Any
) -> Any:
    context = _target_context(flags)
    code = copy.copy(_to_ssa(function, tuple(map(_outline, arguments))))
    code.func_id = code.func_id.derive()  # for a symbol of its own
    with ConfigStack().enter(flags.copy()), context.push_code_library(library):
        inferred = _infer_types(context, code, arguments)
        PreLowerStripPhis()._strip_phi_nodes(code)
        descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            code, *inferred, context.mangler, flags.forceinline, flags.noalias, abi_tags=()
        )
        lower = _Lower(context, library, descriptor, code, metadata={})
        lower.lower()
        if not flags.no_cpython_wrapper:
            lower.create_cpython_wrapper(flags.release_gil)
        if not flags.no_cfunc_wrapper:
            lower.create_cfunc_wrapper()
    return descriptor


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


def lower_into(
    library: Any,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    fastmath: Iterable[str],
    **options: Any,
) -> Any:
    """Add a function's IR to a library, and return Numba's descriptor of it: names and types.

    What the short way cannot do, such as a closure or a NumPy function, Numba's whole pipeline
    does. That one also words the error for a mistake.
    """
    flags: Any = compiler.Flags()
    flags.error_model = "numpy"  # an exception on a worker thread would be lost
    flags.fastmath = cpu.FastMathOptions(set(fastmath))
    flags.no_compile = flags.no_cfunc_wrapper = flags.no_cpython_wrapper = True
    for name, value in options.items():
        setattr(flags, name, value)
    with _jit_enabled():
        with suppress(Exception):
            return _lower_briefly(function, tuple(arguments), library, flags)
        contexts = cpu_target.typing_context, cpu_target.target_context
        return compiler.compile_extra(
            *contexts, function, tuple(arguments), None, flags, {}, library
        ).fndesc
