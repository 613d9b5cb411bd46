"""Splitting a long context among tasks, and merging the states that they leave.

The cuts depend on the shapes and lengths alone, and the states are added in order, so the result
is the same for any number of threads.
"""

from typing import Any

from cpukernels.loops.compensated import compensated_add
from cpukernels.loops.copy import copy_block
from cpukernels.loops.matrix import Matrix, at
from cpukernels.ops.attention.operands import Heads, head_of, item_of, sequence_of
from cpukernels.ops.attention.panels import normalise
from cpukernels.ops.attention.parameters import Call, Nest
from cpukernels.ops.attention.step import MASS, PEAK, higher, weight
from cpukernels.simd import Span, fma, inline, lanes, load, maximum, splat, store, traced


@inline
def cut(nest: Nest, length: int) -> tuple[int, int, int]:
    """A sequence's first visible key, the keys in a split, and how many splits."""
    start = maximum(length - nest.queries - nest.left, 0)
    if nest.splits.most == 1 or length - start <= nest.splits.least_keys:
        return start, length - start, 1
    share = maximum(-((start - length) // nest.splits.most), nest.splits.least_keys)
    share = -(-share // nest.key_block) * nest.key_block
    return start, share, -((start - length) // share)


@traced
def partials_of(nest: Nest, call: Call, item: int, split: int) -> Heads:
    """Where a split leaves its states."""
    row = nest.splits.most * nest.splits.row_stride
    head = nest.queries * row
    offset = item * nest.kv_heads * nest.group * head + split * nest.splits.row_stride
    return Heads(Matrix(call.partials + offset, row, nest.size), head, 0)


@inline
def _fold(element: Any, states: Matrix, count: int, width: int) -> None:
    """Bring one query's states to a common peak, and add them up in the first row."""
    merged = at(states, 0, 0, element)
    peak = merged[width + PEAK]
    for i in range(1, count):
        peak = higher(peak, at(states, i, width + PEAK, element)[0])
    for i in range(count):
        own = at(states, i, width + PEAK, element)
        own[0] = weight(own[0], peak)  # its decay takes the place of its peak
    for d in range(0, width + MASS + 1, lanes(element)):
        total = residual = splat(0, element)
        for i in range(count):
            state = at(states, i, 0, element)
            addend = fma(state[width + PEAK], load(state, d), residual)
            total, residual = compensated_add(total, addend)
        store(merged, d, total)


@inline
def merge(index: int, _: Span, nest: Nest, call: Call) -> None:
    """A task: one head's result. A sequence too short to be split has been written already."""
    item, head = divmod(index, nest.kv_heads * nest.group)
    length, _pages = sequence_of(call.geometry, call.page_table, item)
    splits, width = cut(nest, length)[2], nest.value_depth
    if splits > 1:
        firsts = head_of(partials_of(nest, call, item, 0), head)
        for i in range(nest.queries):
            states = Matrix(at(firsts, i, 0), nest.splits.row_stride, nest.size)
            _fold(nest.element, states, splits, width)
        normalise(nest.element, firsts, nest.queries, width)
        out = item_of(call.arrays, call.geometry, nest.axes, item)[5]
        copy_block(nest.copy_out, nest.queries, width, firsts, head_of(out, head), 0)
