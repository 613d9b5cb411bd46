"""The charts as one picture: an SVG, or a copy of it in PNG that matplotlib makes."""

import importlib
import importlib.util
import io
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree import ElementTree

from cpukernels.bench.measure.limits import Limits
from cpukernels.bench.measure.study import Study
from cpukernels.bench.report.charts import WIDTH, Chart, charts, text
from cpukernels.files import write_atomically
from cpukernels.formats.html import tag
from cpukernels.tuning.sweep import Sweep

_MOST_PIXELS = 30_000  # along a side of a PNG
_ALIGNMENTS = {"start": "left", "middle": "center", "end": "right"}


def check_plot(path: Path) -> None:
    """Refuse, before any long work, a picture that could not be made."""
    if Path(path).suffix.lower() not in (".png", ".svg"):
        raise ValueError(f"a plot's name must end in .png or .svg, got {path}")
    if Path(path).suffix.lower() == ".png" and not importlib.util.find_spec("matplotlib"):
        raise ValueError("a PNG needs matplotlib (the extra `plots`); SVG and --html need nothing")


def _stacked(drawn: Iterable[Chart]) -> str:
    """An SVG file with one chart below another, each between its title and its notes."""
    groups, top = [], 0
    for chart in drawn:
        lines = [*textwrap.wrap(chart.note, 120), *chart.key]
        below = (text(line, 10, chart.height + 18 * row) for row, line in enumerate(lines, 1))
        parts = text(chart.title, 10, -14, font_size=16), *chart.shapes, *below
        groups.append(tag("g", *parts, transform=f"translate(0 {top + 45})"))
        top += 55 + chart.height + 18 * len(lines)
    size, paper = {"width": WIDTH, "height": top}, {"fill": "#fff"}
    root = {"xmlns": "http://www.w3.org/2000/svg", "font_family": "sans-serif"}
    return tag("svg", tag("rect", **size, **paper), *groups, **root, **size)


def _rasterised(svg: str) -> bytes:
    """Copy each shape to a matplotlib figure in which a point is one of the SVG's pixels."""
    root, picture = ElementTree.fromstring(svg), io.BytesIO()
    height = int(root.attrib["height"])
    # Without pyplot, so that no window system is looked for.
    figure = importlib.import_module("matplotlib.figure").Figure((WIDTH / 72, height / 72))
    affine = importlib.import_module("matplotlib.transforms").Affine2D
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(height, 0))
    axes.axis("off")
    for group in root.iterfind("{*}g"):
        top = float(group.attrib["transform"].split()[1][:-1])
        for shape in group.iter():
            kind, given = shape.tag.partition("}")[2], shape.attrib
            n = {key: float(x) for key, x in given.items() if x.lstrip("-")[:1].isdigit()}
            fill, moved = given.get("fill", "").replace("currentColor", "k"), affine()
            if "rotate" in (turn := given.get("transform", "")):
                n["angle"], x, y = map(float, turn.removeprefix("rotate(")[:-1].split())
                moved.rotate_deg_around(x, y, n["angle"])
            at = {"transform": moved.translate(0, top) + axes.transData}
            if kind == "line":
                style = {
                    "color": given["stroke"].replace("currentColor", "k"),
                    "linewidth": n["stroke-width"],
                }
                axes.plot((n["x1"], n["x2"]), (n["y1"], n["y2"]), **style, **at)
            elif kind == "rect":
                axes.bar(n["x"], n["height"], n["width"], n["y"], align="edge", color=fill, **at)
            elif kind == "circle":
                axes.plot(n["cx"], n["cy"], "o", markersize=2 * n["r"], color=fill, **at)
            elif kind == "text":
                style = {
                    "color": fill,
                    "size": n["font-size"],
                    "ha": _ALIGNMENTS[given["text-anchor"]],
                }
                slope = {"rotation": -n.get("angle", 0), "rotation_mode": "anchor"}
                axes.text(
                    n["x"],
                    n["y"],
                    shape.text,
                    parse_math=False,
                    usetex=False,
                    **style,
                    **slope,
                    **at,
                )
    figure.savefig(picture, format="png", dpi=72 * min(1.5, _MOST_PIXELS / height))
    return picture.getvalue()


def write_plot(
    path: Path,
    *,
    studies: Sequence[Study] = (),
    limits: Limits | None = None,
    sweeps: Sequence[Sweep] = (),
) -> None:
    """Write a PNG or an SVG, by the suffix."""
    check_plot(path)
    svg = _stacked(charts(studies, limits, sweeps))
    is_png = Path(path).suffix.lower() == ".png"
    write_atomically(path, _rasterised(svg) if is_png else svg.encode(errors="replace"))
