"""`dots`: a dot product, or a batch of them, where no element is used twice and a tile is no help.

The vectors run *along* k if that is contiguous, and else *across* the batch if that is. A long k is
cut into slices, for the threads and for accuracy. A second step adds the slices' results.
"""

from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.cost import fetch_cycles
from cpukernels.dispatch.symbolic import larger, smaller
from cpukernels.jit.compiled import Static
from cpukernels.jit.tracing import loop, once_if
from cpukernels.loops.axes import Axis, axes_table, locate, volume
from cpukernels.loops.matrix import Matrix, Operand, at, corner
from cpukernels.loops.staging import Staged, in_place
from cpukernels.loops.tasks import Tiling, block_count, block_of, parallel_range, tiling
from cpukernels.loops.vectors import AHEAD, fold_vectors, for_vectors
from cpukernels.ops.matmul.product import A, B, C, Product
from cpukernels.ops.move.steps import Placed, Steps, repeated
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, Slot, arguments
from cpukernels.runtime.tasks import Team
from cpukernels.simd import (
    ALL,
    Span,
    advance,
    cast,
    cdiv,
    first,
    fma,
    inline,
    load,
    minimum,
    native_lanes,
    prefetch,
    reduce_sum,
    round_up,
    select,
    splat,
    store,
    traced,
)

_CHAINS = 4  # of FMAs along k, which hide each other's latency
_BLOCK = 256  # steps of a chain, before it is added to the total
_ROWS = 8  # steps of k that are added to C at a time, across the batch
_STRIP = 2048  # items, whose part of C stays in L1
_SLICE = 1 << 16  # multiplications, at least
_MOST_SLICES = 64
_ALIKE = 1024  # bytes; lines that lie a multiple of this apart share a few cache sets


class Kinds(NamedTuple):
    """The types and the direction of the vectors, fixed at compile time."""

    element: str  # of the arithmetic
    operands: tuple[str, str, str]
    lanes: int  # 1 serves any strides
    across: bool = False
    repeats: tuple[bool, bool] = (False, False)  # whether a and b are the same in all lanes


class DotsParameters(NamedTuple):
    """A matrix's rows are the items of the batch's innermost axis, and its columns run along k."""

    kinds: Static[Kinds]
    tasks: Tiling  # its items count along the other axes
    k: int
    last_k: int  # for the last of those, which is less if they are slices
    a: Staged
    b: Staged
    c: Staged


@kernel
def multiply_pairs(team: Team, p: DotsParameters, axes: Span, a: Span, b: Span, c: Span) -> None:
    """Compute `c[i] = sum(a[i, :] * b[i, :])` at each place along the axes."""
    whole = in_place(p.a, a), in_place(p.b, b), in_place(p.c, c)
    parallel_range(team, block_count(p.tasks), _task, (p, axes, whole))


@inline
def _task(start: int, stop: int, _: Span, p: DotsParameters, axes: Span, whole: Any) -> None:
    for block in range(start, stop):
        item, i, _j, count, _n = block_of(p.tasks, block)
        a, b, c = locate(axes, 0, item, whole)
        k = p.last_k if item == p.tasks.items - 1 else p.k
        _strip(p.kinds, count, k, corner(a, i, 0), corner(b, i, 0), corner(c, i, 0))


@traced
def _strip(kinds: Kinds, count: int, k: int, a: Matrix, b: Matrix, c: Matrix) -> None:
    zero = splat(0, kinds.element, kinds.lanes)

    def add_product(i: Any, p: Any, live: Any, total: Any) -> Any:
        return fma(_load(kinds, A, a, i, p, live), _load(kinds, B, b, i, p, live), total)

    def across(start: Any, _: None) -> None:
        def step(i: Any, live: Any) -> None:
            out = at(c, i, 0, kinds.operands[C])
            old = once_if(start > 0, lambda _: _converted(kinds, out, live), zero)
            stop = minimum(start + _ROWS, k)
            new = loop(start, stop, 1, lambda p, x: add_product(i, p, live, x), zero, short=True)
            store(out, 0, old + new, live)

        for_vectors(count, kinds.lanes, step)

    def along(i: Any, _: None) -> None:
        wide = _CHAINS * kinds.lanes
        whole = k & -wide

        def step(p: Any, sums: Any) -> Any:
            return tuple(add_product(i, p + j * kinds.lanes, ALL, x) for j, x in enumerate(sums))

        def block(p: Any, total: Any) -> Any:
            stop = minimum(p + _BLOCK * wide, whole)
            w, x, y, z = loop(p, stop, wide, step, (zero,) * _CHAINS, short=True)
            return total + ((w + x) + (y + z))

        total = loop(0, whole, _BLOCK * wide, block, zero, short=True)
        rest = lambda p, live, x: add_product(i, whole + p, live, x)  # noqa: E731
        total = fold_vectors(k - whole, kinds.lanes, rest, total)
        store(at(c, i, 0, kinds.operands[C]), 0, reduce_sum(total))

    if kinds.across:
        loop(0, k, _ROWS, across, None, short=True)
    else:
        loop(0, count, 1, along, None, short=True)


@traced
def _load(kinds: Kinds, which: int, x: Matrix, i: int, p: int, live: Any) -> Any:
    """Dead lanes are 0 on both sides, so they cannot meet an infinity."""
    start = at(x, i, p, kinds.operands[which])
    if kinds.repeats[which]:
        same = splat(start[0], kinds.element, kinds.lanes)
        return same if live is ALL else select(first(live, kinds.lanes), same, 0)
    if kinds.across:  # along k, prefetches cost Zen a tenth to a fifth
        prefetch(advance(start, AHEAD))
    return _converted(kinds, start, live)


@traced
def _converted(kinds: Kinds, start: Span, live: Any) -> Any:
    live = ALL if kinds.lanes == 1 else live
    return cast(load(start, 0, live, lanes=kinds.lanes), kinds.element)


def both_sides_are_vectors(p: Product) -> str | None:
    """`dots` is legal if each product has one row and one column."""
    return None if p.m == p.n == 1 and p.k else "it is for a row times a column"


def _kinds(element: str, k: int, count: int, a: Operand, b: Operand, c: Operand) -> Kinds:
    elements, lanes = (a.element, b.element, c.element), native_lanes(element)
    if k >= lanes // 2 and all(x.column_stride in (0, x.size) for x in (a, b)):
        return Kinds(element, elements, lanes, False, (not a.column_stride, not b.column_stride))
    can_add = c.row_stride == c.size and (c.element == element or k <= _ROWS)
    if count >= lanes // 2 and can_add and all(x.row_stride in (0, x.size) for x in (a, b)):
        return Kinds(element, elements, lanes, True, (not a.row_stride, not b.row_stride))
    return Kinds(element, elements, 1)


def _schedule(p: Product, last_k: int) -> Schedule:
    """Plan one step, whose launch takes a, b and c."""
    *outer, (count, strides) = p.batch or (Axis(1, (0,) * 4),)
    a = Operand(p.a.element, strides[A], p.a.column_stride)
    b = Operand(p.b.element, strides[B], p.b.row_stride)
    c = Operand(p.c.element, strides[C], 0)
    kinds = _kinds(p.element, p.k, count, a, b, c)
    rows = _STRIP if kinds.across else larger(_SLICE // 4 // p.k, 1)
    tasks = tiling(volume(outer), count, 1, rows, 1)

    def bind(threads: int) -> Launch:
        staged = (Staged(*x[1:]) for x in (a, b, c))
        parameters = DotsParameters(Static(kinds), tasks, p.k, last_k, *staged)
        launch = multiply_pairs.bind(parameters, ("int64", *["uint8"] * 3), threads)
        return launch.on(axes_table(outer), *arguments(3))

    # Both operands arrive at once, in two streams, while the FMAs run.
    step = 1 / kinds.lanes
    if kinds.lanes == 1 and any(x.column_stride and not x.column_stride % _ALIKE for x in (a, b)):
        step = 10  # the lines that the next item would reuse have evicted one another
    multiplying = p.items * (p.k * step + 4 * (not kinds.across))
    cost = max(multiplying, 0.75 * fetch_cycles(p.bytes, p.bytes / 2))
    return Schedule(cost, bind, tasks=block_count(tasks))


def add_slices(steps: Steps, partials: Placed, c: Placed, element: str) -> None:
    """Add the rows of a temporary into `c`, which has one axis."""
    (slices, stride), (count, size) = partials.axes
    a, ones = Operand(partials.dtype.name, 0, stride), Operand(element, 0, 0)
    batch = (Axis(count, (size, 0, c.strides[0], 0)),)
    p = Product((), 1, 1, slices, element, a, ones, Operand(c.dtype.name, 0, 0), batch)
    steps.add("dots", _schedule(p, slices), partials, repeated(1, (), partials.dtype), c)


def dots(p: Product, steps: Steps) -> None:
    """List the steps. The slices depend on the shape alone, and so the bits on no thread count."""
    dtype, (count, strides) = np.dtype(p.element), p.batch[-1] if p.batch else (1, (0,) * 4)
    a, b = (Placed(slot, (), dtype) for slot in arguments(2))
    c = Placed(Slot(4), [(count, strides[C])], p.results[0].dtype)
    if not p.items:
        return
    if len(p.batch) > 1 or p.k < 4 * _BLOCK * _ROWS or p.k * count < 2 * _SLICE:
        return steps.add("dots", _schedule(p, p.k), a, b, c)
    most = smaller(smaller(p.k * count // _SLICE, p.k // (_BLOCK * _ROWS)), _MOST_SLICES)
    k = round_up(cdiv(p.k, most), 64)
    partials = steps.new((cdiv(p.k, k), count), dtype)
    (slices, row), (_, size) = partials.axes
    along_k = Axis(slices, (k * p.a.column_stride, k * p.b.row_stride, row, 0))
    batch = along_k, Axis(count, (strides[A], strides[B], size, 0))
    sliced = p._replace(k=k, c=Operand(p.element, 0, 0), batch=batch)
    steps.add("dots", _schedule(sliced, p.k - (slices - 1) * k), a, b, partials)
    add_slices(steps, partials, c, p.element)
