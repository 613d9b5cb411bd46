"""`paged_append`: new keys and values go into their pages."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cpukernels.dispatch.algorithm import Algorithm, Schedule
from cpukernels.dispatch.family import Family
from cpukernels.dispatch.settings import Settings
from cpukernels.loops.copy import Conversion, convert_block, copy_block
from cpukernels.loops.matrix import Matrix, corner
from cpukernels.ops.attention.pages import Use, check_paging, checked_table, line_of
from cpukernels.ops.attention.problem import match_axes
from cpukernels.runtime.arrays import Array, Result, as_array, as_target, element_of
from cpukernels.runtime.dtypes import common_float
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import Span, inline, minimum, traced

_OP = "paged_append"
_BYTES_A_CYCLE = 8


class Move(NamedTuple):
    """The keys or the values. Strides are in bytes."""

    width: int
    source: tuple[int, ...]
    target: tuple[int, ...]
    copy: int = 0  # the address of a `copy_block` routine


class Append(NamedTuple):
    """The kernel's parameters. Each sequence gets `use.after` new tokens."""

    use: Use
    heads: int
    table_width: int
    moves: tuple[Move, ...]


class Appending(NamedTuple):
    """The problem."""

    append: Append
    conversions: tuple[Conversion, ...]
    bytes: int
    flops: int = 0
    results: tuple[Result, ...] = ()
    exotic: bool = False


@traced
def _matrix(data: Span, strides: tuple[int, ...], first: int, head: int) -> Matrix:
    return Matrix(data + (first * strides[0] + head * strides[1]), *strides[2:])


@inline
def _task(index: int, _: Span, append: Append, table: Span, sources: Any, targets: Any) -> None:
    """One head of the keys or the values. Of sequences that name one slot, the last thus wins."""
    which, head = divmod(index, append.heads)
    use, move = append.use, append.moves[which]
    for sequence in range(use.sequences):
        new, done = _matrix(sources[which], move.source, sequence, head), 0
        start, pages = line_of(table, append.table_width, sequence)
        while done < use.after:
            entry, slot = divmod(start + done, use.page_size)
            count = minimum(use.after - done, use.page_size - slot)
            page = _matrix(targets[which], move.target, pages[entry], head)
            copy_block(move.copy, count, move.width, corner(new, done, 0), corner(page, slot, 0), 0)
            done += count


@kernel
def append_rows(
    team: Team, append: Append, table: Span, k: Span, v: Span, ks: Span, vs: Span
) -> None:
    """Copy `k` and `v` into the pages `ks` and `vs`, a page's run of tokens at a time."""
    parallel(team, 2 * append.heads, _task, (append, table, (k, v), (ks, vs)))


def _conversion(source: Array, target: Array) -> Conversion:
    if source.dtype == target.dtype:  # move the bits, whatever they mean
        return Conversion(*[f"uint{8 * source.itemsize}"] * 2)
    return Conversion(element_of(source.dtype) or "", element_of(target.dtype) or "")


def _analyse(
    k_pages: Array, v_pages: Array, page_table: Array, starts: Array, k: Array, v: Array, _: None
) -> Appending:
    common_float(_OP, k_pages=k_pages, v_pages=v_pages, k=k, v=v)
    n = match_axes(
        _OP,
        k_pages=(k_pages, "P Hkv page_size D"),
        v_pages=(v_pages, "P Hkv page_size Dv"),
        page_table=(page_table, "B n"),
        starts=(starts, "B"),
        k=(k, "B Hkv L D"),
        v=(v, "B Hkv L Dv"),
    )
    check_paging(_OP, n["page_size"], page_table=page_table, starts=starts)
    pairs = (k, k_pages), (v, v_pages)
    moves = tuple(Move(new.shape[-1], new.strides, pages.strides) for new, pages in pairs)
    append = Append(Use(n["B"], n["P"], n["page_size"], 0, n["L"]), n["Hkv"], n["n"], moves)
    nbytes = sum(new.nbytes + new.size * pages.itemsize for new, pages in pairs)
    return Appending(append, tuple(_conversion(*pair) for pair in pairs), nbytes)


def _copy(p: Appending, _: Settings) -> Schedule:
    def bind(threads: int) -> Launch:
        routines = map(convert_block.address, p.conversions)
        moves = tuple(x._replace(copy=y) for x, y in zip(p.append.moves, routines, strict=True))
        elements = ("int64", *["uint8"] * 4)
        run = append_rows.bind(p.append._replace(moves=moves), elements, threads)
        checked = partial(checked_table, _OP, "starts", p.append.use)
        return lambda ks, vs, table, starts, k, v: run(checked(table, starts), k, v, ks, vs)

    return Schedule(p.bytes / _BYTES_A_CYCLE, bind, tasks=2 * p.append.heads)


APPEND = Family(_OP, _analyse, Algorithm("copy", _copy), any_strides=True)


def _ready(new: Array, pages: Array, other_pages: Array) -> tuple[Array, Array]:
    """New rows that no write can reach, and pages in this machine's byte order."""
    if not pages.dtype.isnative and new.dtype.kind not in "biuc":
        native = pages.dtype.newbyteorder()
        return new.astype(pages.dtype).view(native), pages.view(native)
    shares = np.may_share_memory(new, pages) or np.may_share_memory(new, other_pages)
    return new.copy() if shares else new, pages


@APPEND.operator
def paged_append(
    k_pages: Array,
    v_pages: Array,
    page_table: ArrayLike,
    starts: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    algo: str | None = None,
) -> None:
    """Write new keys and values into the pages that `paged_attention` reads, in place.

    Parameters
    ----------
    k_pages, v_pages : ndarray
        (P, Hkv, page_size, D) and (P, Hkv, page_size, Dv), of any float types.
    page_table : array_like
        (B, n) integers, as for `paged_attention`. Only the new tokens' entries are read.
    starts : array_like
        (B,) integers: the position of each sequence's first new token.
    k, v : array_like
        (B, Hkv, L, D) and (B, Hkv, L, Dv). They are rounded to the pages' types. If two sequences
        name the same slot of a page, the later one's token stays.
    algo : str, optional
        One of `algorithms(paged_append)`.

    Raises
    ------
    IndexError
        If an entry that is needed is negative, or `P` or more. Nothing is written then.
    ValueError
        If a start is negative, or the new tokens pass the table's end. Nor is anything then.

    Examples
    --------
    >>> k_pages, v_pages = np.zeros((2, 2, 1, 2, 1))
    >>> new = np.array([7.0, 8.0]).reshape(1, 1, 2, 1)
    >>> ck.paged_append(k_pages, v_pages, [[1, 0]], [1], new, -new)
    >>> k_pages.ravel()
    array([8., 0., 0., 7.])
    """
    keys, values = as_target(k_pages, _OP, "k_pages"), as_target(v_pages, _OP, "v_pages")
    k, keys = _ready(as_array(k, _OP), keys, values)
    v, values = _ready(as_array(v, _OP), values, keys)
    APPEND.run(
        (keys, values, page_table, starts, k, v),
        (),
        None,
        algo,
        (k_pages, v_pages, page_table, starts, k, v),
    )
