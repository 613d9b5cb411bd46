"""`batched`: many tiny products, where the general loops would cost more than the arithmetic."""

import functools
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.matmul.block import Block, Finish, block_at
from cpukernels.ops.matmul.nest import item_of
from cpukernels.ops.matmul.product import Product
from cpukernels.ops.matmul.strategy import is_ready
from cpukernels.ops.matmul.tile import (
    Tile,
    add_outer_product,
    load_row,
    row_starts,
    store_tile,
    zeros,
)
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, cdiv, inline, minimum, native_lanes, span_at

_TINY = 32  # on each side


def many_tiny_products(p: Product) -> str | None:
    """The legality of `batched`."""
    if not p.batch:
        return "there is no batch"
    if max(p.m, p.n, p.k) > _TINY:
        return f"a side is longer than {_TINY}"
    if p.bias or p.residual or p.activation or p.panel:
        return "it has no bias, residual, activation or packed weight"
    if not (p.a.element == p.element and is_ready(p.b, p.element) and is_ready(p.c, p.element)):
        return f"it needs {p.element} throughout, and contiguous rows in b and the result"
    return None


class Batch(NamedTuple):
    """Sizes, and strides in bytes."""

    tile: Any  # a `Static` `Tile`
    m: int
    n: int
    k: int
    items: int
    task_items: int
    axes: int
    a: tuple[int, int]
    b: tuple[int, int]
    c: tuple[int, int]


@inline
def _task(index: int, _: Span, batch: Batch, axes: Span, whole: Block) -> None:
    tile, first = batch.tile, index * batch.task_items
    for item in range(first, minimum(first + batch.task_items, batch.items)):
        block = item_of(whole, item, axes, batch.axes)
        for ir in range(0, batch.m, tile.mr):
            for jr in range(0, batch.n, tile.nr):
                a, b, c, _finish = block_at(block, ir, jr)
                rows, columns = batch.m - ir, batch.n - jr
                sums, starts = zeros(tile), row_starts(tile, a, rows)
                for p in range(batch.k):
                    row = load_row(tile, at(b, p, 0, tile.element), columns)
                    sums = add_outer_product(sums, starts, p * a.column_stride, row)
                store_tile(tile, sums, c, rows, columns)


@kernel
def multiply_batch(team: Team, batch: Batch, axes: Span, a: Span, b: Span, c: Span) -> None:
    """One tile shape, inlined, with no cache blocks, prefetches or finish."""
    absent = Matrix(span_at(0), 0, 0)
    whole = Block(
        Matrix(a, batch.a[0], batch.a[1]),
        Matrix(b, batch.b[0], batch.b[1]),
        Matrix(c, batch.c[0], batch.c[1]),
        Finish(absent, absent, 0, 0),
    )
    tasks = (batch.items + batch.task_items - 1) // batch.task_items
    parallel(team, tasks, _task, (batch, axes, whole))


def batched(p: Product, settings: Settings) -> Schedule:
    """The tile is one vector wide, and a half-width vector if that holds a whole row."""
    lanes = native_lanes(p.element)
    width = lanes // 2 if p.n <= lanes // 2 and lanes >= 8 else lanes
    mr = 4 if p.m <= 4 else settings.layout.get("matmul", "narrow_mr")
    tile = Tile(p.element, p.element, mr, 1, clamped=True, masked=p.n % width > 0, width=width)

    def bind(threads: int) -> Launch:
        task_items = max(cdiv(p.items, 4 * threads), 1)
        sizes = p.m, p.n, p.k, p.items, task_items, len(p.batch)
        batch = Batch(Static(tile), *sizes, p.a[1:], p.b[1:], p.c[1:])
        launch = multiply_batch.bind(batch, ("int64", *["uint8"] * 3), threads)
        run = functools.partial(launch, np.array(p.batch[::-1], np.int64))
        return lambda a, b, _bias, _residual, c: run(a, b, c)

    tiles = cdiv(p.m, mr) * cdiv(p.n, width)
    cost = p.items * (10 + tiles * (2 * mr + p.k * max(0.7 * mr, 4)))
    return Schedule(cost, bind, tasks=p.items, layout={"mr": mr, "nr": width})
