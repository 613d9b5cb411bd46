"""The values of x that `integer_dot` carries apart: finding them, and multiplying them as floats.

A row's limit is `_SPREAD` times the root mean square of its values up to that limit, zeros aside.
What lies beyond has no say in it, however large. An outlier in the list is

    | x: float32 | where its row's sums start: uint16 | where its column's codes start: uint16 |
"""

from typing import Any

from cpukernels.formats.block import Group, value
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.matmul.quantized.microkernel import QuantizedTile
from cpukernels.ops.matmul.quantized.plan import QuantizedActivations, group_of
from cpukernels.ops.matmul.quantized.weights import LANES, WIDTH
from cpukernels.simd import (
    Span,
    Vector,
    address_of,
    bitcast,
    cast,
    first,
    fma,
    inline,
    lanes,
    load,
    maximum,
    reduce_sum,
    select,
    shuffle,
    splat,
    sqrt,
    stack,
    store,
    traced,
    view,
    when,
)
from cpukernels.simd.bytes import constants, truncate
from cpukernels.simd.compress import count_true, lowest_bit, store_packed
from cpukernels.simd.maths.floats import at_least, at_most

OUTLIER_BYTES = 8
SMALLEST = 2.0**-119  # of a group's range, so that neither its scale nor the inverse overflows
_SPREAD = (
    4.1  # so rounding costs at most 4.1 / 127 / sqrt(12) = 0.93% of the values up to the limit
)
_FIRST_SPREAD = 4.8  # over the geometric mean: 2.5 deviations of normal values
_LARGEST = 2.0**126  # of a limit, whose inverse is then a normal number
_SETTLED = 1 / 4  # a step of the limit so small that the next would hardly matter
_MOST_STEPS = 32  # two or three are usual
_TOGETHER = 4  # outliers in one step of the tile
_LOG_SHIFT = 20  # a float's bits above these are its logarithm, in eighths of a binade


@traced
def _zeros(recording: QuantizedActivations, element: str) -> Vector:
    """As wide as a group on every CPU, so that all add in the same order."""
    return splat(0, element, recording.format.group)


@traced
def _add_logarithms(sizes: Vector, logs: Vector) -> tuple[Vector, Any]:
    """Also count the values that are not 0."""
    bits = bitcast(sizes, "int32")
    return logs + (bits >> _LOG_SHIFT), count_true(bits != 0)


@traced
def _add_squares(group: Span, limit: float, squares: Vector) -> tuple[Vector, Any]:
    """Of the values up to the limit, in units of it, lest they overflow. Also count the others."""
    x = load(group, lanes=squares.lanes)
    beyond = ~(abs(x) <= limit)
    ratio = select(beyond, 0, x) * (1 / limit)
    return fma(ratio, ratio, squares), count_true(beyond)


@traced
def _within_range(limit: Any) -> Any:
    return at_most(at_least(limit, SMALLEST), _LARGEST)


@traced
def _first_limit(logs: Vector, count: int) -> Any:
    mean = reduce_sum(cast(logs, "float32")) / maximum(count, 1)
    return _within_range(bitcast(truncate(mean) << _LOG_SHIFT, "float32") * _FIRST_SPREAD)


@traced
def _next_limit(limit: float, squares: Vector, count: int) -> Any:
    return _within_range(sqrt(reduce_sum(squares) / maximum(count, 1)) * _SPREAD * limit)


@inline
def outlier_limit(
    recording: QuantizedActivations, x: Matrix, i: int, columns: int, copy: Span
) -> float:
    """The size beyond which row i's values are outliers. `copy` gets the row, in whole groups.

    Several limits may fit the rule. Iterating from the geometric mean, which outliers hardly
    raise, finds one below them.
    """
    logs, count = _zeros(recording, "int32"), 0
    for p in range(0, columns, recording.format.group):
        group = group_of(recording, x, i, p, columns)
        store(copy, p, group)
        logs, more = _add_logarithms(abs(group), logs)
        count += more
    limit = _first_limit(logs, count)
    for _ in range(_MOST_STEPS):
        squares, kept, before = _zeros(recording, "float32"), count, limit
        for p in range(0, columns, recording.format.group):
            squares, fewer = _add_squares(copy + p, limit, squares)
            kept -= fewer
        limit = _next_limit(limit, squares, kept)
        if abs(limit - before) <= _SETTLED * before:
            break
    return select(recording.rounds, limit, 0)


@traced
def _keep_marked(marks: Span, n: int, count: int, kept: int) -> Any:
    some = load(marks, n)
    return store_packed(marks, kept, some, first(count - n, some.lanes) & (some << 32 != 0))


@traced
def _place_among_codes(recording: QuantizedActivations, j: int) -> Any:
    order = list(recording.format.order)
    return (
        j if order == sorted(order) else constants([*map(order.index, sorted(order))], "int32")[j]
    )


@inline
def list_outliers(
    recording: QuantizedActivations, x: Matrix, marks: Span, count: int, outliers: Span
) -> Span:
    """Append those of the first group of `count` rows, and return the list's new end.

    `marks` has each row's index above a bit for each of its outliers. A round takes one from every
    row that has any left, so that the tile seldom waits for a sum that it has just stored.
    """
    while count:
        kept = 0
        for n in range(0, count, lanes(marks)):
            kept += _keep_marked(marks, n, count, kept)
        count = kept
        for n in range(count):
            mark = marks[n]
            row, j = mark >> 32, lowest_bit(mark)
            outliers[0] = at(x, row, j, recording.source)[0]
            view(outliers, "uint32")[1] = (
                row * WIDTH | _place_among_codes(recording, j) * LANES << 16
            )
            outliers += 2
            marks[n] = mark & mark - 1
    return outliers


@traced
def _add_some(
    tile: QuantizedTile, groups: Any, levels: Span, outliers: Span, count: int, sums: Span
) -> None:
    """All places are read first: a load may have to wait until earlier stores have addresses."""
    places = [[view(outliers + 2 * i + 1, "uint16")[j] for j in (0, 1)] for i in range(count)]
    for i, (cell, column) in enumerate(places):
        x, row = outliers[2 * i], sums + cell if tile.height > 1 else sums
        for v, group in enumerate(groups):
            level = load(levels + column, v * tile.format.group * LANES, lanes=LANES)
            weights = value(cast(cast(level, "int32"), "float32"), group)
            store(row, v * LANES, fma(weights, x, load(row, v * LANES)))


@inline
def _add_all(
    tile: QuantizedTile, groups: Any, levels: Span, outliers: Span, count: int, sums: Span
) -> None:
    whole = count & -_TOGETHER if tile.height > 1 else 0
    for n in range(0, whole, _TOGETHER):
        _add_some(tile, groups, levels, outliers + 2 * n, _TOGETHER, sums)
    for n in range(whole, count):
        _add_some(tile, groups, levels, outliers + 2 * n, 1, sums)


def _store_levels(tile: QuantizedTile, groups: tuple[Group, ...]) -> Span:
    """Put the groups' levels in memory as bytes, column by column."""
    zero, by_column = tile.format.zero, [i + 4 * lane for i in range(4) for lane in range(LANES)]
    levels = stack("int8" if zero else "uint8", tile.format.group * WIDTH)
    for w, word in enumerate(word for group in groups for word in group.words):
        codes = bitcast(word, levels.element) - zero
        store(levels, 4 * w * LANES, shuffle(codes, codes, by_column))
    return levels


def add_outliers(
    tile: QuantizedTile, groups: tuple[Group, ...], start: Span, end: Span, sums: Span
) -> None:
    """Add each outlier times its column of the dequantised weight. For traced functions."""
    count = (address_of(end) - address_of(start)) >> 3
    with when(count > 0):
        _add_all(tile, groups, _store_levels(tile, groups), start, count, sums)
