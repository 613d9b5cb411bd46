"""`integer_dot`: x is rounded to int8 under one scale for each group, and meets the codes as bytes.

One instruction then does four multiplications in each lane. A group's dot product is exact:

    sum of (code - zero) * q  =  dot(codes, q) - zero * sum(q)

The second term is the same for every row of the weight, so it is where the integer sum starts.
Only the result is converted to float32 and scaled. A record is

    | q: a group of int8 | start: int32 | scale: float32 | sum(q): float32 | marks | link |

An outlier would make that scale too coarse for its neighbours (see `outliers.py`). Its q is 0, its
bit of `marks` is set, and it is multiplied as float32 while the row's sums are in registers. The
outliers lie in a list after the records, and a record's own start `link` words further on.
"""

import operator
from functools import partial
from typing import Any

from cpukernels.formats.block import Format, Group, value
from cpukernels.formats.table import FORMATS
from cpukernels.jit.tracing import loop
from cpukernels.loops.copy import CopyBlock
from cpukernels.loops.matrix import Matrix, at
from cpukernels.loops.vectors import prefetch_range
from cpukernels.ops.matmul.quantized.microkernel import QuantizedTile, sweep, with_scales
from cpukernels.ops.matmul.quantized.outliers import SMALLEST, outlier_limits, reduce_rows
from cpukernels.ops.matmul.quantized.plan import Method, QuantizedActivations, group_of
from cpukernels.ops.matmul.quantized.weights import LANES, WIDTH, QuantizedLayout
from cpukernels.simd import (
    TARGET,
    Span,
    Vector,
    address_of,
    bitcast,
    cast,
    cdiv,
    fma,
    inline,
    load,
    maximum,
    minimum,
    round_up,
    scheduling_barrier,
    select,
    shuffle,
    size_of,
    splat,
    stack,
    store,
    traced,
    transpose,
    view,
    when,
)
from cpukernels.simd.bytes import as_squares, byte_bias, dot_tile, lookup_words
from cpukernels.simd.compress import lowest_bit, mask_bits, store_packed
from cpukernels.simd.maths.floats import at_least

_START, _SCALE, _SUM, _MARKS, _LINK = range(5)  # the words after the codes
_ROUNDER, _ROUNDER_BITS = 1.5 * 2.0**23, 0x4B400000  # adding it leaves an integer in the low bits
_SPARE_BYTES = 8  # for each value of x: its place in the list, and in a copy of its row


@traced
def add_group(tile: QuantizedTile, unpacked: Any, m: int, records: Span, sums: Span) -> None:
    """Multiply a group by m rows. The codes may take only half of the registers."""
    format = tile.format
    groups: list[Group] = [with_scales(tile, *each) for each in unpacked]
    groups = [each._replace(words=tuple(each.words)) for each in groups]
    together = min(TARGET.registers // 2 // len(groups[0].words), len(groups))
    levels = stack("int8" if format.zero else "uint8", format.group * WIDTH)
    for v in range(0, len(groups), together):
        some = tuple(groups[v : v + together])
        with when(tile.height > 1 or _tail(format, records, "uint32")[_MARKS] != 0):
            _store_levels(format, some, levels)
        sweep(tile, m, records, sums + v * LANES, partial(_add_rows, tile, some, levels))


def _add_rows(
    tile: QuantizedTile, groups: Any, levels: Span, records: list[Span], sums: Span
) -> None:
    format, rows = tile.format, [view(record, "int32") for record in records]
    starts = (splat(_tail(format, record, "int32")[_START], "int32") for record in records)
    dots = as_squares(tuple((start,) * len(groups) for start in starts))
    columns = [group.words for group in groups]
    dots = as_squares(dot_tile(dots, columns, rows, format.largest, format.table))
    totals = [
        tuple(
            _add_scaled(dots[i][v], group, _tail(format, record), load(sums, i * WIDTH + v * LANES))
            for v, group in enumerate(groups)
        )
        for i, record in enumerate(records)
    ]
    scheduling_barrier(sum(totals, ()))  # or LLVM puts each row's chain behind the row before
    for i, record in enumerate(records):
        for v, total in enumerate(_add_outliers(tile, groups, levels, record, totals[i])):
            store(sums, i * WIDTH + v * LANES, total)


def _add_scaled(dot: Vector, group: Group, tail: Span, total: Vector) -> Any:
    term = cast(dot, "float32")
    if group.zero_point is not None:
        term = fma(-group.zero_point, tail[_SUM], term)
    term = term * group.scale
    if group.minimum is not None:
        term = fma(group.minimum, tail[_SUM], term)
    return fma(term, tail[_SCALE], total)


@inline
def _add_outliers(tile: QuantizedTile, groups: Any, levels: Span, record: Span, totals: Any) -> Any:
    """Add each of a record's outliers times its column of the dequantised weight."""
    tail = _tail(tile.format, record, "uint32")
    marks, outlier = cast(tail[_MARKS], "int64"), view(record, "float32") + tail[_LINK]
    while marks:
        column = levels + lowest_bit(marks) * LANES
        totals = _add_column(tile.format, groups, column, outlier[0], totals)
        marks, outlier = marks & marks - 1, outlier + 1
    return totals


@traced
def _add_column(format: Format, groups: Any, column: Span, x: float, totals: Any) -> Any:
    levels = [load(column, v * format.group * LANES, lanes=LANES) for v in range(len(groups))]
    return tuple(
        fma(value(cast(cast(level, "int32"), "float32"), group), x, total)
        for level, group, total in zip(levels, groups, totals, strict=True)
    )


def _store_levels(format: Format, groups: tuple[Group, ...], levels: Span) -> None:
    """Put the groups' levels in memory as bytes, column by column, for an outlier to pick from."""
    by_column = [i + 4 * lane for i in range(4) for lane in range(LANES)]
    for w, word in enumerate(word for group in groups for word in group.words):
        codes = bitcast(lookup_words(format.table, word), levels.element) - format.zero
        store(levels, 4 * w * LANES, shuffle(codes, codes, by_column))


@traced
def _tail(format: Format, record: Span, element: str = "float32") -> Span:
    return view(record + format.group, element)


# Writing the records


@CopyBlock.routine()
def write_records(
    how: QuantizedActivations, rows: int, columns: int, x: Matrix, target: Matrix
) -> None:
    """Quantise x. The target gets the records, then the outliers, then copies of a few rows."""
    groups = cdiv(columns, how.format.group)
    outliers = view(target.data + groups * rows * how.record, "float32")
    spare = outliers + groups * rows * how.format.group
    for i in range(0, rows, how.together):
        outliers = _quantize_rows(how, x, (rows, columns), i, target.data, outliers, spare)


@traced
def _quantize_rows(
    how: QuantizedActivations,
    x: Matrix,
    shape: Any,
    first: int,
    records: Span,
    outliers: Span,
    spare: Span,
) -> Any:
    """Quantise a few rows, and return the list's new end. Past the last row, it is taken again."""
    format, (rows, columns) = how.format, shape
    some = [minimum(first + i, rows - 1) for i in range(how.together)]
    padded = round_up(columns, format.group)
    copies = tuple(spare + (i - first) * padded for i in some)

    def copy(p: Any, _: None) -> None:
        for i, row in zip(some, copies, strict=True):
            store(row, p, group_of(how, x, i, p, columns))

    def write(p: Any, state: tuple[Span, Span]) -> tuple[Span, Span]:
        start, end = state
        for i in some:
            prefetch_range(at(x, i + len(some), p), format.group * size_of(how.source), level=2)
        groups = [load(row, p, lanes=format.group) for row in copies]
        groups = [shuffle(each, each, format.order) for each in groups]
        beyond = [~(abs(group) <= limits[i]) for i, group in enumerate(groups)]  # NaN too
        kept = [select(mask, 0, group) for mask, group in zip(beyond, groups, strict=True)]
        targets, own = [start + i * how.record for i in some], end
        _round_groups(format, kept, targets)
        for i, record in enumerate(targets):
            own, tail = select(first + i < rows, end, own), _tail(format, record, "uint32")
            tail[_MARKS] = mask_bits(beyond[i])
            tail[_LINK] = (address_of(own) - address_of(record)) >> 2
            end = own + store_packed(own, 0, groups[i], beyond[i])
        return start + rows * how.record, end

    loop(0, columns, format.group, copy, None)
    limits = outlier_limits(how, copies, padded)
    return loop(0, columns, format.group, write, (records, outliers))[1]


def _round_groups(format: Format, groups: list[Vector], records: list[Span]) -> None:
    """Round one group of each row to int8. Peaks, scales and sums have a lane for each row."""
    sizes = [bitcast(abs(x), "int32") for x in groups]  # as integers they compare faster
    peaks = at_least(bitcast(reduce_rows(maximum, sizes), "float32"), SMALLEST)
    inverses = 127 / peaks
    rounded = [fma(x, inverses[i], _ROUNDER) for i, x in enumerate(groups)]
    q = [bitcast(each, "int32") - _ROUNDER_BITS for each in rounded]
    totals = reduce_rows(operator.add, q)
    starts = bitcast(totals * (byte_bias(format.largest) - format.zero), "float32")
    tails = transpose([starts, peaks * (1 / 127), cast(totals, "float32"), starts])  # any marks
    for i, record in enumerate(records):
        store(view(record, "int8"), 0, q[i])
        store(_tail(format, record), 0, tails[i])


# Planning


def codes_are_integers(layout: QuantizedLayout) -> str | None:
    """`integer_dot` is legal for integer codes whose scale holds for a whole group."""
    if FORMATS[layout.format].minifloat:
        return f"the codes of {layout.format} are not integers"
    return "the weight's scale changes within 32 values of a row" if layout.fine else None


def _record_bytes(format: Format) -> int:
    return format.group + 4 * (_LINK + 1)


def integer_dot(x_element: str) -> Method:
    """float64 is never rounded to 8 bits: all of it is carried apart, so `float_dot` is cheaper."""
    rounds = x_element != "float64"
    cycles = 0.2 if rounds else 2
    return Method(write_records, _record_bytes, add_group, cycles, True, _SPARE_BYTES, rounds)
