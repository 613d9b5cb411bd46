"""The roofline, the ladder and the heat map, each drawn once, as SVG.

They use only lines, rectangles, circles and text, so that `plot.py` can copy them to a PNG.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cpukernels.bench.measure.case import label
from cpukernels.bench.measure.limits import Limits
from cpukernels.bench.measure.study import Study
from cpukernels.bench.report.sheets import has_ladder, ladder_of, peers_of, rate
from cpukernels.bench.report.tables import busy_warning, counted, duration, figure
from cpukernels.formats.html import Markup, tag
from cpukernels.tuning.blocks import caches_in_words, in_units
from cpukernels.tuning.sweep import Sweep, spelled
from cpukernels.tuning.timing import Timing

XY = tuple[float, float]

WIDTH = 900  # pixels, like all lengths here
# From the palette of Okabe and Ito, which stays distinct under colour blindness.
_COLOURS = {"compute": "#0072b2", "memory": "#d55e00", "border": "#e69f00"}
_COLOURS |= {"default": "#0072b2", "rung": "#8fc3e6", "yours": "#009e73", "peer": "#9a9a9a"}
_PEER_COLOURS = "#cc79a7", "#e69f00", "#56b4e9", "#b8ac14"  # for those that race most often
_MOST_NUMBERED, _MOST_NAMED = 60, 30  # dots; beyond that, numbers or names would hide them
_LETTER, _LONGEST_NAME = 0.6, 40  # a letter's width, of the font's size; letters
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 880, 15, 490  # of the roofline's plotted area
_LABELS = 190  # the room for names, left of bars and cells
_SPREAD = "A whisker spans the middle half of the turns."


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


def _short(name: str) -> str:
    """The end of a long name, which tells more of a path than its start."""
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"


def _with_warning(note: str, *signs: str | None) -> str:
    return f"{note} {busy_warning(signs)}".strip()


def _beside(dots: Sequence[XY], widths: Sequence[float]) -> Iterator[XY]:
    """For each dot, the middle of the nearest place that has room for a label this wide."""
    steps = itertools.product((1, -1, 3, -3, 5, -5), range(-12, 13))
    moves = sorted(steps, key=lambda move: math.hypot(1.5 * move[0], move[1]))
    taken = [(x, y, 9.0) for x, y in dots]  # the middle of a box, and its width

    def is_free(x: float, y: float, width: float) -> bool:
        inside = _LEFT + width / 2 < x < WIDTH - width / 2 and _TOP < y < _BOTTOM
        return inside and all(abs(x - u) > (width + w) / 2 or abs(y - v) > 11 for u, v, w in taken)

    for (x, y), width in zip(dots, widths, strict=True):
        near = ((x + 12 * i + math.copysign(width / 2, i), y + 6 * j) for i, j in moves)
        x, y = next((each for each in near if is_free(*each, width)), (x, y)) if width else (x, y)
        taken.append((x, y, width))
        yield x, y


class _Dot(NamedTuple):
    """A contender on the roofline."""

    study: Study
    timing: Timing
    name: str
    colour: str
    row: int = 0  # in the table, if it is ours

    def at(self, seconds: float) -> XY:
        return self.study.flops / self.study.bytes, self.study.flops / seconds / 1e9


def _dots(rows: Sequence[tuple[int, Study]], peers: dict[str, str]) -> Iterator[_Dot]:
    """Among several cases the rungs are left out: each ladder has a roofline of its own."""
    for row, study in rows:
        for x in ladder_of(study):
            if x.kind == "default" and study.roofline:
                yield _Dot(study, study.ours, str(x), _COLOURS[study.roofline.bound], row)
            elif x.kind == "peer":
                yield _Dot(study, x.timing, x.name, peers.get(x.name, _COLOURS["peer"]))
            elif len(rows) == 1:
                yield _Dot(study, x.timing, _short(x.name), _COLOURS[x.kind])


def _marks(dots: Sequence[_Dot], place: Callable[[float, float], XY]) -> Iterator[Markup]:
    """Draw each dot with its spread, and with its number and name while there is room."""
    named, numbered = len(dots) <= _MOST_NAMED, sum(bool(x.row) for x in dots) <= _MOST_NUMBERED
    words = [(str(x.row) * (numbered and bool(x.row)), x.name * named) for x in dots]
    widths = [11 * _LETTER * len(" ".join(each).strip()) for each in words]
    points = [place(*x.at(x.timing.seconds)) for x in dots]
    labels = zip(dots, points, words, widths, _beside(points, widths), strict=True)
    for dot, point, (number, name), width, (x, y) in sorted(labels, key=lambda x: x[0].row):
        speed = figure(dot.at(dot.timing.seconds)[1])
        parts = [tag("title", f"{label(dot.study.case)}: {dot.name}, {speed} GFLOP/s")]
        # The width is a guess, so the words start from the side that faces the dot.
        side, anchor = (-1, "end") if x < point[0] else (1, "start")
        edge, indent = x - side * width / 2, 11 * _LETTER * (len(number) + 1) * bool(number)
        parts += [_line(point, (edge, y), "#888", 0.6)] * bool(width)
        parts += [text(number, edge, y + 4, anchor, font_size=11, font_weight="bold")] * bool(
            number
        )
        parts += [text(name, edge + side * indent, y + 4, anchor, font_size=11)] * bool(name)
        fast, slow = (place(*dot.at(each)) for each in dot.timing.quartiles)
        parts.append(_line(fast, slow, dot.colour, 2))
        parts.append(
            tag("circle", cx=point[0], cy=point[1], r=4.5 if dot.row else 3.5, fill=dot.colour)
        )
        yield tag("a", *parts, href=f"#case-{dot.row}") if dot.row else tag("g", *parts)


def _roof_names(gbytes: Mapping[str, float]) -> dict[str, str]:
    """Label the roofs of bandwidth. Those too close to label apart share the highest one's."""
    groups: list[list[str]] = []
    for level in sorted(gbytes, key=gbytes.__getitem__, reverse=True):
        if not groups or gbytes[groups[-1][-1]] > 1.4 * gbytes[level]:
            groups.append([])
        groups[-1].append(level)
    return {each[0]: ", ".join(f"{x} {figure(gbytes[x])}" for x in each) for each in groups}


def roofline(studies: Sequence[Study], limits: Limits, first_row: int = 1) -> Chart:
    """Plot speed against flops a byte. A case that only moves data has no place on it."""
    rows = [(i, x) for i, x in enumerate(studies, first_row) if x.roofline and x.flops]
    names = Counter(name for _, study in rows for name in sorted(peers_of(study)))
    peers = {name: x for (name, _), x in zip(names.most_common(), _PEER_COLOURS, strict=False)}
    peers |= {"other peers": _COLOURS["peer"]} if len(names) > len(peers) else {}
    dots = list(_dots(rows, peers))
    points = [x.at(seconds) for x in dots for seconds in x.timing.quartiles]
    peak, slowest = max(limits.gflops.values()), min(limits.gbytes.values())
    intensities = [0.5, peak / slowest, *(point[0] for point in points)]
    across = _decades([min(intensities) / 3, max(intensities)])  # the roofs' names stand left
    low = 10.0 ** across[0]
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
    roofs = _roof_names(limits.gbytes)
    for level, speed in limits.gbytes.items():
        (x, y), end = place(low, low * speed), place(peak / speed, peak)
        turn = f"rotate({math.degrees(math.atan2(end[1] - y, end[0] - x)):.1f} {x:.1f} {y:.1f})"
        shapes.append(_line((x, y), end, "#888", 1.3))
        if level in roofs:
            shapes.append(text(f"{roofs[level]} GB/s", x + 10, y - 5, transform=turn))
    for dtype, speed in limits.gflops.items():
        x, y = place(max(speed / max(limits.gbytes.values()), low), speed)
        shapes += _line((_LEFT, y), (x, y), "#8884"), _line((x, y), (_RIGHT, y), "#888", 1.3)
        shapes.append(text(f"{dtype} peak {figure(speed)}", _LEFT + 6, y - 4))

    shapes += _marks(dots, place)
    for i, (name, colour) in enumerate(reversed(peers.items()) if len(dots) > _MOST_NAMED else ()):
        y = _BOTTOM - 16 * (i + 1)
        shapes.append(tag("circle", cx=_RIGHT - 14, cy=y, r=3.5, fill=colour))
        shapes.append(text(name, _RIGHT - 24, y + 4, "end", font_size=11))
    of = f" of {label(studies[0].case)}," * (len(studies) == 1)
    title = f"Roofline{of} on {counted(limits.threads, 'thread')}"
    note = (
        "A large dot is our default: blue if compute bounds it, and orange if memory does. Its"
        f" number is its row in the table. {_SPREAD}"
    )
    note = _with_warning(note, *(x.measurement.busy for x in studies))
    if limits.busy:
        note += f" The roofs may lie too low, as the machine was busy: {limits.busy}."
    key = [f"{i}  {label(study.case)}" for i, study in rows if len(rows) <= _MOST_NUMBERED]
    return Chart(title, _BOTTOM + 50, shapes, note, key)


def ladder(study: Study) -> Chart:
    """Draw a bar for each of our algorithms, each kernel of a user's and each peer."""
    entrants, shapes = ladder_of(study), list[Markup]()
    left = max(_LABELS, 13 * _LETTER * max(len(_short(str(x))) for x in entrants) + 8)
    scale = (WIDTH - left - 270) * min(x.timing.quartiles[0] for x in entrants)
    for row, x in enumerate(entrants):
        y, seconds, (speed, unit) = 28 * row, x.timing.seconds, rate(study, x.timing)
        fast, slow = (left + max(scale / each, 2) for each in x.timing.quartiles)
        figures = f"{figure(speed)} {unit}, {duration(seconds)}, spread {x.timing.spread:.0%}"
        shapes += (
            text(_short(str(x)), left - 8, y + 16, "end"),
            tag(
                "rect", x=left, y=y, width=max(scale / seconds, 2), height=22, fill=_COLOURS[x.kind]
            ),
            _line((slow, y + 11), (fast, y + 11), "currentColor", 2),
            text(figures, fast + 8, y + 16),
        )
    note = _with_warning(_SPREAD, study.measurement.busy)
    return Chart(f"Ladder of {label(study.case)}", 28 * len(entrants), shapes, note)


def _setting(key: str, value: Any) -> str:
    return value if key == "layout" else f"{key}={spelled(value)}"


def heat_map(sweep: Sweep) -> Chart:
    """Draw a cell for each layout: the sweep's first axis runs down, and its second across.

    Darker is faster. The scale spans a quarter of the best speed at least, so noise is faint.
    """
    grid, (down, across) = sweep.grid(), [*sweep.axes, ""][:2]
    speeds = [sweep.gflops(point) for row in grid for point in row]
    best, span = max(speeds), max(max(speeds) - min(speeds), max(speeds) / 4)
    width, height = min((WIDTH - _LABELS) / len(grid[0]), 130), 64
    size = min(13, width / 8)
    shapes, borders = [], []
    for j, value in enumerate(sweep.axes.get(across, ())):
        shapes.append(
            text(_setting(across, value), _LABELS + (j + 0.5) * width, 16, "middle", font_size=size)
        )
    for i, row in enumerate(grid):
        y = 24 + i * height
        shapes.append(text(_setting(down, sweep.axes[down][i]), _LABELS - 8, y + 36, "end"))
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
                text(f"spread {point.timing.spread:.0%}", x + width / 2, y + 37, "middle", **ink),
                text(block, x + width / 2, y + 53, "middle", **ink),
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
    note = _with_warning(note, sweep.busy)
    return Chart(f"Sweep of {sweep.title}", 24 + height * len(grid), shapes + borders, note)


def charts(
    studies: Sequence[Study], limits: Limits | None, sweeps: Sequence[Sweep]
) -> Iterator[Chart]:
    """Draw all that a run has to show."""
    if studies and limits:
        yield roofline(studies, limits)
    for row, study in enumerate(studies, 1):
        if has_ladder(study):
            if limits and len(studies) > 1 and study.flops:
                yield roofline([study], limits, row)
            yield ladder(study)
    yield from map(heat_map, sweeps)
