"""The loops that take rows through the passes of a sort, a batch at a time.

They see only bytes and call each pass by its address, so they serve every type and algorithm.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.tracing import loop
from cpukernels.loops.axes import axes_table, count_places, line_of, locate, matrices, moved
from cpukernels.loops.matrix import Matrix, corner
from cpukernels.loops.staging import Arena, Buffer, Staged, in_buffer, stage, stage_out
from cpukernels.loops.tasks import block_count, block_of, parallel_range, tiling
from cpukernels.ops.sort import keys
from cpukernels.ops.sort.keys import (
    EVERY_RANK,
    LOSSY,
    STATS,
    Batch,
    Encoding,
    Order,
    Pass,
    SortWords,
)
from cpukernels.ops.sort.plan import (
    PASS_BYTES,
    Rows,
    batch_rows,
    is_dense,
    rough_log2,
    sort_cost,
    staged_source,
)
from cpukernels.runtime.kernel import Kernel, kernel
from cpukernels.runtime.launch import Launch, arguments
from cpukernels.runtime.machine import machine
from cpukernels.runtime.tasks import Team
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import Span, cdiv, minimum, select, traced, view, when


class SortParameters(NamedTuple):
    """Where a batch's forms lie, and the passes between them. A pass that is left out is null."""

    batch_rows: int
    kept: int
    order: Order
    source: Staged
    keys: Buffer  # if it is empty, the keys lie where the words will
    words: Buffer  # if it is empty, the words lie in the target
    target: Staged
    scratch: int  # offsets in the workspace
    stats: int
    encode: Pass
    tag: Pass = Pass()
    sort: SortWords = SortWords()
    decode: Pass = Pass()  # or `untag`
    restore: Pass = Pass()


@kernel
def sort_batches(team: Team, p: SortParameters, axes: Span, x: Span, out: Span) -> None:
    """Sort every row. Each thread takes whole rows."""
    parallel_batches(team, p, axes, (x, out), _sort_batch)


@traced
def _sort_batch(p: SortParameters, rows: int, n: int, operands: Any, workspace: Span) -> None:
    x, out = operands
    batch = batch_of(p, rows, n, x, out, workspace)
    read_keys(p, batch, x)
    run_pass(p.tag, batch, p.order)
    sort_words(p, batch)
    run_pass(p.decode, batch, p.order)
    write_result(p, batch, out, workspace)


@traced
def batch_of(p: SortParameters, rows: int, n: int, x: Matrix, out: Matrix, workspace: Span) -> Any:
    """Make a `Batch` of whole rows."""

    def buffer_or(buffer: Buffer, otherwise: Matrix) -> Matrix:
        pairs = zip(in_buffer(buffer, workspace), otherwise, strict=True)
        return Matrix(*(select(buffer.column_stride != 0, *pair) for pair in pairs))

    target = stage(p.target, out, workspace)
    words = buffer_or(p.words, target)
    forms = stage(p.source, x, workspace), buffer_or(p.keys, words), words, target
    return Batch(rows, 0, n, *forms, workspace + p.scratch, workspace + p.stats)


@traced
def run_pass(routine: Pass, batch: Batch, order: Order) -> None:
    """Run a pass, unless it is left out."""
    with when(routine.present):
        routine(batch, order)


@traced
def read_keys(p: SortParameters, batch: Batch, x: Matrix) -> None:
    """Encode the batch's columns of the input, which are first gathered if they are strided."""
    with when(p.source.copy.present):
        both = corner(x, 0, batch.start), corner(batch.source, 0, batch.start)
        p.source.copy(batch.rows, batch.stop - batch.start, *both)
    p.encode(batch, p.order)


@traced
def sort_words(p: SortParameters, batch: Batch) -> None:
    """Sort the batch's words, unless `encode` has done it all."""
    words, n = corner(batch.words, 0, batch.start), batch.stop - batch.start
    with when(p.sort.present):
        p.sort(batch.rows, n, words, p.order.tag_bits, EVERY_RANK, batch.scratch)


@traced
def write_result(p: SortParameters, batch: Batch, out: Matrix, workspace: Span) -> None:
    """Give zeros and NaNs their bits back, and copy whole rows to the result."""
    with when(view(batch.stats, "int64")[LOSSY] != 0):
        run_pass(p.restore, batch, p.order)
    stage_out(p.target, batch.rows, p.kept, out, workspace)


@traced
def parallel_batches(team: Team, p: Any, axes: Span, spans: Any, task: Any) -> None:
    """Run `task(p, rows, n, matrices, workspace)` on each batch of `Rows.axes`, in parallel.

    A batch has `p.batch_rows` rows, or fewer if a thread would else be idle.
    """
    items, rows, n = count_places(axes, 2), line_of(axes, 1)[0], line_of(axes, 0)[0]
    batches = tiling(items, rows, n, minimum(p.batch_rows, cdiv(items * rows, team.threads)), n)
    parallel_range(team, block_count(batches), _run_batches, (p, axes, spans, task, batches))


@traced
def _run_batches(
    start: int, stop: int, workspace: Span, p: Any, axes: Span, spans: Any, task: Any, batches: Any
) -> None:
    def run(index: Any, _: None) -> None:
        item, i, _, rows, n = block_of(batches, index)
        operands = locate(axes, 2, item, matrices(axes, spans))
        task(p, rows, n, moved(operands, i, line_of(axes, 1)), workspace)

    loop(start, stop, 1, run, None)


def bind_rows(
    loops: Kernel, p: Rows, parameters: Any, workspace: Workspace, threads: int, *more: str
) -> Launch:
    """Bind a kernel that takes the axes, the input, the result and spans of `more` types."""
    if not p.count * p.kept:
        return Launch()
    launch = loops.bind(parameters, ("int64", "uint8", "uint8", *more), threads, workspace)
    return launch.on(axes_table(p.axes), *arguments(2 + len(more)))


class Method(NamedTuple):
    """An algorithm's part in a sort."""

    sort: SortWords
    cycles: float  # for each word
    sort_run: SortWords = SortWords()  # for runs of any length, if `sort` takes only one
    fused: Pass = Pass()  # encodes, sorts and decodes at once


def sort_parameters(
    p: Rows, method: Method, rows: int, arena: Arena, pieces: int = 0
) -> SortParameters:
    """Choose the passes and carve the buffers. Each form lies in the next one's place, if it can.

    Each of so many `pieces` of a row gets statistics of its own, behind the batch's.
    """
    encoding, size, out = p.encoding, p.encoding.word.size, p.target

    def buffer(needed: bool) -> Buffer:
        return arena.buffer(rows, p.n, size, dense=is_dense(p, size)) if needed else Buffer()

    source, target = staged_source(p, rows, arena), Staged()
    if p.kept < p.n or not out.has_contiguous_rows:
        target = arena.output(out, out.element, rows, p.n, dense=is_dense(p, out.size))
    forms = source, buffer(p.tagged and encoding.size == 8), buffer(size != out.size), target
    places = *forms, arena.take(p.n * size), arena.take(8 * STATS * (1 + pieces))
    order, encode = encoding.order(p.descending, p.nan_first), keys.encode.of(encoding)
    if p.tagged:
        order = order._replace(tag_bits=keys.tag_bits(p.n), sort_run=method.sort_run or method.sort)
        passes = encode, keys.tag.of(), method.sort, keys.untag.of()
        return SortParameters(rows, p.kept, order, *places, *passes)
    restore = keys.restore.of(encoding) if encoding.is_float else Pass()
    if method.fused:
        return SortParameters(rows, p.kept, order, *places, method.fused, restore=restore)
    own_keys = encoding.element == encoding.word.element and not p.descending
    decode = Pass() if own_keys else keys.decode.of(encoding)
    return SortParameters(
        rows, p.kept, order, *places, encode, Pass(), method.sort, decode, restore
    )


def by_batches(propose: Callable[[Encoding, int], Method]) -> Callable[[Rows, Settings], Schedule]:
    """Schedule the method that `propose` gives for an encoding and a row's length."""

    def schedule(p: Rows, _: Settings) -> Schedule:
        word, rows, arena = p.encoding.word, batch_rows(p, p.strided), Arena()
        method = propose(p.encoding, p.n)
        parameters, workspace = sort_parameters(p, method, rows, arena), Workspace(arena.nbytes)
        passes_beyond_l2 = max(rough_log2(p.n) + math.log2(4 * word.size / machine().l2), 0)
        cost = sort_cost(p, method.cycles + passes_beyond_l2 * word.size / PASS_BYTES)
        bind = partial(bind_rows, sort_batches, p, parameters, workspace)
        return Schedule(cost, bind, workspace, p.count, {"word": word.element, "batch_rows": rows})

    return schedule
