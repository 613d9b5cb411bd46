"""`separable`: filter each row into a ring of lines, and filter down the ring.

    image row --read--> line --along the row--> ring[slot] --down the ring--> line --write--> result

Every pixel is converted once and filtered along its row once, and only the ring holds the rows
in between. They are never rounded to the image's dtype.
"""

from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Fn
from cpukernels.jit.tracing import loop
from cpukernels.loops.tasks import block_count
from cpukernels.loops.window import WindowAxis
from cpukernels.ops.image.plan import Blur, Kind, add_tap, base_of, finish_sum, prefetch_group
from cpukernels.ops.image.strips import (
    Strips,
    begin_task,
    read_line,
    rows_ahead,
    schedule,
    write_line,
)
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.launch import Launch, arguments
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.runtime.workspace import Workspace
from cpukernels.simd import (
    TARGET,
    Span,
    inline,
    load,
    pin_to_register,
    select,
    splat,
    store,
    traced,
    view,
)

# Up to these, a filter gets code of its own. Its weights must fit the registers.
_UNROLLED_TAPS = 13 if TARGET.registers >= 32 else 9


class Taps(NamedTuple):
    """Tap k lies `(first + k) % length * step` items on: a pixel in a line, or a line in a ring."""

    weights: Span
    length: int
    centre: int
    first: int
    step: int


class FilterLine(Fn):
    """Filters whole groups of items, and meanwhile prefetches as many items of an image `ahead`."""

    def __call__(self, taps: Taps, items: int, source: Span, to: Span, ahead: Span) -> None: ...


class SeparableParameters(NamedTuple):
    """A separable blur's parameters. Filters are called by address: one kernel for each dtype."""

    strips: Strips
    filter_down: FilterLine
    filter_across: FilterLine


@kernel
def blur_separably(
    team: Team, p: SeparableParameters, weights: Span, image: Span, out: Span
) -> None:
    """Blur each band of each strip."""
    parallel(team, block_count(p.strips.tasks), _task, (p, weights, image, out))


@inline
def _task(
    index: int, workspace: Span, p: SeparableParameters, weights: Span, image: Span, out: Span
) -> None:
    strips, g = p.strips, p.strips.geometry
    ring, height = view(workspace, strips.kind.arithmetic), g.down.taps
    line, patch = ring + height * strips.pitch, begin_task(strips, index, ring)
    along = Taps(view(weights + height, "uint8"), g.across.taps, g.across.before, 0, g.channels)
    items, slot, line_bytes = patch.columns * g.channels, 0, view(line, "uint8")
    for i in range(patch.top - height + 1, patch.top + patch.rows):
        next_image, next_out = rows_ahead(strips, patch, i, image, out)
        read_line(strips, patch, i, image, line)
        newest = view(ring + slot * strips.pitch, "uint8")
        p.filter_across(along, items, line_bytes, newest, next_image)
        slot = _wrapped(slot + 1, height)
        if i >= patch.top:
            down = Taps(view(weights, "uint8"), height, g.down.before, slot, strips.pitch)
            p.filter_down(down, items, workspace, line_bytes, next_out)
            write_line(strips, patch, i, line, out)


@FilterLine.routine()
def filter_looped(kind: Kind, taps: Taps, items: int, source: Span, to: Span, ahead: Span) -> None:
    """Filter with any number of taps."""
    weights = view(taps.weights, kind.arithmetic)
    for j in range(0, items, kind.group):
        total = splat(0, kind.arithmetic, kind.group)
        base = base_of(load(_tap(kind, taps, source, taps.centre), j, lanes=kind.group))
        for k in range(taps.length):
            x = load(_tap(kind, taps, source, k), j, lanes=kind.group)
            total = add_tap(kind, total, weights[k], x, base)
        prefetch_group(kind, ahead, j)
        store(view(to, kind.arithmetic), j, finish_sum(kind, total, base))


class ShortFilter(NamedTuple):
    """A filter's length and centre, fixed at compile time."""

    kind: Kind
    length: int
    centre: int


@FilterLine.routine()
def filter_unrolled(
    short: ShortFilter, taps: Taps, items: int, source: Span, to: Span, ahead: Span
) -> None:
    """Make the same sums as `filter_looped`, with each tap's weight and start in a register."""
    _unrolled(short, taps, items, source, to, ahead)


@traced
def _unrolled(
    short: ShortFilter, taps: Taps, items: int, source: Span, to: Span, ahead: Span
) -> None:
    kind, length, centre = short
    weights = [view(taps.weights, kind.arithmetic)[k] for k in range(length)]
    starts = [pin_to_register(_tap(kind, taps, source, k)) for k in range(length)]

    def filter_group(j: Any, _: None) -> None:
        groups = [load(start, j, lanes=kind.group) for start in starts]
        total, base = splat(0, kind.arithmetic, kind.group), base_of(groups[centre])
        for weight, x in zip(weights, groups, strict=True):
            total = add_tap(kind, total, weight, x, base)
        prefetch_group(kind, ahead, j)
        store(view(to, kind.arithmetic), j, finish_sum(kind, total, base))

    loop(0, items, kind.group, filter_group, None)


@traced
def _tap(kind: Kind, taps: Taps, source: Span, k: int) -> Span:
    return view(source, kind.arithmetic) + _wrapped(taps.first + k, taps.length) * taps.step


@traced
def _wrapped(slot: int, length: int) -> int:
    """`slot % length`, for a slot below twice the length."""
    return select(slot < length, slot, slot - length)


def _routine(kind: Kind, axis: WindowAxis) -> FilterLine:
    if axis.taps > _UNROLLED_TAPS:
        return filter_looped.of(kind)
    return filter_unrolled.of(ShortFilter(kind, axis.taps, axis.before))


def separable(p: Blur, _: Settings) -> Schedule:
    """Plan `separable`, which takes about a cycle for each tap and vector."""
    kind, g = p.kind, p.geometry

    def bind(strips: Strips, threads: int, workspace: Workspace) -> Launch:
        parameters = SeparableParameters(strips, _routine(kind, g.down), _routine(kind, g.across))
        elements = kind.arithmetic, kind.element, kind.element
        launch = blur_separably.bind(parameters, elements, threads, workspace)
        return launch.on(p.weights, *arguments(2))

    return schedule(p, kind, 4 + len(p.weights) * (1 + kind.centred / 2), bind, lines=2)
