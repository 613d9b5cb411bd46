"""Loads and stores through spans and arrays. None needs alignment.

`count` says which lanes touch memory: `ALL`, a count of leading lanes (any integer: it is clamped),
or a mask. The others are neither read nor written, so a tail cannot pass an array's end.
"""

import operator
from typing import Any

from llvmlite import ir

from cpukernels.jit.core import CORE
from cpukernels.jit.elements import ELEMENTS, native_lanes, size_of
from cpukernels.jit.target import TARGET
from cpukernels.jit.tracing import (
    ArrayValue,
    Span,
    Value,
    Vector,
    allocate,
    call_llvm,
    check_bounds,
    define_operator,
    emit,
    llvm_suffix,
    once_if,
    traced,
    value_of,
    verb,
    when,
)
from cpukernels.jit.types import BYTE_POINTER, VOID, SpanType, llvm_type
from cpukernels.simd.arithmetic import maximum, minimum, select
from cpukernels.simd.arrays import CACHE_LINE, as_integer, element_at, row_at, vector_for, writeable
from cpukernels.simd.convert import as_vector, cast, iota, lane_count, like, splat
from cpukernels.simd.narrow import narrow, widen
from cpukernels.simd.shuffle import halves

ALL = None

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
    if not (isinstance(live, Value) and live.lanes):
        return first(live, lanes)
    if (live.kind, live.lanes) != ("b", lanes):
        raise TypeError(f"count is {live}, expected an integer or a mask of {lanes} lanes")
    return live


def _tests_for_whole(x: Any, count: Any) -> bool:
    """Whether to branch around the mask, which SSE and NEON can only apply lane by lane.

    A loop over an array passes its count at every step. One over a span masks only its tail.
    """
    return isinstance(x, ArrayValue) and isinstance(count, Value) and not count.lanes


def _locate(x: Any, i: Any, count: Any, lanes: Any) -> tuple[Span, Any, int]:
    """Check an access to a span or an array. Give its first lane, its count and its lanes."""
    if isinstance(x, Span):
        return x + i, count, lane_count(lanes, x.element)
    row = row_at(x, i)
    lanes = lane_count(lanes, x.element)
    if count is not ALL and not getattr(count, "lanes", None):
        count = as_integer("count", count)
    row.check(lambda: iota("int64", lanes), lambda: True if count is ALL else _mask(count, lanes))
    return row.start + row.column, count, lanes


def _pointer(span: Span, llvm: Any) -> Any:
    return emit.builder.bitcast(span.llvm, llvm.as_pointer())


def stored_as(element: str) -> str:
    """The element whose bits stand for this one in memory."""
    return _STORED_AS.get(element, element)


def decode(stored: Value, element: str) -> Any:
    """Turn those bits into a value."""
    if element == "bool":
        return stored != 0
    return widen(stored, element) if element in _STORED_AS else stored


def _encode(x: Any, element: str) -> Any:
    x = cast(x, ELEMENTS[element].register)
    if element == "bool":
        return cast(x, "uint8")
    return narrow(x, element) if element in _STORED_AS else x


def _read(span: Span, lanes: int | None) -> Any:
    stored = stored_as(span.element)
    llvm = emit.builder.load(_pointer(span, llvm_type(stored, lanes)), align=1)
    return decode(value_of(stored, lanes, llvm), span.element)


@verb
def load(x: Any, i: Any = 0, count: Any = ALL, fill: Any = 0, lanes: Any = None) -> Any:
    """The vector that starts at `x[i]`. 16-bit floats give float32.

    Parameters
    ----------
    x : ndarray
        C-contiguous.
    i : int, or a tuple with one for each axis
        Not negative. The vector runs along the last axis.
    count : int or mask, optional
        Only so many leading lanes are read; by default all. Any integer will do.
    fill : scalar or vector
        What the other lanes hold.
    lanes : int, optional
        A constant length, in place of `lanes(x)`.

    Examples
    --------
    >>> njit(lambda x: simd.reduce_min(simd.load(x, 1, 2, fill=9)))(np.int8([1, 5, 4]))
    4
    """
    span, count, lanes = _locate(x, i, count, lanes)
    if count is ALL:
        return _read(span, lanes)
    if _tests_for_whole(x, count):
        blank = splat(0, span.element, lanes)
        whole = once_if(count >= lanes, lambda _: _read(span, lanes), blank)
        return once_if(count < lanes, lambda _: load(span, 0, count, fill, lanes), whole)
    stored, mask = stored_as(span.element), _mask(count, lanes)
    llvm = llvm_type(stored, lanes)
    arguments = _pointer(span, llvm), _INT32(1), mask.llvm, splat(0, stored, lanes).llvm
    loaded = call_llvm(f"llvm.masked.load.{llvm_suffix(llvm)}.p0", llvm, *arguments)
    vector = decode(value_of(stored, lanes, loaded), span.element)
    return vector if type(fill) is int and fill == 0 else select(mask, vector, like(fill, vector))


def _store_halves(span: Span, x: Value, count: Any) -> None:
    """The first 4 to 7 words of an AVX2 register, by two stores that overlap."""
    llvm = llvm_type("int32", 8)
    words = emit.builder.bitcast(x.llvm, llvm)
    picks = iota("int32", 8) + cast(count - 4, "int32")
    last = call_llvm("llvm.x86.avx2.permd", llvm, words, picks.llvm)
    for index, each in ((0, words), (count - 4, last)):
        store(span, index, halves(value_of("int32", 8, each))[0])


@verb
def store(x: Any, i: Any, v: Any, count: Any = ALL) -> None:
    """Write the first `count` lanes of `v`, by default all, from `x[i]` on. See `load`.

    An array takes only the kind of vector that a load from it gives. A span converts any other.

    Examples
    --------
    >>> x = np.zeros(3)
    >>> njit(lambda x: simd.store(x, 1, simd.splat(7, x.dtype), x.size - 1))(x)
    >>> x
    array([0., 7., 7.])
    """
    v = v if isinstance(x, Span) else vector_for(x, v)
    span, count, _ = _locate(x, i, count, getattr(v, "lanes", None))
    if _tests_for_whole(x, count):
        with when(count >= v.lanes):
            store(span, 0, v)
        with when(count < v.lanes):
            store(span, 0, v, count)
        return
    stored = _encode(v, span.element)
    pointer = _pointer(span, stored.llvm.type)
    if count is ALL:
        emit.builder.store(stored.llvm, pointer, align=1)
        return
    size, is_count = size_of(span.element), isinstance(count, Value) and not count.lanes
    needs_mask: Any = True
    if _SLOW_MASKED_STORES and is_count and size >= 4 and size * v.lanes == TARGET.vector_bytes:
        needs_mask = count < v.lanes // 2
        with when(whole := count >= v.lanes):
            store(span, 0, v)
        with when(~(whole | needs_mask)):
            _store_halves(view(span, "int32"), stored, count * (size // 4))
    with when(needs_mask):
        name = f"llvm.masked.store.{llvm_suffix(stored.llvm.type)}.p0"
        call_llvm(name, VOID, stored.llvm, pointer, _INT32(1), _mask(count, v.lanes).llvm)


@verb
def prefetch(x: Any, i: Any = 0, level: int = 1) -> None:
    """Start bringing the cache line of `x[i]` into L1, L2 or L3. Any index is safe.

    A span is its own place, so there the second argument is the level.
    """
    if isinstance(x, Span):
        span, level = x, i or level
    else:
        row = row_at(x, i)
        span = row.start + row.column
    if operator.index(level) not in (1, 2, 3):
        raise TypeError(f"level is {level}, expected 1, 2 or 3")
    read, locality, data = _INT32(0), _INT32(4 - level), _INT32(1)
    call_llvm("llvm.prefetch.p0", VOID, span.llvm, read, locality, data)


def _item(x: Value, index: Any) -> Any:
    if isinstance(x, Span | ArrayValue):
        return _read(x + index if isinstance(x, Span) else element_at(x, index), None)
    index = as_integer("a lane", index)
    check_bounds(lambda: cast(index, "uint64") >= as_vector(x).lanes, "lane is out of bounds")
    lane = emit.builder.extract_element(as_vector(x).llvm, cast(index, "int32").llvm)
    return value_of(x.element, None, lane)


def _set_item(x: Value, index: Any, item: Any) -> None:
    if isinstance(x, ArrayValue) and not getattr(item, "lanes", None):
        x, index = element_at(writeable(x), index), 0
    elif not isinstance(x, Span):
        raise TypeError(f"cannot assign {item} to an item of {x}: write simd.store or simd.select")
    store(x, index, item)


define_operator(operator.getitem, _item)
define_operator(operator.setitem, _set_item)
