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
    cells = range(max(start, start % axis.dilation), min(stop, axis.inputs), axis.dilation)
    return cells, min(stop, axis.inputs + axis.after) - start if counts_padding else len(cells)


@njit
def combine(total: float, x: float, is_largest: bool) -> float:
    """Take one more cell in. NaN wins a maximum."""
    return (total if total > x or total != total else x) if is_largest else total + x


@njit
def pool(
    x: Array, out: Array, down: WindowAxis, across: WindowAxis, is_largest: bool, pads: bool
) -> None:
    """Combine each column of a window, and then the columns, as every algorithm does."""
    number = x.dtype.type
    nothing = number(-np.inf if is_largest else 0)
    for plane, i, j in np.ndindex(out.shape):
        (rows, height), (columns, width) = window(down, i, pads), window(across, j, pads)
        total = nothing
        for z in columns:
            column = nothing
            for y in rows:
                column = combine(column, x[plane, y, z], is_largest)
            total = combine(total, column, is_largest)
        out[plane, i, j] = total if is_largest else total / (number(height) * number(width))


def _batch(p: Pool) -> Batch:
    g = p.geometry

    def call(function: Any, x: Array, out: Array) -> None:
        function(x, out, g.down, g.across, p.fold.largest, bool(g.counts_padding))

    x = Part(p.fold.element, (g.channels, g.down.inputs, g.across.inputs), g.x)
    out = Part(p.fold.element, (g.channels, g.down.outputs, g.across.outputs), g.out)
    return Batch(call, p.fold.arithmetic, [g.items], (x, out), p.flops)


NAIVE = rung("naive", pool, _batch, 0.1, reproducible=True)
