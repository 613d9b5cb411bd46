"""How one pass would read a tile: which axis it runs along, what is staged, and what it costs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cpukernels.ops.reduce.rows import Axis, Method, Rows, simplified
from cpukernels.ops.reduce.staging import MOST_WAYS, Staging
from cpukernels.ops.reduce.summary import Summary
from cpukernels.simd import CACHE_LINE, cdiv

OUT, WEIGHT = 1, 2  # positions among the operands
LONGEST_STAGED = 4096  # columns in a staged block, however many a routine asks for

_STREAMS = 16  # lines of memory that `across` reads at once: more outrun the hardware's prefetcher
_STAGED_COLUMNS = 1024  # so that a staged block stays in L1 or L2
_WOVEN_COLUMNS = 768  # so that L1 holds a block, its copy and the next block
_DENSE_BYTES = 2048  # columns that lie closer than this are one stream
_READ_BYTES, _WRITTEN_BYTES = 16 << 10, 4 << 10  # of a block, so that L1 holds the next too
_CALL_CYCLES = 60  # from one block to the next


class Pass(NamedTuple):
    """The plan for a `Sweep`."""

    cycles: float  # for each row
    axes: tuple[Axis, ...]  # the last is the run
    block: int
    staging: tuple[Staging | None, ...]  # for each operand
    joined: bool

    @property
    def run(self) -> Axis:
        return self.axes[-1]

    @property
    def next_block(self) -> int:
        """For `across`, the bytes to the next block if that is worth prefetching, and else 0."""
        return self.run.x * self.block if abs(self.run.x) <= _DENSE_BYTES else 0


class Pace(NamedTuple):
    """What a pass's routine needs, and how fast it is."""

    lanes: int
    cycles: float  # for each vector
    block: int  # columns; 0 for any number
    fold_cycles: float  # to end a block of one vector of state
    deepest: int = 0  # where the columns are one stream, a block may have this many ...
    dense_bytes: int = 0  # ... and span this much


def innermost_choices(axes: tuple[Axis, ...], *, free: bool) -> Iterator[tuple[Axis, ...]]:
    """The axes as they are and, if their order is free, with the longest one last."""
    yield axes
    if not free or len(axes) == 1:
        return
    longest = max(range(len(axes)), key=lambda i: axes[i].extent)
    if axes[longest].extent > axes[-1].extent:
        yield *axes[:longest], *axes[longest + 1 :], axes[longest]


def lone_axis(p: Rows, extent: int = 1) -> Axis:
    """Stands in where there is no axis to step along."""
    return Axis(extent, *p.elements.sizes[:2])


def _staging(
    operand: int, size: int, method: Method, tile: Axis, run: Axis, joined: bool
) -> tuple[Staging | None, float]:
    """How to copy an operand, if the vectors cannot reach it, and the cycles for each element."""
    vectors, other = (run, tile) if method == "along" else (tile, run)
    stride, beside = vectors[1 + operand], other[1 + operand]
    in_reach = stride == size or vectors.extent <= 1 or (stride == 0 and operand >= WEIGHT)
    if not size or method == "naive" or (in_reach and not joined):
        return None, 0
    if beside == size and stride == other.extent * size and 1 < other.extent <= MOST_WAYS:
        woven = Staging(size, other.extent, method == "across", operand == OUT)
        return woven, other.extent * size / 80 if vectors.extent >= 16 else 2
    if stride == 2 * size and operand != OUT and vectors.extent >= 16:
        return Staging(size), 0.3
    if beside == size and min(vectors.extent, other.extent) >= 16:
        return Staging(size), 0.7
    return Staging(size), 1.5 + 6 * min(abs(stride), CACHE_LINE) / CACHE_LINE


def _plan(
    sizes: tuple[int, ...],
    method: Method,
    pace: Pace,
    tile: Axis,
    axes: tuple[Axis, ...],
    join: bool,
) -> Pass:
    run, length = axes[-1], math.prod(axis.extent for axis in axes)
    joined = join and len(axes) > 1
    copies = [_staging(i, size, method, tile, run, joined) for i, size in enumerate(sizes)]
    staging = tuple(each for each, _ in copies)
    block = pace.block or (_STAGED_COLUMNS if any(staging) else run.extent)
    if any(staging) or join:
        block = min(block, LONGEST_STAGED)
    if len(sizes) == 1 and staging[0] and staging[0].ways and not join:
        block = min(block, _WOVEN_COLUMNS)
    if abs(run.x) <= _DENSE_BYTES:
        block = max(block, min(pace.dense_bytes // (abs(run.x) or 1), pace.deepest))
    block = max(min(block, length if joined else run.extent), 1)
    blocks, rows = cdiv(length, block), max(min(tile.extent, 256), 1)
    if method == "along":
        cycles = blocks * (cdiv(block, pace.lanes) * pace.cycles + pace.fold_cycles)
    else:
        share = cdiv(rows, pace.lanes) / rows  # of a vector that each row takes
        cycles = share * (length * (pace.cycles + 0.5) + blocks * pace.fold_cycles)
    cycles += length * sum(each for _, each in copies) + blocks * _CALL_CYCLES / rows
    return Pass(cycles, axes, block, staging, joined)


def _best(
    p: Rows, operands: int, method: Method, pace: Pace, tile: Axis, fixed: bool, join: bool
) -> Pass:
    own = [Axis(*axis[: 1 + operands]) for axis in p.reduced]
    axes = simplified(own, reorder=not fixed) if p.length > 1 else (lone_axis(p, p.length),)
    sizes = p.elements.sizes[:operands]
    choices = innermost_choices(axes, free=not fixed)
    return min(
        (_plan(sizes, method, pace, tile, each, join) for each in choices), key=lambda x: x[0]
    )


def summary_pass(p: Rows, summary: Summary, method: Method, tile: Axis, reproducible: bool) -> Pass:
    """The cheapest way to read the rows."""
    if method == "along":
        pace = Pace(
            summary.lanes, summary.cycles, summary.depth * summary.wide, 8 + 5 * summary.cycles
        )
    else:
        depth = _STREAMS * (2 if summary.scout else 1)  # these have more to do for each block
        pace = Pace(
            summary.lanes, summary.cycles, depth, 4 * summary.cycles, summary.depth, _READ_BYTES
        )
    return _best(p, 1, method, pace, tile, p.ordered or reproducible, reproducible)


def writing_pass(p: Rows, method: Method, tile: Axis, reproducible: bool) -> Pass:
    """The cheapest way to write them."""
    assert p.writer
    lanes = 1 if method == "naive" else p.writer.lanes
    if method == "along":
        pace = Pace(lanes, p.writer.cycles, p.writer.depth * lanes, p.writer.row_cycles)
    else:  # half of the streams are read and half written, and streaming stores want few
        depth = 2 if p.streams_along(tile) else _STREAMS // 2
        pace = Pace(lanes, p.writer.cycles, depth, 10, 64, _WRITTEN_BYTES)
    return _best(p, 4, method, pace, tile, p.ordered, reproducible and p.ordered)
