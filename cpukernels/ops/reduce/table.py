"""The algorithms that all reductions and norms share, and how a strategy becomes a launch."""

import functools
from typing import Any

import numpy as np

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.ops.reduce.across import summarise_across
from cpukernels.ops.reduce.along import summarise_along
from cpukernels.ops.reduce.passes import Pass
from cpukernels.ops.reduce.results import Ending
from cpukernels.ops.reduce.rows import Axis, Rows
from cpukernels.ops.reduce.strategy import Strategy, best_strategy, naive_cost
from cpukernels.ops.reduce.summary import merge_states
from cpukernels.ops.reduce.sweep import Axes, Reach, Sweep, sweep_blocks
from cpukernels.ops.reduce.walk import STACK_BYTES, STATE_PLANES, Walk, run_walk
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import CACHE_LINE, cdiv, round_up

_NEAR, _FAR = 2 << 10, 8 << 10  # bytes to prefetch ahead; the longer is a block of float32
_TASKS_PER_THREAD = 4


def _ahead(s: Strategy, width: int) -> tuple[int, int]:
    """The bytes that the summary and the writing prefetch ahead."""
    first, last = s.passes[0], s.passes[-1]
    if s.method != "along":
        return first.next_block, last.next_block or 4 * CACHE_LINE
    if s.reading and s.writing and s.p.streams_along(last.run):
        return _NEAR, width * s.kept[-1].x  # the next tile is read while this one is written
    return _FAR, _NEAR


def _listed(table: list[Axis], axes: tuple[Axis, ...]) -> Axes:
    table += axes[::-1]
    return Axes(len(table) - len(axes), len(axes))


def _sweep(s: Strategy, plan: Pass, routine: int, ahead: int, table: list[Axis]) -> Sweep:
    reaches, offset = [], STATE_PLANES * s.pitch
    for operand, staging in enumerate(plan.staging, 1):
        reach = Reach(s.kept[-1][operand], plan.run[operand])
        if staging:
            *strides, nbytes = s.staged_strides(plan, staging.size)
            reach = Reach(*reach[:2], staging.address(), offset, *strides)
            offset += nbytes
        reaches.append(reach)
    if copy := plan.staging[0]:  # an interleaved block is one stretch, and the next one follows it
        ahead = s.width * plan.block * copy.size + _NEAR if copy.ways else 0
    outer = _listed(table, plan.axes[:-1])
    return Sweep(routine, plan.run.extent, outer, plan.block, plan.joined, ahead, *reaches)


def walk_for(
    s: Strategy, width: int, tasks: int, *, split: bool, pool: int = 0
) -> tuple[Walk, Array]:
    """The kernel's parameters and table of axes. This compiles the routines."""
    p, tile, tiles = s.p, s.kept[-1], s.tiles(width)
    table, reading, writing, merge, finish = [tile], Sweep(), Sweep(), 0, 0
    outer, (read_ahead, write_ahead) = _listed(table, s.kept[:-1]), _ahead(s, width)
    if s.reading and s.summary and p.reader:
        routine = (summarise_along if s.method == "along" else summarise_across).address(s.summary)
        reading = _sweep(s, s.reading, routine, read_ahead, table)
        merge = merge_states.address(s.summary) if s.segments > 1 else 0
        finish = p.reader.finish.address(Ending(s.summary, p.reader.rule, p.elements.out))
    if s.writing and p.writer:
        routine = p.writer.address(p, s.method, tile, s.writing.run)
        writing = _sweep(s, s.writing, routine, write_ahead, table)
    walk = Walk(
        outer,
        width,
        line_tiles=cdiv(tile.extent, width),
        tiles=tiles,
        task_tiles=cdiv(tiles, tasks) or 1,
        length=p.length,
        segment=s.segment,
        segments=s.segments,
        split=split,
        pitch=s.pitch,
        on_stack=not split and s.private_bytes <= STACK_BYTES,
        summary=reading,
        writing=writing,
        terms=p.terms,
        group=p.group,
        sweep=sweep_blocks.address(None),
        merge=merge,
        pool=pool,
        finish=finish,
    )
    return walk, np.array(table, np.int64)


def schedule(s: Strategy, pool: Any = None) -> Schedule:
    """Share out tiles or, if those are few, segments. `pool` is the routine for groups."""
    whole = Workspace(s.private_bytes if s.private_bytes > STACK_BYTES else 0)
    workspace = Workspace(s.private_bytes, s.shared_bytes) if s.may_split else whole
    unit, tiles = s.least_width, s.tiles(s.width)

    def bind(threads: int) -> Launch:
        tasks = _TASKS_PER_THREAD * threads if threads > 1 else 1
        few = 0 < tiles < tasks
        width, split, extent = s.width, few and s.may_split, s.kept[-1].extent
        if few and not split:  # make the number of tiles a multiple of the threads
            parts = round_up(cdiv(extent, width), threads)
            width = min(round_up(cdiv(extent, parts), unit), width)
        address = pool.address(s.summary) if pool else 0
        walk, table = walk_for(s, width, tasks, split=split, pool=address)
        launch = run_walk.bind(walk, ["uint8"] * 5, threads, workspace if split else whole)
        return functools.partial(launch, table)

    most = max(s.p.rows // unit, tiles * (s.segments if s.may_split else 1))
    return Schedule(s.cost, bind, workspace, most, s.layout)


def along(p: Rows, settings: Settings) -> Schedule:
    """Vectors along each row."""
    return schedule(best_strategy(p, "along", settings))


def across(p: Rows, settings: Settings) -> Schedule:
    """One row in each lane."""
    return schedule(best_strategy(p, "across", settings))


def naive(p: Rows, settings: Settings) -> Schedule:
    """One element at a time, row by row. It has no workspace, so it is planned only if chosen."""

    def bind(threads: int) -> Launch:
        return schedule(best_strategy(p, "naive", settings)).bind(threads)

    return Schedule(naive_cost(p), bind, tasks=p.rows)


ALONG = Algorithm("along", along)
ACROSS = Algorithm("across", across, reproducible=False)
NAIVE = Algorithm("naive", naive, reproducible=False)
