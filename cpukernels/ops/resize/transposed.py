"""The transpose of a resize or of an average pool, which is their gradient.

Along each axis, both are a table of the cells that each output reads, with their weights. Sorted by
cell, it becomes a table of the outputs that each cell has reached, for the forward kernel to read.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.family import Family
from cpukernels.loops.window import WindowAxis
from cpukernels.ops.move.steps import placed
from cpukernels.ops.resize.plan import Filter, Resize, Scale, arithmetic_for, on_five_axes
from cpukernels.ops.resize.separable import RESIZES, Table, lay_out, tabulate
from cpukernels.ops.sort.api import argsort
from cpukernels.runtime.arrays import Array, result_for
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team
from cpukernels.simd import Span


class Filtered(NamedTuple):
    """An axis of `interpolate`."""

    how: Filter
    scale: Scale

    def taps(self) -> tuple[int, Array, Array]:
        """Give the number of cells, and for each output those that it reads and their weights."""
        shape = self.scale.taps, self.scale.outputs
        cells, weights = np.zeros(shape, np.int32), np.zeros(shape)
        parameters = self.how, Table(self.scale, self.scale.outputs, 0, 0)
        _tabulate_axis.bind(parameters, ("int32", "float64"))(cells, weights)
        return self.scale.inputs, cells.T, weights.T


@kernel
def _tabulate_axis(_: Team, p: tuple[Filter, Table], cells: Span, weights: Span) -> None:
    for i in range(p[1].pitch):
        tabulate(p[0], p[1], i, cells + i, weights + i)


class Averaged(NamedTuple):
    """An axis of an average pool. With a stride of 0, it is adaptive."""

    axis: WindowAxis
    counts_padding: bool

    def taps(self) -> tuple[int, Array, Array]:
        """As for `Filtered`."""
        n, outputs, taps, stride, _, before, after = self.axis
        i = np.arange(outputs)[:, None]
        start = i * stride - before if stride else i * n // outputs
        end = np.minimum(start + taps, n + after) if stride else -(-(i + 1) * n // outputs)
        low, high = np.maximum(start, 0), np.minimum(end, n)
        cells = low + np.arange(min(taps, n))
        return n, cells, (cells < high) / (end - start if self.counts_padding else high - low)


def _transposed(axis: Filtered | Averaged) -> tuple[Scale, tuple[Array, Array], Array, Array]:
    """Give the new table's sizes, and each entry's place, cell and weight."""
    n, cells, weights = axis.taps()
    outputs, taps = np.nonzero(weights)
    order = argsort(cells[outputs, taps])
    outputs, taps = outputs[order], taps[order]
    reached = cells[outputs, taps]
    counts = np.bincount(reached, minlength=n)
    ranks = np.arange(len(reached)) - (np.cumsum(counts) - counts)[reached]
    scale = Scale(len(cells), n, max(int(counts.max()), 1), 0.0)
    return scale, (ranks, reached), outputs, weights[outputs, taps]


@functools.lru_cache(maxsize=64)
def _tables(element: str, *axes: Filtered | Averaged) -> tuple[tuple[Scale, ...], Array]:
    scales, *entries = zip(*map(_transposed, axes), strict=True)
    tables, nbytes = lay_out(scales, arithmetic := arithmetic_for(element, scales))
    data = np.zeros(nbytes, np.uint8)
    for table, places, cells, weights in zip(tables, *entries, strict=True):
        shape = table.scale.taps, table.pitch
        own = np.ndarray(shape, np.int32, data, table.cells)
        own[...] = table.scale.inputs  # the zero at the end of a line
        own[places], np.ndarray(shape, arithmetic, data, table.weights)[places] = cells, weights
    return scales, data


def _analyse(dy: Array, tables: Array, _: None, scales: tuple[Scale, ...], last: bool) -> Resize:
    space = [each.outputs for each in scales[5 - dy.ndim :]]
    shape = (dy.shape[0], *space, dy.shape[-1]) if last else (*dy.shape[:2], *space)
    dx = result_for("", shape, dy.dtype)
    arrays = on_five_axes(0, dy, last), on_five_axes(2, dx, last)
    arithmetic = arithmetic_for(dy.dtype.name, scales)
    return Resize((dx,), *arrays, Filter(0, 0, 0), scales, arithmetic, placed(1, tables))


_RESIZE_GRADIENT = Family("resize_gradient", _analyse, *RESIZES, any_strides=True)


def spread(dy: Array, axes: Any, last: bool) -> Array:
    """Apply the transposes of a depth, a height and a width. `dy` has its batch axis."""
    scales, tables = _tables(dy.dtype.name, *axes)
    return _RESIZE_GRADIENT.run((dy, tables), (scales, last), None, None, None)
