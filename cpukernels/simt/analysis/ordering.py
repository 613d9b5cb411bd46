"""Which accesses happen before which: barriers, `syncwarp`, and fences and locks with atomics.

Time counts the instructions that touch memory. Thread p's access at time t comes before what q
does now if p is q; or they have since met at a barrier or a `syncwarp`; or p has *published* it
(a fence and then an atomic, or the release of a lock) and q's *horizon* has passed t. A horizon
grows when an atomic reads a location on which someone has published.
"""

from typing import Any

import numpy as np

from cpukernels.simd import Span, inline
from cpukernels.simt.engine.lanes import Batch, Group, by_warp
from cpukernels.simt.engine.native import native

# The columns of a lane's row. Those in pairs are for its own block and for the whole device.
FENCED, PUBLISHED, HORIZON, SYNCED, COLUMNS = 0, 2, 4, 5, 6


class Clocks:
    """The times that a batch's threads know of."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.lanes = np.zeros((batch.size, COLUMNS), np.int64)
        # SYNCED is the time of the last barrier, and PUBLISHED what a member has published of it.
        self.blocks = np.zeros((batch.blocks, COLUMNS), np.int64)
        self.warps = np.zeros((batch.warps, COLUMNS), np.int64)
        self.pairs: Any = None  # when a lane last met each lane of its warp, under a partial mask
        self.has_fenced = False

    def barrier(self, group: Group, now: int) -> None:
        self.blocks[slice(None) if group.is_whole else group.block, SYNCED] = now
        self._share(group, group.block)

    def syncwarp(self, group: Group, mask: Any, now: int) -> None:
        size = self.batch.warp_size
        self._share(group, group.warp)
        if (mask == 2**size - 1).all():
            self.warps[group.warp, SYNCED] = now
            return
        if self.pairs is None:
            self.pairs = np.zeros((self.batch.size, size), np.int64)
        named = group.spread(mask)[:, None] >> np.arange(size, dtype=np.uint64) & 1 != 0
        # Those who meet pass on what they know, which the first of them gathers.
        leader = group.lanes - group.laneid + named.argmax(axis=1)
        np.minimum(leader, self.batch.size - 1, out=leader)
        known = np.zeros_like(self.pairs)
        np.maximum.at(known, leader, self.pairs[group.lanes])
        present = by_warp(group, np.True_)[group.warp]
        self.pairs[group.lanes] = np.where(named & present, now, known[leader])

    def fence(self, group: Group, whole_device: bool, now: int) -> None:
        self.lanes[group.lanes, FENCED : FENCED + 1 + whole_device] = now
        self.has_fenced = True

    def _share(self, group: Group, team: Any) -> None:
        """Threads that meet take on each other's fences and horizons."""
        if self.has_fenced:
            starts = np.flatnonzero(np.diff(team, prepend=-1))
            sizes = np.diff(starts, append=group.size)
            for column in (FENCED, FENCED + 1, HORIZON):
                latest = np.maximum.reduceat(self.lanes[group.lanes, column], starts)
                self.lanes[group.lanes, column] = np.repeat(latest, sizes)


@inline
def _raise_to(table: Span, index: int, time: int) -> None:
    table[index] = max(table[index], time)


@native
def hand_over(
    cells: Span,
    changed: Span,
    lanes: Span,
    count: int,
    swaps: int,
    now: int,
    first_thread: int,
    block_of: Span,
    warp_of: Span,
    clocks: Span,
    blocks: Span,
    warps: Span,
    published: Span,
    locations: Span,
    time_bits: int,
) -> int:
    """Acquire and release through atomics, and return whether anything has been released here.

    A location holds the latest time published on it and, above that, 1 + the thread that last
    swapped a value in. The same thread's next swap is the release of a lock, which needs no fence.
    """
    released = 0
    for i in range(count):
        lane, at = lanes[i], cells[i]
        holder, latest = locations[at] >> time_bits, locations[at] & (1 << time_bits) - 1
        me, block, warp = lane * COLUMNS, block_of[lane] * COLUMNS, warp_of[lane] * COLUMNS
        _raise_to(clocks, me + HORIZON, latest)
        if swaps and changed[i]:
            unlocks = holder == first_thread + lane + 1
            holder = 0 if unlocks else first_thread + lane + 1
            if unlocks:
                clocks[me + FENCED] = clocks[me + FENCED + 1] = now
        for scope in range(2):
            time = clocks[me + FENCED + scope]
            clocks[me + PUBLISHED + scope] = time
            _raise_to(blocks, block + PUBLISHED + scope, min(time, blocks[block + SYNCED]))
            _raise_to(warps, warp + PUBLISHED + scope, min(time, warps[warp + SYNCED]))
        _raise_to(published, block_of[lane], clocks[me + FENCED + 1])
        latest = max(clocks[me + FENCED], clocks[me + HORIZON])
        locations[at] = holder << time_bits | latest
        released |= latest > 0
    return released


@inline
def distance(other: int, lane: int, view: Any) -> int:
    """0 for the lane itself, 1 within its warp, 2 within its block, and 3 beyond."""
    thread_of, laneid, block_size, warp_size = view[0]
    if other == lane:
        return 0
    if not 0 <= other - lane + thread_of[lane] < block_size:
        return 3
    return 1 if 0 <= other - lane + laneid[lane] < warp_size else 2


@inline
def comes_before(other: int, time: int, lane: int, view: Any) -> bool:
    """Whether what lane `other` did then is ordered before now. It may lie outside the batch."""
    _, laneid, block_size, warp_size = view[0]
    block_of, warp_of, size, first_thread = view[1]
    clocks, blocks, warps, pairs, has_pairs, published = view[2]
    apart = distance(other, lane, view)
    if apart == 0 or (apart < 3 and time < blocks[block_of[lane] * COLUMNS + SYNCED]):
        return True
    if apart == 1:
        if time < warps[warp_of[lane] * COLUMNS + SYNCED]:
            return True
        if has_pairs and time < pairs[lane * warp_size + other - lane + laneid[lane]]:
            return True
    if time >= clocks[lane * COLUMNS + HORIZON]:
        return False
    if not 0 <= other < size:  # of other batches, only each block's latest time is kept
        return time < published[(first_thread + other) // block_size]
    column = PUBLISHED + (apart == 3)
    by_team = max(
        blocks[block_of[other] * COLUMNS + column], warps[warp_of[other] * COLUMNS + column]
    )
    return time < max(clocks[other * COLUMNS + column], by_team)
