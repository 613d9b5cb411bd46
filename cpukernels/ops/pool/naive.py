"""`naive`: the definition of a pool, as a plain `@njit` loop."""

from typing import Any

import numpy as np
from numba import njit

from cpukernels.loops.rungs import Batch, Part, rung
from cpukernels.loops.window import WindowAxis
from cpukernels.ops.pool.plan import Pool
from cpukernels.runtime.arrays import Array


@njit
def window(axis: WindowAxis, i: int, counts_padding: bool) -> tuple[range, int]:
    """The cells of the image in window i, and the number that a mean divides by."""
    start = i * axis.stride - axis.before
    stop = start + (axis.taps - 1) * axis.dilation + 1
    if not axis.stride:  # an adaptive pool's share of the axis, rounded outwards
        start, stop = i * axis.inputs // axis.outputs, -(-(i + 1) * axis.inputs // axis.outputs)
    cells = range(max(start, start % axis.dilation), min(stop, axis.inputs), axis.dilation)
    return cells, min(stop, axis.inputs + axis.after) - start if counts_padding else len(cells)


@njit
def combine(total: float, x: float, is_largest: bool) -> float:
    """Take one more cell in. NaN wins a maximum."""
    return (total if total > x or total != total else x) if is_largest else total + x


@njit
def place_of_largest(x: Array, planes: range, rows: range, columns: range) -> int:
    """The flat index of a window's first largest cell or, as in PyTorch, of its last NaN."""
    best, place = -np.inf, (planes.start, rows.start, columns.start)
    for d in planes:
        for y in rows:
            for z in columns:
                if x[d, y, z] > best or np.isnan(x[d, y, z]):
                    best, place = x[d, y, z], (d, y, z)
    return (place[0] * x.shape[1] + place[1]) * x.shape[2] + place[2]


@njit
def pool(
    x: Array, out: Array, indices: Array, axes: tuple[WindowAxis, ...], is_largest: bool, pads: bool
) -> None:
    """Combine each column of a window, and then the columns, as every algorithm does."""
    number = x.dtype.type
    nothing = number(-np.inf if is_largest else 0)
    for c, h, i, j in np.ndindex(out.shape):
        planes, depth = window(axes[0], h, pads)
        (rows, height), (columns, width) = window(axes[1], i, pads), window(axes[2], j, pads)
        total = nothing
        for z in columns:
            column = nothing
            for d in planes:
                for y in rows:
                    column = combine(column, x[c, d, y, z], is_largest)
            total = combine(total, column, is_largest)
        divisor = number(height) * number(depth) * number(width)
        out[c, h, i, j] = total if is_largest else total / divisor
        if indices.size:
            indices[c, h, i, j] = place_of_largest(x[c], planes, rows, columns)


_NO_INDICES = np.empty((0, 0, 0, 0), np.int64)


def _batch(p: Pool) -> Batch:
    g, axes = p.geometry, (p.geometry.deep, p.geometry.down, p.geometry.across)

    def call(function: Any, x: Array, out: Array, indices: Array = _NO_INDICES) -> None:
        function(x, out, indices, axes, p.fold.largest, bool(g.counts_padding))

    x = Part(p.fold.element, (g.channels, *(axis.inputs for axis in axes)), g.x)
    out = Part(p.fold.element, (g.channels, *(axis.outputs for axis in axes)), g.out)
    indices = Part("int64", out.shape, [8 * each // p.fold.size for each in g.out], "int64")
    parts = (x, out, indices)[: 1 + len(p.results)]
    return Batch(call, p.fold.arithmetic, [g.items], parts, p.flops, results=len(p.results))


NAIVE = rung("naive", pool, _batch, 0.1, reproducible=True)
