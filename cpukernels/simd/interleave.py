"""Interleaved data: shuffles to and from planes."""

from collections.abc import Sequence

from cpukernels.jit.tracing import Vector, traced
from cpukernels.simd.shuffle import shuffle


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
