"""Interleaving the fields of several blocks, so that a vector load finds one block in each lane.

    three blocks of Q4_0       s0 a0 b0 c0 d0     s1 a1 b1 c1 d1     s2 a2 b2 c2 d2
    interleaved                s0 s1 s2   a0 a1 a2   b0 b1 b2   c0 c1 c2   d0 d1 d2

No byte is added or changed. A field that stood at `offset` now starts at `offset * width`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from cpukernels.formats.block import Format
from cpukernels.simd import (
    TARGET,
    Span,
    Vector,
    inline,
    load,
    minimum,
    pin_to_register,
    shuffle,
    splat,
    stack,
    store,
    traced,
    view,
)
from cpukernels.simd.bytes import join

_LANES = TARGET.vector_bytes // 4
_PIECE = 16  # bytes copied at a time from an incomplete block


class SideBySide(NamedTuple):
    """A format, and how many of its blocks are interleaved. Both are fixed at compile time."""

    format: Format
    width: int

    @property
    def nbytes(self) -> int:
        return self.width * self.format.nbytes


def fields_of(format: Format) -> Iterator[tuple[int, int]]:
    """The offset and size of each field."""
    offset = 0
    for size, count in format.fields:
        yield from ((offset + i * size, size) for i in range(count))
        offset += size * count


def _load_quads(rows: list[Span], offset: int, count: int) -> list[list[Vector]]:
    """For each of `count` runs of four words, four vectors. Segment s of vector i has row 4s + i.

    Inserting a load into a vector is an instruction, so the longer loads are the cheaper.
    """
    runs = [load(view(row + offset, "uint32"), lanes=4 * count) for row in rows]
    lanes = len(rows)
    if count == 1:
        return [[join(runs[i::4]) for i in range(4)]]
    pairs = [(join(runs[i:8:4]), join(runs[i + 8 :: 4])) for i in range(4)]
    picks = [[j // 4 * 8 + j % 4 + start for j in range(lanes)] for start in (0, 4)]
    return [[shuffle(*pair, each) for pair in pairs] for each in picks]


def _transpose_segments(a: Vector, b: Vector, c: Vector, d: Vector) -> list[Vector]:
    """Each square of four by four words, by shuffles that stay within 16-byte segments."""

    def mix(x: Vector, y: Vector, picks: tuple[int, ...]) -> Vector:
        return shuffle(
            x, y, [i + p % 4 + p // 4 * x.lanes for i in range(0, x.lanes, 4) for p in picks]
        )

    pairs = [(mix(a, b, picks), mix(c, d, picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mix(*pair, picks) for pair in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _diagonal(rows: list[Span], offset: int, element: str) -> Vector:
    """One field of each row. A load that starts i fields early has it in lane i, ready to blend.

    Inserting it instead takes twice the instructions. What is read lies between the rows' fields.
    """
    count = len(rows)
    found, *others = (load(view(x + offset, element), -i, lanes=count) for i, x in enumerate(rows))
    for i, other in enumerate(others, 1):
        found = shuffle(found, other, [j + count * (j == i) for j in range(count)])
    return found


@traced
def _interleave_vector(
    format: Format, width: int, first: int, source: Span, stride: int, target: Span
) -> None:
    # Four starts and the multiples of the stride fit in registers, which sixteen rows do not.
    starts = [
        pin_to_register(source + (first + i) * stride) for i in range(0, min(width, _LANES), 4)
    ]
    rows = [start + i * stride for start in starts for i in range(min(width, 4))]
    offset = 0
    for size, count in format.fields:
        done, end = offset, offset + size * count
        while size == 4 and width >= 4 and count >= 4 and end - done > 4:
            quads = 2 if len(rows) == 16 and end - done >= 32 else 1
            start = min(done, end - 16)  # the last may overlap the one before
            words = [x for q in _load_quads(rows, start, quads) for x in _transpose_segments(*q)]
            for i in range((done - start) // 4, len(words)):
                store(view(target + (start + 4 * i) * width, "uint32"), first, words[i])
            done = start + 16 * quads
        for at in range(done, end, size):
            # Bytes have no cheap blend, so one is read with the next if the block has that.
            read = 2 if size == 1 and at + 1 < format.nbytes else size
            parts = (rows[i : i + _PIECE // read] for i in range(0, len(rows), _PIECE // read))
            found = join([_diagonal(part, at, f"uint{8 * read}") for part in parts])
            store(view(target + at * width, f"uint{8 * size}"), first, found)
        offset = end


@traced
def _room(format: Format, width: int) -> Span:
    return stack("uint8", width * format.nbytes + _PIECE)


@inline
def _complete(
    width: int, whole: int, source: Span, stride: int, count: int, nbytes: int, target: Span
) -> None:
    for row in range(width):
        present = nbytes if row < count else 0
        for i in range(0, whole, _PIECE):
            if i + _PIECE <= present:
                store(target, row * whole + i, load(source, row * stride + i, lanes=_PIECE))
            else:
                store(target, row * whole + i, splat(0, "uint8", _PIECE))
                for j in range(i, present):
                    target[row * whole + j] = source[row * stride + j]


@inline
def interleave(
    shape: Any, source: Span, stride: int, count: int, nbytes: int, target: Span
) -> None:
    """Interleave `shape.width` blocks of `shape.format`, which lie `stride` apart.

    Only the first `count` exist, and of each only `nbytes`: the rest is not read, and becomes 0.
    """
    whole = shape.format.nbytes
    if count < shape.width or nbytes < whole:
        copy = _room(shape.format, shape.width)
        _complete(shape.width, whole, source, stride, count, minimum(nbytes, whole), copy)
        source, stride = copy, whole
    for first in range(0, shape.width, _LANES):
        _interleave_vector(shape.format, shape.width, first, source, stride, target)
