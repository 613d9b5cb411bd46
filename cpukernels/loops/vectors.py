"""Loops along contiguous elements: whole vectors and a tail, prefetches, and streaming stores."""

from typing import Any

from cpukernels.jit.tracing import loop, once_if
from cpukernels.runtime.machine import machine
from cpukernels.simd import ALL, CACHE_LINE, Span, advance, cast, prefetch, traced

# Bytes from a load to its prefetch: memory's latency times the bandwidth of one core. The
# hardware's own prefetcher stops at the end of each page, and lags behind stores.
AHEAD = 2048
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


def outgrows_caches(traffic: int) -> bool:
    """Whether a call that moves so many bytes should write its result with streaming stores.

    An ordinary store first reads its cache line, which is wasted if no cache can keep it.
    """
    return traffic > max(machine().l3, _LEAST_CACHE)
