"""`float_dot`: the weights are dequantised in registers, and x stays float32.

The result is that of a float32 product with `dequantize(weight)`. A record is a group of x.

E4M3 is so dear to widen that it is scaled late, which saves a sixth of one row's time: a group's
products make a chain of their own, and only its end meets the scale. Lest that chain overflow, a
group of huge x is divided by a power of two, which follows it in the record.
"""

from functools import partial
from typing import Any

from cpukernels.formats.block import Format, Group, levels, value
from cpukernels.formats.nibbles import largest_size
from cpukernels.loops.copy import CopyBlock
from cpukernels.loops.matrix import Matrix
from cpukernels.ops.matmul.quantized.microkernel import QuantizedTile, sweep, with_scales
from cpukernels.ops.matmul.quantized.plan import Method, QuantizedActivations, group_of
from cpukernels.ops.matmul.quantized.weights import LANES, WIDTH
from cpukernels.simd import (
    TARGET,
    Span,
    Vector,
    cast,
    fma,
    load,
    select,
    shuffle,
    splat,
    store,
    traced,
    view,
)
from cpukernels.simd.minifloat import E4M3, widen_float8_words, word_unit

_HUGE = 2.0**100  # up to here, a chain is far from overflowing
_HEADROOM = 2.0**14  # exceeds the sum of a group of E4M3 values, 32 * 448


@traced
def add_group(tile: QuantizedTile, unpacked: Any, m: int, records: Span, sums: Span) -> None:
    """Take as many words at a time as fill half of the registers with their values."""
    count, together = tile.format.group // 4, TARGET.registers // 2 // (4 * len(unpacked))
    for first in range(0, count, together):
        words = range(first, first + together)
        by_vector = [[x for w in words for x in _weights(tile, w, *each)] for each in unpacked]
        add_rows = partial(_add_rows, tile, words, list(zip(*by_vector, strict=True)), unpacked)
        sweep(tile, m, records + 16 * first, sums, add_rows)


def _add_rows(
    tile: QuantizedTile, words: range, steps: Any, unpacked: Any, records: list[Span], sums: Span
) -> None:
    """Take the steps of k that some words hold. Each step is a vector of each half of the panel."""
    late, rows = _scales_late(tile), [view(record, "float32") for record in records]
    chains = sums + tile.height * WIDTH * late
    cells = [range(i * WIDTH, (i + 1) * WIDTH, LANES) for i in range(len(rows))]
    fresh = late and words.start == 0
    totals = [[splat(0, "float32") if fresh else load(chains, j) for j in line] for line in cells]
    for p, weights in enumerate(steps):
        for row, line in zip(rows, totals, strict=True):
            x = splat(row[p], "float32")
            line[:] = [fma(x, w, total) for w, total in zip(weights, line, strict=True)]
    for row, places, line in zip(rows, cells, totals, strict=True):
        for j, total, each in zip(places, line, unpacked, strict=True):
            if late and words.stop == tile.format.group // 4:
                scale, divisor = with_scales(tile, *each).scale, row[len(steps)]
                store(sums, j, fma(total * scale, divisor, load(sums, j)))
            else:
                store(chains, j, total)


def _scales_late(tile: QuantizedTile | QuantizedActivations) -> bool:
    return tile.format.minifloat == E4M3 and not tile.fine


def _weights(tile: QuantizedTile, w: int, group: Group, scales: Span) -> list[Any]:
    """Dequantise word w."""
    if _scales_late(tile):
        return widen_float8_words(group.words[w], E4M3)
    places = tile.format.order[4 * w : 4 * w + 4]
    pairs = zip(levels(tile.format, group.words[w]), places, strict=True)
    return [value(level, with_scales(tile, group, scales, place)) for level, place in pairs]


@CopyBlock.routine()
def write_records(
    how: QuantizedActivations, rows: int, columns: int, source: Matrix, target: Matrix
) -> None:
    """Copy each group of x."""
    for i in range(rows):
        record = target.data + i * how.record
        for p in range(0, columns, how.format.group):
            _write_record(how, group_of(how, source, i, p, columns), record)
            record += rows * how.record


@traced
def _write_record(how: QuantizedActivations, x: Vector, record: Span) -> None:
    """Store a group in the order of the codes."""
    floats = view(record, "float32")
    if _scales_late(how):
        divisor = select(largest_size(x) > _HUGE, cast(_HEADROOM, "float32"), 1)
        x, floats[x.lanes] = x * (word_unit(E4M3) / divisor), divisor
    store(floats, 0, shuffle(x, x, how.format.order))


def _record_bytes(format: Format) -> int:
    return 4 * (format.group + (format.minifloat == E4M3))


FLOAT_DOT = Method(write_records, _record_bytes, add_group, 0.55, unrolls=False)
