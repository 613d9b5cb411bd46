"""A scatter as its algorithms see it, and the steps around them: the check and the shadow."""

from collections.abc import Callable
from typing import NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.ops.index.cells import naive
from cpukernels.ops.index.driver import bind_check
from cpukernels.ops.index.plan import (
    Indexed,
    Pairing,
    bounds_of,
    by_cells,
    by_slices,
    check_integers,
    check_reduce,
)
from cpukernels.ops.index.rows import rows_are_contiguous
from cpukernels.runtime.arrays import (
    Array,
    Result,
    c_strides,
    element_of,
    overlaps_itself,
    stretched,
)
from cpukernels.runtime.launch import Launch, arguments, sequence, temporary
from cpukernels.runtime.options import checked_axis
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import ELEMENTS

_REDUCTIONS = ("sum", "max", "min", "assign")


class Scatter(NamedTuple):
    """Sums into a 16-bit target go through a float32 shadow of it, to be rounded only once.

    `widen` and `narrow` copy the cells that the indices name; the rest is never touched.
    """

    update: Indexed
    flops: int
    bytes: int
    exotic: bool
    widen: Indexed | None = None
    narrow: Indexed | None = None
    shadow: int = 0  # cells
    results: tuple[Result, ...] = ()


def analyse_scatter(
    op: str, target: Array, indices: Array, values: Array, _: None, reduce: str, axis: int
) -> Scatter:
    """Check a call of `scatter` or `scatter_along_axis`."""
    check_reduce(op, reduce, _REDUCTIONS)
    axis = checked_axis(op, axis, target.ndim)
    check_integers(op, "indices", indices)
    if target.size and overlaps_itself(target):
        raise ValueError(f"{op}: target overlaps itself, with strides {target.strides}")

    def paired(strides: tuple[int, ...]) -> Pairing:
        if op == "scatter":
            return by_slices(target.shape, strides, indices, axis)
        return by_cells(op, target.shape, strides, indices, axis)

    pairing = paired(target.strides)
    shape = pairing.shape
    dense = stretched(f"{op}: values", values, shape)
    bounds, step = bounds_of(op, indices, axis, target.shape[axis]), target.strides[axis]
    element, source = (element_of(each.dtype) or "uint8" for each in (target, values))
    update = Indexed((), pairing.axes(dense), bounds, step, element, source, reduce)
    problem = Scatter(update, update.flops, update.bytes, element_of(target.dtype) is None)
    if reduce != "sum" or ELEMENTS[element].register == element:
        return problem

    strides = c_strides(target.shape, 4)
    shadow, wide = paired(strides), (bounds, strides[axis], "float32")
    back = (bounds, step, element, "float32", "assign")
    return problem._replace(
        widen=Indexed((), shadow.axes(pairing.table), *wide, element, "assign", dense_step=step),
        update=Indexed((), shadow.axes(dense), *wide, source, "sum"),
        narrow=Indexed((), pairing.axes(shadow.table), *back, dense_step=strides[axis]),
        shadow=target.size,
    )


def checked(
    algorithm: Callable[[Indexed, Settings], Schedule], p: Scatter, settings: Settings
) -> Schedule:
    """Plan an algorithm, after the check of the indices and within any shadow."""
    update = algorithm(p.update, settings)
    copies = [
        (naive if rows_are_contiguous(each) else algorithm)(each, settings)
        for each in (p.widen, p.narrow)
        if each
    ]

    def bind(threads: int) -> Launch:
        target, indices, values = arguments(3)
        check, run = bind_check(p.update.bounds, threads).on(indices), update.launch(threads)
        if not copies:
            return sequence(check, run)
        shadow, (widen, narrow) = temporary(4 * p.shadow), (each.launch(threads) for each in copies)
        steps = widen.on(shadow, indices, target), run.on(shadow, indices, values)
        return sequence(check, *steps, narrow.on(target, indices, shadow))

    cost = update.cost + sum(each.cost for each in copies)
    return Schedule(cost, bind, Workspace(shared=4 * p.shadow), update.tasks, update.layout)
