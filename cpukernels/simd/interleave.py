"""Interleaved data: shuffles to and from planes, and transposes of small items."""

from collections.abc import Sequence

from cpukernels.jit.elements import size_of
from cpukernels.jit.tracing import Vector, traced
from cpukernels.simd.shuffle import shuffle

_SEGMENT = 16  # bytes; every target has a cheap shuffle that zips within segments of this size


def pick(vectors: Sequence[Vector], picks: Sequence[int]) -> Vector:
    """Lane i is lane `picks[i]` of the vectors laid end to end. For traced functions.

    There are as many picks as lanes in each vector. It takes a shuffle for each after the first.
    """
    lanes, second = vectors[0].lanes, vectors[min(len(vectors) - 1, 1)]
    result = shuffle(vectors[0], second, [at % (2 * lanes) for at in picks])
    for number, vector in enumerate(vectors[2:], 2):
        order = [lanes + at % lanes if at // lanes == number else i for i, at in enumerate(picks)]
        result = shuffle(result, vector, order)
    return result


@traced
def deinterleave(vectors: Sequence[Vector]) -> tuple[Vector, ...]:
    """(r0 g0 b0 r1), (g1 b1 r2 g2), (b2 r3 g3 b3) -> (r0 r1 r2 r3), (g0 g1 g2 g3), (b0 ...)."""
    count = len(vectors)
    return tuple(pick(vectors, range(i, count * vectors[0].lanes, count)) for i in range(count))


@traced
def interleave(planes: Sequence[Vector]) -> tuple[Vector, ...]:
    """The inverse of `deinterleave`."""
    count, lanes = len(planes), planes[0].lanes
    order = [i % count * lanes + i // count for i in range(count * lanes)]
    return tuple(pick(planes, order[i : i + lanes]) for i in range(0, len(order), lanes))


def _zip(a: Vector, b: Vector, item: int, group: int) -> tuple[Vector, Vector]:
    """Within each `group` lanes, alternate `item` lanes of a and of b: low halves, high halves."""
    low = [
        i // group * group + i % group // (2 * item) * item + i % item + i // item % 2 * a.lanes
        for i in range(a.lanes)
    ]
    return shuffle(a, b, low), shuffle(a, b, [i + group // 2 for i in low])


def _transpose_groups(rows: Sequence[Vector], item: int, group: int) -> list[Vector]:
    """Zipping the first half of the rows with the second, log2(rows) times, transposes them."""
    rows, half = list(rows), len(rows) // 2
    for _ in range(half.bit_length()):
        rows = [x for i in range(half) for x in _zip(rows[i], rows[i + half], item, group)]
    return rows


@traced
def transpose_by_zips(rows: Sequence[Vector]) -> tuple[Vector, ...]:
    """The columns of a square of vectors. Unlike `transpose`, it is as cheap for 1 or 2 bytes.

    First each 16-byte square is transposed in place, and then the squares change places.
    """
    side = len(rows)
    small = min(side, _SEGMENT // size_of(rows[0].element))
    bands = [_transpose_groups(rows[i : i + small], 1, small) for i in range(0, side, small)]
    columns = [_transpose_groups(each, small, side) for each in zip(*bands, strict=True)]
    return tuple(columns[j % small][j // small] for j in range(side))
