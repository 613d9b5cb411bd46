"""The loops that every reduction, norm and scan shares.

    tile            some rows                                           threads
      segment       a long stretch of them, with a state of its own     threads, if tiles are few
        block       `visit`: add it to the segment's state              L1
      `merge` the segments' states, and `finish`
      block         `visit`: write it, for a norm or a scan             the tile is still in cache

Rows are independent, and segments and blocks depend on the shape alone. So tiles can be cut and
segments shared out to suit the threads without changing a bit.

This kernel sees only bytes, and calls routines by address. It is compiled once for all types.
"""

from typing import NamedTuple

from cpukernels.loops.matrix import Matrix
from cpukernels.ops.reduce.blocks import PLANES, State, Terms, finish, merge, pool
from cpukernels.ops.reduce.sweep import Axes, Spans, Sweep, Tile, locate, moved, sweep
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel, shared_workspace
from cpukernels.simd import Span, inline, minimum, stack, traced, view
from cpukernels.simd.stream import finish_streams

STACK_BYTES = 8192  # a small call keeps its state here, and so need not borrow a workspace
STATE_PLANES = 2 * PLANES + 1  # a task's workspace begins with two states and the scales


class Walk(NamedTuple):
    """A call, cut up. The first line of its table of axes is the axis that tiles lie along."""

    outer: Axes  # the other axes that are kept
    width: int  # rows in a tile
    line_tiles: int  # tiles along their axis
    tiles: int
    task_tiles: int
    length: int  # of a row
    segment: int
    segments: int
    split: int  # whether each segment is a task, with its state in the shared workspace
    pitch: int
    on_stack: int
    summary: Sweep
    writing: Sweep
    terms: Terms
    group: int
    sweep: int  # this and the rest are addresses of routines
    merge: int
    pool: int
    finish: int


class Call(NamedTuple):
    """The memory that all tasks see."""

    table: Span
    arrays: Spans
    shared: Span


@inline
def _tile(walk: Walk, call: Call, number: int, workspace: Span) -> Tile:
    line, place = divmod(number, walk.line_tiles) if walk.outer.length else (0, number)
    table, row = view(call.table, "int64"), place * walk.width
    origin = moved(locate(call.arrays, line, table, walk.outer), row, table + 1)
    return Tile(origin, minimum(table[0] - row, walk.width), call.table, workspace)


@traced
def _state(walk: Walk, states: Span, number: int, workspace: Span, rescaled: int) -> State:
    scales = workspace + 2 * PLANES * walk.pitch
    return State(states + number * PLANES * walk.pitch, walk.pitch, scales, rescaled)


@traced
def shared_state(walk: Walk, call: Call, tile: int, segment: int, workspace: Span) -> State:
    """Where a split call keeps a segment's state. The first one's becomes the tile's."""
    return _state(walk, call.shared, tile * walk.segments + segment, workspace, 0)


@inline
def _summarise(walk: Walk, tile: Tile, states: Span) -> None:
    again = stack("uint8", 1)
    out = Matrix(tile.origin.out, view(tile.table, "int64")[2], 0)
    for rescaled in range(2):
        total = _state(walk, states, 0, tile.workspace, rescaled)
        for segment in range(walk.segments):
            start = segment * walk.segment
            stop = minimum(start + walk.segment, walk.length)
            slot = segment if walk.split else minimum(segment, 1)
            part = _state(walk, states, slot, tile.workspace, rescaled)
            if rescaled or not walk.split:
                sweep(walk.sweep, walk.summary, tile, start, stop, part)
            if segment:
                merge(walk.merge, tile.rows, total, start, part, stop - start)
        if walk.pool:
            pool(walk.pool, tile.rows, total, walk.group, walk.length)
        again[0] = 0
        finish(walk.finish, tile.rows, total, walk.terms, out, again)
        if not again[0]:
            break


@inline
def _tiles_task(index: int, workspace: Span, walk: Walk, call: Call) -> None:
    if walk.on_stack:
        workspace = stack("uint8", STACK_BYTES)
    first = index * walk.task_tiles
    for number in range(first, minimum(first + walk.task_tiles, walk.tiles)):
        tile = _tile(walk, call, number, workspace)
        states = shared_state(walk, call, number, 0, workspace).data if walk.split else workspace
        if walk.summary.routine:
            _summarise(walk, tile, states)
        if walk.writing.routine and not walk.split:
            state = _state(walk, states, 0, workspace, 0)
            sweep(walk.sweep, walk.writing, tile, 0, walk.length, state)
    finish_streams()


@inline
def segment_task(index: int, workspace: Span, walk: Walk, call: Call, writes: int) -> None:
    """Summarise one segment of one tile, or write it."""
    segment, number = divmod(index, walk.tiles)
    start = segment * walk.segment
    stop = minimum(start + walk.segment, walk.length)
    state = shared_state(walk, call, number, 0 if writes else segment, workspace)
    plan = walk.writing if writes else walk.summary
    sweep(walk.sweep, plan, _tile(walk, call, number, workspace), start, stop, state)
    finish_streams()


@kernel
def run_walk(
    team: Team, walk: Walk, table: Span, x: Span, weight: Span, bias: Span, out: Span
) -> None:
    """A reduction, a norm or a scan."""
    call = Call(table, Spans(x, out, weight, bias), shared_workspace(team))
    for writes in range(2):
        if walk.split and (walk.writing.routine or not writes):
            parallel(team, walk.tiles * walk.segments, segment_task, (walk, call, writes))
        if not writes:
            tasks = (walk.tiles + walk.task_tiles - 1) // walk.task_tiles
            parallel(team, tasks, _tiles_task, (walk, call))
