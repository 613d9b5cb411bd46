"""The loops around the register tile, which every strategy shares.

    task        mc rows by some columns of C, for some items of the batch       threads
      pc        kc of k; pack the mc by kc block of A                           L3
        jc      nc columns; pack the kc by nc block of B                        L2
          ir    mr rows of A                                                    L1
            jr  nr columns of B: the tile                                       registers

Each task packs for itself, so threads never wait for one another. An element's sum depends on
`kc` alone, so the tasks can be cut to suit the threads without changing a bit.

The tile writes contiguous rows of the arithmetic's type. Any other C (16-bit, strided) is
staged: summed in the workspace, and converted once at the end.

This kernel sees only bytes, and calls routines by address. It is compiled once for all types.
"""

from typing import NamedTuple

from cpukernels.loops.copy import copy_block
from cpukernels.loops.matrix import Matrix, at, corner
from cpukernels.ops.matmul.block import Block, Finish, Lookahead, block_at, multiply_block
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, address_of, inline, maximum, minimum, span_at, traced


class Access(NamedTuple):
    """How to reach an operand: its strides, and perhaps a copy in the workspace."""

    row_stride: int = 0
    column_stride: int = 0
    copy: int = 0  # the address of a `copy_block` routine, or 0 to use the operand where it is
    offset: int = 0  # of the copy within the workspace
    copy_row_stride: int = 0
    copy_column_stride: int = 0


class Nest(NamedTuple):
    """A product, cut up. Strides and offsets are in bytes."""

    m: int
    n: int
    k: int
    last_k: int  # the last item's k, which is less when the items are slices of one long k
    items: int
    axes: int  # rows in the table of batch axes
    swapped: int
    task_items: int
    task_rows: int
    task_columns: int
    row_tasks: int
    column_tasks: int
    kc: int
    nc: int
    nr: int
    a: Access
    b: Access
    c: Access
    bias: Access
    residual: Access
    multiply: int
    relu: int
    activation: int
    align: int  # a mask of the bits that should be 0 in the addresses of B's vectors
    ahead: tuple[int, int, int]  # the width, row stride and step of a `Lookahead` over B


@traced
def _matrix(data: Span, access: Access) -> Matrix:
    return Matrix(data, access.row_stride, access.column_stride)


@traced
def _copy_in(workspace: Span, access: Access) -> Matrix:
    return Matrix(workspace + access.offset, access.copy_row_stride, access.copy_column_stride)


@inline
def _fetch(
    access: Access, rows: int, columns: int, source: Matrix, workspace: Span, nr: int
) -> Matrix:
    """A block as the tile reads it: packed if the strategy says so, and else where it is."""
    if not access.copy:
        return source
    packed = _copy_in(workspace, access)
    copy_block(access.copy, rows, columns, source, packed, nr)
    return packed


@inline
def _multiply(nest: Nest, m: int, n: int, k: int, block: Block, workspace: Span) -> None:
    a, b, c, (bias, addend, relu, activation) = block
    sums = _copy_in(workspace, nest.c) if nest.c.copy else c
    if nest.residual.copy:
        copy_block(nest.residual.copy, m, n, addend, sums, 0)
        addend = sums
    bias_rows, bias_columns = (1, n) if nest.bias.copy_column_stride else (m, 1)
    bias = _fetch(nest.bias, bias_rows, bias_columns, bias, workspace, 0)

    for pc in range(0, maximum(k, 1), nest.kc):  # k = 0 still has to write C
        kc = minimum(k - pc, nest.kc)
        last = pc + kc == k
        finish = Finish(bias, addend, relu * last, activation * last)
        a_block = _fetch(nest.a, m, kc, corner(a, 0, pc), workspace, 0)
        for jc in range(0, n, nest.nc):
            nc = minimum(n - jc, nest.nc)
            _, b_block, c_block, end = block_at(Block(a, corner(b, pc, 0), sums, finish), 0, jc)
            following = at(b, pc, jc + nc) if jc + nc < n else at(b, pc + kc, 0)
            ahead = Lookahead(following, 0, nest.ahead[0], nest.ahead[1], nest.ahead[2])
            b_block = _fetch(nest.b, kc, nc, b_block, workspace, nest.nr)
            multiply_block(nest.multiply, m, nc, kc, Block(a_block, b_block, c_block, end), ahead)
        bias, addend = Matrix(span_at(0), 0, 0), sums

    if nest.c.copy:
        copy_block(nest.c.copy, m, n, sums, c, 0)


@inline
def item_of(block: Block, item: int, axes: Span, count: int) -> Block:
    """One product of a batch. `axes` holds a `product.Axis` for each axis, innermost first."""
    a, b, c, (bias, addend, relu, activation) = block
    for axis in range(count):
        extent = axes[5 * axis]
        index, item = (item, 0) if axis == count - 1 else (item % extent, item // extent)
        a, b = _moved(a, index * axes[5 * axis + 1]), _moved(b, index * axes[5 * axis + 2])
        c, addend = (
            _moved(c, index * axes[5 * axis + 3]),
            _moved(addend, index * axes[5 * axis + 4]),
        )
    return Block(a, b, c, Finish(bias, addend, relu, activation))


@traced
def _moved(matrix: Matrix, nbytes: int) -> Matrix:
    return matrix._replace(data=at(matrix, 0, 0) + nbytes)


@inline
def _task(index: int, workspace: Span, nest: Nest, axes: Span, whole: Block) -> None:
    group, i, j = 0, 0, 0
    if nest.row_tasks * nest.column_tasks == 1:  # a small call has no time for divisions
        group = index
    else:
        group = index // (nest.row_tasks * nest.column_tasks)
        i = index // nest.column_tasks % nest.row_tasks * nest.task_rows
        j = index % nest.column_tasks * nest.task_columns
    m, n = minimum(nest.m - i, nest.task_rows), minimum(nest.n - j, nest.task_columns)
    block, first = block_at(whole, i, j), group * nest.task_items
    for item in range(first, minimum(first + nest.task_items, nest.items)):
        k = nest.last_k if item == nest.items - 1 else nest.k
        part, start = item_of(block, item, axes, nest.axes), 0
        # A load across two cache lines costs double. Where a column lies changes none of its bits.
        end = -address_of(part.b.data) & nest.align
        end = minimum(end // part.b.column_stride, n) if end else 0
        while start < n:  # the columns before `end`, then the rest: two calls would compile twice
            if start < end:
                _multiply(nest, m, end - start, k, block_at(part, 0, start), workspace)
            start, end = end, n


@kernel
def run_nest(
    team: Team, nest: Nest, axes: Span, x: Span, y: Span, bias: Span, residual: Span, out: Span
) -> None:
    """`out = activation(x @ y + bias + residual)`."""
    a, b = (y, x) if nest.swapped else (x, y)
    addends = _matrix(bias, nest.bias), _matrix(residual, nest.residual)
    finish = Finish(addends[0], addends[1], nest.relu, nest.activation)
    whole = Block(_matrix(a, nest.a), _matrix(b, nest.b), _matrix(out, nest.c), finish)
    groups = (nest.items + nest.task_items - 1) // nest.task_items
    parallel(team, groups * nest.row_tasks * nest.column_tasks, _task, (nest, axes, whole))
