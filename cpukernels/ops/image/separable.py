"""`separable`: filter each row into the ring of `driver.py`, and then filter down the ring.

Every pixel is converted once and filtered along its row once. One routine serves both directions.
"""

from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Fn
from cpukernels.ops.image.driver import Row, Strips, prefetch_group, schedule
from cpukernels.ops.image.plan import Blur, Kind, add_tap, base_of, finish_sum
from cpukernels.simd import TARGET, Span, load, select, splat, stack, store, traced, view, when

# Up to these, a filter's length is a constant in its code. That saves 16 to 23% at 7 taps.
_UNROLLED_TAPS = 13 if TARGET.registers >= 32 else 9


@traced
def filter_row(p: Strips, row: Row) -> Span:
    """Filter a line into its slot and, if a row is due, the ring back into the line."""
    (filter_down, filter_across), g = p.filters, p.geometry

    def run(routine: FilterLine, taps: Taps, *spans: Span) -> None:
        routine(taps, row.items, *(view(each, "uint8") for each in spans))

    across, newest = Taps(g.across.taps, 0, g.channels), row.ring + row.slot * p.pitch
    run(filter_across, across, row.table + g.down.taps, row.line, newest, row.next_image)
    with when(row.is_due):
        down = Taps(g.down.taps, row.slot + 1, p.pitch)
        run(filter_down, down, row.table, row.ring, row.line, row.next_out)
    return row.line


class Taps(NamedTuple):
    """Tap k lies `(first + k) % length * step` items on: a pixel in a line, or a line in a ring."""

    length: int
    first: int
    step: int


class FilterLine(Fn):
    """Filters whole groups of items, and meanwhile prefetches as many items of an image `ahead`."""

    def __call__(
        self, taps: Taps, items: int, weights: Span, source: Span, to: Span, ahead: Span
    ) -> None: ...


class Filter(NamedTuple):
    """What is fixed at compile time."""

    kind: Kind
    length: int  # 0 for any


@FilterLine.routine()
def filter_line(
    how: Filter, taps: Taps, items: int, weights: Span, source: Span, to: Span, ahead: Span
) -> None:
    """Add up the taps of a group of items at a time."""
    kind, length = how.kind, how.length if how.length else taps.length
    factors, start = _held(how, view(weights, kind.arithmetic)), view(source, kind.arithmetic)
    for j in range(0, items, kind.group):
        total = splat(0, kind.arithmetic, kind.group)
        base = base_of(_tap(kind, taps, start + j, length // 2))
        for k in range(length):
            total = add_tap(kind, total, factors[k], _tap(kind, taps, start + j, k), base)
        prefetch_group(kind, ahead, j)
        store(view(to, kind.arithmetic), j, finish_sum(kind, total, base))


@traced
def _held(how: Filter, weights: Span) -> Span:
    """Copy a known number of weights to where no store can reach them, and so into registers."""
    held = stack(how.kind.arithmetic, how.length) if how.length else weights
    for k in range(how.length):
        held[k] = weights[k]
    return held


@traced
def _tap(kind: Kind, taps: Taps, start: Span, k: int) -> Any:
    place = taps.first + k
    place = select(place < taps.length, place, place - taps.length)
    return load(start, place * taps.step, lanes=kind.group)


def separable(p: Blur, _: Settings) -> Schedule:
    """Plan `separable`, which takes about a cycle for each tap and vector."""
    lengths = p.geometry.down.taps, p.geometry.across.taps
    filters = tuple(filter_line.of(Filter(p.kind, n * (n <= _UNROLLED_TAPS))) for n in lengths)
    cycles = 4 + len(p.weights) * (1 + p.kind.centred / 2)
    return schedule(p, filter_row, p.weights, cycles, (0, 1), filters)
