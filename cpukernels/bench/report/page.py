"""One self-contained page: the roofline, the tables, the ladders and the sweeps."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from cpukernels.bench.measure.case import label
from cpukernels.bench.measure.conditions import conditions, summary
from cpukernels.bench.measure.limits import Limits
from cpukernels.bench.measure.study import Study
from cpukernels.bench.report import charts
from cpukernels.bench.report.tables import Sheet
from cpukernels.runtime.files import write_atomically
from cpukernels.tuning.sweep import Sweep

_WIDTH, _HEIGHT = 900, 540
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 880, 15, 490  # of the plotted area


def _add(parent: Element, tag: str, text: str = "", kind: str = "", **attributes: Any) -> Element:
    """All text enters the page here, and the serialiser escapes it."""
    named = {key.replace("_", "-"): value for key, value in attributes.items()}
    named = {key: f"{x:.1f}" if isinstance(x, float) else str(x) for key, x in named.items()}
    element = SubElement(parent, tag, named | ({"class": kind} if kind else {}))
    element.text = text
    return element


def _section(body: Element, title: str, tag: str, kind: str = "", note: str = "") -> Element:
    _add(body, "h2", title)
    content = _add(_add(body, "div", kind="scroll"), tag, kind=kind)
    if note:
        _add(body, "p", note)
    return content


def _powers(low: float, high: float) -> Iterator[float]:
    return (10.0**i for i in range(round(math.log10(low)), round(math.log10(high)) + 1))


def _roofline(body: Element, chart: charts.RooflineChart) -> None:
    note = "Blue is bound by compute and orange by memory. A dot leads to its row in the table."
    svg = _section(body, chart.title, "svg", note=note)
    svg.attrib |= {"viewBox": f"0 0 {_WIDTH} {_HEIGHT}", "aria-label": chart.title}

    def place(x: float, y: float) -> charts.XY:
        pairs = (x, chart.x), (y, chart.y)
        across, up = (math.log(value / low, high / low) for value, (low, high) in pairs)
        return _LEFT + across * (_RIGHT - _LEFT), _BOTTOM + up * (_TOP - _BOTTOM)

    for value in _powers(*chart.x):
        x = place(value, 1)[0]
        _add(svg, "line", kind="grid", x1=x, x2=x, y1=_TOP, y2=_BOTTOM)
        _add(svg, "text", f"{value:g}", x=x, y=_BOTTOM + 18, text_anchor="middle")
    for value in _powers(*chart.y):
        y = place(1, value)[1]
        _add(svg, "line", kind="grid", x1=_LEFT, x2=_RIGHT, y1=y, y2=y)
        _add(svg, "text", f"{value:g}", x=_LEFT - 8, y=y + 4, text_anchor="end")
    _add(svg, "text", "flops a byte", x=_WIDTH // 2, y=_HEIGHT - 10, text_anchor="middle")
    _add(svg, "text", "GFLOP/s", transform=f"translate(18 {_HEIGHT // 2}) rotate(-90)")
    for roof in chart.roofs:
        (x1, y1), (x2, y2) = place(*roof.start), place(*roof.end)
        _add(svg, "line", kind="roof", x1=x1, y1=y1, x2=x2, y2=y2)
        if y1 == y2:
            _add(svg, "text", roof.name, x=x2 - 4, y=y2 - 6, text_anchor="end")
        else:
            turn = f"rotate({math.degrees(math.atan2(y2 - y1, x2 - x1)):.1f} {x1:.1f} {y1:.1f})"
            _add(svg, "text", roof.name, x=x1 + 10, y=y1 - 5, transform=turn)
    numbered = len(chart.dots) <= charts.MOST_NUMBERED
    for dot in chart.dots:
        (x, y), link = place(*dot.at), _add(svg, "a", href=f"#case-{dot.number}")
        _add(link, "title", dot.name)
        if numbered:
            x2, y2 = place(*dot.number_at)
            _add(link, "line", kind="lead", x1=x, y1=y, x2=x2, y2=y2)
            _add(link, "text", str(dot.number), x=x2, y=y2 + 4)
        _add(link, "circle", cx=x, cy=y, r=4.5, fill=charts.COLOURS[dot.bound])


def _sheet(body: Element, sheet: Sheet, numbered: bool) -> None:
    table = _section(body, sheet.title, "table", "sheet", sheet.note)
    kinds = {heading: "label" * sheet.is_label(heading) for heading in sheet.headings}
    head, rows = _add(_add(table, "thead"), "tr"), _add(table, "tbody")
    if numbered:
        _add(head, "th", "#")
    for heading, kind in kinds.items():
        _add(head, "th", heading, kind)
    for number, cells in enumerate(sheet.rows, 1):
        row = _add(rows, "tr")
        if numbered:
            row.set("id", f"case-{number}")
            _add(row, "td", str(number))
        for heading, kind in kinds.items():
            _add(row, "td", cells[heading], kind)


def _ladder(body: Element, study: Study) -> None:
    table = _section(body, f"Ladder of {label(study.case)}", "table", "bars")
    for bar in charts.ladder_bars(study):
        row = _add(table, "tr")
        _add(row, "td", bar.name)
        style = f"width: {bar.length:.1%}; background: {charts.COLOURS[bar.kind]}"
        _add(_add(row, "td"), "div", style=style)
        _add(row, "td", bar.text)


def _heat_map(body: Element, heat: charts.HeatMap) -> None:
    table = _section(body, f"Sweep of {heat.title}", "table", "heat", heat.note)
    head = _add(_add(table, "thead"), "tr")
    for heading in ("", *heat.columns):
        _add(head, "th", heading)
    for i, name in enumerate(heat.rows):
        row = _add(table, "tr")
        _add(row, "th", name)
        for j, cell in enumerate(heat.cells[i]):
            above, left = heat.borders(i, j)
            style = f"background: {cell.colour}; color: {cell.ink}"
            box = _add(row, "td", cell.speed, "above " * above + "left" * left, style=style)
            _add(box, "small", cell.block)


def write_page(
    path: Path,
    *,
    studies: Sequence[Study] = (),
    limits: Limits | None = None,
    sheets: Sequence[Sheet] = (),
    sweeps: Sequence[Sweep] = (),
) -> None:
    """The first sheet has a row for each study. The page has no script and fetches nothing."""
    page = Element("html", lang="en")
    head, body = _add(page, "head"), _add(page, "body")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "title", "cpukernels report")
    _add(head, "style", Path(__file__).with_suffix(".css").read_text(encoding="utf-8"))
    _add(body, "h1", "cpukernels report")
    for line in summary(conditions()):
        _add(body, "p", line)
    if studies and limits:
        _roofline(body, charts.roofline_chart(studies, limits))
    for position, sheet in enumerate(sheets):
        _sheet(body, sheet, numbered=bool(studies) and not position)
    for study in studies:
        if study.measurement.rungs:
            _ladder(body, study)
    for sweep in sweeps:
        _heat_map(body, charts.heat_map(sweep))
    text = f"<!doctype html>\n{tostring(page, 'unicode', method='html')}\n"
    write_atomically(Path(path), text.encode(errors="replace"))
