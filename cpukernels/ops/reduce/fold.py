"""The typed routines of a reduction: they fold a block into the state, and finish the rows.

`along`: vectors run along each row, and their lanes are combined at the end of a block. The order
of the additions depends only on the row's length and the lanes, which `mode="reproducible"` fixes.

    row 0   [ a0 a1 a2 a3 ] [ a4 a5 a6 a7 ] [ a8 . . . ]   ->   state[0]
    row 1   [ b0 b1 b2 b3 ] [ b4 b5 b6 b7 ] [ b8 . . . ]   ->   state[1]

`across`: each lane holds one row, so lanes are never combined. With a single lane the strides may
be anything, and that is the algorithm `naive`.

    in memory   [ a0 b0 c0 d0 ] [ e0 f0 . . ]
                [ a1 b1 c1 d1 ] [ e1 f1 . . ]        a strip of vectors is summed downwards,
                [ a2 b2 c2 d2 ] [ e2 f2 . . ]        in registers, and then merged into the state
                       v               v
    state       [ a  b  c  d  ] [ e  f  . . ]

Both folds get their vectors from a `Load`, so neither they nor the reducers know about memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any, NamedTuple

from cpukernels.jit.tracing import loop
from cpukernels.loops.matrix import Matrix, at
from cpukernels.loops.vectors import prefetch_range
from cpukernels.ops.reduce.driver import (
    FinishRows,
    MergeStates,
    Operands,
    Progress,
    State,
    Terms,
    VisitBlock,
)
from cpukernels.ops.reduce.reducers import LIMITS, Context, Load, Reducer, Squares, Vectors
from cpukernels.simd import (
    ALL,
    CACHE_LINE,
    Span,
    Vector,
    address_of,
    cast,
    first,
    halves,
    inline,
    load,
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
from cpukernels.simd.stream import stream


class Fold(NamedTuple):
    """A reducer and the element type that it reads, fixed at compile time."""

    reducer: Reducer
    source: str


@VisitBlock.routine()
def fold_along(
    how: Fold, rows: int, columns: int, block: Operands, state: State, progress: Progress
) -> None:
    """Add to the state a block whose rows are contiguous."""
    for row in range(rows):
        _add_row(how.reducer, at(block.x, row, 0, how.source), row, columns, state, progress)


@VisitBlock.routine()
def fold_across(
    how: Fold, rows: int, columns: int, block: Operands, state: State, progress: Progress
) -> None:
    """Add to the state a block whose columns are contiguous."""
    x, arguments = at(block.x, 0, 0, how.source), (how, block.x, columns, state, progress)
    for_each_strip(rows, how.reducer.wide, how.reducer.lanes, x, _add_strip, arguments)


def fold_row(reducer: Reducer, load: Load, context: Context) -> Vectors:
    """Fold a block of one row down to a single lane: wide steps first, and then masked ones."""
    count, wide, lanes = context.count, reducer.wide, reducer.lanes
    pivot, scale = (x if x is None else x[0] for x in (context.pivot, context.scale))
    context, whole = context._replace(pivot=pivot, scale=scale), count & -wide

    def body(j: Any, sums: Vectors) -> Vectors:
        return _step(reducer, sums, load(j, ALL, wide), ALL, context._replace(column=j))

    def tail(j: Any, sums: Vectors) -> Vectors:
        live = count - j
        return _step(reducer, sums, load(j, live, lanes), live, context._replace(column=j))

    sums = loop(0, whole, wide, body, reducer.start(reducer.registers * lanes))
    sums = loop(whole, count, lanes, tail, reducer.narrowed(sums, lanes))
    return reducer.collapse(sums, load, context)


def fold_strip(reducer: Reducer, load: Load, context: Context, live: Any) -> Vectors:
    """Fold a block that has one row in each lane."""
    lanes = reducer.wide if live is ALL else reducer.lanes

    def body(j: Any, sums: Vectors) -> Vectors:
        return _step(reducer, sums, load(j, live, lanes), live, context._replace(column=j))

    return loop(0, context.count, 1, body, reducer.start(lanes))


def _step(reducer: Reducer, sums: Vectors, x: Vector, live: Any, context: Context) -> Vectors:
    """Take one step, in which dead lanes keep their accumulators."""
    stepped = reducer.step(sums, x, context)
    if live is ALL:
        return stepped
    return tuple(select(first(live, x.lanes), *pair) for pair in zip(stepped, sums, strict=True))


def loader(reducer: Reducer, place: Callable[[Any], Span], ahead: Any, *, tails: bool) -> Load:
    """Make the `Load` for memory. It prefetches `ahead` of whole vectors, or of `tails` too."""

    def load_vector(column: Any, live: Any, lanes: int) -> Vector:
        x = place(column)
        prefetch_vector(x, lanes, ahead if tails or live is ALL else None)
        return cast(cast(load(x, 0, live, lanes=lanes), reducer.element), reducer.work)

    return load_vector


@traced
def _add_row(
    reducer: Reducer, x: Span, row: int, columns: int, state: State, progress: Progress
) -> None:
    def fold(each: Reducer, context: Context, ahead: Any) -> Vectors:
        return fold_row(each, loader(each, lambda j: x + j, ahead, tails=False), context)

    _add_block(reducer, fold, row, 1, ALL, columns, state, progress)


@traced
def _add_strip(
    row: int, live: Any, how: Fold, x: Matrix, columns: int, state: State, progress: Progress
) -> None:
    lanes = how.reducer.wide if live is ALL else how.reducer.lanes

    def fold(each: Reducer, context: Context, ahead: Any) -> Vectors:
        ahead = ahead if lanes > 1 else None
        load = loader(each, lambda j: at(x, row, j, how.source), ahead, tails=True)
        return fold_strip(each, load, context, live)

    _add_block(how.reducer, fold, row, lanes, live, columns, state, progress)


def _add_block(
    reducer: Reducer,
    fold: Callable[[Reducer, Context, Any], Vectors],
    row: int,
    lanes: int,
    live: Any,
    columns: int,
    state: State,
    progress: Progress,
) -> None:
    """Merge a block of `lanes` rows into the state. `fold` makes one pass, to a lane a row."""
    context = Context(columns, progress.position, _scale(reducer, state, row, lanes))
    if reducer.prepass:  # it brings the block into L1, so that the second pass can fetch the next
        (found,) = fold(reducer.prepass(*astuple(reducer)), context, None)
        context = context._replace(prepassed=found)
        context = context._replace(pivot=reducer.pivot(context))
    new = reducer.to_state(fold(reducer, context, progress.ahead), context)
    new += tuple(splat(-0.0, element, lanes) for element in reducer.planes[len(new) :])
    with when(progress.seen != 0):
        earlier = load_planes(state, reducer.planes, row, lanes, live)
        store_planes(state, row, reducer.merge(earlier, progress.seen, new, columns), live)
    with when(progress.seen == 0):
        store_planes(state, row, new, live)


@inline
def for_each_strip(
    rows: int, wide: int, lanes: int, aligned: Span, strip: Any, arguments: Any
) -> None:
    """Call `strip(row, live, *arguments)` for wide strips, and for masked ones at both ends.

    The wide ones start where `aligned` is. A cache line that two strips shared would be fetched
    twice, since lines that lie a power of two apart evict one another.
    """
    row, head = 0, minimum(elements_to_line(aligned), rows) if rows >= 8 * wide else 0
    while row < rows:
        if row >= head and row + wide <= rows:
            strip(row, ALL, *arguments)
            row += wide
        else:
            live = minimum((head if row < head else rows) - row, lanes)
            strip(row, live, *arguments)
            row += live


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


@FinishRows.routine()
def write_results(
    how: Ending, rows: int, state: State, terms: Terms, out: Matrix, again: Span
) -> None:
    """Finish a reduction, and prefetch the place of the next band's results."""
    lanes = how.reducer.lanes
    whole = rows & -lanes if _is_contiguous(out, how.element) else 0
    for row in range(0, whole, lanes):
        results = _finished(how, state, row, lanes, terms, again)
        write_vector(at(out, row, 0, how.element), results, ALL, False, rows * out.row_stride)
    for row in range(whole, rows, lanes):
        results = _finished(how, state, row, rows - row, terms, again)
        for lane in range(minimum(rows - row, lanes)):
            at(out, row + lane, 0, how.element)[0] = results[lane]


@FinishRows.routine()
def keep_results(
    how: Ending, rows: int, state: State, terms: Terms, _: Matrix, again: Span
) -> None:
    """Finish a norm: the epilogue's coefficients replace the state, for the writing pass."""
    for row in range(0, rows, how.reducer.lanes):
        store_planes(state, row, _finished(how, state, row, rows - row, terms, again))


@traced
def _is_contiguous(out: Matrix, element: str) -> Any:
    return out.row_stride == size_of(element)


@traced
def _finished(how: Ending, state: State, row: int, live: int, terms: Terms, again: Span) -> Any:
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


@traced
def elements_to_line(span: Span) -> Any:
    """Count the elements up to the start of a cache line. NumPy's arrays begin within one."""
    return (-address_of(span) & (CACHE_LINE - 1)) >> (size_of(span.element).bit_length() - 1)


@traced
def write_vector(out: Span, y: Vector, live: Any, streams: bool, ahead: Any) -> None:
    """Store `y`. With `streams`, it is whole cache lines, which bypass the caches if aligned."""
    ordinary: Any = True
    if streams and live is ALL:
        ordinary = (address_of(out) & (CACHE_LINE - 1)) != 0
        with when(~ordinary):
            lines = [cast(y, out.element)]
            while lines[0].lanes * size_of(out.element) > CACHE_LINE:
                lines = [half for each in lines for half in halves(each)]
            for number, line in enumerate(lines):
                stream(out, number * line.lanes, line)
    with when(ordinary):
        prefetch_vector(out, y.lanes, ahead)
        store(out, 0, y, live)
