"""Grouped GEMM: each run of rows times a weight of its own, by matmul's `gemm`.

The groups' sizes are data, so the kernel cuts the work itself. A group's rows are cut into batches,
and every batch's columns into the same number of parts:

    group 0 (700 rows)     batch 0   | part 0 | part 1 | part 2 |
                           batch 1   |        |        |        |
    group 1 (no rows)
    group 2 (3 rows)       batch 2   |        |        |        |

Each part is a task, so a group with most of the rows simply has most of the tasks. No row is
padded. A batch's height decides how it is multiplied: a few rows stream the weight where it lies,
and many pack it into panels first.
"""

from typing import Any, NamedTuple

from cpukernels.jit.compiled import Fn, load_record, store_record
from cpukernels.loops.axes import is_outside
from cpukernels.loops.matrix import Matrix, absent, at, corner
from cpukernels.loops.staging import Staged
from cpukernels.loops.tasks import Tiling, block_count, block_of, tiling
from cpukernels.ops.matmul.gemm import Gemm, gemm
from cpukernels.ops.matmul.microkernel import Activate, Epilogue, Operands, operands_at
from cpukernels.ops.matmul.pack import pack_a
from cpukernels.ops.matmul.prefetch import Lookahead
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel, shared_workspace
from cpukernels.simd import Span, advance, cast, cdiv, inline, maximum, minimum, round_up, traced
from cpukernels.simd.gather import data_of_item

MOST_ROWS = 384  # in a batch: packing its weight then takes a few percent of the time


class Batch(NamedTuple):
    """Some rows of one group."""

    group: int
    first: int
    rows: int


class RunGemm(Fn):
    """`gemm` by address, so that it is compiled once and not into each stage."""

    def __call__(
        self, g: Gemm, m: int, n: int, k: int, block: Operands, ahead: Lookahead, workspace: Span
    ) -> None: ...


@RunGemm.routine()
def run_gemm(
    _: None, g: Gemm, m: int, n: int, k: int, block: Operands, ahead: Lookahead, workspace: Span
) -> None:
    """Run the five loops."""
    gemm(g, m, n, k, block, ahead, workspace)


class BatchGemm(NamedTuple):
    """One way to multiply a batch by a weight, so many columns at a time."""

    a: Staged  # a quantized weight needs the batch packed, which is done once for all columns
    gemm: Gemm
    run: RunGemm
    columns: int
    pace: tuple[int, int, int]  # from `lookahead_pace`, for a batch of a single sliver


class WeightStrides(NamedTuple):
    """Where each group's weight lies. The first two strides are those of its transpose."""

    row_stride: int
    column_stride: int
    group_stride: int
    listed: int  # whether the kernel is given the ids of arrays in place of their data


class GroupedGemm(NamedTuple):
    """A stack of weights, each n by k, and how to multiply by them."""

    n: int
    k: int
    strides: WeightStrides
    few_rows: int  # the tallest batch that takes `few`
    few: BatchGemm
    many: BatchGemm
    nr: int  # parts begin at multiples of it, so that no bit of the result depends on the cut
    tasks: int  # about so many are wanted


class LinearParameters(NamedTuple):
    """The product and the epilogue of `grouped_linear`."""

    product: GroupedGemm
    groups: int
    size: int  # of the arithmetic's element
    bias_strides: tuple[int, int]  # from group to group, and from column to column
    relu: int
    activation: Activate


@kernel
def multiply_groups(
    team: Team, p: LinearParameters, x: Span, bias: Span, out: Span, weights: Span, starts: Span
) -> None:
    """Compute `grouped_linear`. `x`, `bias` and `out` are C-contiguous and of one type."""
    g, batches = p.product, shared_workspace(team)
    a, c = Matrix(x, g.k * p.size, p.size), Matrix(out, g.n * p.size, p.size)
    epilogue = Epilogue(Matrix(bias, *p.bias_strides), absent(), p.relu, p.activation)
    count = list_batches(starts, p.groups, batches)
    parallel_parts(team, g, batches, count, multiply_part, (weights, a, c, epilogue))


@inline
def multiply_part(
    batch: Batch,
    first: int,
    end: int,
    workspace: Span,
    g: GroupedGemm,
    weights: Span,
    a: Matrix,
    c: Matrix,
    epilogue: Epilogue,
) -> None:
    """Compute some columns of a batch's product. The bias has a row for each group."""
    way = g.few if batch.rows <= g.few_rows else g.many
    rows = pack_a(way.a, batch.rows, g.k, corner(a, batch.first, 0), workspace)
    b = weight_of(g.strides, weights, batch.group)
    bias = Matrix(at(epilogue.bias, batch.group, 0), 0, epilogue.bias.column_stride)
    whole = Operands(rows, b, corner(c, batch.first, 0), Epilogue(bias, *epilogue[1:]))
    for j in range(first, end, way.columns):
        n, following = minimum(end - j, way.columns), at(b, 0, j + way.columns)
        multiply_columns(way, batch.rows, n, g.k, operands_at(whole, 0, j), following, workspace)


@traced
def multiply_columns(
    way: BatchGemm, m: int, n: int, k: int, block: Operands, following: Span, workspace: Span
) -> None:
    """Call `gemm`. Weights come from memory, so it prefetches the block that starts `following`.

    The slivers of the batch share that work.
    """
    width, stride, step = way.pace
    ahead = Lookahead(following, 0, width, stride, cdiv(step, cdiv(m, way.gemm.mr)))
    way.run(way.gemm, m, n, k, block, ahead, workspace)


@inline
def weight_of(strides: WeightStrides, weights: Span, group: int) -> Matrix:
    """Find a group's weight, transposed."""
    row_stride, column_stride, group_stride, listed = strides
    data = data_of_item(weights, group) if listed else weights + group * group_stride
    return Matrix(data, row_stride, column_stride)


@inline
def list_batches(starts: Span, groups: int, batches: Span) -> int:
    """Write each `Batch`, and return their number. Group g begins at row `starts[g]`."""
    count = 0
    for group in range(groups):
        rows = starts[group + 1] - starts[group]
        pieces = cdiv(rows, MOST_ROWS)
        for piece in range(pieces):
            first, end = rows * piece // pieces, rows * (piece + 1) // pieces
            store_record(batches, count, Batch(group, starts[group] + first, end - first))
            count += 1
    return count


def batches_bytes(rows: int, groups: int) -> int:
    """Give the most that `list_batches` can write."""
    return 8 * len(Batch._fields) * (min(rows, groups) + rows // MOST_ROWS)


@traced
def parallel_parts(
    team: Team, g: GroupedGemm, batches: Span, count: int, task: Any, arguments: Any
) -> None:
    """Call `task(batch, first column, end column, workspace, g, *arguments)` for every part."""
    parts_each = cdiv(g.tasks, maximum(count, 1))
    parts = tiling(count, 1, g.n, 1, round_up(cdiv(maximum(g.n, 1), parts_each), g.nr))
    parallel(team, block_count(parts), _run_part, (task, parts, batches, (g, *arguments)))


@traced
def _run_part(
    index: int, workspace: Span, task: Any, parts: Tiling, batches: Span, arguments: Any
) -> None:
    number, _, first, _, columns = block_of(parts, index)
    task(load_record(batches, number, Batch), first, first + columns, workspace, *arguments)


class SizesParameters(NamedTuple):
    """The length and the stride of `group_sizes`, and what it must add up to."""

    groups: int
    stride: int
    rows: int


@kernel
def find_starts(_: Team, p: SizesParameters, sizes: Span, starts: Span, status: Span) -> None:
    """Add up the groups' sizes. A negative one, or a wrong total, is a fault."""
    starts[0] = 0
    for group in range(p.groups):
        size = cast(advance(sizes, group * p.stride)[0], "int64")
        starts[group + 1] = starts[group] + size
        status[0] |= is_outside(size, p.rows - starts[group] + 1)
    status[0] |= starts[p.groups] != p.rows
