"""The compiled loop of the race check, and what it keeps of earlier accesses.

Each cell of memory remembers two records of each kind of access, chosen to be far apart, so that
a later access is seldom ordered after both and yet not after all. A record is two numbers:

    thread << 24 | reference << 1 | harmless        time (0 if there is none)

`harmless` marks a write that left the value as it was. The records lie in six planes, so that
the pages for a kind of access that never happens are never touched.
"""

from typing import Any

from cpukernels.simd import Span, inline
from cpukernels.simt.analysis.ordering import comes_before, distance
from cpukernels.simt.engine.native import native

LOAD, STORE, ATOMIC = range(3)


@inline
def _remember(shadow: Span, at: int, apart: int, tag: int, time: int, lane: int, view: Any) -> None:
    """Make an access a record. `at` and `at + apart` are the two of its kind."""
    first_thread, second = view[1][3], at + apart
    one, two = (shadow[at] >> 24) - first_thread, (shadow[second] >> 24) - first_thread
    if shadow[at + 1] == 0 or comes_before(one, shadow[at + 1], lane, view):
        if shadow[at + 1] and one == lane and not shadow[at] & 1 and tag & 1:
            return  # writing a value again does not make the first write harmless
        shadow[at], shadow[at + 1] = tag, time
    elif (
        shadow[second + 1] == 0
        or distance(two, lane, view) < 2
        or distance(one, lane, view) >= distance(two, lane, view)
        or comes_before(two, shadow[second + 1], lane, view)
    ):
        shadow[second], shadow[second + 1] = tag, time


@inline
def _agree(shadow: Span, first: int, second: int) -> bool:
    """Whether the second record of a store wrote again what the first had written."""
    return shadow[second] & 1 != 0 and shadow[second + 1] > shadow[first + 1]


@native
def count_races(
    cells: Span,
    lanes: Span,
    count: int,
    written: Span,
    changed: Span,
    kind: int,
    is_cas: int,
    reference: int,
    now: int,
    shadow: Span,
    plane: int,
    kinds_seen: int,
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
    """Count the lanes that race, and leave the first one's position and its rival in `found`."""
    view = (
        (thread_of, laneid, block_size, warp_size),
        (block_of, warp_of, size, first_thread),
        (clocks, blocks, warps, pairs, has_pairs, published),
    )
    rivals = kinds_seen & ~(0 if kind == STORE else 1 << kind) & ~(is_cas << LOAD)
    races = 0
    for i in range(count):
        lane, cell, rival = lanes[i], 2 * cells[i], -1
        harms = kind != LOAD and changed[i] != 0
        for other_kind in range(3):
            if not rivals >> other_kind & 1:
                continue
            at = 2 * other_kind * plane + cell
            for record in (at, at + plane):
                tag, time = shadow[record], shadow[record + 1]
                if time == 0 or comes_before((tag >> 24) - first_thread, time, lane, view):
                    continue
                if time >= now and other_kind == kind:  # a lane of this very store
                    conflict = written[i] != written[time - now]
                elif kind == LOAD and other_kind == STORE and _agree(shadow, at, at + plane):
                    # Several threads have written one value. Those between them presumably did too.
                    one, two = shadow[at] >> 24, shadow[at + plane] >> 24
                    conflict = not (
                        tag & 1 or min(one, two) <= first_thread + lane <= max(one, two)
                    )
                else:
                    conflict = harms or (kind != STORE and other_kind != LOAD and not tag & 1)
                if conflict:
                    rival = tag
        if rival >= 0:
            if races == 0:
                found[0], found[1] = i, rival
            races += 1
        at = 2 * kind * plane + cell
        if kind == STORE and shadow[at + 1] >= now:
            harms = written[i] != written[shadow[at + 1] - now]
        # A plain read that feeds a compare-and-swap is how such loops are written.
        harmless = kind != LOAD and (is_cas != 0 or not harms)
        tag = (first_thread + lane) << 24 | reference << 1 | harmless
        _remember(shadow, at, plane, tag, now + i, lane, view)
    return races
