"""How a scatter or a segment reduction combines a new value with an old one."""

from typing import Any

from cpukernels.ops.index.bounds import Kinds
from cpukernels.ops.index.indexed import Indexed, bits_of
from cpukernels.simd import (
    ALL,
    CACHE_LINE,
    ELEMENTS,
    Span,
    Value,
    cast,
    inline,
    load,
    maximum,
    minimum,
    native_lanes,
    prefetch,
    size_of,
    store,
    traced,
)


def kinds_of(p: Indexed, lanes: int = 0) -> Kinds:
    """Values that are only moved are moved as bits. By default, a step loads a whole register."""
    table, dense = p.table_element, p.dense_element
    if p.reduce in ("", "assign") and table == dense:
        table = dense = bits_of(table)
    widest = min(max(native_lanes(table), native_lanes(dense)), 2 * native_lanes(table))
    return Kinds(p.bounds.element, table, dense, p.reduce, lanes or widest)


@traced
def combined(reduce: str, old: Value, new: Value) -> Any:
    """Scalars or vectors. As in NumPy, float64 on either side makes the arithmetic float64."""
    element = "float64" if new.element == "float64" else old.element
    old, new = cast(old, element), cast(new, element)
    if reduce == "sum":
        return old | new if ELEMENTS[element].kind == "b" else old + new
    return new if reduce == "assign" else (maximum if reduce == "max" else minimum)(old, new)


@traced
def _combine_vector(kinds: Kinds, target: Span, source: Span, j: int, live: Any) -> None:
    old, new = (load(each, j, live, lanes=kinds.lanes) for each in (target, source))
    store(target, j, combined(kinds.reduce, old, new), live)


@traced
def _prefetch_cells(target: Span | None, first: int, count: int) -> None:
    if target is not None:
        for j in range(0, count, CACHE_LINE // size_of(target.element)):
            prefetch(target + (first + j))


@inline
def combine_row(
    kinds: Kinds, columns: int, target: Span, source: Span, next_target: Any, next_source: Span
) -> None:
    """Update a contiguous row, and meanwhile fetch the rows of a later update.

    `next_target` may be None.
    """
    whole = columns & -kinds.lanes
    for j in range(0, whole, kinds.lanes):
        _prefetch_cells(next_target, j, kinds.lanes)
        prefetch(next_source + j, kinds.level)
        _combine_vector(kinds, target, source, j, ALL)
    _prefetch_cells(next_target, columns - 1, 1)
    prefetch(next_source + (columns - 1), kinds.level)
    if whole < columns:
        _combine_vector(kinds, target, source, whole, columns - whole)
