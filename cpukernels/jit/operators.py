"""Calls to operators in a user's `@njit` function: their types, and the code of `frames.py`."""

import ctypes
import inspect
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, errors, types
from numba.core.datamodel import models
from numba.core.imputils import impl_ret_borrowed, lower_builtin, lower_constant
from numba.core.runtime import _nrt_python
from numba.core.typing.templates import infer_global, signature
from numba.core.typing.typeof import typeof_impl
from numba.extending import NativeValue, register_model, unbox
from numba.np.arrayobj import populate_array
from numba.np.numpy_support import as_dtype, from_dtype

from cpukernels.jit import frames
from cpukernels.jit.frames import Call, Kind, kind_of_function, leaves, result_words
from cpukernels.jit.handles import WeightType, call_python

# Takes a function, the kinds of its arguments and its keywords. Gives the result's kind, or raises
# a TypeError.
Typer = Callable[[Any, tuple[Kind, ...], tuple[str, ...]], Kind]
FAILURE_KEYWORD = "_cpukernels_failure"  # see `prange.py`

# The addresses of Numba's functions in C that make a meminfo, give its data, and release it.
MEMINFO_FUNCTIONS: tuple[int, ...] = tuple(
    _nrt_python.c_helpers[f"MemInfo_{name}"] for name in ("alloc_aligned", "data", "release")
)
# A new meminfo for (the address of data, the object that owns them).
new_meminfo = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.py_object)(
    _nrt_python.c_helpers["meminfo_new_from_pyobject"]
)

_WORD = ir.IntType(64)


class _CallType(types.Opaque):
    """Carries a call's description from its typing to its lowering, as the receiver's type."""

    def __init__(self, call: Call) -> None:
        self.call = call
        super().__init__("cpukernels call")

    @property
    def key(self) -> Call:
        return self.call


class OperatorType(types.Callable, types.Opaque):
    """An operator or a fused function."""

    def __init__(self, function: Callable[..., Any], typer: Typer) -> None:
        self.function, self.typer = function, typer
        super().__init__(f"cpukernels.{function.__name__}")

    @property
    def key(self) -> Any:
        return self.function

    def get_call_type(self, context: Any, args: Any, keywords: Any) -> Any:
        named = dict(keywords)
        hidden = {FAILURE_KEYWORD: named.pop(FAILURE_KEYWORD)} if FAILURE_KEYWORD in named else {}
        given = [x.type if isinstance(x, types.Optional) else x for x in (*args, *named.values())]
        try:
            kinds = tuple(_kind_of(self.function.__name__, each) for each in given)
            result = self.typer(self.function, kinds, tuple(named))
            result_type = _type_of(self.function.__name__, result, given)
        except TypeError as error:
            raise errors.TypingError(str(error)) from None
        call = Call(kind_of_function(self.function), kinds, tuple(named), result)
        names = *(f"_cpukernels_{i}" for i in range(len(args))), *named, *hidden
        either = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = inspect.Signature([inspect.Parameter(name, either) for name in names])
        typed = signature(result_type, *given, *hidden.values(), recvr=_CallType(call))
        return typed.replace(pysig=parameters)

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, call: Any) -> type:
        return OperatorType


register_model(_CallType)(models.OpaqueModel)
register_model(OperatorType)(models.OpaqueModel)
lower_constant(OperatorType)(lambda context, *_: context.get_dummy_value())
unbox(OperatorType)(lambda _type, _object, c: NativeValue(c.context.get_dummy_value()))


def define_operator(function: Callable[..., Any], typer: Typer) -> None:
    """Let `@njit` code call a Python function."""
    infer_global(function, OperatorType(function, typer))


def define_operators(cls: type, typer: Typer) -> None:
    """Let `@njit` code call the instances of a class."""
    typeof_impl.register(cls)(lambda function, _: OperatorType(function, typer))


def _kind_of(op: str, x: Any) -> Kind:
    match x:
        case types.Array(dtype=types.Number() | types.Boolean()):
            return Kind("array", as_dtype(x.dtype), x.ndim, x.layout, x.mutable)
        case types.Boolean() | types.Integer() | types.Float():
            literal = getattr(x, "literal_value", None)
            return Kind("scalar", as_dtype(types.unliteral(x)), value=literal)
        case types.BaseTuple():
            return Kind("tuple", value=tuple(_kind_of(op, each) for each in x))
        case types.NoneType():
            return frames.NOTHING
        case types.StringLiteral():
            return Kind("constant", value=x.literal_value)
        case types.DTypeSpec():
            return Kind("constant", value=as_dtype(x.dtype))
        case WeightType():
            return x.kind
        case OperatorType():
            return kind_of_function(x.function)
        case types.UnicodeType():
            raise TypeError(f"{op}: got a string variable, expected a constant inside @njit")
    expected = "an array, a real number, a constant string, a dtype, a weight or a tuple of these"
    raise TypeError(f"{op}: got {x}, expected {expected} inside @njit")


def _type_of(op: str, result: Kind, arguments: Any) -> Any:
    match result.form:
        case "argument":
            for index in result.value:
                arguments = arguments[index]
            return arguments
        case "tuple":
            return types.BaseTuple.from_types([_type_of(op, x, arguments) for x in result.value])
        case "constant":
            return types.none
    if result.dtype.kind not in "biufc" or result.dtype == np.float16:
        raise TypeError(f"{op}: the result would have dtype {result.dtype}, which Numba lacks")
    element = from_dtype(result.dtype)
    return element if result.form == "scalar" else types.Array(element, result.ndim, result.layout)


def _words(context: Any, builder: Any, kind: Kind, x: Any, value: Any) -> Iterator[Any]:
    """An argument's words in the frame."""
    match kind.form:
        case "array":
            array = context.make_array(x)(context, builder, value)
            yield builder.ptrtoint(array.data, _WORD)
            yield from cgutils.unpack_tuple(builder, array.shape, x.ndim)
            yield from cgutils.unpack_tuple(builder, array.strides, x.ndim)
        case "scalar":
            wide = types.float64 if kind.dtype.kind == "f" else types.int64
            yield builder.bitcast(context.cast(builder, value, x, wide), _WORD)
        case "weight":
            weight = context.make_helper(builder, x, value)
            yield from (weight.address, weight.serial)
        case "tuple":
            for item in zip(
                kind.value, x, cgutils.unpack_tuple(builder, value, len(x)), strict=True
            ):
                yield from _words(context, builder, *item)


def _result(context: Any, builder: Any, x: Any, cells: Iterator[Any]) -> Any:
    """Read a result from the frame. The caller owns it."""
    if isinstance(x, types.BaseTuple):
        return context.make_tuple(builder, x, [_result(context, builder, y, cells) for y in x])
    if x == types.none:
        return context.get_dummy_value()
    if not isinstance(x, types.Array):
        cell, _ = next(cells), next(cells)
        pointer = builder.bitcast(cell, context.get_data_type(x).as_pointer())
        return context.unpack_value(builder, x, pointer)
    meminfo, data, *axes = (builder.load(next(cells)) for _ in range(2 + 2 * x.ndim))
    array = context.make_array(x)(context, builder)
    pointers = (
        builder.inttoptr(data, array.data.type),
        builder.inttoptr(meminfo, array.meminfo.type),
    )
    size = as_dtype(x.dtype).itemsize
    populate_array(array, pointers[0], axes[: x.ndim], axes[x.ndim :], size, pointers[1])
    return array._getvalue()


def _site(context: Any, builder: Any, call: Call) -> Any:
    """The address of the call's site, which its first run in a process asks Python for."""
    cell = cgutils.add_global_variable(builder.module, _WORD, "cpukernels.site")
    cell.linkage, cell.initializer = "internal", _WORD(0)
    with cgutils.if_unlikely(
        builder, cgutils.is_null(builder, builder.load_atomic(cell, "acquire", 8))
    ):
        python, pickled = context.get_python_api(builder), pickle.dumps(call)
        text = cgutils.global_constant(builder, "cpukernels.call", cgutils.make_bytearray(pickled))
        gil = python.gil_ensure()
        start = builder.bitcast(text, python.cstring)
        description = python.bytes_from_string_and_size(start, _WORD(len(pickled)))
        site = call_python(python, "cpukernels.nopython.sites", "site_address", description)
        python.decref(description)
        python.gil_release(gil)
        with builder.if_then(cgutils.is_null(builder, site)):
            context.call_conv.return_exc(builder)
        builder.store_atomic(site, cell, "release", 8)
    return builder.load_atomic(cell, "acquire", 8)


@lower_builtin(OperatorType, _CallType, types.VarArg(types.Any))
def _lower(context: Any, builder: Any, typed: Any, values: Sequence[Any]) -> Any:
    (receiver, *given), values = typed.args, values[1:]
    call = receiver.call._replace(in_prange="__numba_parfor_gufunc" in builder.function.name)
    words = [_WORD(0)] * frames.FIRST_ARGUMENT
    if len(given) > len(call.arguments):
        failure = context.make_array(given[-1])(context, builder, values[-1])
        words[frames.FAILURE] = builder.ptrtoint(failure.data, _WORD)
    for each in zip(call.arguments, given, values, strict=False):
        words += _words(context, builder, *each)
    size = len(words) + sum(map(result_words, leaves([call.result])))
    frame = cgutils.alloca_once(builder, _WORD, size)
    cells = (builder.gep(frame, [_WORD(i)]) for i in range(size))
    for word in words:
        builder.store(word, next(cells))

    site, run = _site(context, builder, call), ir.FunctionType(_WORD, [_WORD, frame.type])
    entry = builder.load(builder.inttoptr(site, run.as_pointer().as_pointer()))
    status = builder.call(entry, [site, frame])
    with cgutils.if_unlikely(builder, builder.icmp_signed("==", status, _WORD(frames.RAISE))):
        context.call_conv.return_user_exc(builder, frames.Pending, ())
    with cgutils.if_unlikely(builder, builder.icmp_signed("==", status, _WORD(frames.ABORT))):
        context.call_conv.return_exc(builder)

    if call.result.form != "argument":
        return _result(context, builder, typed.return_type, cells)
    position, *path = call.result.value
    out = builder.extract_value(values[position], path) if path else values[position]
    return impl_ret_borrowed(context, builder, typed.return_type, out)
