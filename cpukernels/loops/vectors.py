"""Loops along contiguous elements: whole vectors and a tail, prefetches, and streaming stores."""

from typing import Any

from cpukernels.jit.tracing import loop, once_if
from cpukernels.runtime.machine import machine
from cpukernels.simd import (
    ALL,
    CACHE_LINE,
    Span,
    Vector,
    address_of,
    advance,
    cast,
    minimum,
    native_lanes,
    prefetch,
    reduce_sum,
    select,
    size_of,
    splat,
    store,
    traced,
    when,
)
from cpukernels.simd.narrow import narrow
from cpukernels.simd.stream import stream

# Bytes from a load to its prefetch: memory's latency times the bandwidth of one core. The
# hardware's own prefetcher stops at the end of each page, and lags behind stores.
AHEAD = 2048
_SUMMED = 64
_WORTH_ALIGNING = 8  # wide steps in a row
_LEAST_CACHE = 32 << 20  # for machines that report no shared cache, or a small one


@traced
def for_vectors(count: int, lanes: int, step: Any, *arguments: Any) -> None:
    """Cover `count` elements with calls of `step(j, live, *arguments)`, for the vector at `j`.

    `live` is `ALL`, but for a last vector that is not full: only that one pays for masks.
    `lanes` is a power of two that is known at compile time.
    """
    fold_vectors(count, lanes, lambda j, live, _: step(j, live, *arguments), None)


@traced
def fold_vectors(count: int, lanes: int, step: Any, state: Any, *arguments: Any) -> Any:
    """Run `for_vectors` with `state = step(j, live, state, *arguments)`. Return the last state."""
    count = cast(count, "int64")
    whole = count & -lanes
    state = loop(0, whole, lanes, lambda j, state: step(j, ALL, state, *arguments), state)
    return once_if(
        whole < count, lambda state: step(whole, count - whole, state, *arguments), state
    )


@traced
def sum_vectors(count: int, element: str, sums: int, step: Any) -> Any:
    """Run `fold_vectors` on a tuple of so many accumulators, and give their totals in float64.

    Each has two registers, and is emptied after `_SUMMED` steps, so that long sums stay accurate.
    """
    zero = splat(0, element, 2 * native_lanes(element))

    def block(start: Any, totals: Any) -> Any:
        length = minimum(count - start, _SUMMED * zero.lanes)
        parts = fold_vectors(length, zero.lanes, lambda j, *x: step(start + j, *x), (zero,) * sums)
        return tuple(a + cast(reduce_sum(b), "float64") for a, b in zip(totals, parts, strict=True))

    return loop(0, count, _SUMMED * zero.lanes, block, (cast(0, "float64"),) * sums, short=True)


@traced
def for_wide_vectors(
    count: int, lanes: int, wide: int, aligned: Span, step: Any, *arguments: Any
) -> None:
    """Run `for_vectors` with `wide` lanes where `live` is `ALL`, and with `lanes` at both ends.

    A wide step is several registers, whose chains of instructions overlap. In a long row the first
    starts where `aligned` reaches a cache line: NumPy's arrays begin within a line, and a vector
    that straddles two costs both. The head and the tail share their code.

        | head | wide      | wide      | tail |
    """
    count, size = cast(count, "int64"), size_of(aligned.element)
    head = (-address_of(aligned) & CACHE_LINE - 1) >> size.bit_length() - 1
    start = select(count >= max(_WORTH_ALIGNING * wide, CACHE_LINE // size), head, 0)
    end = start + ((count - start) & -wide)

    def one_end(is_tail: Any, _: None) -> None:
        low, high = select(is_tail > 0, end, 0), select(is_tail > 0, count, start)

        def masked(j: Any, _: None) -> None:
            step(j, minimum(high - j, lanes), *arguments)

        loop(low, high, lanes, masked, None, short=True)
        loop(high, end, wide, lambda j, _: step(j, ALL, *arguments), None)  # none after the tail

    loop(0, 2, 1, one_end, None, short=True)


@traced
def for_overlapping_vectors(count: int, lanes: int, step: Any, *arguments: Any) -> None:
    """Cover `lanes` elements or more with calls of `step(j, *arguments)`, each for a whole vector.

    The last overlaps the one before. That is for steps that can be repeated, on short rows of
    bytes, whose masks are slow.
    """
    loop(0, count - lanes, lanes, lambda j, _: step(j, *arguments), None)
    step(count - lanes, *arguments)


@traced
def prefetch_range(span: Span, nbytes: int, ahead: int = 0, level: int = 1) -> None:
    """Prefetch a compile-time number of bytes, which start `ahead` bytes past a span."""
    for offset in range(0, nbytes, CACHE_LINE):
        prefetch(advance(span, ahead + offset), level)


@traced
def write_vector(out: Span, y: Vector, live: Any, streams: Any = None) -> None:
    """Store a vector. It bypasses the caches if `streams` holds, and it is whole and aligned."""
    ordinary: Any = True
    if streams is not None and live is ALL:
        alignment = min(y.lanes * size_of(out.element), CACHE_LINE)
        ordinary = ~((address_of(out) & alignment - 1 == 0) & streams)
        with when(~ordinary):
            stream(out, 0, y if y.element == out.element else narrow(y, out.element))
    with when(ordinary):
        store(out, 0, y, live)


def outgrows_caches(traffic: int) -> bool:
    """Whether a call that moves so many bytes should write its result with streaming stores.

    An ordinary store first reads its cache line, which is wasted if no cache can keep it.
    """
    return traffic > max(machine().l3, _LEAST_CACHE)
