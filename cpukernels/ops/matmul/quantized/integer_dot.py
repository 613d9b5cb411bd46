"""`integer_dot`: x is rounded to int8 under one scale for each group, and meets the codes as bytes.

One instruction then does four multiplications in each lane. A group's dot product is exact:

    sum of (code - zero) * q  =  dot(codes, q) - zero * sum(q)

The second term is the same for every row of the weight, so it is where the integer sum starts.
Only the result is converted to float32 and scaled. A record is

    | q: a group of int8 | start: int32 | scale: float32 | sum(q): float32 | outliers: uint32 |

A value that is large for its row would make that scale too coarse for its neighbours. It is 0 in
the record, and goes to a list after the records (see `outliers.py`). In the first record of a
tile's rows, the last word says how many words further on their outliers start. Those of the
records before end there.
"""

from typing import Any

from cpukernels.formats.block import Format, Group
from cpukernels.formats.nibbles import largest_size
from cpukernels.formats.table import FORMATS
from cpukernels.loops.copy import CopyBlock
from cpukernels.loops.matrix import Matrix, corner
from cpukernels.ops.matmul.quantized.microkernel import MOST_ROWS, QuantizedTile, sweep, with_scales
from cpukernels.ops.matmul.quantized.outliers import (
    OUTLIER_BYTES,
    SMALLEST,
    add_outliers,
    list_outliers,
    outlier_limit,
)
from cpukernels.ops.matmul.quantized.plan import Method, QuantizedActivations
from cpukernels.ops.matmul.quantized.weights import LANES, WIDTH, QuantizedLayout
from cpukernels.simd import (
    TARGET,
    Span,
    address_of,
    bitcast,
    cast,
    fma,
    load,
    minimum,
    reduce_sum,
    select,
    shuffle,
    splat,
    stack,
    store,
    traced,
    view,
)
from cpukernels.simd.bytes import HAS_BYTE_DOT, byte_bias, dot_bytes
from cpukernels.simd.compress import mask_bits
from cpukernels.simd.maths.floats import at_least

_START, _SCALE, _SUM, _OUTLIERS = range(4)  # the words after the codes
_ROUNDER, _ROUNDER_BITS = 1.5 * 2.0**23, 0x4B400000  # adding it leaves an integer in the low bits


def codes_are_integers(coding: QuantizedLayout) -> str | None:
    """The legality of `integer_dot`."""
    if FORMATS[coding.format].minifloat:
        return f"the codes of {coding.format} are not integers"
    return "the weight's scale changes within 32 values of a row" if coding.fine else None


@traced
def _tail(format: Format, record: Span) -> Span:
    return view(record + format.group, "float32")


@traced
def _link(format: Format, record: Span, outliers: Span) -> None:
    view(_tail(format, record), "uint32")[_OUTLIERS] = (
        address_of(outliers) - address_of(record)
    ) >> 2


def _outliers_of(format: Format, record: Span) -> Span:
    return view(record, "float32") + view(_tail(format, record), "uint32")[_OUTLIERS]


@traced
def _write_record(format: Format, group: Span, limit: float, record: Span) -> None:
    """Round the values up to `limit`. For now, the last word has a bit for each of the others."""
    x = load(group, lanes=format.group)
    beyond = ~(abs(x) <= limit)  # NaN too
    kept = select(beyond, 0, x)
    size = at_least(largest_size(kept), SMALLEST)
    q = bitcast(fma(kept, 127 / size, _ROUNDER), "int32") - _ROUNDER_BITS
    codes, total, tail = cast(q, "int8"), reduce_sum(q), _tail(format, record)
    store(view(record, "int8"), 0, shuffle(codes, codes, format.order))
    view(tail, "int32")[_START] = total * (byte_bias(format.largest) - format.zero)
    tail[_SCALE], tail[_SUM] = size * (1 / 127), total
    view(tail, "uint32")[_OUTLIERS] = mask_bits(beyond)


@CopyBlock.routine()
def write_records(
    recording: QuantizedActivations, rows: int, columns: int, x: Matrix, target: Matrix
) -> None:
    """Write the records row by row, and then list the outliers in the order of the records."""
    format, stride = recording.format, rows * recording.record
    end = target.data + (columns + format.group - 1) // format.group * stride
    outliers = view(end + recording.record, "float32")  # one more record only ends the list
    for i in range(rows):
        record = target.data + i * recording.record
        limit = outlier_limit(recording, x, i, columns, outliers)  # the list's room takes the copy
        for p in range(0, columns, format.group):
            _write_record(format, outliers + p, limit, record)
            record += stride
    record, marks = target.data, stack("int64", MOST_ROWS)
    for p in range(0, columns, format.group):
        for first in range(0, rows, recording.height):
            count = minimum(rows - first, recording.height)
            for i in range(count):
                tail = _tail(format, record + i * recording.record)
                marks[i] = i << 32 | view(tail, "uint32")[_OUTLIERS]
            _link(format, record, outliers)
            outliers = list_outliers(recording, corner(x, first, p), marks, count, outliers)
            record += count * recording.record
    _link(format, end, outliers)


@traced
def _add_rows(tile: QuantizedTile, groups: Any, count: int, records: Span, sums: Span) -> None:
    format, words = tile.format, range(tile.format.group // 4)
    rows = [view(records + i * tile.record, "int32") for i in range(count)]
    dots = [[splat(row[len(words) + _START], "int32")] * len(groups) for row in rows]
    # A word at a time, so that neighbouring instructions do not wait for one another.
    for some in [[w] for w in words] if HAS_BYTE_DOT else [list(words)]:
        for row, line in zip(rows, dots, strict=True):
            x = [splat(row[w], "int32") for w in some]
            for v, group in enumerate(groups):
                line[v] = dot_bytes(line[v], [group.words[w] for w in some], x, format.largest)
    for i, (row, line) in enumerate(zip(rows, dots, strict=True)):
        tail = view(row + len(words), "float32")
        for v, (dot, group) in enumerate(zip(line, groups, strict=True)):
            term, cell = cast(dot, "float32"), i * WIDTH + v * LANES
            if group.zero_point is not None:
                term = fma(-group.zero_point, tail[_SUM], term)
            term = term * group.scale
            if group.minimum is not None:
                term = fma(group.minimum, tail[_SUM], term)
            store(sums, cell, fma(term, tail[_SCALE], load(sums, cell)))


@traced
def add_group(tile: QuantizedTile, unpacked: Any, m: int, records: Span, sums: Span) -> None:
    """The codes take half of the registers: those of both vectors, or of one at a time."""
    groups: list[Group] = [with_scales(tile, *each) for each in unpacked]
    groups = [each._replace(words=tuple(each.words)) for each in groups]
    together = min(TARGET.registers // 2 // len(groups[0].words), len(groups))
    first, end = (_outliers_of(tile.format, x) for x in (records, records + m * tile.record))
    for v in range(0, len(groups), together):
        some = tuple(groups[v : v + together])
        sweep(_add_rows, tile, some, m, records, sums + v * LANES)
        add_outliers(tile, some, first, end, sums + v * LANES)


def _record_bytes(format: Format) -> int:
    return format.group + 16


def integer_dot(x_element: str) -> Method:
    """float64 is never rounded to 8 bits: all of it is carried apart, so `float_dot` is cheaper."""
    rounds = x_element != "float64"
    cycles = 0.2 if rounds else 2
    return Method(write_records, _record_bytes, add_group, cycles, True, OUTLIER_BYTES, rounds)
