"""The problems of this family: an array as rows along one axis, which go in batches."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.symbolic import smaller
from cpukernels.loops.axes import Axes, Axis, merge_axes, volume
from cpukernels.loops.matrix import Operand
from cpukernels.loops.staging import Arena, Staged
from cpukernels.ops.reduce.problem import Rows as Reduction
from cpukernels.ops.sort.keys import Encoding
from cpukernels.runtime.arrays import Result, element_of
from cpukernels.runtime.cached import cached_property
from cpukernels.simd import CACHE_LINE

PASS_BYTES = 4  # a cycle, for a pass that both reads and writes more than L2 holds
_BATCH_BYTES = 4096  # short rows go through each pass together, and stay in L1 between passes
_STRIDED_BYTES = 32 << 20  # the most that is gathered at once for the sake of whole cache lines
_ROW_CYCLES = 15  # for the passes' loops to start and end


@dataclass(frozen=True)
class Rows:
    """The problem of sorting or selecting: rows of `n` elements give rows of `kept`."""

    results: tuple[Result, ...]  # the algorithms write the last
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    axis: int
    kept: int
    descending: bool = False
    nan_first: bool = False
    tagged: bool = False  # whether the result is positions rather than values

    @cached_property
    def encoding(self) -> Encoding:
        return Encoding(element_of(self.dtype) or "", self.tagged)

    @property
    def exotic(self) -> bool:
        return not self.encoding.element

    @property
    def n(self) -> int:
        return self.shape[self.axis]

    @cached_property
    def axes(self) -> Axes:
        """The outer axes, the one that is cut into batches, and the one along a row.

        Their strides are those of the input and of the last result.
        """
        strides = self.strides, self.results[-1].strides
        others = (x[: self.axis] + x[self.axis + 1 :] for x in (self.shape, *strides))
        axes = merge_axes(*others, least=1)
        if axes[-1].extent < 8:  # it has the nearest rows, but tiny batches take twice as long
            axes = tuple(sorted(axes, key=lambda axis: axis.extent))
        step, out_step = (each[self.axis] for each in strides)
        return *axes, Axis(self.n, (step if self.n > 1 else self.dtype.itemsize, out_step))

    @cached_property
    def count(self) -> int:
        """The number of rows."""
        return volume(self.axes[:-1])

    @cached_property
    def source(self) -> Operand:
        """The rows of the input, as bits."""
        return self._operand(0, self.dtype)

    @cached_property
    def target(self) -> Operand:
        """The rows of the last result, as bits."""
        return self._operand(1, self.results[-1].dtype)

    def _operand(self, i: int, dtype: np.dtype[Any]) -> Operand:
        return Operand(f"uint{8 * dtype.itemsize}", *(axis.strides[i] for axis in self.axes[-2:]))

    @property
    def strided(self) -> bool:
        return not (self.source.has_contiguous_rows and self.target.has_contiguous_rows)

    @property
    def flops(self) -> int:
        """The number of comparisons."""
        return self.count * self.n * self.kept.bit_length()

    @property
    def bytes(self) -> int:
        written = sum(math.prod(each.shape) * each.dtype.itemsize for each in self.results)
        return self.count * self.n * self.dtype.itemsize + written


def batch_rows(p: Rows, strided: bool) -> int:
    """Choose a power of two, which fills a network. Strided rows share their cache lines."""
    row_bytes = max(p.n, 1) * p.dtype.itemsize
    sharing = min(CACHE_LINE // p.dtype.itemsize, _STRIDED_BYTES // row_bytes) if strided else 1
    rows = max(_BATCH_BYTES // row_bytes, sharing, 1)
    return smaller(1 << rows.bit_length() - 1, p.axes[-2].extent or 1)


def is_dense(p: Rows, size: int) -> bool:
    """Whether a buffer's rows are unpadded, as they are unless they would share cache sets.

    Padding would cost rows of two elements a quarter more time.
    """
    return p.n * size % 1024 != 0


def staged_source(p: Rows, rows: int, arena: Arena) -> Staged:
    """Reserve a buffer for a batch of the input, if its rows are not contiguous."""
    if p.source.has_contiguous_rows:
        return Staged()
    return arena.input(p.source, p.source.element, rows, p.n, dense=is_dense(p, p.source.size))


def rough_log2(n: int) -> float:
    """Join the logarithms of powers of two by straight lines, which a recording can follow."""
    n = max(n, 1)
    bits = (n - 1).bit_length()
    return bits - 2 + n * (2 / (1 << bits))


def sort_cost(p: Rows, cycles: float) -> float:
    """Estimate all the passes of a sort, if sorting itself takes these cycles for each word."""
    passes = 2 + p.tagged + 2 * p.strided
    return p.count * (p.n * (cycles + 2 * passes / p.encoding.word.lanes) + _ROW_CYCLES)


class Filters(NamedTuple):
    """The options of a draw."""

    scale: float  # 1 / temperature
    top_p: float
    min_p: float


@dataclass(frozen=True)
class Sampling:
    """The problem: perhaps a top-k, and then a draw from what is left."""

    results: tuple[Result, ...]
    best: Rows | None
    drawn: Rows
    filters: Filters
    greedy: Reduction | None  # the `argmax` that takes the place of both
    flops: int
    bytes: int
    exotic = False


def no_token(row: int, shape: tuple[int, ...]) -> ValueError:
    """The error for a row of logits, given by its flat index."""
    index = [int(i) for i in np.unravel_index(row, shape[:-1])]
    which = f"logits{index}" if index else "logits"
    return ValueError(f"sample: {which} has a NaN or only -inf, so nothing can be drawn")
