"""The loops that every reduction, norm and scan shares.

A *row* is the elements that reduce to one result, wherever they lie in memory.

    band          a few neighbouring rows                               threads
      segment     a long stretch of them, with a state of its own       threads, if bands are few
        block     the reading pass: add it to the segment's state       L1
      merge the segments' states, and finish the rows
        block     the writing pass, for a norm or a scan                the band is still in cache

Rows are independent, and segments and blocks depend on the shape alone. So bands can be cut and
segments shared out to suit the threads without changing a bit.

A band's *state* holds what is known about its rows so far. It lies in planes with one cell for each
row, so that it too is read in vectors:

    plane 0   | max0  max1  max2  ... |      a cell takes at most 8 bytes, and each plane
    plane 1   | sum0  sum1  sum2  ... |      is padded to whole vectors

These loops see only bytes, and call typed routines by address, so they are compiled once.
"""

from typing import NamedTuple

from cpukernels.jit.compiled import Fn
from cpukernels.loops.axes import line_of, locate, moved
from cpukernels.loops.matrix import Matrix, corner
from cpukernels.loops.staging import Staged, in_buffer, in_place, stage, stage_in, stage_out
from cpukernels.loops.tasks import parallel_range
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel, shared_workspace
from cpukernels.simd import Span, address_of, inline, minimum, select, stack, traced, view
from cpukernels.simd.stream import finish_streams

PLANES, CELL_BYTES, MOST_LANES = 4, 8, 16  # of a state, of a cell, and in a vector of cells
TASK_PLANES = 2 * PLANES + 1  # a task's workspace begins with two states and the scales
STACK_BYTES = 8192  # a workspace up to this lies on the stack: borrowing adds 20% to a tiny launch


class Spans(NamedTuple):
    """The same place in each operand. One that is absent is null."""

    x: Span
    out: Span
    weight: Span
    bias: Span


class Operands(NamedTuple):
    """The same block of each operand, with the band's rows as its rows."""

    x: Matrix
    out: Matrix
    weight: Matrix
    bias: Matrix


class Band(NamedTuple):
    """Some rows, and the workspace of their task."""

    origin: Spans
    rows: int
    workspace: Span
    line: int  # its place among the outer kept axes
    row: int  # its first, along the innermost one
    follows: int  # whether the task has just had the same rows of the line before


class State(NamedTuple):
    """A band's planes."""

    data: Span
    pitch: int  # bytes from one plane to the next
    scales: Span  # a power of two for each row, which brings its squares into range ...
    rescaled: int  # ... and whether it applies: only after an attempt without it has failed


class Progress(NamedTuple):
    """Where a block stands in its rows."""

    position: int  # its first column
    seen: int  # the columns that the state covers; if none, the state is unset
    ahead: int  # bytes from what is read now to what is worth prefetching


@traced
def further(progress: Progress, columns: int) -> Progress:
    """Where the part of a block stands that starts so many columns into it."""
    return Progress(progress.position + columns, progress.seen + columns, progress.ahead)


class Terms(NamedTuple):
    """The numbers that turn a state into a result."""

    length: float  # of a row
    divisor: float  # of a variance
    eps: float
    group: int  # neighbouring rows that share their statistics
    ddof: float  # for a divisor that depends on the data


class VisitBlock(Fn):
    """Adds a block to the state, or writes a block of the result."""

    def __call__(self, rows: int, columns: int, block: Operands, s: State, p: Progress) -> None: ...


class MergeStates(Fn):
    """Adds to the state of `seen` columns that of the next `count`."""

    def __call__(self, rows: int, state: State, seen: int, later: State, count: int) -> None: ...


class FinishRows(Fn):
    """Turns whole rows' state into results. Setting `again[0]` asks for a rescaled attempt."""

    def __call__(self, rows: int, state: State, terms: Terms, out: Matrix, again: Span) -> None: ...


class PassParameters(NamedTuple):
    """How one pass cuts a row into blocks. A *run* is a stretch along the row's innermost axis."""

    visit: VisitBlock = VisitBlock()  # null if the call has no such pass
    block: int = 0  # columns, at most
    joined: int = 0  # whether a block goes on into the next run, so that strides move no bit
    ahead: int = 0
    final: int = -1  # reading stops once this is each row's byte of state, as True is for `any`
    x: Staged = Staged()
    out: Staged = Staged()
    weight: Staged = Staged()
    bias: Staged = Staged()


class RunPass(Fn):
    """Visits the columns from `start` to `stop`. An empty row is one empty block."""

    def __call__(
        self, p: PassParameters, axes: Span, band: Band, start: int, stop: int, state: State
    ) -> None: ...


class ReduceParameters(NamedTuple):
    """How a call is cut up, and its routines."""

    width: int  # rows in a band
    line_bands: int  # bands along the innermost kept axis
    bands: int
    length: int  # of a row
    segment: int  # columns
    segments: int
    split: int  # whether each segment is a task, with its state in the shared workspace
    pitch: int
    on_stack: int
    reading: PassParameters
    writing: PassParameters
    terms: Terms
    run_pass: RunPass
    merge: MergeStates
    finish: FinishRows
    lines: int = 0  # if given, bands go through so many lines before they move on along them


class Memory(NamedTuple):
    """What all tasks see: three tables of axes, the operands and the shared workspace."""

    kept: Span
    read_axes: Span  # this and the next are bytes, as a routine takes them
    write_axes: Span
    arrays: Spans
    shared: Span


@kernel
def reduce_rows(
    team: Team,
    p: ReduceParameters,
    kept: Span,
    read_axes: Span,
    write_axes: Span,
    x: Span,
    weight: Span,
    bias: Span,
    out: Span,
) -> None:
    """Run a reduction, a norm or a scan."""
    m = Memory(kept, read_axes, write_axes, Spans(x, out, weight, bias), shared_workspace(team))
    for writes in range(2):  # a loop, so that the segments' tasks are compiled once
        if p.split and (not writes or bool(p.writing.visit)):
            parallel(team, p.bands * p.segments, visit_segment, (p, m, writes))
        if not writes:
            parallel_range(team, p.bands, _visit_bands, (p, m))


@inline
def _visit_bands(start: int, stop: int, workspace: Span, p: ReduceParameters, m: Memory) -> None:
    if p.on_stack:
        workspace = stack("uint8", STACK_BYTES)
    for number in range(start, stop):
        band = _band(p, m, number, workspace, start)
        states = shared_state(p, m, number, 0, workspace).data if p.split else workspace
        if p.reading.visit:
            _reduce_band(p, m, band, states)
        if p.writing.visit and not p.split:
            state = _state(p, states, 0, workspace, 0)
            p.run_pass(p.writing, m.write_axes, band, 0, p.length, state)
    finish_streams()


@inline
def _reduce_band(p: ReduceParameters, m: Memory, band: Band, states: Span) -> None:
    """Read the segments, unless their own tasks have done so, merge them and finish the rows."""
    again, out = stack("uint8", 1), Matrix(band.origin.out, line_of(m.kept, 0)[2], 0)
    for rescaled in range(2):
        total = _state(p, states, 0, band.workspace, rescaled)
        for segment in range(p.segments):
            start = segment * p.segment
            stop = minimum(start + p.segment, p.length)
            slot = segment if p.split else minimum(segment, 1)
            part = _state(p, states, slot, band.workspace, rescaled)
            if rescaled or not p.split:
                p.run_pass(p.reading, m.read_axes, band, start, stop, part)
            if segment:
                p.merge(band.rows, total, start, part, stop - start)
            if stop < p.length and is_decided(p.reading, band.rows, total):
                break
        again[0] = 0
        p.finish(band.rows, total, p.terms, out, again)
        if not again[0]:
            break


@inline
def visit_segment(index: int, workspace: Span, p: ReduceParameters, m: Memory, writes: int) -> None:
    """Read one segment of one band into its shared state, or write it."""
    segment, number = divmod(index, p.bands)
    start, band = segment * p.segment, _band(p, m, number, workspace, number)
    state = shared_state(p, m, number, 0 if writes else segment, workspace)
    which, axes = (p.writing, m.write_axes) if writes else (p.reading, m.read_axes)
    p.run_pass(which, axes, band, start, minimum(start + p.segment, p.length), state)
    finish_streams()


@RunPass.routine()
def run_pass(
    _: None, p: PassParameters, table: Span, band: Band, start: int, stop: int, state: State
) -> None:
    """Stage and visit each block. This is a routine so that it is compiled only once."""
    axes, rows, workspace = view(table, "int64"), band.rows, band.workspace
    run_length = line_of(axes, 0)[0]
    number, column = divmod(start, run_length) if start else (0, 0)
    position, filled = start, 0  # a joined block may hold `filled` columns from earlier runs
    while True:
        count = minimum(minimum(p.block - filled, stop - position), run_length - column)
        run, offset = locate(axes, 1, number, band.origin), filled * p.x.buffer.column_stride
        runs = 1
        if p.joined and rows == 1 and count == run_length > 0:  # several in one copy
            outer, room = line_of(axes, 1), minimum(p.block - filled, stop - position)
            runs = minimum(room // count, outer[0] - number % outer[0])
            to = in_buffer(p.x.buffer, workspace + offset)
            to = Matrix(to.data, count * to.column_stride, to.column_stride)
            p.x.copy(runs, count, Matrix(run.x, outer[1], p.x.column_stride), to)
            count *= runs
        else:
            stage_in(p.x, rows, count, _from(p.x, run.x, column), workspace + offset)
        position, filled, column = position + count, filled + count, column + count
        if not p.joined or filled == p.block or position == stop:
            first = column - filled
            x, out = _from(p.x, run.x, first), _from(p.out, run.out, first)
            block = Operands(
                stage(p.x, x, workspace),
                stage(p.out, out, workspace),
                stage_in(p.weight, rows, filled, _from(p.weight, run.weight, first), workspace),
                stage_in(p.bias, rows, filled, _from(p.bias, run.bias, first), workspace),
            )
            # A routine prefetches at a distance from what it reads. From a copy, that leads to x.
            ahead = select(p.ahead != 0, p.ahead + address_of(x.data) - address_of(block.x.data), 0)
            progress = Progress(position - filled, position - filled - start, ahead)
            p.visit(rows, filled, block, state, progress)
            stage_out(p.out, rows, filled, out, workspace)
            filled = 0
            if position < stop and is_decided(p, rows, state):
                return
        if position == stop:
            return
        if column >= run_length:
            number, column = number + runs, 0


@inline
def is_decided(p: PassParameters, rows: int, state: State) -> bool:
    """Whether no further element can change any row's state."""
    row = 0
    while p.final >= 0 and row < rows and state.data[row] == p.final:
        row += 1
    return row == rows


@traced
def _from(operand: Staged, run: Span, column: int) -> Matrix:
    return corner(in_place(operand, run), 0, column)


@inline
def _band(p: ReduceParameters, m: Memory, number: int, workspace: Span, first: int) -> Band:
    """Find a band of a task that began with the band `first`."""
    line, place, follows = 0, number, 0
    if p.lines:
        place, line = divmod(number, p.lines)
        follows = minimum(minimum(line, number - first), 1)
    elif number >= p.line_bands:
        line, place = divmod(number, p.line_bands)
    axis, row = line_of(m.kept, 0), place * p.width
    origin = moved(locate(m.kept, 1, line, m.arrays), row, axis)
    return Band(origin, minimum(axis[0] - row, p.width), workspace, line, row, follows)


@traced
def _state(p: ReduceParameters, states: Span, number: int, workspace: Span, rescaled: int) -> State:
    scales = workspace + 2 * PLANES * p.pitch
    return State(states + number * PLANES * p.pitch, p.pitch, scales, rescaled)


@traced
def shared_state(p: ReduceParameters, m: Memory, band: int, segment: int, workspace: Span) -> State:
    """Find a segment's state in a split call. The first one's becomes the band's."""
    return _state(p, m.shared, band * p.segments + segment, workspace, 0)
