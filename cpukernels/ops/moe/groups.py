"""What every grouped product shares: the list of tasks, and one task's loop over k.

The groups' sizes are data, so the kernel cuts the work itself. A group's rows are cut into batches,
and every batch's columns into the same number of parts:

    group 0 (700 rows)     batch 0   | part 0 | part 1 | part 2 |
                           batch 1   |        |        |        |
    group 1 (no rows)
    group 2 (3 rows)       batch 2   |        |        |        |

Threads take the parts from a shared counter, so a group with most of the rows simply has most of
the tasks. No row is padded. A batch's height decides how it is multiplied: a few rows stream the
weight where it lies, and many pack it into panels first.
"""

from typing import NamedTuple

from cpukernels.loops.copy import CopyBlock
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.matmul.gemm import Gemm, gemm
from cpukernels.ops.matmul.microkernel import Operands, operands_at
from cpukernels.ops.matmul.prefetch import Lookahead
from cpukernels.simd import Span, cdiv, inline, maximum, minimum
from cpukernels.simd.gather import data_of_item

MOST_ROWS = 384  # in a batch: packing its weight then takes a few percent of the time
TASKS_PER_THREAD = 24


class Form(NamedTuple):
    """One way to multiply a batch by a weight. Strides are in bytes."""

    gemm: Gemm
    record: CopyBlock  # rewrites the rows for a quantised weight, or is null
    mr: int
    nr: int
    nc: int
    ahead: int  # bytes of a block to prefetch for each step of k
    runs: tuple[int, int]  # the length and the stride of a block's contiguous stretches


class Layer(NamedTuple):
    """A stack of weights, each n by k, and how to multiply by one."""

    n: int
    k: int
    row_stride: int  # of the transpose
    column_stride: int
    group_stride: int
    listed: int  # whether the kernel is given the ids of arrays in place of their data
    few_rows: int  # the tallest batch that takes the first form
    forms: tuple[Form, Form]


class Batch(NamedTuple):
    """Some rows of one group."""

    group: int
    first: int
    rows: int


@inline
def weight_of(layer: Layer, weights: Span, group: int) -> Matrix:
    """A group's weight, transposed."""
    data = data_of_item(weights, group) if layer.listed else weights + group * layer.group_stride
    return Matrix(data, layer.row_stride, layer.column_stride)


@inline
def list_batches(starts: Span, groups: int, batches: Span) -> int:
    """Write each `Batch`, and return their number. Group g begins at row `starts[g]`."""
    count = 0
    for group in range(groups):
        rows = starts[group + 1] - starts[group]
        parts = (rows + MOST_ROWS - 1) // MOST_ROWS
        for part in range(parts):
            first, end = rows * part // parts, rows * (part + 1) // parts
            batches[3 * count], batches[3 * count + 1] = group, starts[group] + first
            batches[3 * count + 2] = end - first
            count += 1
    return count


def batches_bytes(rows: int, groups: int) -> int:
    """Room for `list_batches`."""
    return 24 * (min(rows, groups) + rows // MOST_ROWS)


class Parts(NamedTuple):
    """How each batch's columns are cut."""

    batches: Span
    count_each: int
    columns: int


@inline
def cut_columns(layer: Layer, batches: Span, count: int, wanted_tasks: int) -> Parts:
    """At whole panels, so that no bit of the result depends on the cut."""
    nr = layer.forms[1].nr
    panels = maximum((layer.n + nr - 1) // nr, 1)
    wanted = (wanted_tasks + count - 1) // maximum(count, 1)
    each = (panels + wanted - 1) // maximum(wanted, 1)
    return Parts(batches, (panels + each - 1) // maximum(each, 1), each * nr)


@inline
def task_of(layer: Layer, parts: Parts, task: int) -> tuple[Batch, Form, int, int]:
    """A task's batch and form, and its first and end columns."""
    listed = parts.batches + 3 * (task // parts.count_each)
    first = task % parts.count_each * parts.columns
    batch = Batch(listed[0], listed[1], listed[2])
    form = layer.forms[0] if batch.rows <= layer.few_rows else layer.forms[1]
    return batch, form, first, minimum(first + parts.columns, layer.n)


@inline
def ready_rows(form: Form, m: int, k: int, a: Matrix, workspace: Span) -> Matrix:
    """A batch's rows as its form reads them."""
    if not form.record:
        return a
    records = Matrix(workspace, 0, 0)
    form.record(m, k, a, records)
    return records


@inline
def multiply_columns(
    form: Form, m: int, n: int, k: int, block: Operands, following: Span, workspace: Span
) -> None:
    """At most `nc` columns. Weights come from memory, so each block's successor is read meanwhile.

    `following` is where the block after the last one starts.
    """
    step = cdiv(form.ahead, cdiv(m, form.mr) * cdiv(n, form.nr))
    gemm(
        form.gemm,
        m,
        n,
        k,
        block,
        Lookahead(following, 0, form.runs[0], form.runs[1], step),
        workspace,
    )


@inline
def multiply_part(
    layer: Layer, form: Form, rows: int, first: int, end: int, whole: Operands, workspace: Span
) -> None:
    """Some columns of a batch's product."""
    a = ready_rows(form, rows, layer.k, whole.a, workspace)
    whole = Operands(a, whole.b, whole.c, whole.epilogue)
    for j in range(first, end, form.nc):
        block, following = operands_at(whole, 0, j), at(whole.b, 0, j + form.nc)
        n = minimum(end - j, form.nc)
        multiply_columns(form, rows, n, layer.k, block, following, workspace)
