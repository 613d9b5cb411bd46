"""Page tables: their check, before any page is read or written, and the kernel that appends.

Kernels read a checked copy of the table, which no later write can reach. It has a line of int64 for
each sequence: a mark, which is its length or start, and then the entries. Unused ones are unset.
"""

from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.cost import MEMORY_BYTES
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.copy import Conversion, CopyBlock, bits, convert_block
from cpukernels.loops.matrix import Matrix, corner
from cpukernels.ops.attention.growing import Strided
from cpukernels.runtime.arrays import Array, Result
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import STATUS, Launch, Slot, sequence, temporary
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, advance, cast, cdiv, inline, maximum, minimum, size_of, traced


class Paging(NamedTuple):
    """A paged cache. Each sequence uses the tokens from `before` its mark to `after` it."""

    sequences: int
    pages: int
    page_size: int
    width: int  # entries in a line of the copy: at least as many as in the table
    before: int
    after: int

    @property
    def nbytes(self) -> int:
        """The size of the checked copy."""
        return 8 * self.sequences * (1 + self.width)


@kernel
def copy_table(
    _: Team, p: Paging, sizes: Span, page_table: Span, marks: Span, copy: Span, status: Span
) -> None:
    """Copy the marks and the needed entries. At a wrong one, report its place in the copy + 1."""
    width, row_stride, column_stride, mark_stride = sizes[0], sizes[1], sizes[2], sizes[3]
    for item in range(p.sequences):
        line = item * (1 + p.width)
        copy[line] = mark = cast(advance(marks, item * mark_stride)[0], "int64")
        if not 0 <= mark <= width * p.page_size - p.after:
            status[0] = line + 1
            return
        start, end = maximum(mark - p.before, 0), mark + p.after
        for entry in range(start // p.page_size, cdiv(end, p.page_size) if start < end else 0):
            given = advance(page_table, item * row_stride + entry * column_stride)
            copy[line + 1 + entry] = page = cast(given[0], "int64")
            if not 0 <= page < p.pages:
                status[0] = line + 1 + entry + 1
                return


@traced
def mark_and_pages(copy: Span, width: int, item: int) -> tuple[Any, Span]:
    """Find a sequence's mark and its entries in a checked copy."""
    line = copy + item * (1 + width)
    return line[0], line + 1


def check_table(
    op: str, name: str, p: Paging, entries: Strided, marks: Strided, copy: Slot
) -> Launch:
    """Make the launch of `copy_table`, which raises at a fault. The marks are called `name`."""

    def fault(status: int, _sizes: Any, page_table: Array, given: Array, *_: Any) -> None:
        (item, place), width = divmod(status - 1, 1 + p.width), page_table.shape[1]
        if place:
            got = f"page_table[{item}, {place - 1}] is {page_table[item, place - 1]}"
            raise IndexError(f"{op}: {got}, expected the index of one of {p.pages} pages")
        room = f"page_table has room for {width} pages of {p.page_size} tokens"
        new = f", and {p.after} are new" if p.after else ""
        expected = f"expected 0 to {width * p.page_size - p.after}: {room}{new}"
        raise ValueError(f"{op}: {name}[{item}] is {given[item]}, {expected}")

    launch = copy_table.bind(p, ("int64", entries.element, marks.element, "int64", "int64"))
    sizes = entries.shape[1], *entries.strides, *marks.strides
    return launch.on(sizes, entries.slot, marks.slot, copy, STATUS).raising(fault)


class AppendParameters(NamedTuple):
    """The way of `paging.after` keys or values of each sequence into their pages."""

    paging: Paging
    heads: int
    width: int
    copy: CopyBlock
    source: tuple[int, ...]  # strides, in bytes
    target: tuple[int, ...]


@kernel
def append_rows(team: Team, p: AppendParameters, table: Span, new: Span, pages: Span) -> None:
    """Copy keys or values into their pages, a page's run of tokens at a time."""
    parallel(team, p.heads, _append_head, (p, table, new, pages))


@inline
def _append_head(
    head: int, _: Span, p: AppendParameters, table: Span, new: Any, pages: Any
) -> None:
    """Append one head. Of sequences that name one slot, the last wins."""
    for item in range(p.paging.sequences):
        rows, done = _matrix(new, p.source, item, head), 0
        start, entries = mark_and_pages(table, p.paging.width, item)
        while done < p.paging.after:
            entry, slot = divmod(start + done, p.paging.page_size)
            count = minimum(p.paging.after - done, p.paging.page_size - slot)
            page = _matrix(pages, p.target, entries[entry], head)
            p.copy(count, p.width, corner(rows, done, 0), corner(page, slot, 0))
            done += count


@traced
def _matrix(data: Span, strides: tuple[int, ...], first: int, head: int) -> Matrix:
    return Matrix(data + (first * strides[0] + head * strides[1]), *strides[2:])


class Append(NamedTuple):
    """The problem of `paged_append`, with its arrays in the order of its arguments."""

    paging: Paging
    arrays: tuple[Strided, ...]
    bytes: int
    flops: int = 0
    results: tuple[Result, ...] = ()
    exotic: bool = False


def append(p: Append, _: Settings) -> Schedule:
    """Plan the check, and a copy each for the keys and the values."""
    k_pages, v_pages, entries, starts, k, v = p.arrays
    heads, table = k.shape[1], temporary(p.paging.nbytes)

    def copy(new: Strided, pages: Strided, threads: int) -> Launch:
        same = new.element == pages.element  # then move the bits, whatever they mean
        kinds = bits(size_of(new.element)) if same else Conversion(new.element, pages.element)
        way = new.shape[-1], convert_block.of(kinds), new.strides, pages.strides
        parameters = AppendParameters(p.paging, heads, *way)
        launch = append_rows.bind(parameters, ("int64", "uint8", "uint8"), threads)
        return launch.on(table, new.slot, pages.slot)

    def bind(threads: int) -> Launch:
        check = check_table("paged_append", "starts", p.paging, entries, starts, table)
        return sequence(check, copy(k, k_pages, threads), copy(v, v_pages, threads))

    return Schedule(p.bytes / MEMORY_BYTES, bind, tasks=heads)
