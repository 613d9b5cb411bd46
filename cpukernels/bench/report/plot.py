"""The charts as one picture, drawn by matplotlib."""

import importlib
import importlib.util
import io
import math
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cpukernels.bench.measure.case import label
from cpukernels.bench.measure.limits import Limits
from cpukernels.bench.measure.study import Study
from cpukernels.bench.report import charts
from cpukernels.runtime.files import write_atomically
from cpukernels.tuning.sweep import Sweep

Panel = tuple[float, Callable[[Any], None]]  # its height in inches, and what draws it on a figure

_WIDTH, _DPI = 11, 120
_MOST_PIXELS = 30_000  # along a side of a PNG
_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.titlelocation": "left",
}


def check_plot(path: Path) -> None:
    """Refuse, before any long work, a picture that could not be made."""
    if Path(path).suffix.lower() not in (".png", ".svg"):
        raise ValueError(f"a plot's name must end in .png or .svg, got {path}")
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError("a plot needs matplotlib (the extra `plots`); --html needs nothing")


def _roofline(chart: charts.RooflineChart, figure: Any) -> None:
    numbered = len(chart.dots) <= charts.MOST_NUMBERED
    axes, key = figure.subplots(1, 2, width_ratios=(2.1, 1 if numbered else 0.01))
    axes.set(title=chart.title, xscale="log", yscale="log", xlim=chart.x, ylim=chart.y)
    axes.set(xlabel="flops a byte (blue: bound by compute; orange: by memory)", ylabel="GFLOP/s")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    axes.grid(color="0.9")
    for name, start, end in chart.roofs:
        axes.plot(*zip(start, end, strict=True), color="0.35", linewidth=1)
        if start[1] == end[1]:
            axes.text(*end, f"{name} ", ha="right", va="bottom")
        else:  # the slope in data coordinates, which matplotlib follows through its scales
            slope = {"rotation": math.degrees(math.atan2(*start[::-1])), "rotation_mode": "anchor"}
            at = (1.1 * each for each in start)
            axes.text(*at, name, va="bottom", transform_rotates_text=True, **slope)
    for dot in chart.dots:
        style = {"color": charts.COLOURS[dot.bound], "markeredgecolor": "white"}
        axes.plot(*dot.at, "o", markersize=6, zorder=4, **style)
        if numbered:
            axes.plot(*zip(dot.at, dot.number_at, strict=True), color="0.6", linewidth=0.5)
            box = {"facecolor": "white", "linewidth": 0, "pad": 0.3}
            axes.text(*dot.number_at, str(dot.number), size=7, ha="center", va="center", bbox=box)
    key.axis("off")
    if numbered:
        lines = (f"{dot.number}  {textwrap.shorten(dot.name, 60)}" for dot in chart.dots)
        key.text(0, 1, "\n".join(lines), va="top", size=7.5, linespacing=1.35, in_layout=False)


def _ladder(title: str, bars: list[charts.Bar], figure: Any) -> None:
    axes, colours = figure.subplots(), [charts.COLOURS[bar.kind] for bar in bars]
    drawn = axes.barh([bar.name for bar in bars], [bar.length for bar in bars], color=colours)
    axes.bar_label(drawn, [bar.text for bar in bars], padding=4)
    axes.set(title=f"Ladder of {title}", xlim=(0, 1.25), xticks=[])
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _heat_map(heat: charts.HeatMap, figure: Any) -> None:
    axes, size = figure.subplots(), min(9, 80 / len(heat.columns))
    for i, row in enumerate(heat.cells):
        for j, cell in enumerate(row):
            axes.bar(j, 1, 1, i - 0.5, color=cell.colour, edgecolor="white")
            text = f"{cell.speed}\n{cell.block}".strip()
            axes.text(j, i, text, color=cell.ink, ha="center", va="center", size=size)
            for (dx, dy), crossed in zip(((1, 0), (0, 1)), heat.borders(i, j), strict=True):
                if crossed:
                    x, y = j - 0.5, i - 0.5
                    axes.plot((x, x + dx), (y, y + dy), color="#e69f00", linewidth=3)
    axes.set_xticks(range(len(heat.columns)), heat.columns)
    axes.set_yticks(range(len(heat.rows)), heat.rows)
    axes.set(xlim=(-0.5, len(heat.columns) - 0.5), ylim=(len(heat.rows) - 0.5, -0.5))
    axes.set(title=f"Sweep of {heat.title}", xlabel=textwrap.fill(heat.note, 130))


def write_plot(
    path: Path,
    *,
    studies: Sequence[Study] = (),
    limits: Limits | None = None,
    sweeps: Sequence[Sweep] = (),
) -> None:
    """A PNG or an SVG, by the suffix, with one chart below another."""
    check_plot(path)
    panels: list[Panel] = []
    if studies and limits:
        chart = charts.roofline_chart(studies, limits)
        lines = len(chart.dots) * (len(chart.dots) <= charts.MOST_NUMBERED)
        panels.append((max(5.5, 0.8 + 0.145 * lines), partial(_roofline, chart)))
    for study in (each for each in studies if each.measurement.rungs):
        bars = list(charts.ladder_bars(study))
        panels.append((0.6 + 0.3 * len(bars), partial(_ladder, label(study.case), bars)))
    for heat in map(charts.heat_map, sweeps):
        panels.append((1.3 + 0.55 * len(heat.rows), partial(_heat_map, heat)))
    heights, picture = [height for height, _ in panels], io.BytesIO()
    with importlib.import_module("matplotlib").rc_context(_STYLE):
        # Without pyplot, so that no window system is looked for.
        new_figure = importlib.import_module("matplotlib.figure").Figure
        figure = new_figure((_WIDTH, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(panels), squeeze=False, height_ratios=heights)
        for (_, draw), part in zip(panels, parts.flat, strict=True):
            draw(part)
        dpi = min(_DPI, _MOST_PIXELS / sum(heights))
        figure.savefig(picture, format=Path(path).suffix[1:].lower(), dpi=dpi)
    write_atomically(Path(path), picture.getvalue())
