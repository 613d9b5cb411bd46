"""`@traced`: Python functions that run at compile time and leave straight-line code behind.

A kernel calls one like any function. Its run-time arguments arrive as `Value`s, its compile-time
arguments (literals, `Static`s) and tuples as themselves. Python's loops and `if`s thus unroll
and fold away, which is how one source serves every tile shape, element type and vector width.
Tracing takes far less time than compiling a function, so small helpers belong here too.

`@unrolled` and `@verb` are the same for any `@njit` function, where arrays arrive too.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import TypingError
from numba.core.imputils import impl_ret_borrowed, lower_builtin
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.np.numpy_support import as_dtype

from cpukernels.jit.elements import ELEMENTS, element_named
from cpukernels.jit.types import (
    BYTE_POINTER,
    FnType,
    SpanType,
    StaticType,
    VectorType,
    constant_type,
    llvm_type,
)

DRY_RUN = "dry_run"  # the name of a module that is traced into only to learn a result's type

# Python's operators on vectors and spans; the modules that define them fill this in.
OPERATORS: dict[Any, Callable[..., Any]] = {}


def _method(op: Any, *, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return OPERATORS[op](*(operands[::-1] if reflected else operands))

    return method


class Value:
    """A scalar, vector or span that exists when the kernel runs."""

    def __init__(self, numba_type: Any, llvm: Any) -> None:
        self.type, self.llvm = numba_type, llvm

    @property
    def element(self) -> str:
        return self.type.element if isinstance(self.type, VectorType | SpanType) else self.type.name

    @property
    def kind(self) -> str:
        if self.element not in ELEMENTS:
            raise TypeError(f"got {self.type}, expected a vector or a real number")
        return ELEMENTS[self.element].kind

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.element)

    @property
    def lanes(self) -> Any:
        """The length of a vector; None for a scalar."""
        return self.type.lanes if isinstance(self.type, VectorType) else None

    def __repr__(self) -> str:
        return str(self.type)

    def __bool__(self) -> bool:
        advice = "use select, minimum or maximum from simd"
        raise TypeError(f"cannot branch on a run-time {self.type} here: {advice}")

    def __index__(self) -> int:
        raise TypeError(f"got a run-time {self.type}, expected a constant: a literal or a global")

    __add__, __radd__ = _method(operator.add), _method(operator.add, reflected=True)
    __sub__, __rsub__ = _method(operator.sub), _method(operator.sub, reflected=True)
    __mul__, __rmul__ = _method(operator.mul), _method(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _method(operator.truediv), _method(operator.truediv, reflected=True)
    __and__, __rand__ = _method(operator.and_), _method(operator.and_, reflected=True)
    __or__, __ror__ = _method(operator.or_), _method(operator.or_, reflected=True)
    __xor__, __rxor__ = _method(operator.xor), _method(operator.xor, reflected=True)
    __lshift__, __rlshift__ = _method(operator.lshift), _method(operator.lshift, reflected=True)
    __rshift__, __rrshift__ = _method(operator.rshift), _method(operator.rshift, reflected=True)
    __neg__, __invert__ = _method(operator.neg), _method(operator.invert)
    __abs__ = _method(abs)
    __lt__, __le__ = _method(operator.lt), _method(operator.le)
    __gt__, __ge__ = _method(operator.gt), _method(operator.ge)
    __eq__, __ne__ = _method(operator.eq), _method(operator.ne)
    __getitem__, __setitem__ = _method(operator.getitem), _method(operator.setitem)
    __iter__ = None


Vector = Value


class Span(Value):
    """A pointer to elements: `span + n` moves it, `span[i]` reads or writes one."""

    def moved(self, count: Any) -> "Span":
        step, index = ir.IntType(8 * ELEMENTS[self.element].size), to_numba(count)
        offset = emit.context.cast(emit.builder, index.llvm, index.type, types.int64)
        moved = emit.builder.gep(emit.builder.bitcast(self.llvm, step.as_pointer()), [offset])
        return Span(self.type, emit.builder.bitcast(moved, self.llvm.type))


class ArrayValue(Value):
    """A NumPy array of an `@njit` function."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return as_dtype(self.type.dtype)

    @property
    def element(self) -> str:
        return element_named(self.dtype)

    @property
    def kind(self) -> str:
        raise TypeError(f"got {self.type}, expected a vector or a number: write simd.load(x, i)")

    @property
    def shape(self) -> tuple[Value, ...]:
        return self._integers(self._fields.shape)

    @property
    def strides(self) -> tuple[Any, ...]:
        """In bytes. The last of a C-contiguous array is a constant."""
        strides = self._integers(self._fields.strides)
        return (*strides[:-1], self.dtype.itemsize) if self.type.layout == "C" else strides

    @property
    def size(self) -> Value:
        return Value(types.intp, self._fields.nitems)

    @property
    def start(self) -> Span:
        """The first element."""
        return Span(SpanType(self.element), emit.builder.bitcast(self._fields.data, BYTE_POINTER))

    @property
    def _fields(self) -> Any:
        return emit.context.make_array(self.type)(emit.context, emit.builder, self.llvm)

    @staticmethod
    def _integers(llvm: Any) -> tuple[Value, ...]:
        return tuple(Value(types.intp, each) for each in cgutils.unpack_tuple(emit.builder, llvm))


class FnValue(Value):
    """The address of a routine, as a traced function sees it."""

    def __call__(self, *arguments: Any) -> None:
        context, parameters, values = emit.context, self.type.parameters, []
        for kind, argument in zip(parameters, map(to_numba, arguments), strict=True):
            values.append(context.cast(emit.builder, argument.llvm, argument.type, kind))
        function = context.call_conv.get_function_type(types.none, parameters)
        callee = emit.builder.inttoptr(self.llvm, function.as_pointer())
        callee.args = [ir.Constant(each, None) for each in function.args]
        context.call_conv.call_function(emit.builder, callee, types.none, parameters, values)

    @property
    def present(self) -> Value:
        """Whether it is not null. A kernel writes `if routine:`."""
        return Value(types.boolean, emit.builder.icmp_signed("!=", self.llvm, self.llvm.type(0)))


def value_of(element: str, lanes: int | None, llvm: Any) -> Value:
    """Wrap an LLVM vector or, without `lanes`, scalar."""
    scalar = types.boolean if element == "bool" else getattr(types, element)
    return Value(scalar if lanes is None else VectorType(element, lanes), llvm)


class _Emitter:
    """Where traced code goes. One is enough, as Numba compiles under a global lock."""

    context: Any = None
    builder: Any = None
    float_flags: tuple[str, ...] = ()  # of each instruction on floats
    # By `id`, the tuples that came as arguments. One that is passed on keeps its type, and so a
    # compile-time tuple does not turn into a run-time one.
    origins: dict[int, tuple[Any, Value]]

    @contextmanager
    def into(self, context: Any, builder: Any) -> Iterator[None]:
        outer = dict(vars(self))
        self.context, self.builder, self.origins = context, builder, {}
        try:
            yield
        finally:
            self.__dict__ = outer

    @contextmanager
    def without_fastmath(self) -> Iterator[None]:
        """Numba adds `fastmath` to each instruction that has no flag, so give them a blank one."""
        outer, self.float_flags = self.float_flags, ("",)
        try:
            yield
        finally:
            self.float_flags = outer


emit = _Emitter()


def from_numba(numba_type: Any, llvm: Any) -> Any:
    """What a traced function sees of an argument."""
    seen = _unwrap(numba_type, llvm)
    if isinstance(seen, tuple) and not isinstance(numba_type, types.Omitted):
        emit.origins[id(seen)] = seen, Value(numba_type, llvm)
    return seen


def _unwrap(numba_type: Any, llvm: Any) -> Any:
    if isinstance(numba_type, StaticType | types.Omitted):
        return numba_type.value
    if isinstance(numba_type, types.Literal):
        return numba_type.literal_value
    if isinstance(numba_type, types.NoneType):
        return None
    if isinstance(numba_type, types.Function):
        return numba_type.typing_key
    if isinstance(numba_type, types.DType | types.NumberClass):
        return as_dtype(numba_type.dtype)
    if isinstance(numba_type, types.Array):
        return ArrayValue(numba_type, llvm)
    if isinstance(numba_type, types.NamedTupleClass):
        return numba_type.instance_class
    if isinstance(numba_type, types.BaseTuple):
        items = [
            from_numba(item, emit.builder.extract_value(llvm, i))
            for i, item in enumerate(numba_type.types)
        ]
        named = isinstance(numba_type, types.BaseNamedTuple)
        return numba_type.instance_class(*items) if named else tuple(items)
    return {SpanType: Span, FnType: FnValue}.get(type(numba_type), Value)(numba_type, llvm)


def to_numba(result: Any) -> Value:
    """What a kernel sees of a result. A number within a tuple becomes a run-time value."""
    if isinstance(result, Value):
        return result
    if id(result) in emit.origins:
        return emit.origins[id(result)][1]
    if isinstance(result, float):
        return value_of("float64", None, ir.Constant(llvm_type("float64"), result))
    if isinstance(result, list):
        return to_numba(tuple(result))
    if isinstance(result, tuple):
        items = [to_numba(item) for item in result]
        item_types = [types.unliteral(item.type) for item in items]
        tuple_type = types.BaseTuple.from_types(item_types, type(result))
        llvm = emit.context.make_tuple(emit.builder, tuple_type, [item.llvm for item in items])
        return Value(tuple_type, llvm)
    numba_type = getattr(result, "_numba_type_", None) or constant_type(result)
    return Value(numba_type, emit.context.get_constant_generic(emit.builder, numba_type, result))


class Callee:
    """A function that kernels can call. A subclass says how a call is typed and lowered."""

    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        functools.update_wrapper(self, function)
        self._numba_type_ = types.Function(_template(self, self._signature))
        lower_builtin(self, types.VarArg(types.Any))(self.lower)

    def __repr__(self) -> str:
        return f"{self.__module__}.{self.__qualname__}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def result_type(self, argument_types: tuple[Any, ...]) -> Any:
        raise NotImplementedError

    def lower(self, context: Any, builder: Any, call: Any, arguments: Sequence[Any]) -> Any:
        raise NotImplementedError

    def argument_type(self, numba_type: Any) -> Any:
        return numba_type

    def _signature(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        parameters = inspect.signature(self.function)
        bound = parameters.bind(*args, **kwargs).arguments
        if any(p.kind is p.VAR_POSITIONAL for p in parameters.parameters.values()):
            return signature(self.result_type(args), *args)
        folded = tuple(
            self.argument_type(bound[name]) if name in bound else types.Omitted(parameter.default)
            for name, parameter in parameters.parameters.items()
        )
        return signature(self.result_type(folded), *folded).replace(pysig=parameters)


def _template(key: Any, typer: Callable[..., Any]) -> Any:
    members = {"key": key, "generic": staticmethod(typer), "prefer_literal": True}
    return type("Template", (AbstractTemplate,), members)


class Traced(Callee):
    """See the module's description."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._result_types: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def result_type(self, argument_types: tuple[Any, ...]) -> Any:
        """Trace into a function that is thrown away, and see what comes out."""
        if argument_types not in self._result_types:
            context = cpu_target.target_context
            scrap = ir.Function(ir.Module(DRY_RUN), ir.FunctionType(ir.VoidType(), []), "scrap")
            blanks = [context.get_constant_undef(each) for each in argument_types]
            builder = ir.IRBuilder(scrap.append_basic_block())
            result = self._trace(context, builder, argument_types, blanks)
            self._result_types[argument_types] = result.type
        return self._result_types[argument_types]

    def lower(self, context: Any, builder: Any, call: Any, arguments: Sequence[Any]) -> Any:
        return self._trace(context, builder, call.args, arguments).llvm

    def _trace(self, context: Any, builder: Any, kinds: Any, arguments: Sequence[Any]) -> Value:
        with emit.into(context, builder):
            return to_numba(self.function(*map(from_numba, kinds, arguments)))


def traced(function: Callable[..., Any]) -> Traced:
    """Make `function` callable from kernels and from other traced functions."""
    return Traced(function)


class Unrolled(Traced):
    """A traced function for `@njit`, which counts references and may have `fastmath`."""

    def lower(self, context: Any, builder: Any, call: Any, arguments: Sequence[Any]) -> Any:
        with emit.without_fastmath():
            result = super().lower(context, builder, call, arguments)
        return impl_ret_borrowed(context, builder, call.return_type, result)

    def _signature(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _as_typing_error(self.__name__):
            return super()._signature(args, kwargs)


class Verb(Unrolled):
    """A public function of `simd`. One that is `on_numbers` takes Python's own too."""

    def __init__(self, function: Callable[..., Any], *, on_numbers: bool = False) -> None:
        super().__init__(function)
        self._on_numbers = on_numbers

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        fits_python = self._on_numbers and not any(isinstance(x, np.ndarray) for x in args)
        if not (fits_python or _is_tracing()):
            advice = "call it from a function under @numba.njit, with NUMBA_DISABLE_JIT unset"
            raise TypeError(f"simd.{self.__name__} exists only in compiled code: {advice}")
        return self.function(*args, **kwargs)


def unrolled(function: Callable[..., Any]) -> Unrolled:
    """Make a helper that runs at compile time, and leaves its instructions in the caller.

    Its loops and comprehensions unroll, so the tuples and lists of vectors that it builds stay in
    registers. It sees constants as themselves. On vectors and run-time numbers it has the
    operators and the verbs of `simd`; of an array, also `dtype`, `shape`, `size` and elements.

    Examples
    --------
    >>> @simd.unrolled
    ... def powers(v, n):
    ...     return [math.prod([v] * k) for k in range(1, n + 1)]
    >>> njit(lambda x: powers(simd.splat(x, np.float64), 3)[2][0])(2.0)
    8.0
    """
    return Unrolled(function)


def verb(function: Callable[..., Any]) -> Verb:
    """Declare a public function of `simd`."""
    return Verb(function)


def _is_tracing() -> bool:
    return emit.builder is not None and global_compiler_lock.is_locked()  # by this thread


@contextmanager
def _as_typing_error(name: str) -> Iterator[None]:
    """Numba adds the caller's line to its own kind of error."""
    try:
        yield
    except TypeError as error:
        raise TypingError(f"{name}: {error}") from error


def define_operator(op: Any, function: Callable[..., Any]) -> None:
    """Give a Python operator its meaning on `Value`s, and in kernels on vectors and spans."""
    OPERATORS[op] = function
    callee, ours = Traced(function), (VectorType, SpanType)

    def typer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not any(isinstance(each, ours) for each in args):
            return None
        args = tuple(map(types.unliteral, args))
        with _as_typing_error(op.__name__):
            return signature(callee.result_type(args), *args)

    in_place = getattr(operator, "i" + op.__name__.rstrip("_"), None)
    for key in (op, in_place) if in_place else (op,):
        infer_global(key)(_template(key, typer))
        for kind in ours:
            lower_builtin(key, kind, types.VarArg(types.Any))(callee.lower)
        for scalar in (types.Number, types.Boolean):
            lower_builtin(key, scalar, VectorType)(callee.lower)


lower_builtin(FnType, FnType, types.VarArg(types.Any))(Traced(FnValue.__call__).lower)


def _define_truth(op: Any, function: Callable[[FnValue], Value]) -> None:
    def typer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(args[0], VectorType):
            advice = "write simd.select(mask, a, b), or `if simd.reduce_max(mask):` for any lane"
            raise TypingError(f"cannot branch on a {args[0]}: {advice}")
        return signature(types.boolean, *args) if isinstance(args[0], FnType) else None

    infer_global(op)(_template(op, typer))
    lower_builtin(op, FnType)(Traced(function).lower)


_define_truth(bool, lambda fn: fn.present)
_define_truth(operator.not_, lambda fn: ~fn.present)


@contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    """Within a traced function, guard side effects by a run-time condition."""
    with emit.builder.if_then(to_numba(condition).llvm):
        yield


def check_bounds(is_outside: Callable[[], Value], message: str) -> None:
    """Under `boundscheck=True`, raise IndexError if the scalar or any lane of a mask holds."""
    if emit.context.enable_boundscheck and emit.context.enable_nrt:  # a kernel cannot raise
        builder, mask = emit.builder, is_outside()
        bits = builder.bitcast(mask.llvm, ir.IntType(mask.lanes or 1))
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, bits)):
            emit.context.call_conv.return_user_exc(builder, IndexError, (message,))


def allocate(llvm: Any, count: int = 1) -> Any:
    """Reserve stack for values of an LLVM type, until the function being emitted returns."""
    return cgutils.alloca_once(emit.builder, llvm, count)


def once_if(condition: Value, body: Callable[[Any], Any], state: Any) -> Any:
    """In a traced function, run `state = body(state)` if a run-time condition holds."""
    given = to_numba(state)
    cell = cgutils.alloca_once_value(emit.builder, given.llvm)
    with when(condition):
        emit.builder.store(to_numba(body(state)).llvm, cell)
    return from_numba(given.type, emit.builder.load(cell))


def loop(
    start: Any,
    stop: Any,
    step: int,
    body: Callable[[Value, Any], Any],
    state: Any,
    *,
    short: bool = False,
) -> Any:
    """In a traced function, run `state = body(i, state)` for i in `range(start, stop, step)`.

    A `short` loop has few trips, so LLVM is told not to spend time on unrolling or vectorising it.
    """
    builder, given = emit.builder, to_numba(state)
    first, end = (
        emit.context.cast(builder, x.llvm, x.type, types.int64)
        for x in map(to_numba, (start, stop))
    )
    cell = cgutils.alloca_once_value(builder, given.llvm)
    with builder.if_then(builder.icmp_signed("<", first, end)):
        before, head = builder.block, builder.append_basic_block("loop")
        builder.branch(head)
        builder.position_at_end(head)
        index = builder.phi(first.type)
        result = body(Value(types.int64, index), from_numba(given.type, builder.load(cell)))
        builder.store(to_numba(result).llvm, cell)
        following = builder.add(index, first.type(step), flags=["nsw"])
        index.add_incoming(first, before)
        index.add_incoming(following, builder.block)
        after = builder.append_basic_block("after")
        back = builder.cbranch(builder.icmp_signed("<", following, end), head, after)
        if short:
            hint = builder.module.add_metadata(["llvm.loop.disable_nonforced"])
            name = builder.module.add_metadata([f"{builder.function.name}.{head.name}"])
            name.operands = name, hint  # a loop's metadata starts with itself
            back.set_metadata("llvm.loop", name)
        builder.position_at_end(after)
    return from_numba(given.type, builder.load(cell))


def call_llvm(name: str, result: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic, or an outside function, by its full name."""
    module = emit.builder.module
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(result, [each.type for each in arguments]), name)
    return emit.builder.call(module.globals[name], arguments)


def llvm_suffix(llvm: Any) -> str:
    """How an overloaded intrinsic's name spells a type: `v16f32`."""
    if isinstance(llvm, ir.VectorType):
        return f"v{llvm.count}{llvm.element.intrinsic_name}"
    return str(llvm.intrinsic_name)
