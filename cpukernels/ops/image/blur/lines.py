"""The inner loops of `separable`: a weighted sum of lines, in either direction."""

from typing import Any, NamedTuple

from cpukernels.jit.compiled import interface
from cpukernels.ops.image.blur.filters import Kind, add_tap, base_of, finish_sum, prefetch_group
from cpukernels.simd import (
    Span,
    Vector,
    like,
    load,
    pin_to_register,
    select,
    shuffle,
    splat,
    store,
    traced,
    view,
)

Group = tuple[Vector, ...]


class Taps(NamedTuple):
    """Tap k lies `(first + k) % length * step` items on: a pixel in a line, or a line in a ring."""

    weights: Span
    length: int
    centre: int
    first: int
    step: int


@interface
def filter_line(routine: int, taps: Taps, items: int, source: Span, to: Span, ahead: Span) -> None:
    """Filter whole groups of items, and meanwhile prefetch as many items of an image `ahead`."""


@traced
def wrapped(slot: int, length: int) -> int:
    """`slot % length`, for a slot below twice the length."""
    return select(slot < length, slot, slot - length)


@traced
def _tap(kind: Kind, taps: Taps, source: Span, k: int) -> Span:
    return view(source, kind.arithmetic) + wrapped(taps.first + k, taps.length) * taps.step


@traced
def _load_group(kind: Kind, line: Span) -> Group:
    return tuple(load(line, j) for j in range(0, kind.group, kind.lanes))


@traced
def _begin(kind: Kind, centre: Group) -> tuple[Group, Group]:
    """Empty sums, and their bases."""
    return (splat(0, kind.arithmetic),) * len(centre), tuple(map(base_of, centre))


@traced
def _add(kind: Kind, totals: Group, weight: Any, group: Group, bases: Group) -> Group:
    weights = like(weight, totals[0])
    triples = zip(totals, group, bases, strict=True)
    return tuple(add_tap(kind, total, weights, x, base) for total, x, base in triples)


@traced
def _end(kind: Kind, totals: Group, bases: Group, to: Span, ahead: Span, j: int) -> None:
    prefetch_group(kind, ahead, j)
    for i, (total, base) in enumerate(zip(totals, bases, strict=True)):
        store(view(to, kind.arithmetic) + j, i * kind.lanes, finish_sum(kind, total, base))


@filter_line.routine()
def filter_looped(kind: Kind, taps: Taps, items: int, source: Span, to: Span, ahead: Span) -> None:
    """For any number of taps."""
    weights = view(taps.weights, kind.arithmetic)
    for j in range(0, items, kind.group):
        totals, bases = _begin(kind, _load_group(kind, _tap(kind, taps, source, taps.centre) + j))
        for k in range(taps.length):
            group = _load_group(kind, _tap(kind, taps, source, k) + j)
            totals = _add(kind, totals, weights[k], group, bases)
        _end(kind, totals, bases, to, ahead, j)


class Short(NamedTuple):
    """A short filter, fixed at compile time."""

    kind: Kind
    length: int
    centre: int
    shift: int  # `Taps.step`, if the taps are to be shuffled out of aligned vectors; else 0

    @property
    def group(self) -> int:
        return self.kind.group


@traced
def _prepare(short: Short, taps: Taps, source: Span) -> tuple[Group, tuple[Span, ...]]:
    """Each tap's weight and start, to be kept in registers."""
    kind, weights = short.kind, view(taps.weights, short.kind.arithmetic)
    starts = (
        pin_to_register(_tap(kind, taps, source, k))
        for k in range(1 if short.shift else short.length)
    )
    return tuple(splat(weights[k], kind.arithmetic) for k in range(short.length)), tuple(starts)


def _shifted_groups(short: Short, line: Span) -> list[Group]:
    """A load that straddles two cache lines costs more than a shuffle of two aligned ones."""
    kind, lanes = short.kind, short.kind.lanes
    reach = kind.group + (short.length - 1) * short.shift
    aligned = [load(line, j) for j in range(0, reach + lanes, lanes)]

    def vector_at(j: int) -> Vector:
        i, offset = divmod(j, lanes)
        return shuffle(aligned[i], aligned[i + 1], range(offset, offset + lanes))

    offsets = range(0, kind.group, lanes)
    return [tuple(vector_at(k * short.shift + j) for j in offsets) for k in range(short.length)]


@traced
def _filter_group(short: Short, prepared: Any, to: Span, ahead: Span, j: int) -> None:
    kind, (weights, starts) = short.kind, prepared
    if short.shift:
        groups = _shifted_groups(short, starts[0] + j)
    else:
        groups = [_load_group(kind, start + j) for start in starts]
    totals, bases = _begin(kind, groups[short.centre])
    for weight, group in zip(weights, groups, strict=True):
        totals = _add(kind, totals, weight, group, bases)
    _end(kind, totals, bases, to, ahead, j)


@filter_line.routine()
def filter_unrolled(
    short: Short, taps: Taps, items: int, source: Span, to: Span, ahead: Span
) -> None:
    """The same sums as `filter_looped`, with no loop over the taps."""
    prepared = _prepare(short, taps, source)
    for j in range(0, items, short.group):
        _filter_group(short, prepared, to, ahead, j)
