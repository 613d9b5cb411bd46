"""Cumulative sums. Floats are summed in float64, as `base + local`, where `local` starts afresh in
each block: no running sum grows long, and each result is rounded once. For a float64 result, what
`base` loses to rounding is the start of the next `local`."""

from typing import Any, NamedTuple

from cpukernels.loops.compensated import compensated_add
from cpukernels.loops.matrix import at
from cpukernels.ops.reduce.across import for_each_strip
from cpukernels.ops.reduce.blocks import (
    MOST_LANES,
    Block,
    Progress,
    State,
    load_planes,
    plane,
    store_planes,
    visit,
)
from cpukernels.ops.reduce.rows import Axis, Method, Rows, Writer
from cpukernels.ops.reduce.traffic import prefetch_vector, write_vector
from cpukernels.simd import (
    ALL,
    CACHE_LINE,
    ELEMENTS,
    Span,
    Vector,
    cast,
    inline,
    like,
    load,
    select,
    shuffle,
    splat,
    store,
    traced,
)

LANES = 8  # on every machine, since it decides the order of the additions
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
    def wide(self) -> int:
        return self.lanes

    @property
    def restarts(self) -> bool:
        """Whether a sum down a column needs blocks. For the other types, `work` is wide enough."""
        return self.target == "float64"


@traced
def _nothing(scan: Scan) -> Vector:
    """The sum of no elements. Adding -0.0 changes no bit, whereas 0.0 would lose a zero's sign."""
    return splat(-0.0, scan.work, scan.lanes)


@traced
def _total(scan: Scan, base: Vector, local: Vector) -> Vector:
    return base + local if scan.restarts else local


@traced
def _restarted(scan: Scan, base: Vector, local: Vector) -> tuple[Vector, Vector]:
    return compensated_add(base, local) if scan.restarts else (base + local, _nothing(scan))


@traced
def _elements(scan: Scan, x: Span, live: Any) -> Vector:
    return cast(cast(load(x, 0, live, lanes=scan.lanes), ELEMENTS[scan.target].register), scan.work)


@traced
def _scan_vector(scan: Scan, x: Span, out: Span, live: Any, base: Any, local: Vector) -> Vector:
    """Add the vector to itself moved up by 1, 2 and 4 lanes. Return `local` for the next."""
    sums, lanes, distance = _elements(scan, x, live), scan.lanes, 1
    while distance < lanes:
        sums += shuffle(_nothing(scan), sums, range(lanes - distance, 2 * lanes - distance))
        distance *= 2
    store(out, 0, (local + sums) + base, live)
    return local + shuffle(sums, sums, [lanes - 1] * lanes)


@visit.routine()
def scan_along(
    scan: Scan, rows: int, columns: int, block: Block, state: State, progress: Progress
) -> None:
    """Each row of the block is contiguous."""
    whole, bases = columns & -scan.lanes, plane(state, 0, scan.work)
    residuals = plane(state, 1, scan.work)
    for row in range(rows):
        x, out = at(block.x, row, 0, scan.source), at(block.out, row, 0, scan.target)
        local = _nothing(scan)
        base = select(progress.seen != 0, like(bases[row], local), local)
        local = select(progress.seen != 0, like(residuals[row], local), local)
        for i in range(0, whole, scan.lanes):
            prefetch_vector(x + i, scan.lanes, progress.ahead)
            local = _scan_vector(scan, x + i, out + i, ALL, base, local)
        if whole < columns:
            local = _scan_vector(scan, x + whole, out + whole, columns - whole, base, local)
        base, local = _restarted(scan, base, local)
        bases[row], residuals[row] = base[0], local[0]


@inline
def _scan_down(
    scan: Scan, block: Block, row: int, live: Any, columns: int, sums: Any, ahead: int
) -> Any:
    base, local = sums
    for column in range(columns):
        x, out = at(block.x, row, column, scan.source), at(block.out, row, column, scan.target)
        prefetch_vector(x, scan.lanes, ahead)
        local += _elements(scan, x, live)
        write_vector(out, _total(scan, base, local), live, scan.streams, ahead)
    return local


@traced
def _scan_strip(
    scan: Scan, row: int, live: Any, block: Block, columns: int, state: State, progress: Progress
) -> None:
    nothing = _nothing(scan)
    planes = load_planes(state, [scan.work] * 2, row, scan.lanes, live)
    local, base = (select(progress.seen != 0, each, nothing) for each in planes)
    if scan.restarts:
        restart = (progress.seen & (_RESTART - 1)) < columns
        pairs = zip(_restarted(scan, base, local), (base, local), strict=True)
        base, local = (select(restart, *pair) for pair in pairs)
    local = _scan_down(scan, block, row, live, columns, (base, local), progress.ahead)
    store_planes(state, row, (local, base)[: 1 + scan.restarts], live)


@visit.routine()
def scan_across(
    scan: Scan, rows: int, columns: int, block: Block, state: State, progress: Progress
) -> None:
    """Each column of the block is contiguous, unless there is a single lane."""
    out = at(block.out, 0, 0, scan.target)
    for_each_strip(_scan_strip, scan, rows, out, (block, columns, state, progress))


def _address(p: Rows, method: Method, tile: Axis, _run: Axis) -> int:
    size = p.elements.sizes[1]
    if method == "along":
        return scan_along.address(Scan(p.elements.x, p.elements.out, LANES))
    lanes = 1 if method == "naive" else min(CACHE_LINE // size, MOST_LANES)
    streams = method == "across" and p.streams_along(tile)
    return scan_across.address(Scan(p.elements.x, p.elements.out, lanes, streams))


SCAN = Writer(_address, LANES, cycles=6, depth=64, whole_rows=True)
