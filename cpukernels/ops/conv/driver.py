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

This kernel sees only bytes, and calls typed routines. It is compiled once for all types.
"""

from typing import Any, NamedTuple

from cpukernels.loops.copy import CopyBlock
from cpukernels.loops.matrix import Matrix, absent, at, corner
from cpukernels.loops.staging import Staged, in_place, stage
from cpukernels.ops.conv.microkernel import MultiplyPatch, PatchProduct
from cpukernels.ops.conv.patch import CopyBox, Patch, clear, clear_padding, gather, has_padding
from cpukernels.ops.conv.problem import Index, View, Views, dot, index_of, moved, row_of, views
from cpukernels.ops.matmul.microkernel import Activate, Epilogue, partial_epilogue
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, cdiv, divide, inline, minimum, traced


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
    patch: Patch
    cleared: int  # bytes at the start of the workspace that must not hold another task's leavings
    strides: tuple[Index, ...]
    copy_box: CopyBox
    convert_x: CopyBlock
    residual: Staged  # a line, as pixels by filters; if it has a copy, that goes to the sums
    out: Staged  # if it has a copy, its buffer holds the sums
    sums: Index  # their strides there
    weights: tuple[int, int, int]  # strides along k, filters and groups
    taps_offset: int  # in the tables, which begin with the pixels' offsets
    multiply: MultiplyPatch
    relu: int
    activation: Activate


@kernel
def convolve_boxes(
    team: Team, p: ConvParameters, tables: Span, x: Span, w: Span, bias: Span, skip: Span, out: Span
) -> None:
    """Compute `out = activation(convolve(x, w) + bias + skip)`."""
    tasks = cdiv(p.groups, p.task_groups) * p.boxes.n * p.boxes.d * p.boxes.h * p.boxes.w
    parallel(team, tasks * p.boxes.c, _task, (p, views(p.strides, (x, bias, skip, out)), w, tables))


@inline
def _task(index: int, patch: Span, p: ConvParameters, a: Views, w: Span, tables: Span) -> None:
    """Compute a box for each block of groups. The workspace starts with the patch."""
    first, origin, box = box_of(p.extents, p.box, p.boxes, index)
    first *= p.task_groups
    if p.cleared:
        clear(patch, p.cleared)
    elif has_padding(p.patch, origin, box):
        clear_padding(p.patch, a.x, origin, box, patch)
    end = minimum(first + p.task_groups, p.groups)
    for group in range(first, end, p.block_groups):
        groups = minimum(end - group, p.block_groups)
        start, extents = (
            index_of(origin, group * p.extents.c + origin.c),
            index_of(box, groups * box.c),
        )
        bias, residual = row_of(moved(a.bias, start), 0), moved(a.residual, start)
        out = moved(a.out, start)
        sums = View(patch + p.out.buffer.offset, p.sums) if p.out.copy else out
        weights = Matrix(w + group * p.weights[2], p.weights[0], p.weights[1])
        if p.residual.copy:
            p.copy_box(p.residual.copy, extents, residual, sums)

        for pc in range(0, p.channels, p.kc):
            kc = minimum(p.channels - pc, p.kc)
            last, inputs = pc + kc == p.channels, index_of(origin, group * p.channels + pc)
            gather(p.copy_box, p.convert_x, p.patch, a.x, inputs, index_of(box, groups * kc), patch)
            ahead = _next_inputs(p, a.x, inputs, box, groups * kc)
            next_k = 0 if last else (pc + kc) * p.taps
            for row in range(box.h if p.by_rows else 1):
                c = stage(p.out, _line(p.out, out, row), patch + row * p.sums.h)
                addend = c if pc or p.residual.copy else _line(p.residual, residual, row)
                epilogue = Epilogue(absent() if pc else bias, addend, p.relu, p.activation)
                product = PatchProduct(
                    groups=groups,
                    m=_line_length(p, box),
                    n=box.c,
                    k=kc * p.taps,
                    patch=patch + row * p.patch.axes[2].pitch * p.patch.strides.h,
                    pixels=tables,
                    taps=tables + p.taps_offset,
                    weights=corner(weights, pc * p.taps, origin.c),
                    c=c,
                    epilogue=partial_epilogue(epilogue, last),
                    patch_step=kc * p.patch.strides.c,
                    weights_step=p.weights[2],
                    column_step=box.c,
                    next_weights=at(weights, next_k, origin.c),
                    channels=kc,
                    next_inputs=row_of(ahead, row),
                    destination=row_of(out, row),
                )
                p.multiply(product)

        if p.out.copy:
            p.copy_box(p.out.copy, extents, sums, out)


@traced
def box_of(extents: Index, full: Index, counts: Index, index: int) -> tuple[Any, Index, Index]:
    """Count through the boxes. Give how often they came round, and one's origin and extents."""
    origin: list[Any] = []
    for count, size in zip(counts[::-1], full[::-1], strict=True):
        index, i = divide(index, count)
        origin.insert(0, i * size)
    sizes = zip(extents, origin, full, strict=True)
    box = Index(*(minimum(extent - start, size) for extent, start, size in sizes))
    return index, Index(*origin), box


@traced
def _line(operand: Staged, box: View, row: int) -> Matrix:
    """View a line of a box where it lies, as pixels by filters."""
    return in_place(operand, row_of(box, row).data)


@traced
def _line_length(p: ConvParameters, box: Index) -> Any:
    return 1 + dot([extent - 1 for extent in box], p.numbering)


@inline
def _next_inputs(p: ConvParameters, x: View, origin: Index, box: Index, channels: int) -> View:
    """Find roughly where the next patch comes from: the next channels, or else the next box."""
    (n, d, h, w, c), axes = origin, p.patch.axes
    c += channels
    if c == p.groups * p.channels:
        h, w, c = h + box.h - 1, w + box.w, 0
    return moved(x, Index(n, d * axes[1].stride, h * axes[2].stride, w * axes[3].stride, c))
