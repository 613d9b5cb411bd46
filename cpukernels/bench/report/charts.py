"""The roofline, the ladder and the heat map, each drawn once, as SVG.

They use only lines, rectangles, circles and text, so that `plot.py` can copy them to a PNG.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cpukernels.bench.measure.case import label
from cpukernels.bench.measure.limits import Limits
from cpukernels.bench.measure.study import Study
from cpukernels.bench.report.sheets import ladder_of, peers_of, rate
from cpukernels.bench.report.tables import counted, duration, figure
from cpukernels.formats.html import Markup, tag
from cpukernels.tuning.blocks import caches_in_words, in_units
from cpukernels.tuning.sweep import Sweep, spelled

XY = tuple[float, float]

WIDTH = 900  # pixels, like all lengths here
# From the palette of Okabe and Ito, which stays distinct under colour blindness.
_COLOURS = {"compute": "#0072b2", "memory": "#d55e00", "border": "#e69f00"}
_COLOURS |= {"default": "#0072b2", "other": "#8fc3e6", "peer": "#9a9a9a"}
_MOST_NUMBERED = 60  # dots; beyond that, numbers would hide them
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 880, 15, 490  # of the roofline's plotted area
_LABELS = 190  # the room for names, left of bars and cells


class Chart(NamedTuple):
    """A drawing that is `WIDTH` wide."""

    title: str
    height: int
    shapes: list[Markup]
    note: str = ""
    key: Sequence[str] = ()  # what its numbers mean, for a picture that has no table beside it


def text(words: str, x: float, y: float, anchor: str = "start", **more: Any) -> Markup:
    """Draw words whose baseline starts, is centred or ends at a point."""
    style = {"fill": "currentColor", "font_size": 13} | more
    return tag("text", words, x=x, y=y, text_anchor=anchor, **style)


def _line(start: XY, end: XY, colour: str, width: float = 1) -> Markup:
    (x1, y1), (x2, y2) = start, end
    return tag("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=colour, stroke_width=width)


def _decades(values: Sequence[float]) -> range:
    """The exponents of ten between which an axis runs."""
    low, high = math.log10(min(values) / 1.2), math.log10(max(values) * 1.2)
    return range(math.floor(low), math.ceil(high) + 1)


def _beside(dots: list[XY]) -> list[XY]:
    """For each dot, the nearest place that has room for two digits."""
    moves = sorted(itertools.product(range(6, -7, -1), repeat=2), key=lambda m: math.hypot(*m))
    taken = list(dots)
    for x, y in dots:
        near = ((x + 17 * i, y - 12 * j) for i, j in moves)
        free = (
            p for p in near if all(abs(p[0] - q[0]) > 15 or abs(p[1] - q[1]) > 11 for q in taken)
        )
        taken.append(next(free, (x, y)))
    return taken[len(dots) :]


def roofline(studies: Sequence[Study], limits: Limits) -> Chart:
    """Plot speed against flops a byte. A case that only moves data has no place on it."""
    placed = [(i, x, roof) for i, x in enumerate(studies, 1) if (roof := x.roofline) and x.flops]
    points = [(roof.intensity, x.flops / x.ours.seconds / 1e9) for _, x, roof in placed]
    peak, slowest = max(limits.gflops.values()), min(limits.gbytes.values())
    intensities = [0.5, peak / slowest, *(point[0] for point in points)]
    across = _decades([min(intensities) / 3, max(intensities)])  # the roofs' names stand left
    low, high = 10.0 ** across[0], 10.0 ** across[-1]
    up = _decades([peak, low * slowest * 1.2, *(point[1] for point in points)])

    def place(intensity: float, gflops: float) -> XY:
        x = (math.log10(intensity) - across[0]) / (len(across) - 1)
        y = (math.log10(gflops) - up[0]) / (len(up) - 1)
        return _LEFT + x * (_RIGHT - _LEFT), _BOTTOM + y * (_TOP - _BOTTOM)

    shapes = [text("flops a byte", WIDTH // 2, _BOTTOM + 40, "middle")]
    shapes.append(text("GFLOP/s", 18, 270, transform="rotate(-90 18 270)"))
    for value in (10.0**i for i in across):
        x = place(value, 1)[0]
        shapes += (
            _line((x, _TOP), (x, _BOTTOM), "#8884"),
            text(f"{value:g}", x, _BOTTOM + 18, "middle"),
        )
    for value in (10.0**i for i in up):
        y = place(1, value)[1]
        shapes += (
            _line((_LEFT, y), (_RIGHT, y), "#8884"),
            text(f"{value:g}", _LEFT - 8, y + 4, "end"),
        )
    for level, speed in limits.gbytes.items():
        (x, y), end = place(low, low * speed), place(peak / speed, peak)
        turn = f"rotate({math.degrees(math.atan2(end[1] - y, end[0] - x)):.1f} {x:.1f} {y:.1f})"
        shapes.append(_line((x, y), end, "#888", 1.3))
        shapes.append(text(f"{level} {figure(speed)} GB/s", x + 10, y - 5, transform=turn))
    for dtype, speed in limits.gflops.items():
        start, (x, y) = (
            place(max(speed / max(limits.gbytes.values()), low), speed),
            place(high, speed),
        )
        shapes.append(_line(start, (x, y), "#888", 1.3))
        shapes.append(text(f"{dtype} {figure(speed)} GFLOP/s", x - 4, y - 6, "end"))

    dots, numbered = [place(*point) for point in points], len(points) <= _MOST_NUMBERED
    for (i, study, roof), dot, (x, y) in zip(
        placed, dots, _beside(dots) if numbered else dots, strict=True
    ):
        number = _line(dot, (x, y), "#888", 0.6), text(str(i), x, y + 4, "middle", font_size=11)
        circle = tag("circle", cx=dot[0], cy=dot[1], r=4.5, fill=_COLOURS[roof.bound])
        parts = tag("title", label(study.case)), *number * numbered, circle
        shapes.append(tag("a", *parts, href=f"#case-{i}"))
    title = f"Roofline on {counted(limits.threads, 'thread')}"
    note = "Blue is bound by compute and orange by memory. A dot's number is its row in the table."
    key = [f"{i}  {label(study.case)}" for i, study, _ in placed if numbered]
    return Chart(title, _BOTTOM + 50, shapes, note, key)


def ladder(study: Study) -> Chart:
    """Draw a bar for each of our algorithms, from the slowest up, and then for the peers."""
    chosen = study.plan and study.plan.algo
    rungs = [(x, y, "default" if x == chosen else "other") for x, y in ladder_of(study).items()]
    rungs += [(name, timing, "peer") for name, timing in reversed(peers_of(study).items())]
    best, shapes = min(timing.seconds for _, timing, _ in rungs), list[Markup]()
    for row, (name, timing, kind) in enumerate(rungs):
        y, length, (speed, unit) = (
            28 * row,
            max(500 * best / timing.seconds, 2),
            rate(study, timing),
        )
        shapes += (
            text(name + f" ({kind})" * (kind != "other"), _LABELS - 8, y + 16, "end"),
            tag("rect", x=_LABELS, y=y, width=length, height=22, fill=_COLOURS[kind]),
            text(
                f"{figure(speed)} {unit}, {duration(timing.seconds)}", _LABELS + length + 8, y + 16
            ),
        )
    return Chart(f"Ladder of {label(study.case)}", 28 * len(rungs), shapes)


def _setting(key: str, value: Any) -> str:
    return value if key == "layout" else f"{key}={spelled(value)}"


def heat_map(sweep: Sweep) -> Chart:
    """Draw a cell for each layout: the sweep's first axis runs down, and its second across.

    Darker is faster. The scale spans a quarter of the best speed at least, so noise is faint.
    """
    grid, (down, across) = sweep.grid(), [*sweep.axes, ""][:2]
    speeds = [sweep.gflops(point) for row in grid for point in row]
    best, span = max(speeds), max(max(speeds) - min(speeds), max(speeds) / 4)
    width, height = min((WIDTH - _LABELS) / len(grid[0]), 130), 50
    size = min(13, width / 8)
    shapes, borders = [], []
    for j, value in enumerate(sweep.axes.get(across, ())):
        shapes.append(
            text(_setting(across, value), _LABELS + (j + 0.5) * width, 16, "middle", font_size=size)
        )
    for i, row in enumerate(grid):
        y = 24 + i * height
        shapes.append(text(_setting(down, sweep.axes[down][i]), _LABELS - 8, y + 29, "end"))
        for j, point in enumerate(row):
            x, heat = _LABELS + j * width, 1 - (best - sweep.gflops(point)) / span
            ends = (240, 8), (246, 81), (252, 156)
            colour = "#" + "".join(
                f"{round(pale + heat * (deep - pale)):02x}" for pale, deep in ends
            )
            ink = {"fill": "#fff" if heat > 0.6 else "#000", "font_size": size}
            block = f"{in_units(point.block_bytes)} in {point.cache}" if point.cache else ""
            shapes += (
                tag("rect", x=x, y=y, width=width - 1, height=height - 1, fill=colour),
                text(figure(sweep.gflops(point)), x + width / 2, y + 21, "middle", **ink),
                text(block, x + width / 2, y + 39, "middle", **ink),
            )
            if i and grid[i - 1][j].cache != point.cache:
                borders.append(_line((x, y), (x + width, y), _COLOURS["border"], 4))
            if j and row[j - 1].cache != point.cache:
                borders.append(_line((x, y), (x, y + height), _COLOURS["border"], 4))
    usual = figure(sweep.gflops(sweep.default))
    note = f"GFLOP/s; darker is faster. The default layout reaches {usual}."
    if others := list(sweep.axes)[2:]:
        note += f" Each cell is the best over {', '.join(others)}."
    if sweep.block:
        note += f" Orange lines mark where {sweep.block} outgrows a cache: {caches_in_words()}."
    return Chart(f"Sweep of {sweep.title}", 24 + height * len(grid), shapes + borders, note)


def charts(
    studies: Sequence[Study], limits: Limits | None, sweeps: Sequence[Sweep]
) -> Iterator[Chart]:
    """Draw all that a run has to show."""
    if studies and limits:
        yield roofline(studies, limits)
    yield from (ladder(study) for study in studies if study.measurement.rungs)
    yield from map(heat_map, sweeps)
