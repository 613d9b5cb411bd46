"""An array as rows along one axis, and how a kernel's tasks find their share of them."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cpukernels.loops.copy import Conversion, convert_block, copy_block
from cpukernels.loops.matrix import Matrix, corner
from cpukernels.runtime.arrays import Array, Result, element_of, merge_axes
from cpukernels.runtime.cached import cached_property
from cpukernels.runtime.kernel import Kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import CACHE_LINE, Span, cdiv, inline, minimum, round_up, select, traced, when

_BATCH_BYTES = 4096  # short rows go through each step together, and stay in L1 between steps
_STRIDED_BYTES = 4 << 20  # the most that is gathered at once for the sake of whole cache lines
_TASKS_PER_THREAD = 8


@dataclass(frozen=True)
class Rows:
    """The problem of each operator here: rows of `n` elements give rows of `kept`."""

    results: tuple[Result, ...]  # the last is the one that `out_strides` describes
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    out_strides: tuple[int, ...]
    axis: int
    kept: int
    descending: bool = False
    nan_first: bool = False
    tagged: bool = False  # whether the result is positions rather than values

    @property
    def element(self) -> str:
        return element_of(self.dtype) or ""

    @property
    def exotic(self) -> bool:
        return not self.element

    @property
    def n(self) -> int:
        return self.shape[self.axis]

    @property
    def out_size(self) -> int:
        return self.results[-1].dtype.itemsize

    @cached_property
    def axes(self) -> list[tuple[int, ...]]:
        """(extent, stride in the input, in the result) of the other axes. Batches cut the first."""
        described = self.shape, self.strides, self.out_strides
        others = (x[: self.axis] + x[self.axis + 1 :] for x in described)
        axes = merge_axes(*others)[::-1] or [(1, 0, 0)]
        # The innermost axis has the nearest rows, but one this short would make tiny batches.
        return axes if axes[0][0] >= 8 else sorted(axes, key=lambda axis: -axis[0])

    @property
    def count(self) -> int:
        return math.prod(extent for extent, _, _ in self.axes)

    @property
    def contiguous(self) -> bool:
        return self.n < 2 or self.strides[self.axis] == self.dtype.itemsize

    @property
    def flops(self) -> int:
        """Comparisons."""
        return self.count * self.n * self.kept.bit_length()

    @property
    def bytes(self) -> int:
        written = sum(math.prod(each.shape) * each.dtype.itemsize for each in self.results)
        return self.count * self.n * self.dtype.itemsize + written

    def batch_rows(self, strided: bool) -> int:
        """A power of two, which fills a network. Strided rows share cache lines with the next."""
        size = self.dtype.itemsize
        row_bytes = max(self.n, 1) * size
        sharing = min(CACHE_LINE // size, _STRIDED_BYTES // row_bytes) if strided else 1
        rows = max(_BATCH_BYTES // row_bytes, sharing, 1)
        return max(min(1 << rows.bit_length() - 1, self.axes[0][0]), 1)


class Buffer(NamedTuple):
    """Contiguous rows in the workspace, in bytes."""

    offset: int = -1  # if negative there is none, and another matrix stands in
    row_stride: int = 0
    size: int = 0


@traced
def placed(buffer: Buffer, workspace: Span, otherwise: Matrix) -> Matrix:
    """The buffer, if there is one."""
    own = workspace + buffer.offset, buffer.row_stride, buffer.size
    return Matrix(*(select(buffer.offset >= 0, a, b) for a, b in zip(own, otherwise, strict=True)))


class Space:
    """Hands out the parts of a workspace."""

    def __init__(self) -> None:
        self.nbytes = 0

    def take(self, nbytes: int) -> int:
        """The offset of so many bytes."""
        offset, self.nbytes = self.nbytes, self.nbytes + round_up(nbytes, CACHE_LINE)
        return offset

    def buffer(self, rows: int, n: int, size: int) -> Buffer:
        """A spare line keeps the rows of a batch from all falling in the same cache sets."""
        row_stride = n * size + CACHE_LINE * (n * size % 1024 == 0)
        return Buffer(self.take(rows * row_stride), row_stride, size)


def copier(size: int) -> int:
    """The address of a `copy_block` routine for items of this size."""
    return convert_block.address(Conversion(f"uint{8 * size}", f"uint{8 * size}"))


class Walk(NamedTuple):
    """How the rows are cut into batches and tasks. Strides are in bytes."""

    n: int
    batch_rows: int
    line_batches: int  # along the first of `Rows.axes`
    batches: int
    task_batches: int
    tasks: int
    axes: int
    step: int  # along a row of the input
    out_step: int
    source: Buffer  # for rows that are not contiguous
    gather: int  # the address of a `copy_block` routine that fills it, or 0


def walk(p: Rows, batch_rows: int, threads: int, source: Buffer) -> Walk:
    """`source` has room for `batch_rows` rows; batches are smaller if threads would else idle."""
    batch_rows = min(batch_rows, cdiv(p.count, threads))
    line_batches = cdiv(p.axes[0][0], batch_rows)
    batches = line_batches * (p.count // p.axes[0][0])
    task_batches = cdiv(batches, _TASKS_PER_THREAD * threads)
    cuts = batch_rows, line_batches, batches, task_batches, cdiv(batches, task_batches)
    step = p.dtype.itemsize if p.contiguous else p.strides[p.axis]
    gather = copier(source.size) if source.size else 0
    return Walk(p.n, *cuts, len(p.axes), step, p.out_strides[p.axis], source, gather)


def bind_rows(
    p: Rows, kernel: Kernel, parameters: tuple[Any, ...], arrays: int, threads: int, room: Workspace
) -> Launch:
    """Bind a kernel that takes the table of axes, and then so many arrays as bytes."""
    launch = kernel.bind(parameters, ("int64", *["uint8"] * arrays), threads, room)
    return functools.partial(launch, np.array(p.axes, np.int64))


def nothing_to_do(*arrays: Array) -> None:
    """The launch for an empty result."""


@traced
def batches_of(walk: Walk, task: int) -> tuple[Any, Any]:
    """The range of a task's batches."""
    return task * walk.task_batches, minimum((task + 1) * walk.task_batches, walk.batches)


@inline
def locate(walk: Walk, batch: int, axes: Span, x: Span, out: Span) -> tuple[int, Matrix, Matrix]:
    """A batch's number of rows, and where they are in the input and in the result."""
    rest = batch // walk.line_batches if walk.axes > 1 else 0
    row = (batch - rest * walk.line_batches) * walk.batch_rows
    x, out = x + row * axes[1], out + row * axes[2]
    for i in range(3, 3 * walk.axes, 3):
        index, rest = rest % axes[i], rest // axes[i]
        x, out = x + index * axes[i + 1], out + index * axes[i + 2]
    rows = minimum(walk.batch_rows, axes[0] - row)
    return rows, Matrix(x, axes[1], walk.step), Matrix(out, axes[2], walk.out_step)


@traced
def copy_columns(routine: int, rows: int, start: int, stop: int, old: Matrix, new: Matrix) -> None:
    """Copy some columns between an array and its buffer, unless `routine` is 0."""
    with when(routine != 0):
        copy_block(routine, rows, stop - start, corner(old, 0, start), corner(new, 0, start), 0)
