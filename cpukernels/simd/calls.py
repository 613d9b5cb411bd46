"""Calls through an address: to a pool task or a C function."""

from typing import Any

from llvmlite import ir

from cpukernels.jit.tracing import (
    Callee,
    Value,
    allocate,
    call_llvm,
    emit,
    from_numba,
    to_numba,
    traced,
    value_of,
)
from cpukernels.jit.types import BYTE_POINTER, VOID, llvm_type
from cpukernels.simd.convert import cast

_INT64 = llvm_type("int64")
_TASK = ir.FunctionType(VOID, [_INT64, _INT64, BYTE_POINTER])  # index, thread, arguments


def _function_at(address: Any, function_type: Any) -> Any:
    return emit.builder.inttoptr(cast(address, "int64").llvm, function_type.as_pointer())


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
    place = allocate(packed.llvm.type)
    emit.builder.store(packed.llvm, place)
    addresses = (emit.builder.ptrtoint(each, _INT64) for each in (entry, place))
    return tuple(value_of("int64", None, each) for each in addresses)  # type: ignore[return-value]


@traced
def run_task(entry: int, arguments: int, index: int, thread: int) -> None:
    """Run one task, given the addresses from `make_task`."""
    place = emit.builder.inttoptr(cast(arguments, "int64").llvm, BYTE_POINTER)
    numbers = cast(index, "int64").llvm, cast(thread, "int64").llvm
    emit.builder.call(_function_at(entry, _TASK), [*numbers, place])
