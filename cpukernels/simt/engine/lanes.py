"""The threads that run together: a batch of whole blocks, and the groups that branches cut it into.

A lane is a thread's number within its batch. Blocks follow each other without gaps.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cpukernels.runtime.cached import cached_property
from cpukernels.simd import Span
from cpukernels.simt.engine.buffer import Buffer
from cpukernels.simt.engine.launch import Launch
from cpukernels.simt.engine.native import native
from cpukernels.simt.engine.result import Thread
from cpukernels.simt.engine.undefined import Undefined
from cpukernels.simt.ir.program import Const, Number


class Places(NamedTuple):
    """Where each lane of a batch stands."""

    lane: Any
    block: Any  # within the batch
    thread: Any  # within the block
    warp: Any  # within the batch
    laneid: Any


@functools.lru_cache(maxsize=8)
def _places(blocks: int, block_size: int, warp_size: int) -> Places:
    lane = np.arange(blocks * block_size)
    block, thread = np.divmod(lane, block_size)
    warp = block * -(-block_size // warp_size) + thread // warp_size
    return Places(lane, block, thread, warp, thread % warp_size)


class Batch:
    def __init__(self, launch: Launch, first_block: int, blocks: int) -> None:
        self.launch, self.first_block, self.blocks = launch, first_block, blocks
        self.warp_size = launch.device.warp_size
        self.places = _places(blocks, launch.block_size, self.warp_size)
        self.size, self.warps = blocks * launch.block_size, int(self.places.warp[-1]) + 1
        self.first_thread = first_block * launch.block_size
        self.buffers: list[Buffer] = launch.buffers_for(blocks)
        # Each variable over all lanes. It is stale for the lanes whose group holds its own copy.
        self.home: dict[Number, Any] = dict(launch.parameters)
        self.undefined = Undefined()


class Group(dict[Number, Any]):
    """Lanes that stand at the same place, and their values. Those not yet used stay at home."""

    __hash__ = None

    def __init__(self, batch: Batch, lanes: Any) -> None:
        self.batch, self.lanes, self.size = batch, lanes, len(lanes)  # lanes ascend
        self.is_whole = self.size == batch.size
        self._fetched: dict[Number, Any] = {}
        self._bases: dict[int, Any] = {}
        self._warps = batch.warps if self.is_whole else 0
        # If it is one side of a branch: the lanes and warps before that, and its positions in them.
        self._origin: tuple[Any, int, Any] | None = None

    def __missing__(self, number: Number) -> Any:
        if isinstance(number, Const):
            return number.value
        value = self.batch.home[number]
        if value.ndim and not self.is_whole:
            value = value.take(self.lanes, 0)
        self[number] = self._fetched[number] = value
        return value

    def pick(self, values: Any) -> Any:
        """These lanes' part of an array over the batch."""
        return values if self.is_whole else values.take(self.lanes)

    def spread(self, value: Any) -> Any:
        """A value as a contiguous array, even if all lanes agree."""
        return np.ascontiguousarray(value) if value.ndim else np.full(self.size, value)

    @cached_property
    def block(self) -> Any:
        return self.pick(self.batch.places.block)

    @cached_property
    def warp(self) -> Any:
        return self.pick(self.batch.places.warp)

    @cached_property
    def laneid(self) -> Any:
        return self.pick(self.batch.places.laneid)

    @property
    def warps(self) -> int:
        """How many warps have a lane here."""
        if not self._warps:
            self._warps = count_runs(self.warp)
        return self._warps

    def local_bases(self, stride: int) -> Any:
        """Where each lane has its copy of a local buffer."""
        if -stride not in self._bases:
            self._bases[-stride] = self.lanes * stride
        return self._bases[-stride]

    def shared_bases(self, stride: int) -> Any:
        """Where each lane's block has its copy of a shared buffer."""
        if stride not in self._bases:
            self._bases[stride] = self.block * stride
        return self._bases[stride]

    def thread(self, position: int) -> Thread:
        return self.batch.launch.thread(self.batch.first_thread + int(self.lanes[position]))

    def own(self) -> Iterable[tuple[Number, Any]]:
        """The values that home does not have."""
        fetched = self._fetched
        return [(key, value) for key, value in self.items() if fetched.get(key) is not value]

    def split(self, chosen: Any, *live: frozenset[Number]) -> tuple[Group, Group]:
        """The lanes where `chosen` is true and the others, each with the values that it needs."""
        batch, size, own = self.batch, self.size, self.own()
        if self.is_whole:  # so that what the parts do not touch is never copied
            batch.home.update(own)
            own = []
        table = np.empty((5, size + 3), np.int64)
        _partition(chosen.view(np.uint8), self.lanes, size, batch.places.warp, table)
        count, *warps = table[4, :3].tolist()
        parts = []
        for side, length in enumerate((count, size - count)):
            part, positions = Group(batch, table[2 + side, :length]), table[side, :length]
            part._warps = warps[side]
            if 16 * length < size:  # a few that leave a loop must keep nothing large alive
                part.lanes = part.lanes.copy()
            else:
                part._origin = (self.lanes, self.warps, positions)
            for key, value in own:
                if key in live[side]:
                    part[key] = value.take(positions, 0) if value.ndim else value
            parts.append(part)
        return parts[0], parts[1]


@native
def _partition(chosen: Span, lanes: Span, count: int, warp_of: Span, table: Span) -> None:
    """Fill five rows: both sides' positions, both sides' lanes, and three counts.

    Each lane is written to both sides and kept by one, since a branch here would be mispredicted.
    """
    row = count + 3
    yes = no = yes_warps = no_warps = 0
    yes_last = no_last = -1
    for i in range(count):
        taken, lane = 1 if chosen[i] else 0, lanes[i]
        warp = warp_of[lane]
        table[yes] = table[row + no] = i
        table[2 * row + yes] = table[3 * row + no] = lane
        yes_warps += taken & (warp != yes_last)
        no_warps += (1 - taken) & (warp != no_last)
        yes_last += (warp - yes_last) & -taken
        no_last += (warp - no_last) & (taken - 1)
        yes, no = yes + taken, no + 1 - taken
    table[4 * row], table[4 * row + 1], table[4 * row + 2] = yes, yes_warps, no_warps


def count_runs(values: Any) -> int:
    return int(np.count_nonzero(values[1:] != values[:-1])) + (len(values) > 0)


def _identical(scalar: Any, other: Any) -> bool:
    return scalar is other or (not other.ndim and scalar.tobytes() == other.tobytes())


def merge(groups: Sequence[Group], live: frozenset[Number]) -> Group:
    """Reconverge."""
    if len(groups) == 1:
        return groups[0]
    batch, one, two = groups[0].batch, groups[0]._origin, groups[1]._origin
    positions = None
    if len(groups) == 2 and one and two and one[0] is two[0]:  # the usual end of an `if`
        merged, positions = Group(batch, one[0]), (one[2], two[2])
        merged._warps = one[1]
    else:
        merged = Group(batch, np.sort(np.concatenate([g.lanes for g in groups]), kind="stable"))
    changes: dict[Number, list[tuple[Group, Any]]] = {}
    for group in groups:
        for key, value in group.own():
            if key in live:
                changes.setdefault(key, []).append((group, value))
    for key, parts in changes.items():
        first, in_all = parts[0][1], len(parts) == len(groups)
        if in_all and not first.ndim and all(_identical(first, x) for _, x in parts[1:]):
            merged[key] = first  # a loop's counter stays one scalar
        elif in_all and positions:
            merged[key] = joined = np.empty((merged.size, *key.shape), key.dtype)
            joined[positions[0]], joined[positions[1]] = first, parts[1][1]
        else:
            whole = np.empty((batch.size, *key.shape), key.dtype)
            whole[...] = batch.home.get(key, 0)
            for group, value in parts:
                whole[group.lanes] = value
            batch.home[key] = whole
    return merged


def by_warp(group: Group, values: Any) -> Any:
    """A table with a row for each warp of the batch and a column for each lane. The rest is 0."""
    batch = group.batch
    if group.size == batch.warps * batch.warp_size:
        return group.spread(values).reshape(batch.warps, batch.warp_size)
    table = np.zeros((batch.warps, batch.warp_size), values.dtype)
    table[group.warp, group.laneid] = values
    return table


def as_masks(table: Any) -> Any:
    """Each row of truth values as the bits of a uint64."""
    packed = np.packbits(table, axis=-1, bitorder="little")
    return packed.view(f"<u{packed.shape[-1]}")[..., 0].astype(np.uint64)


def ballot(group: Group, predicate: Any = np.True_) -> Any:
    """For each lane, the mask of its warp's lanes in this group where the predicate holds."""
    return as_masks(by_warp(group, predicate))[group.warp]


def peers(group: Group, keys: Any) -> Any:
    """For each lane, the mask of its warp's lanes in this group that have the same key."""
    if not keys.ndim:
        return ballot(group)
    return as_masks(by_warp(group, keys)[group.warp] == keys[:, None]) & ballot(group)
