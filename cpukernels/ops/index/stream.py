"""`stream`: compress a contiguous line in two passes over the condition.

The first counts what each chunk keeps, which gives the result's size and each chunk's place in it.
In the second, every chunk packs its own part.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cpukernels.jit.compiled import Static
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import (
    Span,
    cdiv,
    inline,
    iota,
    load,
    minimum,
    native_lanes,
    prefetch,
    size_of,
    traced,
)
from cpukernels.simd.compress import count_true, lowest_bit, mask_bits, store_packed

CHUNK = 1 << 15
_WORD = 64  # conditions that make one integer of bits
_SPARSE = 32  # with less than one in so many kept, most cache lines of the source are not needed
_AHEAD_BYTES = 2048


class Packing(NamedTuple):
    """What is packed, fixed at compile time: the items of a line, or else their positions."""

    element: str
    positions: bool

    @property
    def lanes(self) -> int:
        return min(native_lanes(self.element), 16)

    @property
    def ahead(self) -> int:
        return _AHEAD_BYTES // size_of(self.element)


class _Line(NamedTuple):
    packing: Any  # a `Static` `Packing`; None for counting
    length: int
    chunks: int


@inline
def _count_chunk(chunk: int, _: Span, line: _Line, condition: Span, starts: Span) -> None:
    first, end = chunk * CHUNK, minimum((chunk + 1) * CHUNK, line.length)
    count = 0
    for i in range(first, end & -_WORD, _WORD):
        count += count_true(load(condition, i, lanes=_WORD))
    for i in range(end & -_WORD, end):
        count += condition[i]
    starts[chunk + 1] = count


@kernel
def count_chunks(team: Team, line: _Line, condition: Span, starts: Span) -> None:
    """`starts[c]` becomes the number of true conditions before chunk c."""
    parallel(team, line.chunks, _count_chunk, (line, condition, starts))
    starts[0] = 0
    for chunk in range(line.chunks):
        starts[chunk + 1] += starts[chunk]


@traced
def _items(packing: Packing, x: Span, i: int) -> Any:
    if packing.positions:
        return iota("int64", packing.lanes) + i
    prefetch(x + (i + packing.ahead))
    return load(x, i, lanes=packing.lanes)


@traced
def _item(packing: Packing, x: Span, i: int) -> Any:
    return i if packing.positions else x[i]


@inline
def _pack_chunk(
    chunk: int, _: Span, line: _Line, condition: Span, starts: Span, x: Span, out: Span
) -> None:
    """Whole vectors while they fit in this chunk's part, and then one set bit after another."""
    packing, i, end = line.packing, chunk * CHUNK, minimum((chunk + 1) * CHUNK, line.length)
    n, room = starts[chunk], starts[chunk + 1]
    if (room - n) * _SPARSE > end - i:
        while i + packing.lanes <= end and n + packing.lanes <= room:
            prefetch(out + (n + packing.ahead))
            kept = load(condition, i, lanes=packing.lanes)
            n += store_packed(out, n, _items(packing, x, i), kept)
            i += packing.lanes
    while i < end:
        whole = i + _WORD <= end
        bits = mask_bits(load(condition, i, lanes=_WORD)) if whole else int(condition[i])
        while bits and n < room:
            out[n] = _item(packing, x, i + lowest_bit(bits))
            n, bits = n + 1, bits & (bits - 1)
        i += _WORD if whole else 1


@kernel
def pack_chunks(team: Team, line: _Line, condition: Span, starts: Span, x: Span, out: Span) -> None:
    """`starts` comes from `count_chunks`."""
    parallel(team, line.chunks, _pack_chunk, (line, condition, starts, x, out))


def bind_stream(
    packing: Packing, dtype: Any, length: int, threads: int
) -> Callable[[Array, Array | None], Array]:
    """A function from `length` contiguous bools, and as many items, to those that are kept."""
    chunks, element = cdiv(length, CHUNK), packing.element
    count = count_chunks.bind(_Line(Static(None), length, chunks), ("bool", "int64"), threads)
    line = _Line(Static(packing), length, chunks)
    pack = pack_chunks.bind(line, ("bool", "int64", element, element), threads)

    def launch(condition: Array, x: Array | None) -> Array:
        starts = np.empty(chunks + 1, np.int64)
        count(condition, starts)
        out = np.empty(starts[chunks], dtype)
        pack(condition, starts, x, out)
        return out

    return launch
