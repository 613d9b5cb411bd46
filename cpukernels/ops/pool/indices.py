"""A maximum with its index: the loops of `channels` and `scalar` for `return_indices`.

As in PyTorch, a window is read row by row, and its first largest cell or its last NaN wins. The
indices lie like the maxima, so one offset, counted in elements, serves both.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from cpukernels.dispatch.algorithm import Schedule
from cpukernels.dispatch.cost import fetch_cycles
from cpukernels.dispatch.settings import Settings
from cpukernels.jit.compiled import Static
from cpukernels.jit.tracing import loop
from cpukernels.loops.tasks import parallel_range
from cpukernels.loops.vectors import for_vectors
from cpukernels.ops.pool.plan import Band, Fold, Geometry, Pool, band_of, cells_of, nothing
from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team
from cpukernels.simd import Span, advance, cast, cdiv, inline, load, select, splat, store, traced


class Lanes(NamedTuple):
    """The channels in a vector, and the type that counts the cells. Fixed at compile time."""

    width: int
    element: str


class IndexParameters(NamedTuple):
    """With one lane, each channel of an item counts as an image of its own."""

    fold: Static[Fold]
    lanes: Static[Lanes]
    geometry: Geometry
    images: int  # in an item
    channels: int  # in an image


@kernel
def pool_with_indices(team: Team, p: IndexParameters, x: Span, out: Span, indices: Span) -> None:
    """Pool row by row."""
    g = p.geometry
    rows = g.items * p.images * g.deep.outputs * g.down.outputs
    parallel_range(team, rows, _task, (p, x, out, indices))


@inline
def _task(
    start: int, stop: int, _workspace: Span, p: IndexParameters, x: Span, out: Span, indices: Span
) -> None:
    fold, g = p.fold, p.geometry
    for row in range(start, stop):
        image, i = divmod(row, g.deep.outputs * g.down.outputs)
        item, c = divmod(image, p.images)
        band = band_of(fold, g, i)
        for j in range(g.across.outputs):
            left, columns = cells_of(fold, g.across, j)
            corner = advance(x, item * g.x.item + c * g.x.channel + band.x + left * g.x.column)
            at = (item * g.out.item + c * g.out.channel + band.out + j * g.out.column) // fold.size
            spans = corner, out + at, indices + at
            for_vectors(p.channels, p.lanes.width, _search, p, band, left, columns, spans)


@traced
def _search(
    c: int, live: Any, p: IndexParameters, band: Band, left: int, columns: int, spans: Any
) -> None:
    """Search a window, for a vector of channels."""
    fold: Any = p.fold
    lanes: Any = p.lanes
    g, (corner, out, indices) = p.geometry, spans

    def index(plane: Any, row: Any, column: Any) -> Any:
        flat = ((band.front + plane) * g.down.inputs + band.top + row) * g.across.inputs
        return splat(cast(flat + left + column, lanes.element), lanes.element, lanes.width)

    def take_cell(plane: Any, row: Any, column: Any, best: Any, place: Any) -> Any:
        cell = advance(corner + c, plane * g.x.plane + row * g.x.row + column * g.x.column)
        x = load(cell, 0, live, lanes=lanes.width)
        wins = (x > best) | (x != x)
        return select(wins, x, best), select(wins, index(plane, row, column), place)

    def take_row(plane: Any, row: Any, state: Any) -> Any:
        step = g.across.dilation
        return loop(0, columns, 1, lambda k, now: take_cell(plane, row, k * step, *now), state)

    def take_plane(d: Any, state: Any) -> Any:
        plane, step = d * g.deep.dilation, g.down.dilation
        return loop(0, band.rows, 1, lambda i, now: take_row(plane, i * step, now), state)

    best, place = loop(0, band.planes, 1, take_plane, (nothing(fold, lanes.width), index(0, 0, 0)))
    store(out, c, best, live)
    store(indices, c, place, live)


def or_with_indices(plain: Callable[[Pool, Settings], Schedule], *, vectors: bool) -> Any:
    """Give an algorithm's planner for calls with and without indices."""

    def schedule(p: Pool, settings: Settings) -> Schedule:
        if len(p.results) == 1:
            return plain(p, settings)
        g, count = p.geometry, p.fold.lanes if vectors else 1
        is_small = g.deep.inputs * g.down.inputs * g.across.inputs < 2**31
        lanes = Lanes(count, "int32" if is_small else "int64")
        images, channels = (1, g.channels) if vectors else (g.channels, 1)
        parameters = IndexParameters(Static(p.fold), Static(lanes), g, images, channels)
        elements = p.fold.element, p.fold.element, "int64"
        return Schedule(
            4 * p.flops // channels * cdiv(channels, count) + fetch_cycles(p.bytes, p.bytes),
            lambda threads: pool_with_indices.bind(parameters, elements, threads),
            tasks=g.items * images * p.rows,
        )

    return schedule
