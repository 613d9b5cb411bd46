"""Cutting a problem into bands, segments and blocks, by its shape and strides alone.

A `Strategy` chooses the kept axis that bands lie along, and each of its passes chooses the reduced
axis that blocks run along. An operand that the vectors cannot reach is staged, a block at a time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.cost import CALL, L2_BYTES
from cpukernels.dispatch.settings import Settings
from cpukernels.dispatch.symbolic import exceeds, larger, smaller
from cpukernels.loops.axes import Axes, Axis, axes_table
from cpukernels.loops.copy import CopyBlock, bits, convert_block
from cpukernels.loops.interleave import Interleave, interleaving
from cpukernels.loops.staging import Arena, Buffer, Staged
from cpukernels.loops.tasks import task_count
from cpukernels.loops.vectors import AHEAD
from cpukernels.ops.reduce import driver, fold
from cpukernels.ops.reduce.driver import PassParameters, ReduceParameters, VisitBlock
from cpukernels.ops.reduce.problem import OUT, WEIGHT, LoopCost, Method, Rows, X, merged
from cpukernels.ops.reduce.reducers import Maximum, Reducer
from cpukernels.runtime.cached import cached_property
from cpukernels.runtime.launch import Launch, arguments
from cpukernels.runtime.machine import machine
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import CACHE_LINE, ELEMENTS, TARGET, cdiv, round_up

REPRODUCIBLE_BYTES = 64  # the vector that `mode="reproducible"` imitates on every machine
_BAND_BYTES = 256 << 10  # so that a band that is read twice stays in L2, if it cannot in L1
_BAND_CYCLES = 150  # to find a band and finish its rows
_LEAST_BLOCK = 512  # elements; with fewer, the call of a routine is most of its time
_WIDEST = 4096  # rows of `across`: long lines suit the prefetcher, and their state fits L2
_WIDEST_STAGED, _WIDEST_ALONG = 512, 256  # enough to hide the calls for each band
_SEGMENT = {"along": 1 << 15, "across": 512, "scalar": 1 << 12}  # columns, at least
_MOST_SEGMENTS = 64
_SPLIT_BYTES = 4 << 20  # of state for all segments; with more, there are bands for every thread

LONGEST_STAGED = 4096  # columns in a staged block, however many a routine asks for
STAGED_COLUMNS = 1024  # so that a staged block stays in L1 or L2
_INTERLEAVED_COLUMNS = 768  # so that L1 holds a block, its copy and the next; it gains 10%
LINES = 16  # of memory that `across` reads at once: more outrun the hardware's prefetcher
DENSE_BYTES = 2048  # columns that lie closer than this are one line: longer blocks gain 20%
_READ_BYTES, _WRITTEN_BYTES = 16 << 10, 4 << 10  # of a block, so that L1 holds the next too


class Pass(NamedTuple):
    """How one pass goes over a band."""

    cycles: float  # for each row
    axes: Axes  # blocks run along the last
    block: int
    copies: tuple[CopyBlock, ...]  # for each operand; null if it stays in place
    joined: bool


@dataclass
class Strategy:
    """One way to run a problem."""

    p: Rows
    method: Method
    kept: Axes  # bands lie along the last
    reducer: Reducer | None
    reading: Pass | None
    writing: Pass | None

    @property
    def passes(self) -> list[Pass]:
        return [each for each in (self.reading, self.writing) if each]

    @property
    def staged(self) -> bool:
        return any(any(each.copies) for each in self.passes)

    @property
    def final(self) -> int:
        """The byte of state that no further element can change, or -1 if there is none."""
        is_extreme = isinstance(self.reducer, Maximum) and self.reducer.element == "bool"
        return int(self.reducer.identity < 0) if self.reducer and is_extreme else -1

    @property
    def cost(self) -> float:
        traffic = self.p.bytes / (L2_BYTES / 2)  # most loads straddle two cache lines
        banding = _BAND_CYCLES / smaller(self.kept[-1].extent or 1, 256)
        return self.p.rows * (sum(each.cycles for each in self.passes) + banding) + traffic

    @cached_property
    def width(self) -> int:
        return self.widest()

    def widest(self) -> int:
        """The most rows in a band."""
        p, first = self.p, self.passes[0]
        fitting, width = _BAND_BYTES // (max(p.length, 1) * p.sizes[X]), 1
        if self.method == "along":
            run_bytes = max(first.axes[-1].extent, first.block) * p.sizes[X]
            width = smaller(machine().l1 * 2 // 3 // run_bytes, _WIDEST_ALONG)
            if len(self.passes) > 1:
                width = smaller(width, larger(fitting, _LEAST_BLOCK // first.block))
            width = max(width, 16 if self.staged else 1)  # the side of a transposed square
        elif self.method == "across":
            fitting = fitting // 256 * 256 if len(self.passes) > 1 else _WIDEST
            width = _WIDEST_STAGED if self.staged else smaller(larger(fitting, 256), _WIDEST)
        return smaller(round_up(width, p.group), self.kept[-1].extent or 1)

    @cached_property
    def segment(self) -> int:
        """The columns in a segment, which is whole blocks."""
        if self.p.writer and self.p.writer.whole_rows:
            return max(self.p.length, 1)
        least = larger(_SEGMENT[self.method], cdiv(self.p.length, _MOST_SEGMENTS))
        return round_up(least, self.reading.block) if self.reading else least

    @property
    def segments(self) -> int:
        return cdiv(self.p.length or 1, self.segment)

    def bands(self, width: int) -> int:
        if 0 in self.p.results[0].shape:
            return 0
        return self.p.rows // self.kept[-1].extent * cdiv(self.kept[-1].extent, width)

    @property
    def pitch(self) -> int:
        return round_up(self.width, driver.MOST_LANES) * driver.CELL_BYTES

    @cached_property
    def workspace(self) -> Workspace:
        """A task's states and one pass's buffers; and, for a split call, every segment's state."""
        shared = self.bands(self.width) * self.segments * driver.PLANES * self.pitch
        return Workspace(reduce(larger, (self.staging(each)[1] for each in self.passes)), shared)

    @property
    def layout(self) -> dict[str, Any]:
        return {"rows": self.width, "block": self.passes[0].block, "staged": self.staged}

    def staging(self, each: Pass) -> tuple[list[Staged], int]:
        """Give a buffer to each operand that is copied, and count a task's bytes."""
        arena, operands = Arena(), []
        arena.take(driver.TASK_PLANES * self.pitch)
        for i, copy in enumerate(each.copies):
            buffer = Buffer()
            if copy and self.method == "along":
                buffer = arena.buffer(self.width, each.block, self.p.sizes[i])
            elif copy:
                offset, line, size = arena.buffer(each.block, self.width, self.p.sizes[i])
                buffer = Buffer(offset, size, line)
            operands.append(
                Staged(self.kept[-1].strides[i], each.axes[-1].strides[i], copy, buffer)
            )
        return operands, arena.nbytes

    def _ahead(self, each: Pass, width: int) -> int:
        """Choose how many bytes ahead a pass prefetches x; 0 stands for none that are useful.

        The rule for interleaved blocks is for Ice Lake. On Zen 5 each other gains 10 to 30%.
        """
        reads, stride, copy = each is self.reading, each.axes[-1].strides[X], each.copies[X]
        if copy:  # an interleaved block is one stretch, and the next one follows it
            stretch = self.width * each.block * self.p.sizes[X]
            return stretch + AHEAD if isinstance(copy.static, Interleave) else 0
        if self.method != "along":
            next_block = stride * each.block if abs(stride) <= DENSE_BYTES else 0
            return next_block or (0 if reads else 4 * CACHE_LINE)
        if self.reading and self.writing and self.p.streams_along(self.writing.axes[-1]):
            return AHEAD if reads else width * self.kept[-1].strides[X]  # the next band
        return 4 * AHEAD if reads else AHEAD  # the longer is a block of float32

    def pass_parameters(self, each: Pass, visit: VisitBlock, width: int) -> PassParameters:
        ahead, (operands, _) = self._ahead(each, width), self.staging(each)
        return PassParameters(visit, each.block, each.joined, ahead, -1, *operands)

    def fold_routine(self, reducer: Reducer) -> VisitBlock:
        how = fold.Fold(reducer, self.p.elements.x, along=self.method == "along")
        return (fold.fold_along if how.along else fold.fold_across).of(how)

    def parameters(self, width: int, *, split: bool) -> ReduceParameters:
        """Choose the routines, for bands of `width` rows."""
        p, reducer, band = self.p, self.reducer, self.kept[-1]
        reading = writing = PassParameters()
        merge, finish, count = driver.MergeStates(), driver.FinishRows(), 1.0 * p.length * p.group
        if self.reading and reducer:
            reading = self.pass_parameters(self.reading, self.fold_routine(reducer), width)
            reading = reading._replace(final=self.final)
            merge = fold.merge_states.of(reducer) if self.segments > 1 else merge
            finish = p.finish.of(fold.Ending(reducer, p.epilogue, p.elements.out, p.sizes[OUT]))
        if self.writing and p.writer:
            visit = p.writer.routine(p, self.method, band, self.writing.axes[-1])
            writing = self.pass_parameters(self.writing, visit, width)
        return ReduceParameters(
            width,
            line_bands=cdiv(band.extent, width),
            bands=self.bands(width),
            length=p.length,
            segment=self.segment,
            segments=self.segments,
            split=split,
            pitch=self.pitch,
            on_stack=not split and exceeds(driver.STACK_BYTES + 1, self.workspace.per_thread),
            reading=reading,
            writing=writing,
            terms=driver.Terms(count, max(count - p.ddof, 0.0), p.eps, p.group, 1.0 * p.ddof),
            run_pass=driver.run_pass.of(),
            merge=merge,
            finish=finish,
        )

    def wired(self, launch: Launch) -> Launch:
        """Give the kernel its tables and the call's arrays."""
        tables = [axes_table(each.axes) if each else None for each in (self.reading, self.writing)]
        *inputs, out = arguments(self.p.inputs + 1)
        return launch.on(axes_table(self.kept), *tables, *inputs, *[None] * (3 - len(inputs)), out)


def schedule(method: Method, p: Rows, settings: Settings) -> Schedule:
    """Plan a method's best strategy."""
    return schedule_of(best_strategy(p, method, settings))


def schedule_of(s: Strategy) -> Schedule:
    """Plan a strategy. Threads share out bands or, if those are few, segments."""
    p, method = s.p, s.method
    bands, (private, shared) = s.bands(s.width), s.workspace
    whole = Workspace(private * exceeds(private, driver.STACK_BYTES))
    may_split = 0
    if s.reading and method != "scalar" and not (p.rows == 1 and s.final >= 0):
        may_split = exceeds(s.segments, 1) * (1 - exceeds(shared, _SPLIT_BYTES))
    # Threads may cut a band at multiples of this: never within a strip, a group or a shuffle.
    unit = math.lcm(64, p.group) if method == "across" else s.width if s.staged else 1

    def bind(threads: int) -> Launch:
        few = threads > 1 and 0 < 2 * bands < task_count(threads)
        width, split, extent = s.width, few and bool(may_split), s.kept[-1].extent
        if few and not split:  # make the number of bands a multiple of the threads
            parts = round_up(cdiv(extent, width), threads)
            width = min(round_up(cdiv(extent, parts), unit), width)
        spans, workspace = ("int64", *["uint8"] * 6), s.workspace if split else whole
        parameters = s.parameters(width, split=split)
        return s.wired(driver.reduce_rows.bind(parameters, spans, threads, workspace))

    tasks = larger(p.rows // unit, bands * larger(s.segments * may_split, 1))
    most = Workspace(larger(whole.per_thread, private * may_split), shared * may_split)
    return Schedule(s.cost, bind, most, tasks, s.layout)


def best_strategy(p: Rows, method: Method, settings: Settings) -> Strategy:
    """Find the cheapest choice of axes for a method."""
    fixed, free = settings.reproducible, p.group == 1
    vector_bytes = 0 if method == "scalar" else REPRODUCIBLE_BYTES if fixed else TARGET.vector_bytes
    element = p.elements.x if p.ordered else p.elements.out  # a search gives indices
    reducer = p.reducer(ELEMENTS[element].register, vector_bytes) if p.reducer else None

    def strategy(kept: Axes) -> Strategy:
        reading = _reading(p, reducer, method, kept[-1], fixed) if reducer else None
        writing = _writing(p, method, kept[-1], fixed) if p.writer else None
        return Strategy(p, method, kept, reducer, reading, writing)

    return min(map(strategy, _orders(p, p.kept, p.rows, free)), key=lambda each: each.cost)


def _orders(p: Rows, given: Axes, count: int, free: bool) -> Iterator[Axes]:
    """Give the merged axes as they are and, if their order is free, with the longest one last.

    Where the innermost has only two elements, the second order is 6 to 11 times as fast.
    """
    axes = merged(given, reorder=free) if count > 1 else (Axis(count, (*p.sizes[:2], 0, 0)),)
    yield axes
    longest = max(range(len(axes)), key=lambda i: axes[i].extent)
    if free and axes[longest].extent > axes[-1].extent:
        yield *axes[:longest], *axes[longest + 1 :], axes[longest]


def _reading(p: Rows, reducer: Reducer, method: Method, band: Axis, reproducible: bool) -> Pass:
    lanes, cycles, depth = reducer.lanes, reducer.cycles, reducer.depth
    if method == "along":
        may_exit = reducer.element == "bool"
        block = (depth // 8 if may_exit else depth) * reducer.wide
        loop = LoopCost(lanes, cycles, block, reducer.end_cycles, any_block=not may_exit)
    else:  # with a prepass there is more to do for each block
        block = LINES * (2 if reducer.prepass else 1)
        loop = LoopCost(lanes, cycles, block, 4 * cycles, depth, _READ_BYTES)
    own = tuple(Axis(extent, (strides[X], 0, 0, 0)) for extent, strides in p.reduced)
    orders = _orders(p, own, p.length, not (p.ordered or reproducible))
    offers = [(axes, reproducible) for axes in orders]
    if method == "along" and p.rows == 1 and not reproducible:  # short runs may repay joining
        offers += [(axes, True) for axes, _ in offers if len(axes) > 1]
    passes = (_pass(p.sizes[:1], method, loop, band, *each) for each in offers)
    return min(passes, key=lambda each: each.cycles)


def _writing(p: Rows, method: Method, band: Axis, reproducible: bool) -> Pass:
    assert p.writer
    loop, join = p.writer.along, reproducible and p.ordered
    if method != "along":  # half of the lines are read, and half written
        lanes = 1 if method == "scalar" else loop.lanes
        loop = LoopCost(lanes, loop.cycles, LINES // 2, 10, 64, _WRITTEN_BYTES)
    orders = _orders(p, p.reduced, p.length, not p.ordered)
    passes = (_pass(p.sizes, method, loop, band, axes, join) for axes in orders)
    return min(passes, key=lambda each: each.cycles)


def _pass(
    sizes: tuple[int, ...], method: Method, loop: LoopCost, band: Axis, axes: Axes, join: bool
) -> Pass:
    """Plan a pass over operands of these sizes. With `join`, strides may not move its blocks."""
    run, length = axes[-1], math.prod(axis.extent for axis in axes)
    joined, stride = join and len(axes) > 1, abs(run.strides[X])
    each = (choose_copy(i, size, method, band, run, joined) for i, size in enumerate(sizes))
    copies, copy_cycles = zip(*each, strict=True)
    block = loop.block or (STAGED_COLUMNS if any(copies) else run.extent)
    if any(copies) or join:
        block = min(block, LONGEST_STAGED)
    elif loop.any_block:  # memory stands idle during each call: long rows gain a fifth
        block = max(block, _SEGMENT["along"])
    if len(sizes) == 1 and isinstance(copies[X].static, Interleave) and not join:
        block = min(block, _INTERLEAVED_COLUMNS)
    if loop.dense_block and stride <= DENSE_BYTES:
        block = larger(block, smaller(loop.dense_bytes // (stride or 1), loop.dense_block))
    block = smaller(block or 1, (length if joined else run.extent) or 1)
    blocks, rows = cdiv(length, block), smaller(band.extent or 1, 256)
    if method == "along":
        mean = cdiv(length, blocks or 1) if loop.any_block else block
        cycles = blocks * (cdiv(mean, loop.lanes) * loop.cycles + loop.end_cycles)
    else:
        steps = length * strip_cycles(rows, loop.lanes, loop.cycles + 0.5)
        cycles = (steps + cdiv(rows, loop.lanes) * blocks * loop.end_cycles) / rows
    calls = cdiv(length, (run.extent * axes[-2].extent) or 1) + blocks if joined else blocks
    cycles += length * sum(copy_cycles) + calls * 2 * CALL / rows
    return Pass(cycles, axes, block, copies, joined)


def strip_cycles(rows: int, lanes: int, cycles: float) -> float:
    """The cost of one column of `across`. In a lone vector, each step waits for the last."""
    return larger(cdiv(rows, lanes), 3) * cycles


def choose_copy(
    operand: int, size: int, method: Method, band: Axis, run: Axis, joined: bool
) -> tuple[CopyBlock, float]:
    """Choose a copy for an operand that the vectors cannot reach, and give its cycles a cell.

    The case that matters is a short innermost axis, as in a million points of three coordinates.
    """
    vectors, other = (run, band) if method == "along" else (band, run)
    stride, beside = vectors.strides[operand], other.strides[operand]
    in_reach = stride == size or vectors.extent <= 1 or (stride == 0 and operand >= WEIGHT)
    if not size or method == "scalar" or (in_reach and not joined):
        return CopyBlock(), 0
    ways = {"splits": operand != OUT, "flips": method == "across"}
    if shuffle := interleaving(size, other.extent, (beside, stride), **ways):
        return shuffle, other.extent * size / 80 if vectors.extent >= 16 else 2
    copy = convert_block.of(bits(size))
    if stride == size:  # which is copied only to join its runs
        return copy, 0.1 + 4 / max(vectors.extent, 1)
    if stride in (2 * size, -size, 0) and operand != OUT and vectors.extent >= 16:
        return copy, 0.3
    if beside == size and min(vectors.extent, other.extent) >= 16:
        return copy, 0.7
    nearest = abs(stride) if other.extent < 2 else min(abs(stride), abs(beside) or CACHE_LINE)
    return copy, 1.2 + 3 * (min(abs(stride), CACHE_LINE) + min(nearest, CACHE_LINE)) / CACHE_LINE


def _scalar(p: Rows, settings: Settings) -> Schedule:
    """Plan one element at a time. It needs no workspace, so the details wait until it is chosen."""
    cost = 20 * p.flops + 200 * p.rows
    return Schedule(cost, lambda n: schedule("scalar", p, settings).launch(n), tasks=p.rows)


ALONG = Algorithm("along", partial(schedule, "along"))
ACROSS = Algorithm("across", partial(schedule, "across"), reproducible=False)
SCALAR = Algorithm("scalar", _scalar, reproducible=False, reference=True)
