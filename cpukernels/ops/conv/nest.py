"""The loops around the register tile, which `implicit`, `direct` and `depthwise` share.

    task        a box of mc output pixels, by nc filters of some groups         threads
      group     as many groups as fit in kc channels, or one
        pc      kc channels; gather their patch                                 L2
          line  the whole box, or one of its rows
            j   nr columns of tiles                                             L1
              i mr rows: the tile                                               registers

An element's sum depends on `kc` alone, so the tasks can be cut to suit the threads without
changing a bit. The tile writes vectors of the arithmetic's type. Any other output (16-bit, the
other channel order, strided) is staged: summed in the workspace, and copied out once.

This kernel sees only bytes, and calls routines by address. It is compiled once for all types.
"""

from typing import Any, NamedTuple

from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.conv.patch import Patch, clear, clear_padding, gather, has_padding
from cpukernels.ops.conv.problem import Index, index_of
from cpukernels.ops.conv.tiles import Job, convolve_block
from cpukernels.ops.conv.views import Copy, View, copy_box, divide, dot, moved
from cpukernels.ops.matmul.microkernel import Activate, Epilogue
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, inline, minimum, select, span_at, traced


class Access(NamedTuple):
    """How to reach an operand."""

    strides: Index = Index(0, 0, 0, 0, 0)
    pixel_stride: int = 0  # along a line
    copy: Copy = Copy()  # if the operand cannot be used where it is


class Nest(NamedTuple):
    """A convolution, cut up. Strides and offsets are in bytes."""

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
    x: Access
    out: Access
    residual: Access
    stage: Access
    stage_offset: int
    bias_stride: int
    weights: tuple[int, int, int]  # strides along k, filters and groups
    taps_offset: int  # in the tables, which begin with the pixels' offsets
    convolve: int
    relu: int
    activation: Activate


class _Arrays(NamedTuple):
    tables: Span
    x: Span
    weights: Span
    bias: Span
    residual: Span
    out: Span


@traced
def _line(data: Span, access: Access, row: int) -> Matrix:
    """Pixels by filters."""
    return Matrix(data + row * access.strides.h, access.pixel_stride, access.strides.c)


@traced
def _line_length(nest: Nest, box: Index) -> Any:
    last = dot([extent - 1 for extent in box], nest.numbering)
    return (last + nest.quantum) & -nest.quantum


@traced
def _with_channels(index: Index, c: int) -> Index:
    return index._replace(c=c)


@traced
def _input_of(nest: Nest, x: View, output: Index) -> Span:
    """Roughly where an output's inputs lie."""
    place = (i * each.stride for i, each in zip(output, nest.patch.reaches, strict=False))
    return moved(x, index_of(place, output.c)).data


@inline
def _convolve_box(
    nest: Nest, arrays: _Arrays, origin: Index, box: Index, group: int, groups: int, patch: Span
) -> None:
    """All of the sum, for a box's pixels and filters in a block of groups."""
    first = _with_channels(origin, group * nest.extents.c + origin.c)
    extents = _with_channels(box, groups * box.c)
    out = moved(View(arrays.out, nest.out.strides), first)
    sums = View(patch + nest.stage_offset, nest.stage.strides) if nest.out.copy.box else out
    summing = nest.stage if nest.out.copy.box else nest.out
    addend, adding = moved(View(arrays.residual, nest.residual.strides), first), nest.residual
    if nest.residual.copy.box:
        copy_box(nest.residual.copy, extents, addend, sums)
        addend, adding = sums, summing
    bias = Matrix(arrays.bias + first.c * nest.bias_stride, 0, nest.bias_stride)
    weights = Matrix(arrays.weights + group * nest.weights[2], nest.weights[0], nest.weights[1])
    x = View(arrays.x, nest.x.strides)

    for pc in range(0, nest.channels, nest.kc):
        kc = minimum(nest.channels - pc, nest.kc)
        last = pc + kc == nest.channels
        inputs = _with_channels(origin, group * nest.channels + pc)
        gather(nest.x.copy, nest.patch, x, inputs, _with_channels(box, groups * kc), patch)
        following = _with_channels(origin, inputs.c + groups * kc)
        if following.c == nest.groups * nest.channels:
            following = Index(origin.n, origin.d, origin.h + box.h - 1, origin.w + box.w, 0)
        ahead = _input_of(nest, x, following)
        for row in range(box.h if nest.by_rows else 1):
            job = Job(
                groups,
                _line_length(nest, box),
                box.c,
                kc * nest.taps,
                patch + row * nest.patch.reaches[2].pitch * nest.patch.strides.h,
                arrays.tables,
                arrays.tables + nest.taps_offset,
                Matrix(at(weights, pc * nest.taps, origin.c), nest.weights[0], nest.weights[1]),
                _line(sums.data, summing, row),
                Epilogue(
                    bias,
                    _line(addend.data, adding, row),
                    nest.relu * last,
                    select(last, nest.activation, None),
                ),
                kc * nest.patch.strides.c,
                nest.weights[2],
                box.c,
                at(weights, 0 if last else (pc + kc) * nest.taps, origin.c),
                kc,
                Matrix(ahead + row * x.strides.h, x.strides.w, x.strides.c),
                Matrix(out.data + row * out.strides.h, out.strides.w, out.strides.c),
            )
            convolve_block(nest.convolve, job)
        bias, addend, adding = Matrix(span_at(0), 0, 0), sums, summing

    if nest.out.copy.box:
        copy_box(nest.out.copy, extents, sums, out)


@traced
def _place(nest: Nest, index: int) -> tuple[Any, Index, Index]:
    """A task's first group, and the origin and extents of its box."""
    origin: list[Any] = []
    for count, size in zip(nest.boxes[::-1], nest.box[::-1], strict=True):
        index, i = divide(index, count)
        origin.insert(0, i * size)
    sizes = zip(nest.extents, origin, nest.box, strict=True)
    box = Index(*(minimum(extent - start, size) for extent, start, size in sizes))
    return index * nest.task_groups, Index(*origin), box


@inline
def _task(index: int, workspace: Span, nest: Nest, arrays: _Arrays) -> None:
    first, origin, box = _place(nest, index)
    if nest.cleared:
        clear(workspace, nest.cleared)
    elif has_padding(nest.patch, origin, box):
        clear_padding(nest.patch, View(arrays.x, nest.x.strides), origin, box, workspace)
    end = minimum(first + nest.task_groups, nest.groups)
    for group in range(first, end, nest.block_groups):
        groups = minimum(end - group, nest.block_groups)
        _convolve_box(nest, arrays, origin, box, group, groups, workspace)


@kernel
def run_nest(
    team: Team,
    nest: Nest,
    tables: Span,
    x: Span,
    weights: Span,
    bias: Span,
    residual: Span,
    out: Span,
) -> None:
    """`out = activation(convolve(x, weights) + bias + residual)`."""
    n, d, h, w, c = nest.boxes
    tasks = (nest.groups + nest.task_groups - 1) // nest.task_groups * n * d * h * w * c
    parallel(team, tasks, _task, (nest, _Arrays(tables, x, weights, bias, residual, out)))
