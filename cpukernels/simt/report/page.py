"""A report as HTML, with pictures of which lane touches what."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cpukernels.formats.html import Markup, tag, write_html
from cpukernels.simt.analysis.advice import Advice, advise
from cpukernels.simt.analysis.cost import Roofline, estimate, memory_bytes, roofline, traffic_of
from cpukernels.simt.analysis.patterns import BANKS, SECTOR, WORD, Request
from cpukernels.simt.engine.result import Result
from cpukernels.simt.report import listing

# Every rule is under `.simt`, and takes its text colour from outside: a notebook has its own theme.
_STYLE = """
.simt { font: 14px/1.5 system-ui, sans-serif }
.simt h2 { font-size: 1.3em; margin: .4em 0 } .simt h3 { font-size: 1.1em; margin: 1.2em 0 .4em }
.simt p, .simt li { margin: .3em 0; max-width: 62em; overflow-wrap: anywhere }
.simt .wide { overflow-x: auto }
.simt table { border-collapse: collapse; table-layout: auto; margin: 0; font: 12.5px/1.5 monospace }
.simt table tr { background: none }
.simt table td, .simt table th { padding: 0 .7em; text-align: right; white-space: pre; border: 0 }
.simt table th { vertical-align: bottom; border-bottom: 1px solid #8886 }
.simt table td.source { text-align: left; border-left: 1px solid #8886 }
.simt table td.line, .simt figcaption { opacity: .7 }
.simt table tr:last-child td { border-top: 1px solid #8886; font-weight: bold }
.simt table tr.advice { background: #f0a02030 } .simt table tr.bug { background: #e0404038 }
.simt pre { white-space: pre-wrap; overflow-wrap: anywhere; padding: .5em; background: #e0404020 }
.simt table tr.warning, .simt pre.warning { background: #d0c02038 }
.simt table td.note { text-align: left; font: bold 12px/1.5 system-ui, sans-serif }
.simt figure { margin: .5em 0 1.2em } .simt summary { cursor: pointer }
.simt svg { width: 100%; max-width: 900px; height: auto; font: 11px sans-serif }
.simt svg text { fill: currentColor; text-anchor: middle } .simt svg .axis { text-anchor: start }
.simt svg rect { fill: none; stroke: #888 } .simt svg line { stroke: #3b82d6; opacity: .7 }
.simt svg .good { fill: #3b82d655 } .simt svg .bad { fill: #e0603088 }
.simt svg line.bad { stroke: #e06030 }
.simt svg.roofline { max-width: 560px } .simt svg .end { text-anchor: end }
.simt svg line.rule { stroke: #8884 } .simt svg circle { fill: #e06030 }
.simt svg polyline { fill: none; stroke: #3b82d6; stroke-width: 2 }
"""
_LEFT, _SPAN, _BOX = 64, 832, 20  # a picture's margin, the width of a row, and a box's height
_LANES_AT, _TARGETS_AT = 2, 86


def _box(x: float, y: int, width: float, style: str, label: object, tip: str) -> Markup:
    size = {"width": width - 2, "height": _BOX, "class_": style}
    text = tag("text", str(label), x=x + width / 2 - 1, y=y + 14)
    return tag("g", tag("title", tip), tag("rect", x=x, y=y, **size), text)


def picture(request: Request, space: str, warp_size: int) -> Markup:
    """A row of lanes, a row of banks or sectors, and a line from each lane to what it touches."""
    touched: dict[int, set[int]] = defaultdict(set)  # the words of a bank, the bytes of a sector
    unit = WORD if space == "shared" else SECTOR
    for start in request.address.tolist():
        for byte in range(start, start + request.width):
            key = byte // unit % BANKS if space == "shared" else byte // unit
            touched[key].add(byte // WORD if space == "shared" else byte % SECTOR)
    targets = list(range(BANKS)) if space == "shared" else sorted(touched)
    step, lane_step = _SPAN / max(len(targets), 8), _SPAN / warp_size
    if space == "shared":
        wavefronts, conflicts = request.wavefronts
        bad = {key for key in touched if conflicts and len(touched[key]) > 1}
        caption = (
            f"{wavefronts} wavefront{'s' * (wavefronts > 1)}, of which {conflicts} are conflicts. "
            "Under each bank: the different words that it must serve, one after another."
        )
    else:
        wasteful = request.sectors > request.fewest_sectors
        bad = {key for key in touched if wasteful and len(touched[key]) < SECTOR}
        caption = (
            f"{request.sectors} sector{'s' * (request.sectors > 1)} of {SECTOR} bytes, where "
            f"{request.fewest_sectors} could hold the data. Under each: the bytes that are used."
        )
    rows = {"lanes": _LANES_AT, "banks" if space == "shared" else "sectors": _TARGETS_AT}
    rows["words" if space == "shared" else "bytes"] = _TARGETS_AT + _BOX
    parts = [tag("text", name, x=0, y=y + 14, class_="axis") for name, y in rows.items()]
    address = dict(zip(request.lanes.tolist(), request.address.tolist(), strict=True))
    for lane in range(warp_size):
        x, label = _LEFT + lane * lane_step, "" if lane % (warp_size // 32 * 2 - 1) else lane
        tip = f"lane {lane}: " + (f"byte {address[lane]}" if lane in address else "inactive")
        parts.append(_box(x, _LANES_AT, lane_step, "good" * (lane in address), label, tip))
        if lane in address:
            key = address[lane] // unit % BANKS if space == "shared" else address[lane] // unit
            x2 = _LEFT + (targets.index(key) + 0.5) * step - 1
            ends = {"x1": x + lane_step / 2 - 1, "x2": x2, "y2": _TARGETS_AT}
            parts.append(tag("line", **ends, y1=_LANES_AT + _BOX, class_="bad" * (key in bad)))
    for k, key in enumerate(targets):
        x, count = _LEFT + k * step, len(touched[key])
        style = "bad" if key in bad else "good" * (count > 0)
        tip = f"bank {key}" if space == "shared" else f"the sector at byte {key * SECTOR}"
        parts.append(_box(x, _TARGETS_AT, step, style, key if space == "shared" else "", tip))
        under = {"x": x + step / 2 - 1, "y": _TARGETS_AT + _BOX + 14}
        parts.append(tag("text", str(count or ""), **under))
    view = f"0 0 {_LEFT + _SPAN} {_TARGETS_AT + 2 * _BOX}"
    drawing = tag("svg", *parts, viewBox=view, role="img", aria_label=caption)
    return tag("figure", drawing, tag("figcaption", caption))


def roofline_picture(roof: Roofline, reached: float | None) -> Markup:
    """The most GFLOP/s at each intensity, on logarithmic axes, and where this launch stands."""
    left, right, top, bottom = 56, 550, 16, 216
    allowed = min(roof.peak, roof.intensity * roof.bandwidth)
    xs, ys = (
        range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        for low, high in (
            (min(roof.intensity, roof.ridge) / 3, max(roof.intensity, roof.ridge) * 3),
            (min(reached or allowed, allowed / 30), roof.peak * 1.5),
        )
    )

    def at(intensity: float, rate: float) -> tuple[float, float]:
        across = (math.log10(intensity) - xs[0]) / (len(xs) - 1)
        up = (math.log10(rate) - ys[0]) / (len(ys) - 1)
        return left + across * (right - left), bottom - up * (bottom - top)

    parts = [
        tag("text", "GFLOP/s", x=0, y=9, class_="axis"),
        tag("text", "flops for each byte", x=(left + right) / 2, y=bottom + 30),
    ]
    for x, label in ((at(10.0**k, 1)[0], f"{10.0**k:g}") for k in xs):
        parts += [
            tag("line", x1=x, x2=x, y1=top, y2=bottom, class_="rule"),
            tag("text", label, x=x, y=bottom + 15),
        ]
    for y, label in ((at(1, 10.0**k)[1], f"{10**k:,}" if k >= 0 else f"{10.0**k:g}") for k in ys):
        parts += [
            tag("line", x1=left, x2=right, y1=y, y2=y, class_="rule"),
            tag("text", label, x=left - 4, y=y + 6, class_="end"),
        ]
    start = max(10.0 ** xs[0], 10.0 ** ys[0] / roof.bandwidth)
    corners = (
        at(start, start * roof.bandwidth),
        at(roof.ridge, roof.peak),
        at(10.0 ** xs[-1], roof.peak),
    )
    (x, y), (_, ceiling) = at(roof.intensity, reached or allowed), at(roof.intensity, allowed)
    parts += [
        tag("polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in corners)),
        tag("line", x1=x, x2=x, y1=ceiling, y2=bottom, class_="bad"),
        tag("circle", cx=x, cy=y, r=4),
    ]
    caption = (
        f"At {roof.intensity:.3g} flops for each byte, {roof.bandwidth:,.0f} GB/s and "
        f"{roof.peak:,.0f} GFLOP/s allow {allowed:,.0f} GFLOP/s."
    ) + (f" The dot is the cost model's {reached:,.3g}." if reached else "")
    drawing = tag(
        "svg", *parts, viewBox="0 0 570 250", role="img", aria_label=caption, class_="roofline"
    )
    return tag("figure", drawing, tag("figcaption", caption))


def _source(result: Result, columns: listing.Columns, advice: Sequence[Advice]) -> Markup:
    """The source with its counters. Each line that has a part in a finding bears its number."""
    headings, rows = listing.margin(result, columns)
    styles = {each.line: "advice" for each in advice if each.line}
    here, notes = result.program.function.__code__.co_filename, defaultdict(list)
    for number, finding in enumerate(result.findings, 1):
        for line in {site.line for site in finding.sites if site.file == here}:
            notes[line].append(f"{number}. {finding.kind}")
            is_bug = finding.severity == "error" or styles.get(line) == "bug"
            styles[line] = "bug" if is_bug else "warning"
    names = ["\n".join(each).strip() for each in (*headings, ("line",), (), ())]
    body = [
        tag(
            "tr",
            *(tag("td", each) for each in row.cells),
            tag("td", str(row.line or ""), class_="line"),
            tag("td", row.source or " ", class_="source"),
            tag("td", ", ".join(notes[row.line or 0]), class_="note"),
            class_=styles.get(row.line or 0, ""),
        )
        for row in rows
    ]
    head = tag("tr", *(tag("th", name) for name in names))
    return tag("div", tag("table", head, *body), class_="wide")


def _section(heading: str, children: Iterable[str], within: str = "div") -> list[Markup]:
    content = list(children)
    return [tag("h3", heading), tag(within, *content)] if content else []


def layout(
    result: Result,
    title: str,
    columns: listing.Columns,
    roof: Markup | None,
    advice: Sequence[Advice] = (),
    *sections: Markup,
) -> Markup:
    """What the pages of both languages share: the findings, the source and the roofline."""
    findings = [
        tag("pre", f"{number}. {each}", class_=each.severity)
        for number, each in enumerate(result.findings, 1)
    ]
    return tag(
        "div",
        tag("style", Markup(_STYLE)),
        tag("h2", title),
        *_section("Findings", findings or [tag("p", "None.")]),
        *_section("Source", [_source(result, columns, advice)]),
        *sections,
        *_section("Roofline", [roof] if roof else []),
        class_="simt tex2jax_ignore mathjax_ignore",  # a $ in the source is no formula
    )


def fragment(result: Result) -> str:
    """The report as HTML for a notebook's cell."""
    warp_size, advised, advice = result.device.warp_size, advise(result), []
    for each in advised:
        space = "shared" if each.kind == "bank_conflict" else "global"
        drawn = [picture(each.request, space, warp_size)] if each.request else []
        advice.append(tag("li", str(each), *drawn))
    worst = {  # of the copies of an inlined access, the last one stays
        (each.line, each.reference.kind, each.reference.array, each.space): each.worst
        for each in sorted(traffic_of(result).patterns, key=lambda x: (x.line, x.excess(x.worst)))
        if each.reference.kind != "atomic"
    }
    accesses = (
        tag(
            "details",
            tag("summary", f"line {line}: {space} {kind} of {array}"),
            picture(request, space, warp_size),
        )
        for (line, kind, array, space), request in worst.items()
    )
    facts = (tag("p", tag("b", f"{name}: "), text) for name, text in listing.facts(result).items())
    roof = roofline(result, memory_bytes(result), traffic_of(result).tensor_flops)
    reached = result.counters["flops"] / estimate(result).microseconds / 1e3
    return layout(
        *(result, listing.title(result), listing.COLUMNS, roof and roofline_picture(roof, reached)),
        advised,
        *_section("Launch", facts),
        *_section("Advice, worst first", advice, "ol"),
        *_section("The worst request seen of each access", accesses),
    )


def save(path: str | os.PathLike[str], name: str, reports: Mapping[str, Any]) -> None:
    """Write a whole page. A report's key, unless it is empty, is a heading above it."""
    parts = (
        part
        for heading, report in reports.items()
        for part in (tag("h1", heading) if heading else "", report._repr_html_())
    )
    write_html(
        path, name, *parts, style="body { margin: 1.5em; font-family: system-ui, sans-serif }"
    )
