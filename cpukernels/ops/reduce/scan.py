"""Cumulative sums, which have only a writing pass.

Floats are summed in float64, as `base + local`, where `local` starts afresh in each block. So no
running sum grows long, and each result is rounded once. For a float64 result, what `base` loses
to rounding is the start of the next `local`.
"""

from typing import Any, NamedTuple

from cpukernels.jit.tracing import loop
from cpukernels.loops.axes import Axis
from cpukernels.loops.compensated import compensated_add
from cpukernels.loops.matrix import at
from cpukernels.loops.vectors import fold_vectors, for_wide_vectors, write_vector
from cpukernels.ops.reduce.driver import MOST_LANES, Operands, Progress, State, VisitBlock
from cpukernels.ops.reduce.fold import load_planes, plane, prefetch_vector, store_planes
from cpukernels.ops.reduce.problem import OUT, LoopCost, Method, Rows, Writer
from cpukernels.simd import (
    ALL,
    CACHE_LINE,
    ELEMENTS,
    Span,
    Vector,
    cast,
    like,
    load,
    select,
    shuffle,
    splat,
    store,
    traced,
)

_LANES = 8  # along a row on every machine, since it decides the order of the additions
_RESTART = 512  # columns, about, after which `across` begins a new `local`


class Scan(NamedTuple):
    """The types of a scan, fixed at compile time."""

    source: str
    target: str
    lanes: int
    streams: bool = False  # whether the result goes past the caches

    @property
    def work(self) -> str:
        return "float64" if ELEMENTS[self.target].kind == "f" else "int64"

    @property
    def restarts(self) -> bool:
        """Whether a sum down a column needs blocks. For the other types, `work` is wide enough."""
        return self.target == "float64"


@VisitBlock.routine()
def scan_along(
    scan: Scan, rows: int, columns: int, block: Operands, state: State, progress: Progress
) -> None:
    """Scan a block whose rows are contiguous."""
    bases, residuals = plane(state, 0, scan.work), plane(state, 1, scan.work)
    for row in range(rows):
        x, out = at(block.x, row, 0, scan.source), at(block.out, row, 0, scan.target)
        local = _nothing(scan)
        base = select(progress.seen != 0, like(bases[row], local), local)
        local = select(progress.seen != 0, like(residuals[row], local), local)
        ahead = progress.ahead
        local = fold_vectors(columns, scan.lanes, _scan_vector, local, scan, x, out, base, ahead)
        base, local = _restarted(scan, base, local)
        bases[row], residuals[row] = base[0], local[0]


@traced
def _scan_vector(
    j: int, live: Any, local: Vector, scan: Scan, x: Span, out: Span, base: Vector, ahead: int
) -> Vector:
    """Add the vector to itself moved up by 1, 2 and 4 lanes. Return `local` for the next."""
    prefetch_vector(x + j, scan.lanes, ahead if live is ALL else None)
    sums, lanes, distance = _elements(scan, x + j, live), scan.lanes, 1
    while distance < lanes:
        sums += shuffle(_nothing(scan), sums, range(lanes - distance, 2 * lanes - distance))
        distance *= 2
    store(out, j, (local + sums) + base, live)
    return local + shuffle(sums, sums, [lanes - 1] * lanes)


@VisitBlock.routine()
def scan_across(
    scan: Scan, rows: int, columns: int, block: Operands, state: State, progress: Progress
) -> None:
    """Scan a block whose columns are contiguous, or with a single lane any block."""
    lanes, out = scan.lanes, at(block.out, 0, 0, scan.target)
    for_wide_vectors(rows, lanes, lanes, out, _scan_strip, scan, block, columns, state, progress)


@traced
def _scan_strip(
    row: int, live: Any, scan: Scan, block: Operands, columns: int, state: State, progress: Progress
) -> None:
    planes = load_planes(state, [scan.work] * 2, row, scan.lanes, live)
    local, base = (select(progress.seen != 0, each, _nothing(scan)) for each in planes)
    if scan.restarts:
        restart = (progress.seen & (_RESTART - 1)) < columns
        pairs = zip(_restarted(scan, base, local), (base, local), strict=True)
        base, local = (select(restart, *pair) for pair in pairs)

    def step(j: Any, local: Vector) -> Vector:
        x, out = at(block.x, row, j, scan.source), at(block.out, row, j, scan.target)
        prefetch_vector(x, scan.lanes, progress.ahead)
        local += _elements(scan, x, live)
        total = base + local if scan.restarts else local
        if scan.streams:
            write_vector(out, cast(total, scan.target), live, streams=True)
        else:
            prefetch_vector(out, scan.lanes, progress.ahead)
            store(out, 0, total, live)
        return local

    store_planes(state, row, (loop(0, columns, 1, step, local), base)[: 1 + scan.restarts], live)


@traced
def _nothing(scan: Scan) -> Vector:
    """Give the sum of no elements. Adding -0.0 changes no bit, but 0.0 would lose a zero's sign."""
    return splat(-0.0, scan.work, scan.lanes)


@traced
def _restarted(scan: Scan, base: Vector, local: Vector) -> tuple[Vector, Vector]:
    return compensated_add(base, local) if scan.restarts else (base + local, _nothing(scan))


def _elements(scan: Scan, x: Span, live: Any) -> Vector:
    return cast(cast(load(x, 0, live, lanes=scan.lanes), ELEMENTS[scan.target].register), scan.work)


def _routine(p: Rows, method: Method, band: Axis, _run: Axis) -> VisitBlock:
    if method == "along":
        return scan_along.of(Scan(p.elements.x, p.elements.out, _LANES))
    lanes = 1 if method == "scalar" else min(CACHE_LINE // p.sizes[OUT], MOST_LANES)
    streams = method == "across" and p.streams_along(band)
    return scan_across.of(Scan(p.elements.x, p.elements.out, lanes, streams))


SCAN = Writer(_routine, LoopCost(_LANES, cycles=6, block=64 * _LANES), whole_rows=True)
