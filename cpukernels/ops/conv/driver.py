"""The loops around the register tile, which `implicit`, `direct`, `blocked` and `depthwise` share.

    task        a box of mc output pixels, by nc filters of some groups         threads
      group     as many groups as fit in kc channels, or one
        pc      kc channels; gather their patch                                 L2
          line  the whole box, or one of its rows
            j   nr columns of tiles                                             L1
              i mr rows: the tile                                               registers

An element's sum depends on `kc` alone, so the tasks can be cut to suit the threads without
changing a bit. The tile writes vectors of the arithmetic's type. Any other output (16-bit, the
other channel order, strided) is staged: summed in the workspace, and copied out once.

This kernel sees only bytes, and calls typed routines. It is compiled once for all types.
"""

from typing import Any, NamedTuple

from cpukernels.loops.matrix import Matrix, absent, at, corner
from cpukernels.ops.conv.microkernel import MultiplyPatch, PatchProduct
from cpukernels.ops.conv.patch import (
    BoxCopy,
    Patch,
    View,
    clear,
    clear_padding,
    copy_box,
    gather,
    has_padding,
    moved,
)
from cpukernels.ops.conv.problem import NO_STRIDES, Index, dot, index_of
from cpukernels.ops.matmul.microkernel import Activate, Epilogue, partial_epilogue
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, cdiv, divide, inline, minimum, traced


class StagedBox(NamedTuple):
    """Stages an operand on the five axes, as `loops.staging.Staged` does a matrix."""

    strides: Index = NO_STRIDES
    pixel_stride: int = 0  # along a line
    copy: BoxCopy = BoxCopy()  # null if the operand is used where it lies


class ConvParameters(NamedTuple):
    """A convolution, cut into tasks and blocks. Strides and offsets are in bytes."""

    extents: Index  # of the output; c counts the filters of one group
    box: Index  # of a task
    boxes: Index  # along each axis
    groups: int
    task_groups: int
    block_groups: int
    channels: int
    kc: int
    taps: int
    by_rows: int  # whether a line is a row of the box, rather than all of it
    numbering: Index  # gives a pixel's place in its line
    quantum: int  # a line's length is rounded up to a multiple of this power of two
    patch: Patch
    cleared: int  # bytes at the start of the workspace that must not hold another task's leavings
    x: StagedBox
    out: StagedBox
    residual: StagedBox
    sums: StagedBox  # in the workspace, if `out` is staged
    sums_offset: int
    bias_stride: int
    weights: tuple[int, int, int]  # strides along k, filters and groups
    taps_offset: int  # in the tables, which begin with the pixels' offsets
    multiply: MultiplyPatch
    relu: int
    activation: Activate


class _Arrays(NamedTuple):
    tables: Span
    x: Span
    weights: Span
    bias: Span
    residual: Span
    out: Span


@kernel
def convolve_boxes(
    team: Team, p: ConvParameters, tables: Span, x: Span, w: Span, bias: Span, skip: Span, out: Span
) -> None:
    """Compute `out = activation(convolve(x, w) + bias + skip)`."""
    tasks = cdiv(p.groups, p.task_groups) * p.boxes.n * p.boxes.d * p.boxes.h * p.boxes.w
    parallel(team, tasks * p.boxes.c, _task, (p, _Arrays(tables, x, w, bias, skip, out)))


@inline
def _task(index: int, workspace: Span, p: ConvParameters, arrays: _Arrays) -> None:
    first, origin, box = _box_of(p, index)
    if p.cleared:
        clear(workspace, p.cleared)
    elif has_padding(p.patch, origin, box):
        clear_padding(p.patch, View(arrays.x, p.x.strides), origin, box, workspace)
    end = minimum(first + p.task_groups, p.groups)
    for group in range(first, end, p.block_groups):
        groups = minimum(end - group, p.block_groups)
        _convolve_box(p, arrays, origin, box, group, groups, workspace)


@inline
def _convolve_box(
    p: ConvParameters, a: _Arrays, origin: Index, box: Index, group: int, groups: int, patch: Span
) -> None:
    """Compute all of the sum, for a box's pixels and filters in a block of groups."""
    first, extents = index_of(origin, group * p.extents.c + origin.c), index_of(box, groups * box.c)
    x, out = View(a.x, p.x.strides), moved(View(a.out, p.out.strides), first)
    sums = View(patch + p.sums_offset, p.sums.strides) if p.out.copy.loops else out
    summing = p.sums if p.out.copy.loops else p.out
    addend, adding = moved(View(a.residual, p.residual.strides), first), p.residual
    if p.residual.copy.loops:
        copy_box(p.residual.copy, extents, addend, sums)
        addend, adding = sums, summing
    bias = Matrix(a.bias + first.c * p.bias_stride, 0, p.bias_stride)
    weights = Matrix(a.weights + group * p.weights[2], p.weights[0], p.weights[1])

    for pc in range(0, p.channels, p.kc):
        kc = minimum(p.channels - pc, p.kc)
        last, inputs = pc + kc == p.channels, index_of(origin, group * p.channels + pc)
        gather(p.x.copy, p.patch, x, inputs, index_of(box, groups * kc), patch)
        following = index_of(origin, inputs.c + groups * kc)
        if following.c == p.groups * p.channels:
            following = Index(origin.n, origin.d, origin.h + box.h - 1, origin.w + box.w, 0)
        ahead, next_k = _input_of(p, x, following), 0 if last else (pc + kc) * p.taps
        for row in range(box.h if p.by_rows else 1):
            epilogue = Epilogue(bias, _line(addend, adding, row), p.relu, p.activation)
            product = PatchProduct(
                groups=groups,
                m=_line_length(p, box),
                n=box.c,
                k=kc * p.taps,
                patch=patch + row * p.patch.axes[2].pitch * p.patch.strides.h,
                pixels=a.tables,
                taps=a.tables + p.taps_offset,
                weights=corner(weights, pc * p.taps, origin.c),
                c=_line(sums, summing, row),
                epilogue=partial_epilogue(epilogue, last),
                patch_step=kc * p.patch.strides.c,
                weights_step=p.weights[2],
                column_step=box.c,
                next_weights=at(weights, next_k, origin.c),
                channels=kc,
                next_inputs=Matrix(ahead + row * x.strides.h, x.strides.w, x.strides.c),
                destination=Matrix(out.data + row * out.strides.h, out.strides.w, out.strides.c),
            )
            p.multiply(product)
        bias, addend, adding = absent(), sums, summing

    if p.out.copy.loops:
        copy_box(p.out.copy, extents, sums, out)


@traced
def _box_of(p: ConvParameters, index: int) -> tuple[Any, Index, Index]:
    """Give a task's first group, and the origin and extents of its box."""
    origin: list[Any] = []
    for count, size in zip(p.boxes[::-1], p.box[::-1], strict=True):
        index, i = divide(index, count)
        origin.insert(0, i * size)
    sizes = zip(p.extents, origin, p.box, strict=True)
    box = Index(*(minimum(extent - start, size) for extent, start, size in sizes))
    return index * p.task_groups, Index(*origin), box


@traced
def _line(box: View, how: StagedBox, row: int) -> Matrix:
    """View a line of a box as pixels by filters."""
    return Matrix(box.data + row * how.strides.h, how.pixel_stride, how.strides.c)


@traced
def _line_length(p: ConvParameters, box: Index) -> Any:
    last = dot([extent - 1 for extent in box], p.numbering)
    return (last + p.quantum) & -p.quantum


@traced
def _input_of(p: ConvParameters, x: View, output: Index) -> Span:
    """Find roughly where an output's inputs lie."""
    place = (i * axis.stride for i, axis in zip(output, p.patch.axes, strict=False))
    return moved(x, index_of(place, output.c)).data
