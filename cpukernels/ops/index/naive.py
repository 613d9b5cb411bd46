"""`naive`: gathers, scatters and segments as plain `@njit` loops over flat arrays.

Cell i of the dense array is paired with the table's cell `starts[i] + indices[i] * step`.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from cpukernels.loops.rungs import dense, naive_row, widest
from cpukernels.ops.index.compress import Selection
from cpukernels.ops.index.plan import Bounds, Indexed, check_range, table_is_not_packed
from cpukernels.ops.index.scatter import Scatter
from cpukernels.ops.index.segments import Segments
from cpukernels.runtime.arrays import Array
from cpukernels.simd import ELEMENTS

ASSIGN, SUM, MAX, MIN = range(4)
_WAYS = {"assign": ASSIGN, "sum": SUM, "max": MAX, "min": MIN}


class Line(NamedTuple):
    """The indexed axis of a C-contiguous table."""

    length: int
    step: int


@njit
def cell(start: int, index: int, line: Line) -> int:
    """Find a cell of the table. A negative index counts from the end."""
    return start + (index + line.length if index < 0 else index) * line.step


@njit
def gather(table: Array, starts: Array, indices: Array, line: Line, out: Array) -> None:
    """Read the cell that each index names."""
    for i in range(out.size):
        out[i] = table[cell(starts[i], indices[i], line)]


@njit
def scatter(
    table: Array, starts: Array, indices: Array, line: Line, values: Array, how: int
) -> None:
    """Update the cell that each index names, in order. NaN wins a maximum and a minimum."""
    for i, x in enumerate(values):
        j = cell(starts[i], indices[i], line)
        if how == SUM:
            table[j] += x
        elif how == ASSIGN or x != x or (x > table[j] if how == MAX else x < table[j]):
            table[j] = x


@njit
def reduce_segments(values: Array, ids: Array, how: int, is_mean: bool, totals: Array) -> None:
    """Fold each row into the totals of its segment, which start as those of an empty one."""
    counts = np.zeros(len(totals))
    for i in range(len(values)):
        counts[ids[i]] += 1
        for j, x in enumerate(values[i]):
            total = totals[ids[i], j]
            wins = x != x or (x > total if how == MAX else x < total)
            totals[ids[i], j] = total + x if how == SUM else x if wins else total
    for i, j in np.ndindex(totals.shape if is_mean else (0, 0)):
        totals[i, j] = totals[i, j] / counts[i] if counts[i] else math.nan


@njit
def compress(condition: Array, x: Array) -> Array:
    """Keep the slices along the middle axis at which the condition holds."""
    out, kept = np.empty((x.shape[0], condition.sum(), x.shape[2]), x.dtype), 0
    for j in range(len(condition)):
        if condition[j]:
            for i, k in np.ndindex((x.shape[0], x.shape[2])):
                out[i, kept, k] = x[i, j, k]
            kept += 1
    return out


def _bits(x: Array) -> Array:
    return np.ascontiguousarray(x).view(f"u{x.itemsize}")


def _paired(bounds: Bounds, shape: tuple[int, ...], indices: Array) -> tuple[Array, Array, Line]:
    """Give `starts` and `indices` the dense array's shape."""
    check_range(bounds, indices)
    before, after = shape[: bounds.axis], shape[bounds.axis + 1 :]
    line, middle = Line(bounds.length, math.prod(after)), 1
    starts = np.arange(math.prod(before))[:, None] * (line.length * line.step) + range(line.step)
    if bounds.op in ("take", "scatter"):
        middle, indices = indices.ndim, indices.reshape(indices.shape + (1,) * len(after))
    starts, indices = np.broadcast_arrays(starts.reshape((*before, *[1] * middle, *after)), indices)
    return dense(starts, "int64"), dense(indices, "int64"), line


def _gather(p: Indexed, loop: Any, x: Array, given: Array, out: Array) -> None:
    starts, indices, line = _paired(p.bounds, x.shape or (1,), given)
    result = np.empty(out.size, out.dtype)
    loop(_bits(x).ravel(), starts.ravel(), indices.ravel(), line, _bits(result))
    out[...] = result.reshape(out.shape)


def _scatter(p: Scatter, loop: Any, target: Array, given: Array, values: Array) -> None:
    starts, indices, line = _paired(p.update.bounds, target.shape, given)
    values = values.reshape(values.shape[max(values.ndim - starts.ndim, 0) :])
    values, how = np.broadcast_to(values, starts.shape).ravel(), _WAYS[p.update.reduce]
    if how == ASSIGN:
        table, values = _bits(target), _bits(values)
    else:
        kind, _, register = ELEMENTS[target.dtype.name]
        table = dense(target, register if kind == "f" else widest(register))
        values = dense(values, widest(register))
    loop(table.ravel(), starts.ravel(), indices.ravel(), line, values, how)
    target[...] = table.view(target.dtype) if how == ASSIGN else table


def _segments(p: Segments, loop: Any, values: Array, ids: Array, out: Array) -> None:
    check_range(p.update.bounds, ids)
    element, how = p.update.table_element, _WAYS[p.update.reduce]
    ends: Any = (0, 1) if element == "bool" else (-math.inf, math.inf)
    if ELEMENTS[element].kind in "iu":
        ends = np.iinfo(element).min, np.iinfo(element).max
    start = 0 if how == SUM else ends[how == MIN]
    totals = np.full((p.segments, p.width), start, widest(element))
    rows = dense(values, widest(element)).reshape(p.rows, p.width)
    loop(rows, dense(ids, "int64"), how, p.mean, totals)
    out[...] = totals.reshape(out.shape)


def _compress(p: Selection, loop: Any, condition: Array, x: Array) -> Array:
    sides = math.prod(x.shape[: p.axis]), x.shape[p.axis], math.prod(x.shape[p.axis + 1 :])
    kept = loop(condition.view(np.uint8).astype(bool), _bits(x).reshape(sides))
    return kept.view(x.dtype).reshape(p.result_shape(kept.shape[1]))


# The table may be copied too, if it is strided or widened.
NAIVE_GATHER = naive_row(gather, _gather, lambda p: 32 * p.cells, table_is_not_packed, True)
NAIVE_SCATTER = naive_row(scatter, _scatter, lambda p: 40 * p.update.cells, reproducible=True)
NAIVE_SEGMENTS = naive_row(
    reduce_segments,
    _segments,
    lambda p: 8 * (p.rows + p.segments) * (p.width + 1),
    reproducible=True,
)
NAIVE_COMPRESS = naive_row(compress, _compress, lambda p: p.bytes, reproducible=True)
