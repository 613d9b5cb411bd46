"""Streaming stores, which go to memory without first reading the cache line that they fill."""

from typing import Any

from cpukernels.jit.elements import size_of
from cpukernels.jit.target import TARGET
from cpukernels.jit.tracing import Span, Vector, call_llvm, emit, traced
from cpukernels.jit.types import VOID, llvm_type
from cpukernels.simd.memory import CACHE_LINE, address_of
from cpukernels.simd.pages import PAGE

_IN_FLIGHT = 1024  # bytes by which loads run ahead of stores


@traced
def stalls_loads(target: Span, source: Span) -> Any:
    """Whether `target` lies just ahead of `source`, within their pages.

    The core matches loads with earlier stores by those bits alone, and a load that matches a
    streaming store waits for it. Steps then no longer overlap: `exp` takes three times as long.
    """
    return (address_of(target) - address_of(source) - 1) & PAGE - 1 < _IN_FLIGHT


@traced
def stream(span: Span, index: int, x: Vector) -> None:
    """Write the bits of `x` at `span + index`, which starts a cache line or is aligned for `x`.

    It pays only where whole lines are written in a row, and are not read again soon.
    """
    builder = emit.builder
    pointer = builder.bitcast((span + index).llvm, x.llvm.type.as_pointer())
    store = builder.store(x.llvm, pointer, align=min(x.lanes * size_of(x.element), CACHE_LINE))
    store.set_metadata("nontemporal", builder.module.add_metadata([llvm_type("int32")(1)]))


@traced
def finish_streams() -> None:
    """Make the streaming stores so far visible to other threads. Call it before a task ends."""
    if TARGET.is_x86:
        call_llvm("llvm.x86.sse.sfence", VOID)
    else:
        emit.builder.fence("release")
