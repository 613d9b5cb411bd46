"""The affine step between values and codes, on a stretch of a C-contiguous array."""

from typing import Any, NamedTuple

from cpukernels.formats.affine import Grid
from cpukernels.jit.compiled import interface
from cpukernels.ops.quantize.codecs import report, watch
from cpukernels.simd import ALL, Span, cdiv, like, load, minimum, splat, store, traced, view

_ROUNDER = 1.5 * 2.0**23  # adding it rounds, ties to even; what is too large for that is clipped


class Cells(NamedTuple):
    """Where each value's scale is. The array is cut into planes, and each plane into runs.

    A run has one scale or, if `row` is not 0, a scale for each column of its rows.
    """

    plane: int  # values
    run: int
    row: int
    plane_step: int  # scales
    run_step: int


def cells_of(grid: Grid) -> Cells:
    """For an array that is not empty."""
    outer, length, inner = grid.folded
    if grid.block is None and inner == 1:
        return Cells(outer * length, outer * length, length, 0, 0)
    if grid.block is None:
        return Cells(length * inner, inner, 0, 0, 1)
    run, blocks = min(grid.block, length) * inner, cdiv(length, grid.block)
    return Cells(length * inner, run, inner if inner > 1 else 0, blocks * inner, inner)


class Step(NamedTuple):
    """What is done to each value, fixed at compile time."""

    to_codes: bool
    rounds: bool
    has_zero_point: bool
    lanes: int


class Scaling(NamedTuple):
    """float32 scales and zero points, and the status of the call."""

    cells: Cells
    scale: Span
    zero_point: Span
    status: Span


@interface
def rescale(
    routine: int, start: int, count: int, source: Span, target: Span, scaling: Scaling
) -> None:
    """Apply a `Step` to `count` float32 values, from value `start` of their array on."""


@traced
def _apply(
    step: Step, source: Span, target: Span, i: int, live: Any, s: Scaling, cell: int, varies: bool
) -> Any:
    x = load(view(source, "float32"), i, live, lanes=step.lanes)

    def factor(span: Span) -> Any:
        span = view(span, "float32")
        return load(span, cell, live, 1, step.lanes) if varies else like(span[cell], x)

    if step.to_codes:
        y = x / factor(s.scale)
        y = (y + _ROUNDER) - _ROUNDER if step.rounds else y
        y = y + factor(s.zero_point) if step.has_zero_point else y
    else:
        y = (x - factor(s.zero_point) if step.has_zero_point else x) * factor(s.scale)
    store(view(target, "float32"), i, y, live)
    return x


@rescale.routine()
def rescale_runs(
    step: Step, start: int, count: int, source: Span, target: Span, s: Scaling
) -> None:
    """Only the start costs divisions: runs may be as short as a vector."""
    cells, largest = s.cells, splat(0, "int32", step.lanes)
    plane, at = start // cells.plane, start % cells.plane
    run, column = at // cells.run, at % cells.row if cells.row else 0
    done = 0
    while done < count:
        run_end = minimum((run + 1) * cells.run, cells.plane)
        n = minimum(count - done, cells.row - column if cells.row else run_end - at)
        cell, end = plane * cells.plane_step + run * cells.run_step + column, done + n
        whole = end - n % step.lanes
        if cells.row:
            for i in range(done, whole, step.lanes):
                x = _apply(step, source, target, i, ALL, s, cell + i - done, True)
                largest = watch(largest, x)
            if whole < end:
                x = _apply(step, source, target, whole, end - whole, s, cell + whole - done, True)
                largest = watch(largest, x)
        else:
            for i in range(done, whole, step.lanes):
                largest = watch(largest, _apply(step, source, target, i, ALL, s, cell, False))
            if whole < end:
                x = _apply(step, source, target, whole, end - whole, s, cell, False)
                largest = watch(largest, x)
        done, at, column = end, at + n, 0
        if at == run_end:
            run += 1
        if at == cells.plane:
            plane, run, at = plane + 1, 0, 0
    if step.to_codes:
        report(largest, s.status)
