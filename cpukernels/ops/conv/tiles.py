"""Covering a block of the output with the matmul's register tile, which reads from a patch.

A convolution is a product of pixels by k and k by filters, whose first operand is never written
out: its element (i, p) lies at `patch + pixels[i] + taps[p]`. The algorithms differ in which axis
lies across the lanes of a vector, and so in what a step of k loads and what it broadcasts.
"""

from typing import Any, NamedTuple

from cpukernels.jit.compiled import interface
from cpukernels.loops.matrix import Matrix, at, corner, flipped
from cpukernels.ops.matmul.microkernel import (
    Accumulators,
    Epilogue,
    Tile,
    apply_epilogue,
    load_row,
    zeros,
)
from cpukernels.simd import (
    CACHE_LINE,
    Span,
    Vector,
    advance,
    cdiv,
    inline,
    minimum,
    pin_to_register,
    prefetch,
    select,
    traced,
    view,
    when,
)


class Stencil(NamedTuple):
    """An algorithm's use of the tile, fixed at compile time."""

    tile: Tile
    across: str  # what the lanes hold: "filters", "pixels" or "groups"
    starts: Any  # traced: (tile, job, i, j, rows) -> a span for each row of the tile at (i, j)
    step: Any  # traced: (tile, sums, starts, job, p, b, columns) -> sums; `b` is from `_column`

    @property
    def unroll(self) -> int:
        """Steps of k in one trip of the inner loop. The edges are not worth the code."""
        return 1 if self.tile.clamped else 4

    @property
    def low(self) -> "Stencil":
        return self._replace(tile=self.tile.m_edge)

    @property
    def strip(self) -> "Stencil":
        return self._replace(tile=self.tile.n_edge)


class Job(NamedTuple):
    """For each group, `c = finish(patch @ weights)`: m pixels by n filters, summed over k."""

    groups: int
    m: int
    n: int
    k: int
    patch: Span
    pixels: Span  # of int64 offsets
    taps: Span
    weights: Matrix  # k by n; perhaps in panels, as `multiply_tiles` reads B
    c: Matrix
    epilogue: Epilogue
    patch_step: int  # bytes from one group to the next
    weights_step: int
    column_step: int  # columns of `c` from one group to the next
    # Only for prefetching:
    next_weights: Span
    channels: int  # in a group's patch
    next_inputs: Matrix  # pixels by channels, where the next patch will be gathered from
    destination: Matrix  # and where `c` will be copied to


@interface
def convolve_block(routine: int, job: Job) -> None:
    """Do a job."""


@traced
def tap(job: Job, p: int) -> Any:
    """The offset in the patch of item p of k."""
    return view(job.taps, "int64")[p]


@traced
def pixel_starts(tile: Tile, job: Job, i: int, offset: int, rows: int) -> tuple[Span, ...]:
    """Where the pixels from i on begin in the patch, `offset` bytes further on."""
    indices = [i + (minimum(r, rows - 1) if tile.clamped else r) for r in range(tile.mr)]
    starts = (job.patch + (view(job.pixels, "int64")[index] + offset) for index in indices)
    return tuple(pin_to_register(view(start, tile.element)) for start in starts)


@traced
def weights_row(tile: Tile, job: Job, p: int, b: Span, columns: int) -> tuple[Vector, ...]:
    """Row p of a panel of weights."""
    if tile.masked:  # a strip of a wider panel
        return load_row(tile, advance(b, p * job.weights.row_stride), columns)
    return load_row(tile, b + p * tile.nr, columns)


@traced
def output_at(job: Job, i: int, j: int) -> tuple[Matrix, Epilogue]:
    """`c` and its finish, from element (i, j) on."""
    bias, addend = corner(job.epilogue.bias, i, j), corner(job.epilogue.addend, i, j)
    return corner(job.c, i, j), job.epilogue._replace(bias=bias, addend=addend)


@traced
def group_of(job: Job, group: int, across: str) -> Job:
    """One group's job, turned so that the lanes lie along the rows of `c`."""
    if across == "groups":
        return job._replace(n=job.groups)
    c, epilogue = output_at(job, 0, group * job.column_step)
    weights = job.weights._replace(data=job.weights.data + group * job.weights_step)
    job = job._replace(
        patch=job.patch + group * job.patch_step, weights=weights, c=c, epilogue=epilogue
    )
    if across == "filters":
        following = weights.data + job.weights_step
        return job._replace(
            next_weights=select(group + 1 < job.groups, following, job.next_weights)
        )
    inputs = corner(job.next_inputs, 0, group * job.channels)
    job = job._replace(next_inputs=inputs, destination=corner(job.destination, 0, group * job.n))
    epilogue = epilogue._replace(bias=flipped(epilogue.bias), addend=flipped(epilogue.addend))
    return job._replace(m=job.n, n=job.m, weights=flipped(weights), c=flipped(c), epilogue=epilogue)


@traced
def _count_groups(stencil: Stencil, job: Job) -> Any:
    return 1 if stencil.across == "groups" else job.groups


@traced
def _starts(stencil: Stencil, job: Job, i: int, j: int, rows: int) -> tuple[Span, ...]:
    return stencil.starts(stencil.tile, job, i, j, rows)


@traced
def _steps(
    stencil: Stencil,
    sums: Accumulators,
    starts: Any,
    job: Job,
    p: int,
    count: int,
    b: Span,
    columns: int,
) -> Accumulators:
    for i in range(count):
        sums = stencil.step(stencil.tile, sums, starts, job, p + i, b, columns)
    return sums


@traced
def _read_ahead(stencil: Stencil, stream: Span, pace: int) -> Span:
    """`pace` bytes for each step of a trip. Only panels of weights are large enough to need it."""
    if stencil.across != "filters":
        return stream
    count = min(cdiv(stencil.tile.nr * stencil.tile.b_size, CACHE_LINE), stencil.unroll)
    step = minimum(pace * (stencil.unroll // count), CACHE_LINE)
    for i in range(count):
        prefetch(stream + i * step, 2)
    return stream + count * step


@traced
def _prefetch_rows(tile: Tile, matrix: Matrix, rows: int) -> None:
    for i in range(rows):
        for offset in range(0, tile.nr * tile.b_size, CACHE_LINE):
            prefetch(at(matrix, i, 0) + offset, 2)


@traced
def _prefetch_result(stencil: Stencil, c: Matrix) -> None:
    if stencil.across != "pixels":
        _prefetch_rows(stencil.tile, c, stencil.tile.mr)


@traced
def _prefetch_planes(stencil: Stencil, job: Job, i: int, j: int) -> None:
    """What the copies after this job will touch, or memory would idle until they begin."""
    if stencil.across == "pixels":
        tile = stencil.tile
        _prefetch_rows(tile, corner(flipped(job.destination), i, j), tile.mr)
        with when(i < job.channels):
            _prefetch_rows(tile, corner(flipped(job.next_inputs), i, j), tile.mr)


@traced
def _column(stencil: Stencil, job: Job, panel: int, j: int) -> Any:
    """Column j of the operand that is loaded in vectors. Its panel starts at column `panel`."""
    if stencil.across == "pixels":
        return view(job.patch, stencil.tile.element) + j
    return at(job.weights, 0, panel, stencil.tile.element) + (j - panel)


@inline
def _convolve_tile(
    stencil: Stencil,
    job: Job,
    i: int,
    j: int,
    rows: int,
    columns: int,
    b: Span,
    stream: Span,
    pace: int,
) -> Span:
    """The micro-kernel. It prefetches along `stream`, and returns how far it has come."""
    sums, starts = zeros(stencil.tile), _starts(stencil, job, i, j, rows)
    _prefetch_planes(stencil, job, i, j)
    c, epilogue = output_at(job, i, j)
    _prefetch_result(stencil, c)
    whole = job.k & -stencil.unroll
    for p in range(0, whole, stencil.unroll):
        stream = _read_ahead(stencil, stream, pace)
        sums = _steps(stencil, sums, starts, job, p, stencil.unroll, b, columns)
    for p in range(whole, job.k):
        sums = _steps(stencil, sums, starts, job, p, 1, b, columns)
    apply_epilogue(stencil.tile, sums, rows, columns, c, epilogue)
    return stream


@convolve_block.routine()
def convolve_tiles(stencil: Stencil, whole: Job) -> None:
    """Go down one column of tiles after another. They share the operand that is loaded in vectors.

    If that is a panel of weights, the next panel is brought into L2 meanwhile.
    """
    tile, low, strip = stencil.tile, stencil.low, stencil.strip
    pace = minimum(tile.nr * tile.b_size * tile.mr // whole.m + 1, CACHE_LINE)
    for group in range(_count_groups(stencil, whole)):
        job = group_of(whole, group, stencil.across)
        for j in range(0, job.n, tile.nr):
            columns, b = minimum(job.n - j, tile.nr), _column(stencil, job, j, j)
            stream = at(job.weights, 0, j + tile.nr) if j + tile.nr < job.n else job.next_weights
            for i in range(0, job.m, tile.mr):
                rows = minimum(job.m - i, tile.mr)
                if columns < tile.nr:
                    for jr in range(j, job.n, tile.lanes):
                        width, b = minimum(job.n - jr, tile.lanes), _column(stencil, job, j, jr)
                        stream = _convolve_tile(strip, job, i, jr, rows, width, b, stream, 0)
                elif rows < tile.mr:
                    for ir in range(i, job.m, low.tile.mr):
                        height = minimum(job.m - ir, low.tile.mr)
                        stream = _convolve_tile(low, job, ir, j, height, columns, b, stream, pace)
                else:
                    stream = _convolve_tile(stencil, job, i, j, rows, columns, b, stream, pace)
