"""`batched`: many tiny products, where the general loops would cost more than the arithmetic."""

from typing import NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.loops.axes import axes_table
from cpukernels.loops.staging import Staged, in_place, unstaged
from cpukernels.loops.tasks import parallel_range
from cpukernels.ops.matmul.gemm import item_of
from cpukernels.ops.matmul.microkernel import (
    Operands,
    Tile,
    add_steps,
    no_epilogue,
    operands_at,
    row_starts,
    store_tile,
    zeros,
)
from cpukernels.ops.matmul.product import Product
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, arguments
from cpukernels.runtime.tasks import Team
from cpukernels.simd import Span, cdiv, inline, native_lanes

_TINY = 32  # on each side


class TinyParameters(NamedTuple):
    """Sizes, and strides in bytes."""

    tile: Static[Tile]
    m: int
    n: int
    k: int
    items: int
    a: Staged
    b: Staged
    c: Staged


@kernel
def multiply_batch(
    team: Team, batch: TinyParameters, axes: Span, a: Span, b: Span, c: Span
) -> None:
    """Multiply each item with one tile shape, inlined: no cache blocks, prefetches or epilogue."""
    whole = Operands(
        in_place(batch.a, a), in_place(batch.b, b), in_place(batch.c, c), no_epilogue()
    )
    parallel_range(team, batch.items, _task, (batch, axes, whole))


@inline
def _task(
    start: int, stop: int, _: Span, batch: TinyParameters, axes: Span, whole: Operands
) -> None:
    tile = batch.tile
    for item in range(start, stop):
        block = item_of(whole, item, axes)
        for ir in range(0, batch.m, tile.mr):
            for jr in range(0, batch.n, tile.nr):
                part, rows, columns = operands_at(block, ir, jr), batch.m - ir, batch.n - jr
                sums, a_rows = zeros(tile), row_starts(tile, part.a, rows)
                for p in range(batch.k):
                    sums = add_steps(tile, sums, a_rows, part, p, 1, columns)
                store_tile(tile, sums, part.c, rows, columns)


def many_tiny_products(p: Product) -> str | None:
    """`batched` is legal for a batch of tiny, plain products with contiguous rows."""
    if not p.batch:
        return "there is no batch"
    if any(side > _TINY for side in (p.m, p.n, p.k)):
        return f"a side is longer than {_TINY}"
    if p.bias or p.residual or p.activation or p.panel:
        return "it has no bias, residual, activation or packed weight"
    if not (p.a.element == p.element and p.b.is_ready(p.element) and p.c.is_ready(p.element)):
        return f"it needs {p.element} throughout, and contiguous rows in b and the result"
    return None


def batched(p: Product, settings: Settings) -> Schedule:
    """Plan `batched`. The tile is one vector wide, or half of one if that holds a whole row."""
    lanes, near = native_lanes(p.element), p.nominal
    width = lanes // 2 if near.n <= lanes // 2 and lanes >= 8 else lanes
    mr = 4 if near.m <= 4 else settings.layout.get("matmul", "narrow_mr")

    def bind(threads: int) -> Launch:
        tile = Tile(p.element, p.element, mr, 1, clamped=True, masked=p.n % width > 0, width=width)
        batch = TinyParameters(
            Static(tile), p.m, p.n, p.k, p.items, *map(unstaged, (p.a, p.b, p.c))
        )
        launch = multiply_batch.bind(batch, ("int64", *["uint8"] * 3), threads)
        a, b, _bias, _residual, c = arguments(5)
        return launch.on(axes_table(p.batch), a, b, c)

    tiles = cdiv(near.m, mr) * cdiv(near.n, width)
    cost = near.items * (10 + tiles * (2 * mr + near.k * max(0.7 * mr, 4)))
    return Schedule(cost, bind, tasks=near.items, layout={"mr": mr, "nr": width})
