"""The loops around a sparse routine: checking, packing, and sharing out rows of uneven length.

CSR is BSR with blocks of 1 by 1. Block row i holds the entries `indptr[i]` to `indptr[i + 1]`, and
entry e is the block `data[e]` at block column `indices[e]`. Entries may come in any order and may
repeat: nothing here relies on either.

B is cut into panels of columns, so that the rows which the indices pick come from L2. A task is
one panel for a run of rows, and all runs have about the same number of entries.
"""

import math
from typing import Any, NamedTuple

from cpukernels.jit.compiled import Fn
from cpukernels.loops.axes import Axes, axes_table, count_places, is_outside, locate, volume
from cpukernels.loops.copy import Conversion, CopyBlock
from cpukernels.loops.matrix import Matrix, Operand, corner
from cpukernels.loops.tasks import first_group, parallel_range, task_count
from cpukernels.ops.matmul.pack import copy_panels
from cpukernels.ops.move.contiguous import Contiguous, copied_bytes, through_copies
from cpukernels.runtime.arrays import Array, Result
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import STATUS, Launch, arguments
from cpukernels.runtime.tasks import Team, parallel, shared_workspace
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    Span,
    cdiv,
    inline,
    maximum,
    minimum,
    round_up,
    size_of,
    traced,
    view,
)

_CHECKED = 1 << 16  # the fewest rows or indices that a task checks
_UNEVEN = 2  # times the usual number of tasks, since equal entries do not take equal time


class Compressed(NamedTuple):
    """The sparse operand. `indptr` has been checked; `indices` is checked as it is read."""

    data: Span
    indices: Span
    indptr: Span
    block_columns: int
    status: Span  # a routine that meets an index out of range sets it, and stops


class MultiplyRows(Fn):
    """Writes the block rows from `first` to `end` of a panel of `c`, whose rows are contiguous."""

    def __call__(
        self, first: int, end: int, columns: int, a: Compressed, b: Matrix, c: Matrix
    ) -> None: ...


class SparseParameters(NamedTuple):
    """The sizes of a product, and how B is read."""

    multiply: MultiplyRows
    multiply_last: MultiplyRows  # for the last panel, which may be narrower
    pack: CopyBlock  # or null, to read B where it lies
    nr: int  # columns in a panel
    m: int
    n: int
    k: int
    block_rows: int
    block_columns: int
    entries: int
    size: int  # of the arithmetic's element
    b_strides: tuple[int, int]
    runs: int
    checks_first: int  # whether all indices are checked before anything is written


@kernel
def multiply_sparse(
    team: Team,
    p: SparseParameters,
    data: Span,
    indices: Span,
    indptr: Span,
    dense: Span,
    out: Span,
    axes: Span,
    status: Span,
) -> None:
    """Multiply by each matrix along the axes of `dense`. `out` is C-contiguous."""
    if indptr[0] != 0 or indptr[p.block_rows] > p.entries:
        status[0] = 1
        return
    entries = indptr[p.block_rows] * p.checks_first
    checked = p, (indices, indptr, status), entries
    parallel_range(team, maximum(p.block_rows, entries), _check, checked, _CHECKED)
    a = Compressed(data, view(indices, "uint8"), view(indptr, "uint8"), p.block_columns, status)
    for item in range(0 if status[0] else count_places(axes, 0)):
        (b,) = locate(axes, 0, item, (Matrix(dense, *p.b_strides),))
        c = Matrix(out + item * p.m * p.n * p.size, p.n * p.size, p.size)
        if p.pack:
            panels = Matrix(shared_workspace(team), p.nr * p.size, p.k * p.size)
            parallel_range(team, p.k, _pack, (p, b, panels))
            b = panels
        parallel(team, cdiv(p.n, p.nr) * p.runs, _task, (p, indptr, a, b, c))


@inline
def _task(
    task: int, _: Span, p: SparseParameters, indptr: Span, a: Compressed, b: Matrix, c: Matrix
) -> None:
    j, run = task // p.runs * p.nr, task % p.runs
    first = first_group(indptr, p.block_rows, run, p.runs)
    end = first_group(indptr, p.block_rows, run + 1, p.runs)
    multiply = p.multiply if j + p.nr < p.n else p.multiply_last
    multiply(first, end, minimum(p.n - j, p.nr), a, corner(b, 0, j), corner(c, 0, j))


@traced
def _pack(start: int, stop: int, _: Span, p: SparseParameters, b: Matrix, panels: Matrix) -> None:
    p.pack(stop - start, p.n, corner(b, start, 0), corner(panels, start, 0))


@inline
def _check(start: int, stop: int, _: Span, p: SparseParameters, arrays: Any, entries: int) -> None:
    """Check a range of both arrays, as far as each reaches."""
    (indices, indptr, status), corrupt = arrays, False
    for i in range(start, minimum(stop, p.block_rows)):
        corrupt |= indptr[i] > indptr[i + 1]
    for entry in range(start, minimum(stop, entries)):
        corrupt |= is_outside(indices[entry], p.block_columns)
    if corrupt:
        status[0] = 1


class SparseProduct(NamedTuple):
    """`c = a @ b` with `a` m by k and `b` k by n, for each matrix of a batch of `b`."""

    results: tuple[Result, ...]
    m: int
    n: int
    k: int
    block: tuple[int, int]
    entries: int
    element: str  # of the arithmetic
    a_element: str
    index_element: str
    b: Operand
    batch: Axes  # of `b`
    sums: Contiguous | None  # if the result is not of the arithmetic's type
    exotic: bool
    format: str = "csr"  # which stands for BSR too; or "csc" or "coo"

    @property
    def stored(self) -> int:
        return self.entries * math.prod(self.block)

    @property
    def items(self) -> int:
        return volume(self.batch)

    @property
    def flops(self) -> int:
        return 2 * self.items * self.stored * self.n

    @property
    def bytes(self) -> int:
        indices = (self.entries + self.m // self.block[0]) * size_of(self.index_element)
        dense = self.k * self.b.size + self.m * self.results[0].dtype.itemsize
        return self.stored * size_of(self.a_element) + indices + self.items * self.n * dense


def workspace_for(p: SparseProduct, nr: int, packs: bool) -> Workspace:
    """Count the bytes of B's panels, and of the sums for a result of another type."""
    panels = packs * p.k * round_up(p.n, nr) * size_of(p.element)
    return Workspace(shared=panels + copied_bytes([p.sums]))


def bind_sparse(
    p: SparseProduct,
    routines: tuple[MultiplyRows, MultiplyRows],
    nr: int,
    packs: bool,
    threads: int,
) -> Launch:
    """Make the launch, which takes (data, indices, indptr, b, c). Only `b` may be strided."""

    def refuse(_status: int, _data: Array, indices: Array, indptr: Array, *_: Any) -> None:
        check_structure(indices, indptr, blocks[1])

    blocks = p.m // p.block[0], p.k // p.block[1]
    pack = copy_panels.of(Conversion(p.b.element, p.element)) if packs else CopyBlock()
    tasks = task_count(threads) * (_UNEVEN if threads > 1 else 1)
    runs = cdiv(tasks, cdiv(max(p.n, 1), nr))
    # A new result is not yet seen, so the routines' own check is enough if they run at all.
    checks_first = p.results[0].in_out or not p.items * p.n
    sizes = nr, p.m, p.n, p.k, *blocks, p.entries, size_of(p.element)
    parameters = SparseParameters(*routines, pack, *sizes, p.b[1:], runs, checks_first)
    elements = "uint8", p.index_element, p.index_element, "uint8", "uint8", "int64", "uint8"
    panels = workspace_for(p._replace(sums=None), nr, packs)
    launch = multiply_sparse.bind(parameters, elements, threads, panels).raising(refuse)
    launch = launch.on(*arguments(5), axes_table(p.batch), STATUS)
    return through_copies(launch, (None, None, None, None, p.sums), threads)


def check_structure(indices: Array, indptr: Array, columns: int) -> None:
    """Raise for the first fault. Kernels find out sooner whether there is one."""
    if indptr[0] != 0 or indptr[-1] > len(indices) or (indptr[:-1] > indptr[1:]).any():
        expected = f"expected it to rise from 0 to at most {len(indices)}"
        raise ValueError(f"matmul: a.indptr is corrupt: {expected}")
    check_range("indices", indices[: indptr[-1]], columns)


def check_range(name: str, indices: Array, length: int) -> None:
    """Raise if an index is out of range. In a sparse array, a negative one is corrupt too."""
    for index in (indices.min(), indices.max()) if indices.size else ():
        if not 0 <= index < length:
            raise ValueError(f"matmul: a.{name} holds {index}, expected 0 to {length - 1}")
