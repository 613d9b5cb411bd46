"""A reduction that consumes a program's values in registers.

The bands, segments, threads and reducers are those of `ops/reduce/`. Only the reading differs: a
block is a table with a `Matrix` for each input, and a vector is computed from them.

An input may be broadcast over any axis. In `((a[:, None] - b) ** 2).sum(-1)` with few coordinates,
the vectors run `across` the points of `b`, and `a` is *uniform*: one value serves all lanes.

    line i      a[i, k]  -  [ b[0, k]  b[1, k]  b[2, k]  b[3, k] ]      for each column k

That needs a block of `b` transposed. All lines share it, so a task copies it once and then goes
through the lines.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cpukernels.dispatch.cost import CALL, coarse
from cpukernels.dispatch.settings import Settings
from cpukernels.dispatch.symbolic import larger, smaller
from cpukernels.jit.compiled import load_record, records, store_record
from cpukernels.jit.tracing import loop
from cpukernels.loops.axes import Axes, Axis, axes_table, locate, merge_axes, volume
from cpukernels.loops.copy import CopyBlock
from cpukernels.loops.matrix import Matrix, absent, at, corner
from cpukernels.loops.staging import Buffer, Staged, in_place, stage, stage_in
from cpukernels.loops.vectors import AHEAD, for_wide_vectors
from cpukernels.ops.elementwise.plan import MAX_OPERANDS
from cpukernels.ops.elementwise.program import Program, Step, evaluate, read_constants
from cpukernels.ops.elementwise.views import Shape, View
from cpukernels.ops.reduce import fold, plan, reducers
from cpukernels.ops.reduce.driver import (
    Band,
    Operands,
    PassParameters,
    Progress,
    ReduceParameters,
    RunPass,
    State,
    VisitBlock,
    further,
    is_decided,
)
from cpukernels.ops.reduce.problem import OUT, Elements, Method, Rows, X, split_axes
from cpukernels.ops.reduce.reducers import Reducer
from cpukernels.runtime.arrays import Result, c_strides
from cpukernels.runtime.cached import cached_property
from cpukernels.runtime.dtypes import dtype_named
from cpukernels.runtime.launch import ADDRESSES, Launch, arguments
from cpukernels.runtime.machine import machine
from cpukernels.simd import (
    ALL,
    ELEMENTS,
    TARGET,
    Span,
    Vector,
    cdiv,
    maximum,
    minimum,
    size_of,
    span_at,
    splat,
    stack,
    traced,
    view,
)

_FIRST = OUT + 1  # the inputs' place among an axis's strides
_TABLE_BYTES = 24 * MAX_OPERANDS  # a `Matrix` for each
_COLUMNS, _SHARED_COLUMNS = 64, 128  # in a block of `across`, and in one that all lines share
_STRIP = 64  # rows, at least, that `across` takes at once
_LOCATING = 30  # cycles to find one input's block


class ProgramFold(NamedTuple):
    """A `Fold` whose elements are the values of a program."""

    reducer: Reducer
    program: Program
    uniform: tuple[int, ...]  # the inputs that have one value along a vector
    along: bool

    def reader(self, block: Any, row: int) -> fold.Read:
        """Compute a row of a block, or a strip. Across rows, `ahead` counts columns."""
        matrices, constants = block

        def read(j: Any, lanes: int, live: Any, ahead: Any) -> Vector:
            def load(k: int, element: str) -> Vector:
                x, stride = at(matrices[k], row, 0, element), matrices[k].column_stride
                if k in self.uniform:
                    return splat(at(matrices[k], row, j, element)[0], element, lanes)
                if self.along:
                    return fold.reader(x)(j, lanes, live, ahead)
                return fold.reader(x, stride)(
                    j, lanes, live, None if ahead is None else ahead * stride
                )

            inputs = [load(*each) for each in enumerate(self.program.elements_of("input"))]
            return evaluate(self.program, inputs, [splat(x, x.element, lanes) for x in constants])[
                0
            ]

        return read


@traced
def _add_block(
    how: ProgramFold, rows: int, columns: int, given: Operands, state: State, progress: Progress
) -> None:
    elements = how.program.elements_of("input")
    matrices = tuple(load_record(given.x.data, k, Matrix) for k in range(len(elements)))
    constants, reducer = read_constants(how.program, given.bias.data), how.reducer

    def add_row(row: Any, _: None) -> None:
        fold.add_rows(row, ALL, how, (matrices, constants), columns, state, progress)

    def add_columns(start: Any, _: None) -> None:
        """A staged block may be deeper than an accumulator's roundings allow."""
        part = tuple(corner(x, 0, start) for x in matrices)
        later = further(progress, start)
        rest = how, (part, constants), minimum(columns - start, reducer.depth), state, later
        k = min(range(len(part)), key=lambda k: k in how.uniform)
        aligned = at(part[k], 0, 0, elements[k])
        for_wide_vectors(rows, reducer.lanes, reducer.wide, aligned, fold.add_rows, *rest)

    if how.along:
        loop(0, rows, 1, add_row, None)
    else:
        loop(0, maximum(columns, 1), reducer.depth, add_columns, None, short=True)


@VisitBlock.routine()
def fold_program(
    how: ProgramFold, rows: int, columns: int, block: Operands, state: State, progress: Progress
) -> None:
    """Add a block to the state. `block.x` is the table of inputs, `block.bias` the constants."""
    _add_block(how, rows, columns, block, state, progress)


class Source(NamedTuple):
    """How to find an input's blocks."""

    staged: Staged
    shared: int  # whether all lines have the same block, and it is their only one
    kept: int  # this and the next are the places of its tables of axes
    reduced: int


@RunPass.routine()
def run_sources(
    _: None, p: PassParameters, table: Span, band: Band, start: int, stop: int, state: State
) -> None:
    """Stage and visit each block, for any number of inputs.

    The table holds their number, the length of a run, a `Source` for each, and their axes. The
    band's `weight` holds their addresses, and its `bias` the constants.
    """
    words, addresses = view(table, "int64"), view(band.origin.weight, "int64")
    blocks, run_length, position = stack("uint8", _TABLE_BYTES), words[1], start
    block = Operands(Matrix(blocks, 0, 0), absent(), absent(), Matrix(band.origin.bias, 0, 0))
    number, column = divmod(start, run_length) if start else (0, 0)
    while True:
        count = minimum(minimum(p.block, stop - position), run_length - column)
        for k in range(words[0]):
            how, shared, kept, reduced = load_record(words + 2, k, Source)
            line = locate(words + kept, 1, band.line, (span_at(addresses[k]),))
            (run,) = locate(words + reduced, 1, number, line)
            own = corner(in_place(how, run), band.row, column)
            if not (shared and band.follows):  # a broadcast row or column is copied only once
                rows, columns = (
                    band.rows if how.row_stride else 1,
                    count if how.column_stride else 1,
                )
                stage_in(how, rows, columns, own, band.workspace)
            store_record(blocks, k, stage(how, own, band.workspace))
        p.visit(band.rows, count, block, state, Progress(position, position - start, p.ahead))
        position, column = position + count, column + count
        if position == stop or is_decided(p, band.rows, state):
            return
        if column == run_length:
            number, column = number + 1, 0


@dataclass(frozen=True, kw_only=True)
class ProgramRows(Rows):
    """A reduction of a program's values. An axis's strides are 0, the result's and the inputs'."""

    program: Program
    traffic: int

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        inputs = [*map(size_of, self.program.elements_of("input"))]
        return max(inputs), size_of(self.elements.out), *inputs

    @cached_property
    def bytes(self) -> int:
        return self.traffic


def _is_shared(kept: Axes, operand: int) -> bool:
    """Whether an operand is the same in all of several lines."""
    return len(kept) > 1 and not any(axis.strides[operand] for axis in kept[:-1])


def _only(axes: Axes, operand: int) -> Any:
    return axes_table([Axis(extent, (strides[operand],)) for extent, strides in axes])


@dataclass
class ProgramStrategy(plan.Strategy):
    """One way to reduce a program's values. Its launch takes the constants, inputs and result."""

    p: ProgramRows
    reading: plan.Pass

    def widest(self) -> int:
        """Across rows, a staged block should also fit L1, in whole strips."""
        if self.method == "along" or not self.staged:
            return super().widest()
        fitting = machine().l1 * 2 // 3 // (self.reading.block * self.p.sizes[X])
        return smaller(super().widest(), larger(fitting // _STRIP, 1) * _STRIP)

    def fold_routine(self, reducer: Reducer) -> VisitBlock:
        vectors = self.reading.axes[-1] if self.method == "along" else self.kept[-1]
        uniform = tuple(k for k, stride in enumerate(vectors.strides[_FIRST:]) if not stride)
        return fold_program.of(
            ProgramFold(reducer, self.p.program, uniform, self.method == "along")
        )

    def pass_parameters(self, each: plan.Pass, visit: VisitBlock, width: int) -> PassParameters:
        next_block = each.block * _is_dense(each.axes[-1]) * (self.p.length > each.block)
        ahead = 4 * AHEAD if self.method == "along" else next_block
        return PassParameters(visit, each.block, ahead=ahead)

    def parameters(self, width: int, *, split: bool) -> ReduceParameters:
        band = self.kept[-1].strides
        shares = any(band[k] and _is_shared(self.kept, k) for k in range(_FIRST, len(band)))
        lines = volume(self.kept[:-1]) if shares else 0
        return (
            super().parameters(width, split=split)._replace(run_pass=run_sources.of(), lines=lines)
        )

    def wired(self, launch: Launch) -> Launch:
        operands = self.staging(self.reading)[0][_FIRST:]
        sources, tables = [], list[int]()
        start = 2 + len(operands) * len(records([Source(Staged(), 0, 0, 0)]))
        for k, how in enumerate(operands, _FIRST):
            offset, row, column = how.buffer
            buffer = Buffer(
                offset, row if how.row_stride else 0, column if how.column_stride else 0
            )
            shared = _is_shared(self.kept, k) and self.p.length <= self.reading.block
            kept, place = _only(self.kept, k), start + len(tables)
            sources.append(Source(how._replace(buffer=buffer), shared, place, place + len(kept)))
            tables += *kept, *_only(self.reading.axes, k)
        table = len(sources), self.reading.axes[-1].extent, *records(sources), *tables
        bands = axes_table([Axis(n, (0, strides[OUT], 0, 0)) for n, strides in self.kept])
        constants, *_, out = arguments(len(sources) + 2)
        return launch.on(bands, table, None, None, ADDRESSES.plus(8), constants, out)


def _is_dense(run: Axis) -> bool:
    return all(abs(stride) <= plan.DENSE_BYTES for stride in run.strides)


def _reading(
    p: ProgramRows, reducer: Reducer, method: Method, kept: Axes, axes: Axes, fixed: bool
) -> plan.Pass:
    """Choose the blocks and copies, and price a row. If `fixed`, strides move no block."""
    band, run, inputs = kept[-1], axes[-1], range(_FIRST, len(p.sizes))
    copies, prices = zip(
        *(plan.choose_copy(k, p.sizes[k], method, band, run, False) for k in inputs), strict=True
    )
    if method == "along":
        most = plan.STAGED_COLUMNS if any(copies) and not fixed else plan.LONGEST_STAGED
        most = min(reducer.depth * reducer.wide, most)
    elif p.length <= _SHARED_COLUMNS and any(
        copy and _is_shared(kept, k) for k, copy in zip(inputs, copies, strict=True)
    ):
        most = _SHARED_COLUMNS
    else:
        most = min(reducer.depth, _COLUMNS) if _is_dense(run) else plan.LINES
    length, columns = coarse(p.length), min(coarse(run.extent), most) or 1
    blocks, rows = cdiv(length, columns), min(coarse(band.extent), 256) or 1
    vector = (p.program.instructions * reducer.lanes / p.program.lanes + len(inputs)) / 2
    vector += reducer.cycles
    if method == "along":
        cycles = blocks * (cdiv(columns, reducer.lanes) * vector + reducer.end_cycles)
    else:
        ends = cdiv(length, min(columns, reducer.depth)) * 4 * reducer.cycles
        steps = length * plan.strip_cycles(rows, reducer.lanes, vector)
        cycles = (steps + cdiv(rows, reducer.lanes) * ends) / rows
    for k, price in zip(inputs, prices, strict=True):
        if price:  # a copy may serve many lines, rows or columns
            uses = coarse(volume(kept[:-1])) if _is_shared(kept, k) and blocks == 1 else 1
            uses *= (1 if band.strides[k] else min(rows, 16)) * (1 if run.strides[k] else columns)
            cycles += length * price / uses
    cycles += (blocks + 1) * (2 * CALL + _LOCATING * len(inputs)) / rows
    cycles += 0 if band.strides[OUT] == p.sizes[OUT] else 4  # the results are stored one by one
    block = smaller(most, run.extent or 1)
    return plan.Pass(cycles, axes, block, (CopyBlock(), CopyBlock(), *copies), False)


def _orders(axes: Sequence[int], shape: Shape, leader: View) -> Iterator[list[int]]:
    """Give the axes as the largest input has them in memory, but with each in turn innermost."""
    order = sorted((i for i in axes if shape[i] != 1), key=lambda i: -abs(leader.strides[i]))
    for last in reversed(order):
        yield [*(i for i in order if i != last), last]
    if not order:
        yield order


def strategies(
    step: Step,
    program: Program,
    inputs: Sequence[View],
    result: Result | None,
    element: str,
    method: Method,
    settings: Settings,
) -> Iterator[ProgramStrategy]:
    """Give the ways to run a reduction's step. Without `result`, each lays out its own."""
    shape, (over,), fixed = inputs[0].shape, step.detail, settings.reproducible
    kept, reduced = split_axes(step.op, over.axis, len(shape))
    places = range(len(shape)) if over.keepdims else kept  # of the result's axes
    kind, epilogue = reducers.BY_NAME[step.op]
    if step.op == "prod" and ELEMENTS[step.element].kind != "f":
        kind, epilogue = reducers.IntegerProduct, reducers.first_plane
    term = ELEMENTS[step.converted[0]].register
    reducer = kind(term, plan.REPRODUCIBLE_BYTES if fixed else TARGET.vector_bytes)
    sizes = [*map(size_of, program.elements_of("input"))]
    traffic = [size * x.distinct for size, x in zip(sizes, inputs, strict=True)]
    leader = inputs[traffic.index(max(traffic))]
    is_free = not (fixed or step.op.startswith("arg"))

    def axes_of(order: Sequence[int], out: dict[int, int], merges: bool = True) -> Axes:
        axes = [Axis(shape[i], (0, out.get(i, 0), *(x.strides[i] for x in inputs))) for i in order]
        if volume(axes) <= 1:
            return (Axis(volume(axes), (0, size_of(element), *sizes)),)
        extents, strides = zip(*axes, strict=True)
        long = tuple(axis for axis in axes if axis.extent > 1)
        return merge_axes(extents, *zip(*strides, strict=True)) if merges else long

    for order in _orders(kept, shape, leader):
        dense = c_strides(tuple(shape[i] for i in order), size_of(element))
        out = dict(zip(places, result.strides) if result else zip(order, dense))  # noqa: B905
        own = tuple(shape[i] if i in kept else 1 for i in places)
        made = result or Result(own, dtype_named(element), tuple(out.get(i, 0) for i in places))
        bands = axes_of(order, out)
        for runs in _orders(reduced, shape, leader) if is_free else [reduced]:
            axes = axes_of(runs, {}, merges=not fixed)
            p = ProgramRows(
                (made,),
                bands,
                axes,
                Elements(term, element),
                epilogue=epilogue,
                ddof=over.ddof,
                program=program,
                traffic=sum(traffic) + math.prod(own) * size_of(element),
            )
            reading = _reading(p, reducer, method, bands, axes, fixed)
            if order != sorted(order):  # whatever reads a transposed result may have to copy it
                reading = reading._replace(cycles=reading.cycles + 0.5)
            yield ProgramStrategy(p, method, bands, reducer, reading, None)
