"""`copied`: an input that no vector can reach is first copied into the result's order of axes."""

from collections.abc import Sequence

from cpukernels.dispatch.algorithm import Algorithm
from cpukernels.ops.move.steps import Placed, Steps, placed
from cpukernels.ops.pool.plan import Pool, Strides
from cpukernels.runtime.launch import Slot


def is_out_of_reach(p: Pool) -> str | None:
    """`copied` is legal if neither the rows nor the channels are contiguous."""
    g, size = p.geometry, p.fold.size
    if len(p.results) > 1 or not p.flops:
        return "it finds no indices, and takes no empty array"
    is_near = g.x.column == size or (g.x.channel == size == g.out.channel and g.channels > 1)
    return "x needs no copy" if is_near else None


def copy_and_pool(table: Sequence[Algorithm[Pool]], p: Pool, steps: Steps) -> None:
    """List the copy, and the best of the algorithms for its result."""
    g, (result,) = p.geometry, p.results
    shape = g.items, g.channels, g.deep.inputs, g.down.inputs, g.across.inputs
    x = Placed(Slot(0), zip(shape, g.x, strict=True), result.dtype)
    is_last = g.channels > 1 and g.out.channel == p.fold.size
    _, dense = steps.like(x, [(0, 2, 3, 4, 1) if is_last else range(5)])
    steps.copy(x, dense)
    inner = p._replace(geometry=g._replace(x=Strides(*dense.strides)))
    steps.run("pool", table, inner, dense, placed(1, result))
