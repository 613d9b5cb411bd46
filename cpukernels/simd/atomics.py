"""Sequentially consistent operations on one aligned integer, for threads to meet on."""

from typing import Any

from cpukernels.jit.elements import size_of
from cpukernels.jit.target import TARGET
from cpukernels.jit.tracing import Span, Value, call_llvm, emit, traced, value_of
from cpukernels.jit.types import VOID, llvm_type
from cpukernels.simd.convert import cast


def _cell(span: Span, index: int) -> Any:
    return emit.builder.bitcast((span + index).llvm, llvm_type(span.element).as_pointer())


@traced
def atomic_load(span: Span, index: int) -> Value:
    """Read `span[index]`."""
    llvm = emit.builder.load_atomic(_cell(span, index), "seq_cst", size_of(span.element))
    return value_of(span.element, None, llvm)


@traced
def atomic_store(span: Span, index: int, x: int) -> None:
    """Write `span[index]`."""
    llvm = cast(x, span.element).llvm
    emit.builder.store_atomic(llvm, _cell(span, index), "seq_cst", size_of(span.element))


@traced
def atomic_add(span: Span, index: int, x: int) -> Value:
    """Add to `span[index]`, and return what it held before."""
    llvm = emit.builder.atomic_rmw("add", _cell(span, index), cast(x, span.element).llvm, "seq_cst")
    return value_of(span.element, None, llvm)


@traced
def compare_and_swap(span: Span, index: int, expected: int, x: int) -> Value:
    """Write `x` only if `span[index]` holds `expected`, and return whether it did."""
    old, new = cast(expected, span.element).llvm, cast(x, span.element).llvm
    outcome = emit.builder.cmpxchg(_cell(span, index), old, new, "seq_cst")
    return value_of("bool", None, emit.builder.extract_value(outcome, 1))


@traced
def pause() -> None:
    """Tell the core that this is a spin loop."""
    if TARGET.is_x86:
        call_llvm("llvm.x86.sse2.pause", VOID)
    elif TARGET.is_arm:  # `yield` takes no time on most cores; an instruction barrier does
        call_llvm("llvm.aarch64.isb", VOID, llvm_type("int32")(15))
