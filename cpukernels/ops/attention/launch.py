"""From an operator's arrays to the arguments of the kernel in `nest.py`."""

from functools import partial
from typing import Any

from cpukernels.ops.attention.growing import Narrowing
from cpukernels.ops.attention.operands import geometry_of
from cpukernels.ops.attention.pages import Use, checked_table
from cpukernels.ops.attention.problem import Attention
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.launch import Launch


def launch_for(p: Attention, run: Launch) -> Launch:
    """A function of q, k and v, then a mask, the rotary keys or a table and lengths, and out."""
    geometry = geometry_of(p)

    def dense(q: Array, k: Array, v: Array, mask: Any, out: Array) -> Launch:
        return partial(run, geometry(q, k, v, mask, None, out, 0), None, None)

    def latent(q: Array, k: Array, v: Array, rotary: Array, out: Array) -> None:
        run(geometry(q, k, v, None, rotary, out, 0), rotary, None, q, k, v, None, out)

    def paged(q: Array, k: Array, v: Array, table: Array, _: Array, out: Array) -> Launch:
        strides = geometry(q, k, v, None, None, out, table.shape[1])
        use = Use(p.items, len(k), p.page_size, p.queries + p.scoring.left, 0)
        checked = partial(checked_table, "paged_attention", "lengths", use)
        return lambda q, k, v, table, lengths, out: run(
            strides, None, checked(table, lengths), q, k, v, None, out
        )

    return latent if p.rotary else Narrowing(paged if p.page_size else dense)
