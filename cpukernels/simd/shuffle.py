"""Moving values between lanes: permutations, transposes and reductions."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from cpukernels.jit.elements import size_of
from cpukernels.jit.tracing import Value, Vector, emit, traced, value_of, verb
from cpukernels.jit.types import llvm_type
from cpukernels.simd.arithmetic import maximum, minimum, unify
from cpukernels.simd.convert import as_vector, cast, splat


@verb
def shuffle(a: Vector, b: Any, picks: Any = None) -> Vector:
    """Lane i is lane `picks[i]` of `a` followed by `b`. `shuffle(a, picks)` takes from `a` alone.

    `picks` is a tuple of constants, or a vector of integers, which wrap around.

    Examples
    --------
    >>> njit(lambda: simd.shuffle(simd.iota(np.int32), simd.iota(np.int32) ^ 1)[2])()
    3
    """
    a, count = as_vector(a), a.lanes * (1 if picks is None else 2)
    (a, b), picks = (unify(a, a), b) if picks is None else (unify(a, b), picks)
    if isinstance(picks, Value):
        return _permute(shuffle(a, b, range(count)), picks)
    numbers = [operator.index(each) for each in picks]
    if not numbers or not 0 <= min(numbers) <= max(numbers) < count:
        raise TypeError(f"picks are {numbers}, expected some lanes from 0 to {count - 1}")
    order = ir.Constant(llvm_type("int32", len(numbers)), numbers)
    return value_of(a.element, len(numbers), emit.builder.shuffle_vector(a.llvm, b.llvm, order))


def _permute(x: Vector, picks: Vector) -> Vector:
    """Move the lanes one by one. LLVM makes one shuffle of that, if it can work out the picks."""
    if as_vector(picks).kind not in "iu" or x.lanes.bit_count() > 1:
        raise TypeError(f"cannot pick from {x} by {picks}: expected integers, and 2**n lanes")
    places, llvm = cast(picks, "int32") & (x.lanes - 1), splat(0, x.element, picks.lanes).llvm
    for i in range(picks.lanes):
        llvm = emit.builder.insert_element(llvm, x[places[i]].llvm, llvm_type("int32")(i))
    return value_of(x.element, picks.lanes, llvm)


@traced
def halves(x: Vector) -> tuple[Vector, Vector]:
    """The low lanes and the high lanes."""
    return shuffle(x, x, range(x.lanes // 2)), shuffle(x, x, range(x.lanes // 2, x.lanes))


def _swap_blocks(a: Vector, b: Vector, size: int) -> tuple[Vector, Vector]:
    """In blocks of `size` lanes, (a0 a1 a2 a3), (b0 b1 b2 b3) -> (a0 b0 a2 b2), (a1 b1 a3 b3)."""
    low = [i + a.lanes - size if i & size else i for i in range(a.lanes)]
    return shuffle(a, b, low), shuffle(a, b, [i + size for i in low])


def _fold(x: Vector, combine: Callable[[Any, Any], Any], lanes: int = 1) -> Vector:
    if as_vector(x).lanes.bit_count() > 1:
        raise TypeError(f"got {x}, expected 2**n lanes: load more, with a count and a fill")
    while x.lanes > lanes:
        x = combine(*halves(x))
    return x


@verb
def reduce_sum(x: Vector) -> Any:
    """The sum of the lanes, added as a tree; of a mask, the number that hold."""
    return _fold(cast(x, "int32") if as_vector(x).kind == "b" else x, operator.add)[0]


@verb
def reduce_max(x: Vector) -> Any:
    """The largest lane; NaN if any is NaN."""
    return _fold(x, maximum)[0]


@verb
def reduce_min(x: Vector) -> Any:
    """The smallest lane; NaN if any is NaN."""
    return _fold(x, minimum)[0]


@traced
def reduce_sums(vectors: Sequence[Vector]) -> Vector:
    """Lane i is the sum of `vectors[i]`, at about two shuffles a vector.

    Their number is a power of two and at most their length. Each is added in the same order.
    """
    sums, size = list(vectors), 1
    while len(sums) > 1:
        pairs = zip(sums[::2], sums[1::2], strict=True)
        sums = [operator.add(*_swap_blocks(a, b, size)) for a, b in pairs]
        size *= 2
    return _fold(sums[0], operator.add, len(vectors))


_SEGMENT = 16  # bytes; every target has a cheap shuffle that zips within segments of this size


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
def transpose(rows: Sequence[Vector]) -> tuple[Vector, ...]:
    """Give the columns of a square of vectors.

    First each 16-byte square is transposed in place, and then the squares change places.
    """
    side = len(rows)
    small = min(side, _SEGMENT // size_of(rows[0].element))
    bands = [_transpose_groups(rows[i : i + small], 1, small) for i in range(0, side, small)]
    columns = [_transpose_groups(each, small, side) for each in zip(*bands, strict=True)]
    return tuple(columns[j % small][j // small] for j in range(side))
