"""Taking rows through the steps of a sort, a batch at a time.

The kernel sees only bytes and calls each step by its address, so it serves every type and method.
"""

from typing import Any, NamedTuple

from cpukernels.loops.matrix import Matrix, corner
from cpukernels.ops.sort.batch import LOSSY, Batch, Order, run_step
from cpukernels.ops.sort.rows import Buffer, Walk, batches_of, copy_columns, locate, placed
from cpukernels.ops.sort.words import sort_words
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, inline, traced, view, when


class Steps(NamedTuple):
    """Addresses of routines; 0 for a step that is left out."""

    encode: int
    tag: int
    sort: int
    finish: int  # `decode` or `untag`
    restore: int
    scatter: int


class Room(NamedTuple):
    """The parts of the workspace."""

    keys: Buffer
    words: Buffer
    target: Buffer
    scratch: int
    survey: int


class Job(NamedTuple):
    """All that a kernel is told."""

    walk: Walk
    kept: int
    order: Order
    steps: Steps
    room: Room


@traced
def batch_of(job: Job, workspace: Span, rows: Any, x: Matrix, out: Matrix) -> Batch:
    """Whole rows, and where each of their forms goes."""
    target = placed(job.room.target, workspace, out)
    words = placed(job.room.words, workspace, target)
    forms = placed(job.walk.source, workspace, x), placed(job.room.keys, workspace, words), words
    spans = workspace + job.room.scratch, workspace + job.room.survey
    return Batch(rows, 0, job.walk.n, *forms, target, *spans)


@traced
def take_step(routine: int, job: Job, batch: Batch) -> None:
    """Unless it is left out."""
    with when(routine != 0):
        run_step(routine, batch, job.order)


@traced
def take_in(job: Job, batch: Batch, x: Matrix) -> None:
    """From the input to keys."""
    copy_columns(job.walk.gather, batch.rows, batch.start, batch.stop, x, batch.source)
    run_step(job.steps.encode, batch, job.order)


@traced
def sort_batch(job: Job, batch: Batch) -> None:
    """From words to sorted words."""
    words, n = corner(batch.words, 0, batch.start), batch.stop - batch.start
    with when(job.steps.sort != 0):
        sort_words(job.steps.sort, batch.rows, n, words, job.order.tag_bits, batch.scratch)


@traced
def hand_out(job: Job, batch: Batch, out: Matrix) -> None:
    """From the target's whole rows to the result."""
    with when(view(batch.survey, "int64")[LOSSY] != 0):
        take_step(job.steps.restore, job, batch)
    copy_columns(job.steps.scatter, batch.rows, 0, job.kept, batch.target, out)


@inline
def _sort_batches(task: int, workspace: Span, job: Job, axes: Span, x: Span, out: Span) -> None:
    start, stop = batches_of(job.walk, task)
    for number in range(start, stop):
        rows, source, target = locate(job.walk, number, axes, x, out)
        batch = batch_of(job, workspace, rows, source, target)
        take_in(job, batch, source)
        take_step(job.steps.tag, job, batch)
        sort_batch(job, batch)
        take_step(job.steps.finish, job, batch)
        hand_out(job, batch, target)


@kernel
def sort_batches(team: Team, job: Job, axes: Span, x: Span, out: Span) -> None:
    """Each thread takes whole rows."""
    parallel(team, job.walk.tasks, _sort_batches, (job, axes, x, out))
