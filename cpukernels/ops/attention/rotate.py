"""The kernel of `rope`.

A task first tabulates the cosines and sines of a few positions, in float64, and then turns the
rows of many heads by them. The angles, which cost far more than a turn, are thus shared.
"""

from typing import Any, NamedTuple

from cpukernels.runtime.kernel import kernel
from cpukernels.runtime.tasks import Team, parallel
from cpukernels.simd import (
    ALL,
    ELEMENTS,
    Span,
    address_of,
    cast,
    fma,
    inline,
    lanes,
    load,
    minimum,
    shuffle,
    store,
    traced,
    view,
)
from cpukernels.simd.maths import cos, sin


class Pairing(NamedTuple):
    """What is fixed at compile time."""

    element: str
    lanes: int  # pairs that are turned at once; only 1 takes any stride between columns
    interleaved: bool

    @property
    def register(self) -> str:
        return ELEMENTS[self.element].register


class Rotation(NamedTuple):
    """Sizes. An axis is (extent, stride of x, stride of the result), with strides in bytes."""

    pairing: Any  # a `Static` `Pairing`
    sequences: tuple[int, ...]
    positions: tuple[int, ...]
    columns: tuple[int, ...]
    heads: int
    head_axes: int
    pairs: int
    table: int  # a position's cosines take this many elements, and so do its sines after them
    task_positions: int
    task_heads: int
    position_tasks: int
    head_tasks: int
    whole: int  # whether the positions are int64, and not float64


@traced
def _along(rows: tuple[Span, Span], axis: Any, index: int) -> tuple[Span, Span]:
    """Move a place in x, and its twin in the result."""
    return rows[0] + index * axis[1], rows[1] + index * axis[2]


@traced
def _column(r: Rotation, rows: tuple[Span, Span], j: int) -> tuple[Span, ...]:
    return tuple(view(each, r.pairing.element) for each in _along(rows, r.columns, j))


@traced
def _turn(r: Rotation, rows: tuple[Span, Span], table: Span, i: int, live: Any) -> None:
    """A vector of pairs, from pair `i` on. Both halves are read before either is written."""
    n, interleaved = r.pairing.lanes, r.pairing.interleaved
    c, s = load(table, i, lanes=n), load(table, r.table + i, lanes=n)
    if interleaved and n > 1:
        (x, out), live = _column(r, rows, 2 * i), live if live is ALL else 2 * live
        both = load(x, 0, live, lanes=2 * n)
        a, b = (shuffle(both, both, range(half, 2 * n, 2)) for half in (0, 1))
        woven = [lane + half for lane in range(n) for half in (0, n)]
        store(out, 0, shuffle(fma(a, c, -(b * s)), fma(b, c, a * s), woven), live)
    else:
        places = [
            _column(r, rows, j) for j in ((2 * i, 2 * i + 1) if interleaved else (i, i + r.pairs))
        ]
        a, b = (load(x, 0, live, lanes=n) for x, _ in places)
        store(places[0][1], 0, fma(a, c, -(b * s)), live)
        store(places[1][1], 0, fma(b, c, a * s), live)


@inline
def _turn_row(r: Rotation, rows: tuple[Span, Span], table: Span) -> None:
    n = r.pairing.lanes
    whole = r.pairs & -n
    for i in range(0, whole, n):
        _turn(r, rows, table, i, ALL)
    if whole < r.pairs:
        _turn(r, rows, table, whole, r.pairs - whole)
    for j in range(2 * r.pairs, r.columns[0], n):
        x, out = _column(r, rows, j)
        store(out, 0, load(x, 0, r.columns[0] - j, lanes=r.pairing.lanes), r.columns[0] - j)


@inline
def _task(
    index: int, workspace: Span, r: Rotation, axes: Span, at: Span, frequencies: Span, starts: Any
) -> None:
    index, first_head = index // r.head_tasks, index % r.head_tasks * r.task_heads
    sequence, first = index // r.position_tasks, index % r.position_tasks * r.task_positions
    count = minimum(r.positions[0] - first, r.task_positions)
    tables = view(workspace, r.pairing.register)
    for t in range(count):
        place, table = at + (sequence * r.positions[0] + first + t), tables + 2 * t * r.table
        position = cast(view(place, "int64")[0], "float64") if r.whole else place[0]
        for i in range(0, r.pairs, lanes(frequencies)):
            angles = load(frequencies, i, r.pairs - i) * position
            store(table, i, cos(angles))
            store(table, r.table + i, sin(angles))

    for head in range(first_head, minimum(first_head + r.task_heads, r.heads)):
        rows, rest = _along(starts, r.sequences, sequence), head
        for each in range(r.head_axes):
            axis = axes + 3 * each
            rows, rest = _along(rows, axis, rest % axis[0]), rest // axis[0]
        for t in range(count):
            _turn_row(r, _along(rows, r.positions, first + t), tables + 2 * t * r.table)


@kernel
def rotate(
    team: Team,
    r: Rotation,
    axes: Span,
    usual: Span,
    x: Span,
    positions: Span,
    given: Span,
    out: Span,
) -> None:
    """`axes` holds the axes of the heads, innermost first. `given` frequencies may be None."""
    frequencies = given if address_of(given) else usual
    tasks = r.sequences[0] * r.position_tasks * r.head_tasks
    parallel(team, tasks, _task, (r, axes, positions, frequencies, (x, out)))
