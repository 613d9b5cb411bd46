"""The patch: the inputs that a box of output pixels reads, copied with their padding.

In the patch, the input of any output pixel and any tap lies at the sum of two offsets, one for
the pixel and one for the channel and tap. Two small tables thus stand in for the im2col matrix,
whatever the rank, stride or dilation.

Along each axis the patch holds one or more runs of equally spaced inputs. With three taps a, b, c
and a stride of 2, there are three ways to hold what the outputs 0, 1 and 2 read:

    as they come       a0 b0 a1 b1 a2 b2 c2              (c0 is a1, and c1 is a2)
    by phase           a0 a1 a2 c2 | b0 b1 b2            neighbouring outputs read neighbours
    by tap             a0 a1 a2 | b0 b1 b2 | c0 c1 c2    im2col; smallest for a wide dilation
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cpukernels.jit.compiled import Fn
from cpukernels.loops.axes import count_places, line_of, locate, matrices
from cpukernels.loops.copy import Conversion, CopyBlock, convert_block
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.loops.staging import odd_lines
from cpukernels.loops.window import WindowAxis
from cpukernels.ops.conv.offsets import OffsetAxis, Offsets
from cpukernels.ops.conv.problem import Convolution, Index, View, dot, index_of
from cpukernels.runtime.arrays import c_strides
from cpukernels.simd import (
    CACHE_LINE,
    Span,
    address_of,
    inline,
    maximum,
    minimum,
    prefetch,
    round_up,
    span_at,
    splat,
    stack,
    store,
    traced,
)

_BAND = 16  # rows: a whole number of the squares that are transposed in registers


class CopyBox(Fn):
    """Cuts the copy of a box into calls of `block`. It is compiled once for all types."""

    def __call__(self, block: CopyBlock, extents: Index, source: View, target: View) -> None: ...


class PatchAxis(NamedTuple):
    """The patch along one axis. Run r starts at the input of tap r of the box's first output."""

    inputs: int
    stride: int
    dilation: int
    before: int
    runs: int
    step: int  # inputs from one cell of a run to the next
    pitch: int  # cells from one output to the next
    halo: int  # cells beyond the last output's first

    def cells(self, outputs: Any) -> Any:
        """Give the length of a run."""
        return (outputs - 1) * self.pitch + 1 + self.halo


class Patch(NamedTuple):
    """A patch's arrangement in the workspace, in bytes."""

    axes: tuple[PatchAxis, ...]  # n, d, h, w
    strides: Index  # between the cells of a run
    run_stride: int
    nbytes: int


@inline
def gather(
    copy: CopyBox, block: CopyBlock, patch: Patch, x: View, origin: Index, box: Index, target: Span
) -> None:
    """Fill in the patch of a box of outputs. The cells of the padding are left as they are."""
    _, d, h, w = patch.axes
    for i in range(d.runs):
        for j in range(h.runs):
            for k in range(w.runs):
                counts, source, cells = _run(patch, x, origin, box, (0, i, j, k), target)
                if counts.d * counts.h * counts.w:
                    copy(block, counts, source, cells)


@inline
def clear_padding(patch: Patch, x: View, origin: Index, box: Index, target: Span) -> None:
    """Zero at least what `gather` leaves: with the channels last, the gaps between rows.

    Zeroing all of such a patch would cost a depthwise layer up to 18%.
    """
    (_, d, h, w), start = patch.axes, address_of(target)
    for run in range(d.runs * h.runs * w.runs if patch.strides.c < patch.strides.w else 0):
        number = 0, run // (h.runs * w.runs), run // w.runs % h.runs, run % w.runs
        counts, _, cells = _run(patch, x, origin, box, number, target)
        for i in range(counts.n if counts.w else 0):
            for j in range(counts.d):
                for k in range(counts.h):
                    row = address_of(cells.data) + dot((i, j, k, 0, 0), cells.strides)
                    clear(span_at(start), row - start)
                    start = row + counts.w * cells.strides.w
    clear(span_at(start), address_of(target) + patch.nbytes - start)


@traced
def _run(patch: Patch, x: View, origin: Index, box: Index, run: Any, target: Span) -> Any:
    """Give the cells of a run that lie inside the input: their extents, and a view in each."""
    counts, inputs, skipped, strides, number = [], [], [], [], 0
    for axis, first, n, r, stride in zip(patch.axes, origin, box, run, x.strides, strict=False):
        start = first * axis.stride + r * axis.dilation - axis.before
        low, high = clip(start, axis.step, axis.cells(n), axis.inputs)
        counts.append(high - low)
        inputs.append(start + low * axis.step)
        skipped.append(low)
        strides.append(stride * axis.step)
        number = number * axis.runs + r
    source = View(x.data + dot((*inputs, origin.c), x.strides), index_of(strides, x.strides.c))
    cells = target + (number * patch.run_stride + dot((*skipped, 0), patch.strides))
    return index_of(counts, box.c), source, View(cells, patch.strides)


@traced
def has_padding(patch: Patch, origin: Index, box: Index) -> Any:
    """Tell whether any cell of this box's patch lies outside the input.

    Clearing only those patches saves a tenth on large images of few channels.
    """
    outside = False
    for axis, first, n in zip(patch.axes, origin, box, strict=False):
        start = first * axis.stride - axis.before
        end = start + (axis.runs - 1) * axis.dilation + (axis.cells(n) - 1) * axis.step
        outside = (start < 0) | (end >= axis.inputs) | outside
    return outside


@inline
def clip(start: int, step: int, count: int, extent: int) -> tuple[int, int]:
    """Give the range of those i below `count` for which `0 <= start + i * step < extent`."""
    low, high = -start, extent - start
    if step != 1:  # these may be negative, which `cdiv` does not allow
        low, high = (low + step - 1) // step, (high + step - 1) // step
    low = maximum(low, 0)
    return low, maximum(minimum(high, count), low)


@inline
def clear(target: Span, nbytes: int) -> None:
    """Write zeros, in whole cache lines."""
    for i in range(0, nbytes, CACHE_LINE):
        store(target, i, splat(0, "uint8", CACHE_LINE))


# Copying a box. Padding gives each box other extents, so its table of axes is made at run time.


def converting(source: str, target: str) -> CopyBlock:
    """Name the routine that copies a block from one element type to another."""
    return convert_block.of(Conversion(source, target))


@CopyBox.routine()
def copy_box(_: None, block: CopyBlock, extents: Index, source: View, target: View) -> None:
    """Copy a box that is not empty, in the largest blocks that its strides allow."""
    axes = stack("int64", 2 + 5 * 3)
    axes[0], axes[1] = 0, 3
    for axis in range(2):  # a block has two axes, however few are left after merging
        line = line_of(axes, axis)
        line[0], line[1], line[2] = 1, 0, 0
    n, d, h, w, c = _lines(extents, source.strides, target.strides)
    columns, rows = (c, w) if abs(w[2]) > abs(c[2]) else (w, c)  # along the target's memory
    if h[0] > rows[0] and abs(rows[1]) >= abs(columns[1]):  # no transpose needs these rows
        rows, h = h, rows
    for extent, source_stride, target_stride in (columns, rows, h, d, n):
        _add_axis(axes, extent, source_stride, target_stride)
    both = matrices(axes, (source.data, target.data))
    for index in range(count_places(axes, 2)):
        part, copy = locate(axes, 2, index, both)
        copy_in_bands(block, line_of(axes, 1)[0], line_of(axes, 0)[0], part, copy)


@traced
def _lines(extents: Index, source: Index, target: Index) -> tuple[Any, ...]:
    return tuple(zip(extents, source, target, strict=True))


@inline
def _add_axis(axes: Span, extent: int, source_stride: int, target_stride: int) -> None:
    """Add an outer axis to a table, or lengthen an axis that it continues in both arrays."""
    if extent == 1:
        return
    for axis in range(axes[0]):
        line = line_of(axes, axis)
        if source_stride == line[0] * line[1] and target_stride == line[0] * line[2]:
            line[0] *= extent
            return
    line = line_of(axes, axes[0])
    line[0], line[1], line[2] = extent, source_stride, target_stride
    axes[0] += 1


@inline
def copy_in_bands(
    block: CopyBlock, rows: int, columns: int, source: Matrix, target: Matrix
) -> None:
    """Call `block` once or, if it transposes into rows that lie far apart, for a few at a time.

    It walks down the target's columns, and the prefetchers follow only so many rows. The bands and
    their prefetches each save up to a tenth of a large layer with the channels first.
    """
    scatters = abs(source.row_stride) < abs(source.column_stride) < abs(target.row_stride)
    done = 0
    while done < rows:
        height = minimum(rows - done, _BAND) if scatters else rows
        for i in range(height if scatters else 0):  # stores miss only one at a time
            prefetch(at(target, done + i, 2 * columns), 2)
        block(height, columns, corner(source, done, 0), corner(target, done, 0))
        done += height


# Planning a patch.


def patch_axis(axis: WindowAxis, runs: int, step: int) -> PatchAxis:
    """Lay out an axis with tap t in run `t % runs`."""
    halo = (axis.taps - 1) // runs * runs * axis.dilation // step
    placement = axis.inputs, axis.stride, axis.dilation, axis.before
    return PatchAxis(*placement, runs, step, axis.stride // step, halo)


def smallest_axis(axis: WindowAxis, outputs: int, *, neighbours: bool) -> PatchAxis:
    """Choose the way that takes the fewest cells; with `neighbours`, among those of pitch 1."""
    if axis.stride == axis.dilation == 1:
        return patch_axis(axis, 1, 1)
    phases = min(axis.stride // math.gcd(axis.stride, axis.dilation), axis.taps)
    ways = [patch_axis(axis, runs, axis.stride) for runs in (phases, axis.taps)]
    ways = ways if neighbours else [patch_axis(axis, 1, 1), *ways]
    return min(ways, key=lambda way: way.runs * way.cells(outputs))


def lay_out(
    axes: Sequence[PatchAxis], box: Sequence[int], channels: int, size: int, last: bool
) -> Patch:
    """Arrange a patch as [run][n][d][h][w][c] if the channels come `last`, else with c first."""
    cells = tuple(axis.cells(n) for axis, n in zip(axes, box, strict=True))
    runs, row = math.prod(axis.runs for axis in axes), channels * size
    if last:
        cell = row if row < CACHE_LINE else round_up(row, CACHE_LINE)
        cell = cell if cell % 1024 else odd_lines(cell)
        run = math.prod(cells) * cell
        return Patch(tuple(axes), index_of(c_strides(cells, cell), size), run, runs * run)
    run = math.prod(cells) * size
    plane = odd_lines(runs * run)
    return Patch(tuple(axes), index_of(c_strides(cells, size), plane), run, channels * plane)


def pixel_offsets(patch: Patch, box: Sequence[int]) -> Offsets:
    """State where each output pixel of the box finds its first tap."""
    axes = zip(box, patch.axes, patch.strides, strict=False)
    return [OffsetAxis(n, axis.pitch * stride) for n, axis, stride in axes]


def tap_offsets(patch: Patch, p: Convolution, channels: int) -> Offsets:
    """State how far from there each channel and tap lies, in the order of the weights."""
    offsets = [OffsetAxis(channels, patch.strides.c)]
    run_strides = c_strides(tuple(axis.runs for axis in patch.axes), patch.run_stride)
    axes = zip(p.axes, patch.axes, patch.strides, run_strides, strict=False)
    for window, axis, stride, run_stride in axes:
        cells = axis.runs * axis.dilation // axis.step  # from a tap to the next in its run
        offsets.append(OffsetAxis(window.taps, cells * stride, axis.runs, run_stride))
    return offsets
