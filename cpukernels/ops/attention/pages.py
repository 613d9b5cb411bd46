"""Page tables: their checks, which come before any page is read or written.

Kernels read a checked copy, which no later write can reach. It has a line of int64 for each
sequence: a mark, which is a length or a start, and then the entries. Unused ones are left unset.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cpukernels.jit.compiled import Native
from cpukernels.runtime.arrays import Array
from cpukernels.simd import Span, advance, cast, maximum, traced

_INDEX = np.dtype(np.int64)
_NO_FAULT = -1


class Use(NamedTuple):
    """Each sequence uses the tokens from `before` its mark to `after` it."""

    sequences: int
    pages: int
    page_size: int
    before: int
    after: int


@traced
def line_of(table: Span, width: int, sequence: int) -> tuple[Any, Span]:
    """A sequence's mark and its `width` entries, in a checked copy."""
    line = table + sequence * (1 + width)
    return line[0], line + 1


def copy_table(
    use: Use,
    width: int,
    strides: tuple[int, int],
    mark_stride: int,
    page_table: Span,
    marks: Span,
    copy: Span,
) -> int:
    """Stop at the first number that is wrong, and return its place in the copy."""
    for sequence in range(use.sequences):
        line = sequence * (1 + width)
        copy[line] = mark = cast(advance(marks, sequence * mark_stride)[0], "int64")
        if not 0 <= mark <= width * use.page_size - use.after:
            return line
        start, end = maximum(mark - use.before, 0), mark + use.after
        for entry in range(start // use.page_size, -(-end // use.page_size) if start < end else 0):
            given = advance(page_table, sequence * strides[0] + entry * strides[1])
            copy[line + 1 + entry] = page = cast(given[0], "int64")
            if not 0 <= page < use.pages:
                return line + 1 + entry
    return _NO_FAULT


_COPY_TABLE = Native(copy_table, holds_gil=True)


@functools.cache
def _copier(entries: np.dtype[Any], marks: np.dtype[Any]) -> Callable[..., int]:
    return _COPY_TABLE.entry_point(
        Use, int, (tuple, int, int), int, entries.name, marks.name, "int64"
    )


def check_paging(op: str, page_size: int, **indices: Array) -> None:
    """The checks that need no data."""
    if not page_size:
        raise ValueError(f"{op}: the pages hold 0 tokens, expected at least 1")
    for name, x in indices.items():
        if x.dtype.kind not in "iu":
            raise TypeError(f"{op}: {name} has dtype {x.dtype}, expected an integer")


def checked_table(op: str, name: str, use: Use, page_table: Array, marks: Array) -> Array:
    """The checked copy of a page table, and of the marks that are called `name`."""
    width, run = page_table.shape[1], _copier(page_table.dtype, marks.dtype)
    copy = np.empty(use.sequences * (1 + width), _INDEX)
    fault = run(use, width, page_table.strides, *marks.strides, page_table, marks, copy)
    if fault == _NO_FAULT:
        return copy
    sequence, place = divmod(fault, 1 + width)
    if place:
        got = f"page_table[{sequence}, {place - 1}] is {page_table[sequence, place - 1]}"
        raise IndexError(f"{op}: {got}, expected the index of one of {use.pages} pages")
    room = f"page_table has room for {width} pages of {use.page_size} tokens"
    new = f", and {use.after} are new" if use.after else ""
    expected = f"expected 0 to {width * use.page_size - use.after}: {room}{new}"
    raise ValueError(f"{op}: {name}[{sequence}] is {marks[sequence]}, {expected}")
