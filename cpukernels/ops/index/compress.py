"""The algorithms of `compress`. Only the data tell the result's shape, so each has two launches.

`stream` packs a contiguous line in two passes over the condition. The first counts what each chunk
keeps, which gives the result's size and each chunk's place in it. In the second, every chunk packs
its own part. The others list the positions that are kept in the same way, and then gather them.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from cpukernels.dispatch.algorithm import Hosted, Run, Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.loops.axes import axes_table
from cpukernels.loops.copy import bits
from cpukernels.ops.index.driver import Propose, bind_blocks, schedule
from cpukernels.ops.index.plan import Indexed, gather_at
from cpukernels.runtime.arrays import Array, Result, element_of, result_for
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, Table, arguments, sequence
from cpukernels.runtime.results import new_array
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import Span, cdiv, inline, iota, load, minimum, native_lanes, traced
from cpukernels.simd.compress import count_true, lowest_bit, mask_bits, store_packed

CHUNK = 1 << 15
_WORD = 64  # conditions that make one integer of bits
_SPARSE = 32  # with less than one in so many kept, go bit by bit: at 1% that is twice as fast


class Packing(NamedTuple):
    """What is packed, fixed at compile time: the items of a line, or else their positions."""

    element: str
    positions: bool

    @property
    def lanes(self) -> int:
        return min(native_lanes(self.element), 16)


class _Line(NamedTuple):
    packing: Static[Packing | None]  # None for counting
    length: int
    chunks: int


@inline
def _count_chunk(chunk: int, _: Span, line: _Line, condition: Span, starts: Span) -> None:
    first, end = chunk * CHUNK, minimum((chunk + 1) * CHUNK, line.length)
    count = 0
    for i in range(first, end & -_WORD, _WORD):
        count += count_true(load(condition, i, lanes=_WORD))
    for i in range(end & -_WORD, end):
        count += condition[i]
    starts[chunk + 1] = count


@kernel
def count_chunks(team: Team, line: _Line, condition: Span, starts: Span) -> None:
    """`starts[c]` becomes the number of true conditions before chunk c."""
    parallel(team, line.chunks, _count_chunk, (line, condition, starts))
    starts[0] = 0
    for chunk in range(line.chunks):
        starts[chunk + 1] += starts[chunk]


@traced
def _items(packing: Packing, x: Span, i: int) -> Any:
    if packing.positions:
        return iota("int64", packing.lanes) + i
    return load(x, i, lanes=packing.lanes)


@traced
def _item(packing: Packing, x: Span, i: int) -> Any:
    return i if packing.positions else x[i]


@inline
def _pack_chunk(
    chunk: int, _: Span, line: _Line, condition: Span, starts: Span, x: Span, out: Span
) -> None:
    """Pack whole vectors while they fit in this chunk's part, and then bit by bit."""
    packing, i, end = line.packing, chunk * CHUNK, minimum((chunk + 1) * CHUNK, line.length)
    n, room = starts[chunk], starts[chunk + 1]
    if (room - n) * _SPARSE > end - i:
        while i + packing.lanes <= end and n + packing.lanes <= room:
            kept = load(condition, i, lanes=packing.lanes)
            n += store_packed(out, n, _items(packing, x, i), kept)
            i += packing.lanes
    while i < end:
        whole = i + _WORD <= end
        word = mask_bits(load(condition, i, lanes=_WORD)) if whole else int(condition[i])
        while word and n < room:
            out[n] = _item(packing, x, i + lowest_bit(word))
            n, word = n + 1, word & (word - 1)
        i += _WORD if whole else 1


@kernel
def pack_chunks(team: Team, line: _Line, condition: Span, starts: Span, x: Span, out: Span) -> None:
    """Pack each chunk into its place, which `count_chunks` has found."""
    parallel(team, line.chunks, _pack_chunk, (line, condition, starts, x, out))


def _passes(packing: Packing, length: int, threads: int) -> tuple[Launch, Launch]:
    """Bind the counting and the packing."""
    chunks, element = cdiv(length, CHUNK), packing.element
    counted, packed = (_Line(Static(each), length, chunks) for each in (None, packing))
    count = count_chunks.bind(counted, ("bool", "int64"), threads)
    return count, pack_chunks.bind(packed, ("bool", "int64", element, element), threads)


def bind_stream(packing: Packing, dtype: Any, length: int, threads: int, *shape: int) -> Hosted:
    """Make a run from `length` contiguous bools, and as many items, to those that are kept.

    `shape` is the result's, with -1 for their number, unless it has one axis.
    """
    return Hosted(_stream, *_passes(packing, length, threads), cdiv(length, CHUNK), dtype, shape)


def _stream(
    count: Any, pack: Any, chunks: int, dtype: Any, shape: Any, condition: Array, x: Array | None
) -> Array:
    starts = np.empty(chunks + 1, np.int64)
    count(condition, starts)
    out = np.empty(starts.item(chunks), dtype)
    pack(condition, starts, x, out)
    return out.reshape(shape) if len(shape) > 1 else out


class Selection(NamedTuple):
    """The first `length` conditions choose among the slices of x along `axis`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    axis: int
    length: int
    exotic: bool
    bytes: int  # if half are kept
    flops: int = 0
    results: tuple[Result, ...] = ()

    def result_shape(self, kept: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], kept, *self.shape[self.axis + 1 :])

    def gather(self, kept: int) -> Indexed:
        """The gather of so many slices, by a list of their positions."""
        positions = tuple(8 * (axis == self.axis) for axis in range(len(self.shape)))
        result = result_for("compress", self.result_shape(kept), self.dtype)
        return gather_at("compress", self, self.axis, positions, result)

    @property
    def typical(self) -> Indexed:
        return self.gather(max(self.length // 2, 2))


def analyse_compress(condition: Array, x: Array, _: None, axis: int) -> Selection:
    """Describe a call whose arguments `compress` has checked."""
    length, exotic = condition.shape[0], element_of(x.dtype) is None
    nbytes = length + x.nbytes // max(x.shape[axis], 1) * length * 3 // 2
    return Selection(x.shape, x.strides, x.dtype, axis, length, exotic, nbytes)


def is_one_line(p: Selection) -> str | None:
    """`stream` is legal for one contiguous line."""
    if p.result_shape(1) != (1,) * len(p.shape) or p.strides[p.axis] != p.dtype.itemsize:
        return "x is not one contiguous line"
    return None


def streaming(p: Selection, _: Settings) -> Schedule:
    """Plan `stream`."""
    packing = Packing(bits(p.dtype.itemsize).source, positions=False)

    def bind(threads: int) -> Run:
        return bind_stream(packing, p.dtype, p.length, threads, *p.result_shape(-1))

    tasks = cdiv(p.length, CHUNK)
    return Schedule(p.bytes / 12, bind, tasks=tasks, layout={"lanes": packing.lanes})


def by_positions(propose: Propose, p: Selection, _: Settings) -> Schedule:
    """Plan to list the positions that are kept, and gather them."""
    typical, (routine, kinds, cost) = schedule(propose, p.typical), propose(p.typical)

    def bind(threads: int) -> Run:
        listers = threads if p.length > 2 * CHUNK else 1
        count, pack = _passes(Packing("int64", positions=True), p.length, listers)
        condition, positions = arguments(2)
        starts = positions.plus(8 * p.length)
        list_kept = sequence(
            count.on(condition, starts), pack.on(condition, starts, None, positions)
        )
        # Extents and strides are linear in the number kept, so a new one needs no new plan.
        two, three = (axes_table(p.gather(kept).axes) for kept in (2, 3))
        walk = bind_blocks(p.typical, routine.of(kinds), threads)
        return Hosted(
            _gather_kept, list_kept, walk, two, three, p.axis, p.length + cdiv(p.length, CHUNK) + 1
        )

    workspace = Workspace(shared=8 * p.length)
    return Schedule(cost + p.length + 3000, bind, workspace, typical.tasks, typical.layout)


def _gather_kept(
    list_kept: Any,
    walk: Any,
    two: Table,
    three: Table,
    axis: int,
    words: int,
    condition: Array,
    x: Array,
) -> Array:
    positions = np.empty(words, np.int64)  # the chunks' starts follow, and end with the total
    list_kept(condition, positions)
    kept = positions.item(-1)
    out = new_array((*x.shape[:axis], kept, *x.shape[axis + 1 :]), x.dtype)
    walk(_axes_for(kept, two, three), x, positions, out)
    return out


@functools.lru_cache(maxsize=256)
def _axes_for(kept: int, two: Table, three: Table) -> Array:
    return np.array([a + (kept - 2) * (b - a) for a, b in zip(two, three, strict=True)], np.int64)
