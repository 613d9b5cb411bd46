"""`integer_dot`: x is rounded to int8 under one scale for each group, and meets the codes as bytes.

One instruction then does four multiplications in each lane. A group's dot product is exact:

    sum of (code - zero) * q  =  dot(codes, q) - zero * sum(q)

The second term is the same for every row of the weight, so it is where the integer sum starts.
Only the result is converted to float32 and scaled. A record is

    | q: a group of int8 | start: int32 | scale: float32 | sum(q): float32 | padding |
"""

from typing import Any

from cpukernels.formats.block import Format, Group
from cpukernels.formats.nibbles import largest_size
from cpukernels.formats.table import FORMATS
from cpukernels.ops.matmul.coded import Method
from cpukernels.ops.matmul.coded_tile import CodedTile, sweep, with_scales
from cpukernels.ops.matmul.coded_weights import LANES, WIDTH, Coding
from cpukernels.simd import (
    TARGET,
    Span,
    Vector,
    bitcast,
    cast,
    fma,
    load,
    reduce_sum,
    shuffle,
    splat,
    store,
    traced,
    view,
)
from cpukernels.simd.bytes import HAS_BYTE_DOT, byte_bias, dot_bytes
from cpukernels.simd.maths.floats import at_least

_START, _SCALE, _SUM = range(3)  # the words after the codes
_ROUNDER, _ROUNDER_BITS = 1.5 * 2.0**23, 0x4B400000  # adding it leaves an integer in the low bits
_SMALLEST = 2.0**-119  # of a group's range, so that neither its scale nor the inverse overflows


def codes_are_integers(coding: Coding) -> str | None:
    """The legality of `integer_dot`."""
    if FORMATS[coding.format].minifloat:
        return f"the codes of {coding.format} are not integers"
    return "the weight's scale changes within 32 values of a row" if coding.fine else None


@traced
def write_record(format: Format, x: Vector, record: Span) -> None:
    """NaN or infinity in x gets into the scale, and so into every result of that row."""
    size = at_least(largest_size(x), _SMALLEST)
    q = bitcast(fma(x, 127 / size, _ROUNDER), "int32") - _ROUNDER_BITS
    codes, total = cast(q, "int8"), reduce_sum(q)
    store(view(record, "int8"), 0, shuffle(codes, codes, format.order))
    tail = record + format.group
    view(tail, "int32")[_START] = total * (byte_bias(format.largest) - format.zero)
    view(tail, "float32")[_SCALE] = size * (1 / 127) + size * 0  # infinity becomes NaN
    view(tail, "float32")[_SUM] = total


@traced
def _add_rows(tile: CodedTile, groups: Any, count: int, records: Span, sums: Span) -> None:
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
def add_group(tile: CodedTile, unpacked: Any, m: int, records: Span, sums: Span) -> None:
    """The codes take half of the registers: those of both vectors, or of one at a time."""
    groups: list[Group] = [with_scales(tile, *each) for each in unpacked]
    groups = [each._replace(words=tuple(each.words)) for each in groups]
    together = min(TARGET.registers // 2 // len(groups[0].words), len(groups))
    for v in range(0, len(groups), together):
        sweep(_add_rows, tile, tuple(groups[v : v + together]), m, records, sums + v * LANES)


INTEGER_DOT = Method(write_record, lambda format: format.group + 16, add_group, 0.2, unrolls=True)
