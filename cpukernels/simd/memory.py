"""Loads and stores through spans. None needs alignment.

`live` says which lanes touch memory: `ALL`, a count of leading lanes (any integer: it is clamped),
or a mask. The others are neither read nor written, so a tail cannot pass an array's end.
"""

import operator
from typing import Any

from llvmlite import ir

from cpukernels.jit.core import CORE
from cpukernels.jit.elements import ELEMENTS, native_lanes, size_of
from cpukernels.jit.target import TARGET
from cpukernels.jit.tracing import (
    Span,
    Value,
    Vector,
    allocate,
    call_llvm,
    define_operator,
    emit,
    llvm_suffix,
    traced,
    value_of,
    when,
)
from cpukernels.jit.types import BYTE_POINTER, VOID, SpanType, llvm_type
from cpukernels.simd.arithmetic import maximum, minimum, select
from cpukernels.simd.convert import cast, iota, like, splat
from cpukernels.simd.narrow import narrow, widen
from cpukernels.simd.shuffle import halves

ALL = None
CACHE_LINE = 64  # bytes; Apple's are 128, which only makes some prefetches redundant

_STORED_AS = {"float16": "uint16", "bfloat16": "uint16", "bool": "uint8"}
_INT32 = llvm_type("int32")
_SLOW_MASKED_STORES = CORE.slow_masked_stores and TARGET.isa == "avx2"


@traced
def view(span: Span, element: str) -> Span:
    """The same address, holding another element type."""
    return Span(SpanType(element), span.llvm)


@traced
def advance(span: Span, nbytes: int) -> Span:
    """Move a span by bytes, as NumPy's strides do."""
    return view(view(span, "uint8") + nbytes, span.element)


@traced
def span_at(address: int, element: str = "uint8") -> Span:
    """The span at an address."""
    return Span(SpanType(element), emit.builder.inttoptr(cast(address, "int64").llvm, BYTE_POINTER))


@traced
def address_of(span: Span) -> Value:
    """The address of a span; 0 if the kernel was given None."""
    return value_of("int64", None, emit.builder.ptrtoint(span.llvm, llvm_type("int64")))


@traced
def pin_to_register(span: Span) -> Span:
    """Give the same span, held in a register of its own.

    When LLVM sees that several spans lie a stride apart, it derives each from the one before,
    which costs an inner loop a chain of additions. An empty piece of assembly hides the relation.
    """
    identity = ir.FunctionType(BYTE_POINTER, [BYTE_POINTER])
    return Span(span.type, emit.builder.asm(identity, "", "=r,0", [span.llvm], side_effect=False))


@traced
def scheduling_barrier(vectors: tuple[Vector, ...]) -> tuple[Vector, ...]:
    """Give the same vectors, computed before any later load.

    Short of address registers on AVX-512, LLVM does the loads of several steps at once and spills
    them. It moves none across an empty piece of assembly that has side effects.
    """
    if TARGET.isa == "avx512" and vectors[0].lanes == native_lanes(vectors[0].element):
        operands = [each.llvm for each in vectors[-8:]]  # more might not fit the registers
        sink = ir.FunctionType(ir.VoidType(), [each.type for each in operands])
        emit.builder.asm(sink, "", ",".join("v" * len(operands)), operands, side_effect=True)
    return vectors


@traced
def stack(element: str, count: int) -> Span:
    """Room for a compile-time number of elements, aligned and unset, until the function returns."""
    room = allocate(BYTE_POINTER.pointee, count * size_of(element))
    room.align = CACHE_LINE
    return Span(SpanType(element), room)


@traced
def first(count: int, lanes: int) -> Vector:
    """A mask of the first `count` lanes."""
    return iota("int32", lanes) < minimum(maximum(cast(count, "int64"), 0), lanes)


def _mask(live: Any, lanes: int) -> Any:
    return live if isinstance(live, Value) and live.lanes else first(live, lanes)


def _pointer(span: Span, index: Any, llvm: Any) -> Any:
    return emit.builder.bitcast((span + index).llvm, llvm.as_pointer())


def _decode(stored: Value, element: str) -> Any:
    if element == "bool":
        return stored != 0
    return widen(stored, element) if element in _STORED_AS else stored


def _encode(x: Any, element: str) -> Any:
    x = cast(x, ELEMENTS[element].register)
    if element == "bool":
        return cast(x, "uint8")
    return narrow(x, element) if element in _STORED_AS else x


def _read(span: Span, index: Any, lanes: int | None) -> Any:
    stored = _STORED_AS.get(span.element, span.element)
    llvm = emit.builder.load(_pointer(span, index, llvm_type(stored, lanes)), align=1)
    return _decode(value_of(stored, lanes, llvm), span.element)


@traced
def load(span: Span, index: int = 0, live: Any = ALL, fill: Any = 0, lanes: Any = None) -> Any:
    """The vector at `span + index`, with `fill` in the dead lanes. 16-bit floats give float32."""
    lanes = lanes or native_lanes(span.element)
    if live is ALL:
        return _read(span, index, lanes)
    stored, mask = _STORED_AS.get(span.element, span.element), _mask(live, lanes)
    llvm = llvm_type(stored, lanes)
    arguments = _pointer(span, index, llvm), _INT32(1), mask.llvm, splat(0, stored, lanes).llvm
    loaded = call_llvm(f"llvm.masked.load.{llvm_suffix(llvm)}.p0", llvm, *arguments)
    vector = _decode(value_of(stored, lanes, loaded), span.element)
    return vector if type(fill) is int and fill == 0 else select(mask, vector, like(fill, vector))


def _store_halves(span: Span, x: Value, count: Any) -> None:
    """The first 4 to 7 words of an AVX2 register, by two stores that overlap."""
    llvm = llvm_type("int32", 8)
    words = emit.builder.bitcast(x.llvm, llvm)
    picks = iota("int32", 8) + cast(count - 4, "int32")
    last = call_llvm("llvm.x86.avx2.permd", llvm, words, picks.llvm)
    for index, each in ((0, words), (count - 4, last)):
        store(span, index, halves(value_of("int32", 8, each))[0])


@traced
def store(span: Span, index: int, x: Any, live: Any = ALL) -> None:
    """Write a vector or a scalar at `span + index`, converted to the span's element type."""
    stored = _encode(x, span.element)
    pointer = _pointer(span, index, stored.llvm.type)
    if live is ALL:
        emit.builder.store(stored.llvm, pointer, align=1)
        return
    size, is_count = size_of(span.element), isinstance(live, Value) and not live.lanes
    needs_mask: Any = True
    if _SLOW_MASKED_STORES and is_count and size >= 4 and size * x.lanes == TARGET.vector_bytes:
        needs_mask = live < x.lanes // 2
        with when(whole := live >= x.lanes):
            store(span, index, x)
        with when(~(whole | needs_mask)):
            _store_halves(view(span + index, "int32"), stored, live * (size // 4))
    with when(needs_mask):
        name = f"llvm.masked.store.{llvm_suffix(stored.llvm.type)}.p0"
        call_llvm(name, VOID, stored.llvm, pointer, _INT32(1), _mask(live, x.lanes).llvm)


@traced
def prefetch(span: Span, level: int = 1) -> None:
    """Start bringing a cache line into L1 or L2. Any address is safe."""
    read, locality, data = _INT32(0), _INT32(4 - level), _INT32(1)
    call_llvm("llvm.prefetch.p0", VOID, span.llvm, read, locality, data)


def _item(x: Value, index: Any) -> Any:
    if isinstance(x, Span):
        return _read(x, index, None)
    lane = emit.builder.extract_element(x.llvm, cast(index, "int32").llvm)
    return value_of(x.element, None, lane)


define_operator(operator.getitem, _item)
define_operator(operator.setitem, lambda span, index, x: store(span, index, x))
