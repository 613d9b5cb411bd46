"""`float_dot`: the weights are dequantised in registers, and x stays float32.

The result is that of a float32 product with `dequantize(weight)`. A record is a group of x.

E4M3 is so dear to widen that it is scaled late: a group's products make a chain of their own, and
only its end meets the scale. Lest that chain overflow, a group of huge x is divided by a power of
two, which follows it in the record.
"""

from typing import Any, NamedTuple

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


class _Steps(NamedTuple):
    """Some steps of k in registers, and where their products go."""

    weights: Any  # a vector of each half of the panel, for each step
    starts: Any = None  # the vectors that each row's chains start from, unless those are in memory
    scales: Any = None  # if these steps end a group that is yet to be scaled


@traced
def add_group(tile: QuantizedTile, unpacked: Any, m: int, records: Span, sums: Span) -> None:
    """Take as many words at a time as fill half of the registers with their values."""
    count, together = tile.format.group // 4, TARGET.registers // 2 // (4 * len(unpacked))
    for first in range(0, count, together):
        words = range(first, first + together)
        by_vector = [[x for w in words for x in _weights(tile, w, *each)] for each in unpacked]
        steps = _Steps(tuple(zip(*by_vector, strict=True)))
        if _scales_late(tile) and first == 0:
            steps = steps._replace(starts=(splat(0, "float32"),) * len(unpacked))
        if _scales_late(tile) and words.stop == count:
            steps = steps._replace(scales=tuple(with_scales(tile, *x).scale for x in unpacked))
        sweep(_add_rows, tile, steps, m, records + 16 * first, sums)


@traced
def _add_rows(tile: QuantizedTile, steps: _Steps, count: int, records: Span, sums: Span) -> None:
    chains = sums + tile.height * WIDTH * _scales_late(tile)
    cells = [range(i * WIDTH, (i + 1) * WIDTH, LANES) for i in range(count)]
    totals = [list(steps.starts or (load(chains, cell) for cell in row)) for row in cells]
    for p, weights in enumerate(steps.weights):
        for i, line in enumerate(totals):
            x = splat(view(records + i * tile.record, "float32")[p], "float32")
            line[:] = [fma(x, w, total) for w, total in zip(weights, line, strict=True)]
    for i, (row, line) in enumerate(zip(cells, totals, strict=True)):
        for v, (cell, total) in enumerate(zip(row, line, strict=True)):
            if steps.scales:
                divisor = view(records + i * tile.record, "float32")[len(steps.weights)]
                store(sums, cell, fma(total * steps.scales[v], divisor, load(sums, cell)))
            else:
                store(chains, cell, total)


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
