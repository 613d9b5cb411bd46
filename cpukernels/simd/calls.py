"""Calls through an address: to a routine compiled apart, a pool task or a C function."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from cpukernels.simd.convert import cast
from cpukernels.simd.tracing import (
    Callee,
    Value,
    call_llvm,
    emit,
    from_numba,
    to_numba,
    traced,
    value_of,
)
from cpukernels.simd.types import BYTE_POINTER, VOID, llvm_type

_INT64 = llvm_type("int64")
_TASK = ir.FunctionType(VOID, [_INT64, _INT64, BYTE_POINTER])  # index, thread, arguments


def _function_at(address: Any, function_type: Any) -> Any:
    return emit.builder.inttoptr(cast(address, "int64").llvm, function_type.as_pointer())


def call_routine(address: Any, parameters: Sequence[Any], arguments: Sequence[Any]) -> None:
    """Call Numba-compiled code that has these parameter types and returns nothing."""
    context, builder = emit.context, emit.builder
    llvm = []
    for parameter, argument in zip(parameters, map(to_numba, arguments), strict=True):
        if types.unliteral(argument.type) != parameter:
            raise TypeError(f"the routine takes {parameter}, not {argument.type}")
        llvm.append(argument.llvm)
    callee = _function_at(address, context.call_conv.get_function_type(types.none, parameters))
    callee.args = [ir.Constant(each, None) for each in callee.function_type.args]
    context.call_conv.call_function(builder, callee, types.none, parameters, llvm)


@traced
def call_c(function: int | str, *arguments: int) -> Value:
    """Call a C function, by its address or by its name in this process.

    Its arguments and its result, if any, must be integers or pointers. Here they are all int64.
    """
    words = [cast(each, "int64").llvm for each in arguments]
    if isinstance(function, str):
        return value_of("int64", None, call_llvm(function, _INT64, *words))
    callee = _function_at(function, ir.FunctionType(_INT64, [_INT64] * len(words)))
    return value_of("int64", None, emit.builder.call(callee, words))


@traced
def make_task(task: Callee, arguments: tuple[Any, ...]) -> tuple[Value, Value]:
    """Addresses with which another thread can `run_task`, until the calling function returns.

    One is a C entry point for `task(index, thread, *arguments)`; the other, the arguments' place
    on the stack.
    """
    packed, module = to_numba(arguments), emit.builder.module
    entry = ir.Function(module, _TASK, module.get_unique_name(emit.builder.function.name + ".task"))
    entry.linkage = "internal"
    with emit.into(emit.context, ir.IRBuilder(entry.append_basic_block())):
        index, thread, place = entry.args
        loaded = emit.builder.load(emit.builder.bitcast(place, packed.llvm.type.as_pointer()))
        numbers = value_of("int64", None, index), value_of("int64", None, thread)
        task(*numbers, *from_numba(packed.type, loaded))
        emit.builder.ret_void()
    place = cgutils.alloca_once_value(emit.builder, packed.llvm)
    addresses = (emit.builder.ptrtoint(each, _INT64) for each in (entry, place))
    return tuple(value_of("int64", None, each) for each in addresses)  # type: ignore[return-value]


@traced
def run_task(entry: int, arguments: int, index: int, thread: int) -> None:
    """Run one task, given the addresses from `make_task`."""
    place = emit.builder.inttoptr(cast(arguments, "int64").llvm, BYTE_POINTER)
    numbers = cast(index, "int64").llvm, cast(thread, "int64").llvm
    emit.builder.call(_function_at(entry, _TASK), [*numbers, place])
