"""`rows`: a concatenation in one pass over the result, whose rows hold a run of each piece."""

import math
from typing import NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.ops.move.copy import CYCLES_PER_BYTE
from cpukernels.ops.move.join import Join, Piece
from cpukernels.ops.move.runs import copy_bytes
from cpukernels.runtime.arrays import Array, merge_axes
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, cdiv, inline, minimum, traced
from cpukernels.simd.gather import data_of_item
from cpukernels.simd.pages import PAGE

_CYCLES_PER_RUN = 10


class Job(NamedTuple):
    """A task is `task_bytes` of the result."""

    pieces: int
    row_bytes: int
    bytes: int
    task_bytes: int


@traced
def _piece(table: Span, arrays: Span, k: int) -> tuple[Span, int, int]:
    """The data, the stride between runs and the bytes in a run. `arrays` holds each one's `id`."""
    position, stride, size = (table[3 * k + field] for field in range(3))
    return data_of_item(arrays, position), stride, size


@inline
def _task(index: int, _: Span, job: Job, table: Span, arrays: Span, out: Span) -> None:
    done = index * job.task_bytes
    end, k = minimum(done + job.task_bytes, job.bytes), 0
    row, skip = divmod(done, job.row_bytes)
    while done < end:
        data, stride, size = _piece(table, arrays, k)
        if skip < size:
            count = minimum(size - skip, end - done)
            copy_bytes(data + (row * stride + skip), out + done, count)
            done, skip = done + count, 0
        else:
            skip -= size
        row, k = (row, k + 1) if k + 1 < job.pieces else (row + 1, 0)


@kernel
def join_rows(team: Team, job: Job, table: Span, arrays: Span, out: Span) -> None:
    """`table` has the position, stride and run of each piece that is not empty."""
    tasks = (job.bytes + job.task_bytes - 1) // job.task_bytes
    parallel(team, tasks, _task, (job, table, arrays, out))


def _runs(p: Join, piece: Piece) -> tuple[int, int] | None:
    """The stride between a piece's runs and their bytes, if those two numbers describe it."""
    axis, itemsize = p.axis or 0, piece.dtype.itemsize
    outer = merge_axes(piece.shape[:axis], piece.strides[:axis])
    inner = merge_axes((*piece.shape[axis:], itemsize), (*piece.strides[axis:], 1)) or [(1, 1)]
    if 0 in piece.shape or not itemsize:
        return 0, 0
    if len(outer) > 1 or len(inner) > 1 or inner[0][1] != 1:
        return None
    return outer[0][1] if outer else 0, inner[0][0]


def pieces_are_rows(p: Join) -> str | None:
    """The legality of `rows`."""
    result, kinds = p.results[0], set(p.pieces)
    if any(piece.dtype != result.dtype for piece in kinds):
        return "the dtypes differ"
    if _runs(p._replace(axis=None), Piece(result.shape, result.strides, result.dtype)) is None:
        return "out is not C-contiguous"
    if any(_runs(p, piece) is None for piece in kinds):
        return "an array is not contiguous from the axis on, or has uneven strides before it"
    return None


def rows(p: Join, _: Settings) -> Schedule:
    """One launch, whatever the number of pieces."""
    count, nbytes = len(p.pieces), p.bytes // 2

    def bind(threads: int) -> Launch:
        runs = {piece: _runs(p, piece) or (0, 0) for piece in set(p.pieces)}
        entries = [(i, *runs[piece]) for i, piece in enumerate(p.pieces) if runs[piece][1]]
        row_bytes, table = sum(size for *_, size in entries), np.array(entries, np.int64)
        job = Job(len(entries), row_bytes, nbytes, max(cdiv(nbytes, 8 * threads), PAGE))
        launch = join_rows.bind(job, ("int64", "int64", "uint8"), threads)

        def run(*arrays: Array) -> None:
            launch(table, np.fromiter(map(id, arrays), np.int64, count), arrays[-1])

        return run

    copies = count * math.prod(p.results[0].shape[: p.axis or 0])
    cost = nbytes * CYCLES_PER_BYTE + copies * _CYCLES_PER_RUN
    return Schedule(cost, bind, tasks=cdiv(nbytes, PAGE))
