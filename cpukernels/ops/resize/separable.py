"""`rows` and `channels`: blend some rows of the image into a line, and then read along the line.

    x      a0 a1 a2        b0 b1 b2
    line   m0 m1 m2 0      m = 0.75 a + 0.25 b
    result m0, 0.75 m0 + 0.25 m1, 0.25 m0 + 0.75 m1, ...

`channels` keeps the channels of a pixel together, one in each lane. For `rows` each channel is an
image, and each lane gathers for one output. A tap of weight 0 must not make NaN of an infinity, so
it reads the zero at the line's end.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.cost import fetch_cycles
from cpukernels.jit.compiled import Static
from cpukernels.jit.tracing import loop
from cpukernels.loops.copy import copy_bytes
from cpukernels.loops.staging import Arena
from cpukernels.loops.tasks import parallel_range
from cpukernels.loops.vectors import for_vectors
from cpukernels.ops.move.steps import Placed, Steps, composed
from cpukernels.ops.resize.plan import LEAST_WEIGHT, Filter, Resize, Scale
from cpukernels.runtime.arrays import c_strides
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, shared_workspace
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    ALL,
    Span,
    address_of,
    cast,
    cdiv,
    fma,
    gather,
    inline,
    load,
    maximum,
    minimum,
    native_lanes,
    round_up,
    size_of,
    splat,
    store,
    traced,
    view,
)

_CHAINS = 4  # vectors of a line that are summed at a time, to hide the latency of an FMA
_REORDERING = 2  # cycles for each element of a result that is copied, beyond the copy's estimate


class Kind(NamedTuple):
    """What is fixed at compile time."""

    arithmetic: str
    gathers: bool

    @property
    def lanes(self) -> int:
        return native_lanes(self.arithmetic)


class Table(NamedTuple):
    """An axis's taps in the shared workspace. Tap k of output i is item `k * pitch + i`."""

    scale: Scale
    pitch: int
    cells: int  # the offset of the int32 indices
    weights: int


class Parameters(NamedTuple):
    """Both arrays are contiguous: images, planes, rows, columns, channels."""

    kind: Static[Kind]
    how: Filter
    images: int
    channels: int
    tables: tuple[Table, ...]
    sources: int  # the offset in a thread's workspace of the list of rows to blend, after the line
    shares: int  # and that of their weights


@kernel
def resize(team: Team, p: Parameters, x: Span, out: Span) -> None:
    """Tabulate the taps, and then make the result row by row."""
    shared = shared_workspace(team)
    _fill_tables(p, shared)
    _resample(team, p, x, out, shared)


@kernel
def resample(team: Team, p: Parameters, x: Span, out: Span, tables: Span) -> None:
    """The same with taps that are given."""
    _resample(team, p, x, out, tables)


@inline
def _fill_tables(p: Parameters, tables: Span) -> None:
    for table in p.tables:
        cells, weights = _taps(p.kind, table, tables)
        for i in range(table.pitch):
            tabulate(p.how, table, minimum(i, table.scale.outputs - 1), cells + i, weights + i)


@traced
def _resample(team: Team, p: Parameters, x: Span, out: Span, tables: Span) -> None:
    rows = p.images * p.tables[0].scale.outputs * p.tables[1].scale.outputs
    parallel_range(team, rows, _task, (p, tables, x, out))


@inline
def _task(
    start: int, stop: int, workspace: Span, p: Parameters, shared: Span, x: Span, out: Span
) -> None:
    kind, (deep, down, across) = p.kind, p.tables
    line, width = view(workspace, kind.arithmetic), across.scale.inputs * p.channels
    sources = view(workspace + p.sources, "int64")
    shares = view(workspace + p.shares, kind.arithmetic)
    planes, plane_weights = _taps(kind, deep, shared)
    rows, row_weights = _taps(kind, down, shared)
    cells, weights = _taps(kind, across, shared)
    for c in range(p.channels):
        line[width + c] = 0
    length, last = across.scale.outputs * p.channels, -1  # the one source of the row before
    for row in range(start, stop):
        plane, i = divmod(row, down.scale.outputs)
        image, d = divmod(plane, deep.scale.outputs)
        count = 0
        for a in range(d, deep.scale.taps * deep.pitch, deep.pitch):
            for b in range(i, down.scale.taps * down.pitch, down.pitch):
                source = (image * deep.scale.inputs + planes[a]) * down.scale.inputs + rows[b]
                sources[count], shares[count] = source * width, plane_weights[a] * row_weights[b]
                count += shares[count] != 0
        target = out + row * length
        only = sources[0] if count == 1 and shares[0] == 1 else -1
        if only == last != -1:  # as when "nearest" enlarges
            before = view(target - length, "uint8")
            copy_bytes(before, view(target, "uint8"), address_of(target) - address_of(before))
            continue
        last = only
        _blend(kind, width, count, sources, shares, x, line)
        _read_along(kind, across, p.channels, cells, weights, line, target)


@traced
def _weighted_sum(kind: Kind, count: int, term: Any, lanes: int) -> Any:
    """Add up `term(k)`, a weight and a vector. From -0.0, one weight of 1 changes no value."""
    start = splat(-0.0, kind.arithmetic, lanes)
    return loop(0, count, 1, lambda k, total: fma(*term(k), total), start, short=True)


@traced
def _blend(
    kind: Kind, width: int, count: int, sources: Span, shares: Span, x: Span, line: Span
) -> None:
    def blend(j: Any, live: Any, first: Any, lanes: int) -> None:
        def term(k: Any) -> Any:
            cells = load(x + sources[k], first + j, live, lanes=lanes)
            return cast(cells, kind.arithmetic), shares[k]

        store(line, first + j, _weighted_sum(kind, count, term, lanes), live)

    whole = width & -(_CHAINS * kind.lanes)
    loop(0, whole, _CHAINS * kind.lanes, lambda j, _: blend(j, ALL, 0, _CHAINS * kind.lanes), None)
    for_vectors(width - whole, kind.lanes, blend, whole, kind.lanes)


@traced
def _read_along(
    kind: Kind, table: Table, channels: int, cells: Span, weights: Span, line: Span, out: Span
) -> None:
    taps, lanes = table.scale.taps, kind.lanes

    def outputs(j: Any, live: Any) -> None:
        def term(k: Any) -> Any:
            at = k * table.pitch + j
            offsets = load(cells, at, lanes=lanes) * size_of(kind.arithmetic)
            return gather(line, offsets), load(weights, at, lanes=lanes)

        store(out, j, _weighted_sum(kind, taps, term, lanes), live)

    def pixel(c: Any, live: Any, j: Any) -> None:
        def term(k: Any) -> Any:
            at = k * table.pitch + j
            return load(line, cast(cells[at], "int64") * channels + c, lanes=lanes), weights[at]

        store(out, j * channels + c, _weighted_sum(kind, taps, term, lanes), live)

    if kind.gathers:
        for_vectors(table.scale.outputs, lanes, outputs)
    else:
        loop(0, table.scale.outputs, 1, lambda j, _: for_vectors(channels, lanes, pixel, j), None)


@traced
def _taps(kind: Kind, table: Table, shared: Span) -> tuple[Span, Span]:
    return view(shared + table.cells, "int32"), view(shared + table.weights, kind.arithmetic)


@inline
def tabulate(how: Filter, table: Table, i: int, cells: Span, weights: Span) -> None:
    """Write the taps of output i. PyTorch finds the nearest cell in float32, and so do we."""
    n, outputs, taps, step = table.scale
    if not how.reach or n == outputs:
        nearest = int(cast((i + 0.5 * how.centred) * cast(step, "float32"), "float32"))
        cells[0], weights[0] = i if n == outputs else minimum(nearest, n - 1), 1
        return
    place = (i + 0.5) * step - 0.5 if how.centred else i * step
    widening = maximum(step, 1.0) if how.antialias else 1.0
    first = int(place - how.reach * widening + taps) - taps + 1  # `int` rounds toward 0
    total = 0.0
    for cell in range(first, first + taps):
        total += _weight(how, n, cell, abs(cell - place) / widening)
    for k in range(taps):
        weight = _weight(how, n, first + k, abs(first + k - place) / widening) / total
        inside = minimum(maximum(first + k, 0), n - 1)
        cells[k * table.pitch], weights[k * table.pitch] = inside if weight else n, weight


@inline
def _weight(how: Filter, n: int, cell: int, t: float) -> float:
    """The triangle, or Keys's cubic, for one of n cells at a distance of t."""
    if t >= how.reach or (how.antialias and not 0 <= cell < n):
        return 0.0
    a = -0.5 if how.antialias else -0.75  # as in Pillow, and as in OpenCV
    cubic = (t - 1) * ((a + 2) * t * t - t - 1 if t < 1 else a * (t - 2) * (t - 2))
    weight = 1 - t if how.reach == 1 else cubic
    return weight if abs(weight) >= LEAST_WEIGHT else 0.0


def lay_out(scales: Sequence[Scale], arithmetic: str) -> tuple[tuple[Table, ...], int]:
    """Place the axes' tables one after another, and count their bytes."""
    arena = Arena()

    def table(scale: Scale) -> Table:
        items = scale.taps * (pitch := round_up(scale.outputs, native_lanes(arithmetic)))
        return Table(scale, pitch, arena.take(4 * items), arena.take(size_of(arithmetic) * items))

    return tuple(map(table, scales)), arena.nbytes


def _schedule(p: Resize, images: int, channels: int, gathers: bool) -> Schedule:
    kind, size = Kind(p.arithmetic, gathers), size_of(p.arithmetic)
    (deep, down, across), own = p.scales, Arena()
    (tables, shared), blended = lay_out(p.scales, p.arithmetic), deep.taps * down.taps
    function, spans = resize, [p.x.dtype.name] * 2
    if p.tables is not None:
        function, spans, shared = resample, [*spans, "uint8"], 0
    own.take(((across.inputs + 1) * channels + kind.lanes) * size)  # a vector may overhang it
    lists = own.take(8 * blended), own.take(size * blended)
    parameters = Parameters(Static(kind), p.how, images, channels, tables, *lists)
    workspace, rows = Workspace(own.nbytes, shared), images * deep.outputs * down.outputs
    vectors = 2 if gathers else 3 * cdiv(channels, kind.lanes)  # cycles for an output's tap
    row = 40 + blended * cdiv(across.inputs * channels, kind.lanes)
    row += across.taps * across.outputs * vectors
    return Schedule(
        rows * row + fetch_cycles(p.bytes, p.bytes),
        lambda threads: function.bind(parameters, spans, threads, workspace),
        workspace,
        rows,
    )


def _list_steps(order: tuple[int, ...], p: Resize, steps: Steps) -> None:
    """Run the kernel on arrays whose axes lie in this order, through copies where they do not."""

    def dense(x: Placed) -> Placed:
        axes = [x.axes[i] for i in order]
        wanted = c_strides(tuple(n for n, _ in axes), x.itemsize)
        if all(n == 1 or stride == own for (n, stride), own in zip(axes, wanted, strict=True)):
            return x
        return steps.like(x, [order])[1]

    if not p.out.nbytes:
        return
    x, out, (items, channels, *_) = dense(p.x), dense(p.out), p.x.shape
    if x is not p.x:
        steps.copy(p.x, x)
    sizes = (items, channels, False) if order[-1] == 1 else (items * channels, 1, True)
    schedule = _schedule(p, *sizes)
    schedule.cost += 0 if out is p.out else _REORDERING * math.prod(out.shape)
    steps.add("resize", schedule, x, out, p.tables)
    if out is not p.out:
        steps.copy(out, p.out)


RESIZES = (
    Algorithm("rows", composed(partial(_list_steps, (0, 1, 2, 3, 4)))),
    Algorithm("channels", composed(partial(_list_steps, (0, 2, 3, 4, 1)))),
)
