"""The loops around a sparse routine: checking, packing, and sharing out rows of uneven length.

B is cut into panels of columns, so that the rows which the indices pick come from L2. A task is
one panel for a run of rows, and all runs have about the same number of entries.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cpukernels.loops.matrix import Matrix, corner
from cpukernels.ops.index.segments import first_group
from cpukernels.ops.matmul.pack import PackPanels
from cpukernels.ops.matmul.sparse.product import Compressed, SparseProduct, multiply_rows
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel, shared_workspace
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import Span, cdiv, inline, minimum, size_of, view

_TASKS_PER_THREAD = 16
_CHECKED = 1 << 16  # rows of `indptr` in a task


class Panels(NamedTuple):
    """How B is read."""

    width: int  # columns
    whole: int  # the address of a `multiply_rows` routine
    last: int  # the one for the last panel, which may be narrower
    copy: PackPanels = PackPanels()  # or null, to read B where it is


class _Job(NamedTuple):
    panels: Panels
    block_rows: int
    block_columns: int
    entries: int
    n: int
    k: int
    size: int  # of the arithmetic's element
    b: tuple[int, int]
    runs: int


@inline
def _check_task(task: int, _: Span, job: _Job, indptr: Span, failed: Span) -> None:
    falls = False
    for i in range(task * _CHECKED, minimum((task + 1) * _CHECKED, job.block_rows)):
        falls |= indptr[i] > indptr[i + 1]
    if falls:
        failed[0] = 1


@inline
def _pack_task(task: int, _: Span, job: _Job, b: Matrix, packed: Matrix) -> None:
    first, end = job.k * task // job.runs, job.k * (task + 1) // job.runs
    source, target = corner(b, first, 0), corner(packed, first, 0)
    job.panels.copy(end - first, job.n, source, target, job.panels.width)


@inline
def _task(task: int, _: Span, job: _Job, indptr: Span, a: Compressed, b: Matrix, c: Matrix) -> None:
    j, run = task // job.runs * job.panels.width, task % job.runs
    first = first_group(indptr, job.block_rows, run, job.runs)
    end = first_group(indptr, job.block_rows, run + 1, job.runs)
    routine = job.panels.whole if j + job.panels.width < job.n else job.panels.last
    columns = minimum(job.n - j, job.panels.width)
    multiply_rows(routine, first, end, columns, a, corner(b, 0, j), corner(c, 0, j))


@kernel
def multiply_sparse(
    team: Team, job: _Job, data: Span, indices: Span, indptr: Span, y: Span, out: Span, failed: Span
) -> None:
    """`out` is C-contiguous."""
    failed[0] = indptr[0] != 0 or indptr[job.block_rows] > job.entries
    parallel(team, (job.block_rows + _CHECKED - 1) // _CHECKED, _check_task, (job, indptr, failed))
    if failed[0]:
        return
    a = Compressed(data, indices, view(indptr, "uint8"), job.block_columns, failed)
    b, c = Matrix(y, job.b[0], job.b[1]), Matrix(out, job.n * job.size, job.size)
    if job.panels.copy:
        packed = Matrix(shared_workspace(team), job.panels.width * job.size, job.k * job.size)
        parallel(team, job.runs, _pack_task, (job, b, packed))
        b = packed
    count = (job.n + job.panels.width - 1) // job.panels.width
    parallel(team, count * job.runs, _task, (job, indptr, a, b, c))


def check_structure(indices: Array, indptr: Array, columns: int) -> None:
    """Raise for the first fault. Kernels find out sooner whether there is one."""
    if indptr[0] != 0 or indptr[-1] > len(indices) or (indptr[:-1] > indptr[1:]).any():
        expected = f"expected it to rise from 0 to at most {len(indices)}"
        raise ValueError(f"matmul: a.indptr is corrupt: {expected}")
    check_range("indices", indices[: indptr[-1]], columns)


def check_range(name: str, indices: Array, length: int) -> None:
    """In a sparse array, a negative index is corrupt too."""
    for index in (indices.min(), indices.max()) if indices.size else ():
        if not 0 <= index < length:
            raise ValueError(f"matmul: a.{name} holds {index}, expected 0 to {length - 1}")


def _is_staged(p: SparseProduct) -> bool:
    return p.results[0].dtype.name != p.element


def workspace_for(p: SparseProduct, width: int, packs: bool) -> Workspace:
    """B's panels, and the sums of a result of another type."""
    cells = packs * p.k * width * cdiv(p.n, width) + _is_staged(p) * p.m * p.n
    return Workspace(shared=cells * size_of(p.element))


def bind_sparse(p: SparseProduct, panels: Panels, threads: int) -> Launch:
    """A function of (data, indices, indptr, b, c), of which only `b` may be strided."""
    count, (height, width) = cdiv(max(p.n, 1), panels.width), p.block
    runs = cdiv(_TASKS_PER_THREAD * threads, count) if threads > 1 else 1
    sizes = p.m // height, p.k // width, p.entries, p.n, p.k, size_of(p.element)
    packed = bool(panels.copy) * p.k * panels.width * count * size_of(p.element)
    elements = "uint8", "uint8", p.index_element, "uint8", "uint8", "uint8"
    job = _Job(panels, *sizes, p.b[1:], runs)
    run = multiply_sparse.bind(job, elements, threads, Workspace(shared=packed))
    staged, checks_first = _is_staged(p), p.results[0].in_out or not p.items * p.n

    def multiply(data: Array, indices: Array, indptr: Array, b: Array, c: Array) -> None:
        sums, failed = np.empty(c.shape, p.element) if staged else c, np.zeros(1, np.uint8)
        run(data, indices, indptr, b, sums, failed)
        if failed[0]:
            check_structure(indices, indptr, job.block_columns)
        if staged:
            np.copyto(c, sums, "unsafe")

    return over_batch(p, multiply, checks_first)


def over_batch(p: SparseProduct, multiply: Callable[..., None], checks_first: bool) -> Launch:
    """Run `multiply` on each matrix of `b`."""

    def launch(data: Array, indices: Array, indptr: Array, b: Array, c: Array) -> None:
        if checks_first:
            check_structure(indices, indptr, p.k // p.block[1])
        for item in np.ndindex(p.batch) if c.size else ():
            multiply(data, indices, indptr, b[*item, ...], c[*item, ...])

    return launch if p.batch or checks_first else multiply
