"""The algorithms of a concatenation.

`rows` makes one pass over the result, whose rows hold a run of each piece. `pieces` and `scalar`
make one strided copy for each.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import load_record
from cpukernels.loops.axes import merge_axes, volume
from cpukernels.loops.copy import copy_bytes, copy_short_runs
from cpukernels.loops.matrix import Matrix
from cpukernels.loops.tasks import parallel_range
from cpukernels.ops.move.contiguous import Strided, plan_copy
from cpukernels.ops.move.plan import CYCLES_PER_BYTE, Copy
from cpukernels.runtime.arrays import Result, c_strides
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import ADDRESSES, Launch, Slot, sequence
from cpukernels.runtime.tasks import Team
from cpukernels.simd import Span, cdiv, inline, minimum, span_at
from cpukernels.simd.pages import PAGE

CYCLES_PER_RUN = 10
CYCLES_PER_STEP = 2000
_SHORT, _BAND = 64, 32  # bytes in a run that is copied with those of so many rows
_GAPS = 1.25  # what it costs that each piece passes over the result, leaving gaps


class _Runs(NamedTuple):
    """A piece that is not empty, as one run of bytes for each row of the result."""

    position: int  # among the call's arguments
    stride: int
    size: int


class _Totals(NamedTuple):
    """A table's first line: the number of `_Runs` that follow, and bytes of the result."""

    pieces: int
    row_bytes: int
    bytes: int


class JoinParameters(NamedTuple):
    """The sizes are all in the table, so that one launch serves any pieces."""

    grain: int = PAGE


@kernel
def join_rows(team: Team, p: JoinParameters, table: Span, addresses: Span, out: Span) -> None:
    """Fill the result from its start to its end. A task is some pages of it."""
    totals = load_record(table, 0, _Totals)
    parallel_range(team, totals.bytes, _task, (totals, table, addresses, out), p.grain)


def rows_launch(threads: int) -> Launch:
    """Bind `join_rows`."""
    return join_rows.bind(JoinParameters(), ("int64", "int64", "uint8"), threads)


@inline
def _task(
    done: int, end: int, _: Span, p: _Totals, table: Span, addresses: Span, out: Span
) -> None:
    (row, skip), k = divmod(done, p.row_bytes), 0
    while done < end:
        if p.row_bytes < _SHORT * p.pieces and not (k or skip) and end - done >= 2 * p.row_bytes:
            rows = minimum((end - done) // p.row_bytes, _BAND)
            _join_band(p, table, addresses, row, rows, out + done)
            row, done = row + rows, done + rows * p.row_bytes
            continue
        position, stride, size = load_record(table, 1 + k, _Runs)
        if skip < size:
            count = minimum(size - skip, end - done)
            copy_bytes(span_at(addresses[position] + row * stride + skip), out + done, count)
            done, skip = done + count, 0
        else:
            skip -= size
        row, k = (row, k + 1) if k + 1 < p.pieces else (row + 1, 0)


@inline
def _join_band(p: _Totals, table: Span, addresses: Span, row: int, rows: int, out: Span) -> None:
    """Copy short runs piece by piece, so that the inner loop has one size to move."""
    for k in range(p.pieces):
        position, stride, size = load_record(table, 1 + k, _Runs)
        source = span_at(addresses[position] + row * stride)
        copy_short_runs(rows, Matrix(source, stride, 1), Matrix(out, p.row_bytes, 1), size)
        out += size


class Join(NamedTuple):
    """A concatenation. Without an `axis`, the pieces are flattened."""

    results: tuple[Result, ...]
    pieces: tuple[Strided, ...]
    axis: int | None
    exotic: bool

    @property
    def flops(self) -> int:
        return 0

    @property
    def bytes(self) -> int:
        arrays: tuple[Any, ...] = (*self.pieces, *self.results)
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)

    def length(self, piece: Strided) -> int:
        """What a piece adds to the result's axis."""
        return math.prod(piece.shape) if self.axis is None else piece.shape[self.axis]


def _runs(p: Join, piece: Strided) -> tuple[int, int] | None:
    """The stride between a piece's runs and their bytes, if those two numbers describe it."""
    axis, itemsize = p.axis or 0, piece.dtype.itemsize
    outer = merge_axes(piece.shape[:axis], piece.strides[:axis])
    inner = merge_axes((*piece.shape[axis:], itemsize), (*piece.strides[axis:], 1))
    if 0 in piece.shape or not itemsize:
        return 0, 0
    if len(outer) > 1 or any(each.strides != (1,) for each in inner) or len(inner) > 1:
        return None
    return outer[0].strides[0] if outer else 0, volume(inner)


def pieces_are_rows(p: Join) -> str | None:
    """`rows` is legal if each piece is evenly spaced runs of the result's dtype."""
    result, kinds = p.results[0], set(p.pieces)
    if any(piece.dtype != result.dtype for piece in kinds):
        return "the dtypes differ"
    if _runs(p._replace(axis=None), Strided(result.shape, result.strides, result.dtype)) is None:
        return "out is not C-contiguous"
    if any(_runs(p, piece) is None for piece in kinds):
        return "an array is not contiguous from the axis on, or has uneven strides before it"
    return None


def rows(p: Join, _: Settings) -> Schedule:
    """Plan `rows`: one step, whatever the number of pieces."""
    count, nbytes = len(p.pieces), p.bytes // 2

    def bind(threads: int) -> Launch:
        runs = {piece: _runs(p, piece) or (0, 0) for piece in set(p.pieces)}
        table = [_Runs(i, *runs[piece]) for i, piece in enumerate(p.pieces) if runs[piece][1]]
        totals = _Totals(len(table), sum(each.size for each in table), nbytes)
        return rows_launch(threads).on(np.array([totals, *table], np.int64), ADDRESSES, Slot(count))

    copies = count * math.prod(p.results[0].shape[: p.axis or 0])
    cost = nbytes * CYCLES_PER_BYTE + copies * CYCLES_PER_RUN
    return Schedule(cost, bind, tasks=cdiv(nbytes, PAGE))


def one_by_one(copies: Sequence[Algorithm[Copy]], p: Join, _: Settings) -> Schedule:
    """Plan a step for each piece, by one of `copies`. Pieces that are alike share their plan."""
    counts, result, plans = Counter(p.pieces), p.results[0], {}
    for x in counts:
        strides = c_strides(x.shape, result.strides[0]) if p.axis is None else result.strides
        plans[x] = plan_copy(x, Strided(x.shape, strides, result.dtype), copies)

    def bind(threads: int) -> Launch:
        launches = {piece: plan.launch(threads) for piece, plan in plans.items()}
        starts = accumulate(map(p.length, p.pieces), initial=0)
        out, stride = Slot(len(p.pieces)), result.strides[p.axis or 0]
        steps = (
            launches[x].on(Slot(i), out.plus(next(starts) * stride)) for i, x in enumerate(p.pieces)
        )
        return sequence(*steps)

    cost = sum(counts[x] * (_GAPS * plan.cost + CYCLES_PER_STEP) for x, plan in plans.items())
    return Schedule(cost, bind, tasks=max(plan.tasks for plan in plans.values()))
