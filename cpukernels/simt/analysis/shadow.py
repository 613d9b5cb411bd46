"""What the race check keeps of earlier accesses, and its compiled loop.

Each cell of memory remembers two records of each kind of access, chosen to be far apart, so that
a later access is seldom ordered after both and yet not after all. A record is 0 or one int64,
whose fields are as wide as the launch needs:

    thread | reference | harmless | time

`harmless` marks a write that left the value as it was. The records lie in six planes, each made
when it is first needed. If they would take too much memory, several cells share one slot, and the
latest to be touched makes the check forget the others.
"""

from typing import Any

import numpy as np

from cpukernels.simd import Span, inline
from cpukernels.simt.analysis.ordering import comes_before, distance
from cpukernels.simt.engine.buffer import Buffer
from cpukernels.simt.engine.native import native

LOAD, STORE, ATOMIC = range(3)
_MOST_TIMES_THE_BUFFER = 6
_ALWAYS_AFFORDABLE = 2**24  # bytes
_ABSENT = np.zeros(1, np.int64)


class Shadow:
    """The shadow memory of a buffer, in cells as large as its smallest access so far."""

    def __init__(self, buffer: Buffer, grain: int) -> None:
        self.buffer, self.grain = buffer, grain
        self.cells = self.slots = -(-len(buffer.data) // grain)
        self.planes = [_ABSENT] * 6  # the first and the second record of each kind
        self.present = 0  # a bit for each plane
        self.tenants = np.zeros(1, np.uint8)  # which of its cells each slot holds, if they share
        self.kinds_seen = 0
        self.locations: Any = None  # see `hand_over`
        # Loads of shared memory that nothing has written since the last barrier, with their times.
        # They can race only with a later write, and mostly the next barrier comes first.
        self.postponed: list[tuple[Any, int]] = []

    def add_plane(self, number: int) -> None:
        self.present |= 1 << number
        self._fit(1)

    def add_locations(self) -> None:
        self.locations = np.zeros(self.cells, np.int64)
        self._fit(1)

    def refine(self, grain: int) -> None:
        factor, self.grain = self.grain // grain, grain
        self.cells *= factor
        if self.locations is not None:
            self.locations = np.repeat(self.locations, factor)
        self._fit(factor)

    def _fit(self, factor: int) -> None:
        """Make the planes that are wanted, with each old cell split into `factor` new ones."""
        slots, count = self.cells, self.present.bit_count()
        if self.buffer.space == "global":  # shared memory is only that of one batch
            nbytes = len(self.buffer.data)
            budget = max(_MOST_TIMES_THE_BUFFER * nbytes, _ALWAYS_AFFORDABLE)
            budget = max(budget - getattr(self.locations, "nbytes", 0), nbytes)
            if 8 * count * slots > budget:
                slots = budget // (8 * count + 1)
        if slots < self.cells and (slots != self.slots or factor > 1):
            self.planes = [_ABSENT] * 6
            self.tenants = np.zeros(slots, np.uint8)
        self.slots = slots
        for k, plane in enumerate(self.planes):
            if plane is _ABSENT and self.present >> k & 1:
                self.planes[k] = np.zeros(slots, np.int64)
            elif plane is not _ABSENT and factor > 1:
                self.planes[k] = np.repeat(plane, factor)


@inline
def _time(record: int, view: Any) -> int:
    return record & (1 << view[3][0]) - 1


@inline
def _is_harmless(record: int, view: Any) -> bool:
    return record >> view[3][0] & 1 != 0


@inline
def _lane(record: int, view: Any) -> int:
    """The record's thread, counted from the first of the running batch."""
    return (record >> view[3][1]) - view[1][3]


@inline
def _precedes(record: int, lane: int, view: Any) -> bool:
    return record == 0 or comes_before(_lane(record, view), _time(record, view), lane, view)


@inline
def _place(first: int, second: int, record: int, lane: int, view: Any) -> int:
    """Which of the two records of its kind an access replaces: 0, 1, or -1 for neither."""
    one, two = _lane(first, view), _lane(second, view)
    if _precedes(first, lane, view):
        # Writing a value again does not make the first write harmless.
        again = first != 0 and one == lane and _is_harmless(record, view)
        return -1 if again and not _is_harmless(first, view) else 0
    far = distance(two, lane, view)
    is_better = second == 0 or far < 2 or distance(one, lane, view) >= far
    return 1 if is_better or _precedes(second, lane, view) else -1


@native
def count_races(
    start: int,
    cells: Span,
    lanes: Span,
    count: int,
    written: Span,
    changed: Span,
    kind: int,
    is_cas: int,
    is_observed: int,
    reference: int,
    now: int,
    time_bits: int,
    thread_shift: int,
    load_1: Span,
    load_2: Span,
    store_1: Span,
    store_2: Span,
    atomic_1: Span,
    atomic_2: Span,
    present: int,
    kinds_seen: int,
    slots: int,
    are_shared: int,
    tenants: Span,
    thread_of: Span,
    laneid: Span,
    block_size: int,
    warp_size: int,
    block_of: Span,
    warp_of: Span,
    size: int,
    first_thread: int,
    clocks: Span,
    blocks: Span,
    warps: Span,
    pairs: Span,
    has_pairs: int,
    published: Span,
    found: Span,
) -> int:
    """Check and record the lanes from `start` on, up to one that needs a plane which is absent.

    Return that lane's position, or `count`. `found` is a count of races, the first one's position
    and its rival's record, and the position after the latest.
    """
    view = (
        (thread_of, laneid, block_size, warp_size),
        (block_of, warp_of, size, first_thread),
        (clocks, blocks, warps, pairs, has_pairs, published),
        (time_bits, thread_shift),
    )
    planes = (load_1, load_2, store_1, store_2, atomic_1, atomic_2)
    firsts, seconds, has_seconds = planes[2 * kind], planes[2 * kind + 1], present >> 2 * kind & 2
    rivals = kinds_seen & ~(0 if kind == STORE else 1 << kind) & ~(is_cas << LOAD)
    for i in range(start, count):
        lane, slot, rival = lanes[i], cells[i], 0
        if are_shared:
            tenant, slot = divmod(slot, slots)
            for k in range(6 if tenants[slot] != tenant else 0):
                planes[k][slot * (present >> k & 1)] = 0
            tenants[slot] = tenant
        harms = kind != LOAD and changed[i] != 0
        for other_kind in range(3):
            if not rivals >> other_kind & 1:
                continue
            one = planes[2 * other_kind][slot]
            two = planes[2 * other_kind + 1][slot] if present >> 2 * other_kind & 2 else 0
            for record in (one, two):
                if _precedes(record, lane, view):
                    continue
                time, harmless = _time(record, view), _is_harmless(record, view)
                rewritten = _is_harmless(two, view) and _time(two, view) >= _time(one, view)
                if time >= now and other_kind == kind:  # a lane of this very store
                    conflict = written[i] != written[time - now]
                elif kind == LOAD and other_kind == STORE and rewritten:
                    # Several threads have written one value. Those between them presumably did too.
                    low, high = _lane(one, view), _lane(two, view)
                    conflict = not (harmless or min(low, high) <= lane <= max(low, high))
                else:
                    conflict = harms or (kind != STORE and other_kind != LOAD and not harmless)
                if conflict:
                    rival = record
        if rival and i >= found[3]:  # a lane that has asked for a plane comes here twice
            if found[0] == 0:
                found[1], found[2] = i, rival
            found[0], found[3] = found[0] + 1, i + 1
        first, second = firsts[slot], seconds[slot] if has_seconds else 0
        if kind == STORE and _time(first, view) >= now:
            harms = written[i] != written[_time(first, view) - now]
        # A plain read that feeds a compare-and-swap is how such loops are written.
        harmless = kind != LOAD and (is_cas != 0 or not harms)
        # Until the store is over, its records' times tell the lanes' positions.
        record = (first_thread + lane) << thread_shift | (2 * reference + harmless) << time_bits
        record |= now + i * (kind == STORE)
        place = _place(first, second, record, lane, view)
        if kind == ATOMIC and is_observed and harms and not is_cas:
            # Who takes a ticket has seen all earlier ones, so what follows it follows them.
            place, seconds[slot if has_seconds else 0] = 0, 0
        if place == 1 and not has_seconds:
            return i
        if place >= 0:
            planes[2 * kind + place][slot] = record
    for i in range(count if kind == STORE else 0):
        slot = cells[i] % slots if are_shared else cells[i]
        for k in range(2 if has_seconds else 1):
            planes[2 * STORE + k][slot] -= max(_time(planes[2 * STORE + k][slot], view) - now, 0)
    return count
