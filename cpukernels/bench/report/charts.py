"""What the charts show, for the page and the picture alike."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cpukernels.bench.measure.case import label
from cpukernels.bench.measure.limits import Limits
from cpukernels.bench.measure.study import Study
from cpukernels.bench.report.sheets import ladder_of, peers_of, rate
from cpukernels.bench.report.tables import counted, duration, figure
from cpukernels.tuning.blocks import caches_in_words, in_units
from cpukernels.tuning.sweep import Point, Sweep, spelled

XY = tuple[float, float]

# From the palette of Okabe and Ito, which stays distinct under colour blindness.
COLOURS = {"compute": "#0072b2", "memory": "#d55e00"}
COLOURS |= {"default": "#0072b2", "other": "#8fc3e6", "peer": "#9a9a9a"}
MOST_NUMBERED = 60  # dots; beyond that, numbers would hide them


class Dot(NamedTuple):
    """A case on the roofline. Its number is its row in the table."""

    number: int
    name: str
    at: XY  # flops a byte, and GFLOP/s
    bound: str
    number_at: XY  # beside it, and clear of the other dots and numbers


class Roof(NamedTuple):
    """A straight line on logarithmic axes."""

    name: str
    start: XY
    end: XY


class RooflineChart(NamedTuple):
    """Each axis runs between two powers of ten."""

    title: str
    dots: list[Dot]
    roofs: list[Roof]
    x: XY
    y: XY


def _decades(values: Sequence[float]) -> XY:
    low, high = math.log10(min(values) / 1.2), math.log10(max(values) * 1.2)
    return 10.0 ** math.floor(low), 10.0 ** math.ceil(high)


def _beside(points: list[XY], x: XY, y: XY) -> list[XY]:
    """For each point, the nearest free cell of a grid whose cells hold two digits."""
    if len(points) > MOST_NUMBERED:
        return points
    steps = math.log(x[1] / x[0]) / 48, math.log(y[1] / y[0]) / 40
    spots = [(math.log(across) / steps[0], math.log(up) / steps[1]) for across, up in points]
    moves = sorted(itertools.product(range(6, -7, -1), repeat=2), key=lambda m: math.hypot(*m))
    taken = list(spots)
    for across, up in spots:
        near = ((across + i, up + j) for i, j in moves)
        free = (
            p for p in near if all(max(abs(p[0] - q[0]), abs(p[1] - q[1])) > 0.9 for q in taken)
        )
        taken.append(next(free, (across, up)))
    return [(math.exp(i * steps[0]), math.exp(j * steps[1])) for i, j in taken[len(spots) :]]


def roofline_chart(studies: Sequence[Study], limits: Limits) -> RooflineChart:
    """A case that only moves data has no place on it."""
    placed = [(i, x, roof) for i, x in enumerate(studies, 1) if (roof := x.roofline) and x.flops]
    points = [(roof.intensity, x.flops / x.ours.seconds / 1e9) for _, x, roof in placed]
    peak, slowest = max(limits.gflops.values()), min(limits.gbytes.values())
    intensities = [0.5, peak / slowest, *(point[0] for point in points)]
    x = _decades([min(intensities) / 3, max(intensities)])  # the roofs' names stand on the left
    y = _decades([peak, x[0] * slowest * 1.2, *(point[1] for point in points)])
    dots = [
        Dot(i, label(study.case), at, roof.bound, beside)
        for (i, study, roof), at, beside in zip(placed, points, _beside(points, x, y), strict=True)
    ]
    fastest = max(limits.gbytes.values())
    roofs = [
        Roof(f"{level} {figure(speed)} GB/s", (x[0], x[0] * speed), (peak / speed, peak))
        for level, speed in limits.gbytes.items()
    ] + [
        Roof(f"{dtype} {figure(speed)} GFLOP/s", (max(speed / fastest, x[0]), speed), (x[1], speed))
        for dtype, speed in limits.gflops.items()
    ]
    return RooflineChart(f"Roofline on {counted(limits.threads, 'thread')}", dots, roofs, x, y)


class Bar(NamedTuple):
    """A rung of a ladder."""

    name: str
    length: float  # its speed, as a share of the fastest
    text: str
    kind: str  # "default", "other" or "peer"


def ladder_bars(study: Study) -> Iterator[Bar]:
    """Our algorithms from the slowest up, and then the peers."""
    chosen = study.plan and study.plan.algo
    rungs = [(x, y, "default" if x == chosen else "other") for x, y in ladder_of(study).items()]
    rungs += [(name, timing, "peer") for name, timing in reversed(peers_of(study).items())]
    best = min(timing.seconds for _, timing, _ in rungs)
    for name, timing, kind in rungs:
        speed, unit = rate(study, timing)
        text = f"{figure(speed)} {unit}, {duration(timing.seconds)}"
        yield Bar(name + f" ({kind})" * (kind != "other"), best / timing.seconds, text, kind)


class Cell(NamedTuple):
    """Of a heat map."""

    colour: str
    ink: str
    speed: str
    block: str  # its size, and the cache that holds it
    cache: str


class HeatMap(NamedTuple):
    """A sweep's first axis runs down, and its second across."""

    title: str
    rows: list[str]
    columns: list[str]
    cells: list[list[Cell]]
    note: str

    def borders(self, i: int, j: int) -> tuple[bool, bool]:
        """Whether the block lies in another cache above this cell, and to its left."""
        cache = self.cells[i][j].cache
        above, left = self.cells[max(i - 1, 0)][j], self.cells[i][max(j - 1, 0)]
        return above.cache != cache, left.cache != cache


def _setting(key: str, value: Any) -> str:
    return value if key == "layout" else f"{key}={spelled(value)}"


def heat_map(sweep: Sweep) -> HeatMap:
    """Darker is faster. The scale spans a quarter of the best speed at least, so noise is faint."""
    grid, (down, across) = sweep.grid(), [*sweep.axes, ""][:2]
    speeds = [sweep.gflops(point) for row in grid for point in row]
    best, span = max(speeds), max(max(speeds) - min(speeds), max(speeds) / 4)

    def cell(point: Point) -> Cell:
        heat = 1 - (best - sweep.gflops(point)) / span
        channels = (
            round(pale + heat * (deep - pale)) for pale, deep in ((240, 8), (246, 81), (252, 156))
        )
        colour, ink = "#{:02x}{:02x}{:02x}".format(*channels), "#fff" if heat > 0.6 else "#000"
        block = f"{in_units(point.block_bytes)} in {point.cache}" if point.cache else ""
        return Cell(colour, ink, figure(sweep.gflops(point)), block, point.cache)

    usual = figure(sweep.gflops(sweep.default))
    note = f"GFLOP/s; darker is faster. The default layout reaches {usual}."
    if others := list(sweep.axes)[2:]:
        note += f" Each cell is the best over {', '.join(others)}."
    if sweep.block:
        note += f" Orange lines mark where {sweep.block} outgrows a cache: {caches_in_words()}."
    rows = [_setting(down, value) for value in sweep.axes[down]]
    columns = [_setting(across, value) for value in sweep.axes[across]] if across else [""]
    return HeatMap(sweep.title, rows, columns, [list(map(cell, row)) for row in grid], note)
