"""The typed routines of a reduction: they fold a block into the state, and finish the rows.

`along`: vectors run along each row, and their lanes are combined at the end of a block. The order
of the additions depends only on the row's length and the lanes, which `mode="reproducible"` fixes.

    row 0   [ a0 a1 a2 a3 ] [ a4 a5 a6 a7 ] [ a8 . . . ]   ->   state[0]
    row 1   [ b0 b1 b2 b3 ] [ b4 b5 b6 b7 ] [ b8 . . . ]   ->   state[1]

`across`: each lane holds one row, so lanes are never combined. With a single lane the strides may
be anything, and that is the algorithm `scalar`.

    in memory   [ a0 b0 c0 d0 ] [ e0 f0 . . ]
                [ a1 b1 c1 d1 ] [ e1 f1 . . ]        a strip of vectors is summed downwards,
                [ a2 b2 c2 d2 ] [ e2 f2 . . ]        in registers, and then merged into the state
                       v               v
    state       [ a  b  c  d  ] [ e  f  . . ]
"""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any, NamedTuple

from cpukernels.jit.tracing import loop
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.loops.vectors import for_wide_vectors, prefetch_range
from cpukernels.ops.reduce.driver import (
    FinishRows,
    MergeStates,
    Operands,
    Progress,
    State,
    Terms,
    VisitBlock,
    further,
)
from cpukernels.ops.reduce.reducers import LIMITS, Context, Reducer, Squares, Vectors, narrowed
from cpukernels.simd import (
    ALL,
    Span,
    Vector,
    advance,
    cast,
    first,
    load,
    maximum,
    minimum,
    select,
    size_of,
    splat,
    store,
    traced,
    view,
    when,
)
from cpukernels.simd.compress import any_true

# Gives the vector at a column, from `(column, lanes, live, ahead)`: see `prefetch_vector`.
Read = Callable[[Any, int, Any, Any], Vector]


def reader(x: Span, stride: Any = None) -> Read:
    """Read from memory. The columns are contiguous, unless they lie `stride` bytes apart."""

    def read(j: Any, lanes: int, live: Any, ahead: Any) -> Vector:
        column = x + j if stride is None else advance(x, j * stride)
        prefetch_vector(column, lanes, ahead)
        return load(column, 0, live, lanes=lanes)

    return read


class Fold(NamedTuple):
    """A reducer, the element type that it reads and the vectors' way, fixed at compile time."""

    reducer: Reducer
    source: str
    along: bool

    def reader(self, block: Matrix, row: int) -> Read:
        """Read a row of a block, or a strip from that row on."""
        return reader(at(block, row, 0, self.source), None if self.along else block.column_stride)


@VisitBlock.routine()
def fold_along(
    how: Fold, rows: int, columns: int, block: Operands, state: State, progress: Progress
) -> None:
    """Add to the state a block whose rows are contiguous, in parts of the reducer's depth."""
    part = how.reducer.depth * how.reducer.wide
    for row in range(rows):
        for start in range(0, maximum(columns, 1), part):
            x, count = corner(block.x, 0, start), minimum(columns - start, part)
            add_rows(row, ALL, how, x, count, state, further(progress, start))


@VisitBlock.routine()
def fold_across(
    how: Fold, rows: int, columns: int, block: Operands, state: State, progress: Progress
) -> None:
    """Add to the state a block whose columns are contiguous. Aligned strips gain 30% in L2."""
    lanes, wide, x = how.reducer.lanes, how.reducer.wide, at(block.x, 0, 0, how.source)
    for_wide_vectors(rows, lanes, wide, x, add_rows, how, block.x, columns, state, progress)


def fold_row(reducer: Reducer, x: Span | Read, context: Context, ahead: Any = None) -> Vectors:
    """Fold a block of one row down to a single lane: wide steps first, and then masked ones."""
    count, wide, lanes = context.count, reducer.wide, reducer.lanes
    pivot, scale = (each if each is None else each[0] for each in (context.pivot, context.scale))
    context, whole = context._replace(pivot=pivot, scale=scale), count & -wide
    read = reader(x) if isinstance(x, Span) else x

    def body(j: Any, sums: Vectors) -> Vectors:
        return _step(reducer, sums, read(j, wide, ALL, ahead), ALL, context._replace(column=j))

    def tail(j: Any, sums: Vectors) -> Vectors:
        live = count - j
        return _step(reducer, sums, read(j, lanes, live, None), live, context._replace(column=j))

    sums = loop(0, whole, wide, body, reducer.start(reducer.registers * lanes))
    sums = loop(whole, count, lanes, tail, narrowed(reducer, sums, lanes))
    return reducer.collapse(sums, lambda j: _work(reducer, read(j, wide, count - j, None)), context)


def _fold_strip(
    reducer: Reducer, read: Read, lanes: int, live: Any, context: Context, ahead: Any
) -> Vectors:
    """Fold a block that has one row in each lane."""

    def body(j: Any, sums: Vectors) -> Vectors:
        x = read(j, lanes, live, ahead if lanes > 1 else None)  # masked strips gain too
        return _step(reducer, sums, x, live, context._replace(column=j))

    return loop(0, context.count, 1, body, reducer.start(lanes))


def _step(reducer: Reducer, sums: Vectors, x: Vector, live: Any, context: Context) -> Vectors:
    """Take one step, in which dead lanes keep their accumulators."""
    x = _work(reducer, x)
    if reducer.filler and live is not ALL:
        x = select(first(live, x.lanes), x, reducer.filler)
    stepped = reducer.step(sums, x, context)
    if live is ALL:
        return stepped
    return tuple(select(first(live, x.lanes), *pair) for pair in zip(stepped, sums, strict=True))


def _work(reducer: Reducer, x: Vector) -> Vector:
    return cast(cast(x, reducer.element), reducer.work)


@traced
def add_rows(
    row: int, live: Any, how: Any, block: Any, columns: int, state: State, progress: Progress
) -> None:
    """Fold one row of a block, or a strip of them, and merge that into the state.

    `how` is a `Fold`, or anything like it whose `reader` knows the block.
    """
    reducer, read = how.reducer, how.reader(block, row)
    lanes = 1 if how.along else reducer.wide if live is ALL else reducer.lanes

    def fold(each: Reducer, context: Context, ahead: Any) -> Vectors:
        if how.along:
            sums = fold_row(each, read, context, ahead)
        else:
            sums = _fold_strip(each, read, lanes, live, context, ahead)
        return each.to_state(sums, context)

    context = Context(columns, progress.position, _scale(reducer, state, row, lanes))
    if reducer.prepass:  # it brings the block into L1, so that the second pass can fetch the next
        context = context._replace(pivot=fold(reducer.prepass(*astuple(reducer)), context, None)[0])
    new = fold(reducer, context, progress.ahead)
    new += tuple(splat(-0.0, element, lanes) for element in reducer.planes[len(new) :])
    with when(progress.seen != 0):
        earlier = load_planes(state, reducer.planes, row, lanes, live)
        store_planes(state, row, reducer.merge(earlier, progress.seen, new, columns), live)
    with when(progress.seen == 0):
        store_planes(state, row, new, live)


@MergeStates.routine()
def merge_states(
    reducer: Reducer, rows: int, state: State, seen: int, later: State, count: int
) -> None:
    """Merge two segments' states, a vector of rows at a time."""
    for row in range(0, rows, reducer.lanes):
        _merge_vector(reducer, row, rows - row, state, seen, later, count)


@traced
def _merge_vector(
    reducer: Reducer, row: int, live: int, state: State, seen: int, later: State, count: int
) -> None:
    a, b = (load_planes(each, reducer.planes, row, reducer.lanes, live) for each in (state, later))
    store_planes(state, row, reducer.merge(a, seen, b, count))


class Ending(NamedTuple):
    """How rows are finished, fixed at compile time."""

    reducer: Reducer
    epilogue: Any  # a traced function of the reducer, the state, the rows' scale and the `Terms`
    element: str  # of the result
    size: int  # of that element


@FinishRows.routine()
def write_results(
    how: Ending, rows: int, state: State, terms: Terms, out: Matrix, again: Span
) -> None:
    """Finish a reduction.

    For short rows this is much of the work. Storing vectors makes those over twice as fast, and
    prefetching the place of the next band's results gains a fifth.
    """
    lanes = how.reducer.lanes
    whole = rows & -lanes if out.row_stride == how.size else 0
    for row in range(0, whole, lanes):
        results = finish_vector(how, state, row, lanes, terms, again)
        prefetch_vector(at(out, row, 0, how.element), lanes, rows * how.size)
        store(at(out, row, 0, how.element), 0, results)
    for row in range(whole, rows, lanes):
        results = finish_vector(how, state, row, rows - row, terms, again)
        for lane in range(minimum(rows - row, lanes)):
            at(out, row + lane, 0, how.element)[0] = results[lane]


@traced
def finish_vector(how: Ending, state: State, row: int, live: int, terms: Terms, again: Span) -> Any:
    """Run the epilogue on a vector of rows. Ask for another attempt if one is out of range."""
    reducer, lanes = how.reducer, how.reducer.lanes
    planes = load_planes(state, reducer.planes, row, lanes, live)
    scale = _scale(reducer, state, row, lanes)
    if isinstance(reducer, Squares):
        (huge, tiny), limits = reducer.out_of_range(planes, terms), LIMITS[reducer.work]
        with when(state.rescaled == 0):
            wanted = select(huge, limits.down, select(tiny, limits.up, scale))
            store(view(state.scales, reducer.work), row, wanted)
            with when(any_true((huge | tiny) & first(live, lanes))):
                again[0] = 1
    return how.epilogue(reducer, planes, scale, terms)


def _scale(reducer: Reducer, state: State, row: int, lanes: int) -> Any:
    """Give what these rows' elements are multiplied by, if the reducer sums squares."""
    if not isinstance(reducer, Squares):
        return None
    return select(state.rescaled != 0, load(view(state.scales, reducer.work), row, lanes=lanes), 1)


@traced
def plane(state: State, number: int, element: str) -> Any:
    """Give the cells of one plane."""
    return view(state.data + number * state.pitch, element)


def load_planes(state: State, elements: Sequence[str], row: int, lanes: int, live: Any) -> Vectors:
    """Load a vector from each plane. Dead lanes are zero, since stray subnormals would be slow."""
    return tuple(load(plane(state, *each), row, live, lanes=lanes) for each in enumerate(elements))


@traced
def store_planes(state: State, row: int, vectors: Vectors, live: Any = ALL) -> None:
    """Store a vector to each plane."""
    for number, vector in enumerate(vectors):
        store(plane(state, number, vector.element), row, vector, live)


@traced
def prefetch_vector(x: Span, lanes: int, ahead: Any) -> None:
    """Prefetch the vector that lies `ahead` bytes past `x`, unless that is None."""
    if ahead is not None:
        prefetch_range(x, lanes * size_of(x.element), ahead)
