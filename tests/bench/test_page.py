import itertools
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from cpukernels.bench.measure.limits import Limits
from cpukernels.bench.measure.peers import case_for
from cpukernels.bench.measure.study import Options, study
from cpukernels.bench.report.charts import _roof_names, heat_map, ladder, roofline
from cpukernels.bench.report.page import write_page
from cpukernels.bench.report.plot import write_plot
from cpukernels.bench.report.sheets import sheets
from cpukernels.tuning.calls import make_call
from cpukernels.tuning.sweep import Point, Sweep
from cpukernels.tuning.timing import Timing
from tests.support.lab import fix_times, hide_peers

NAME = '<script>add("&")</script> $\\no$ [bold]'
LIMITS = Limits(1, {"float32": 100.0, "float64": 50.0}, {"L1": 200.0, "memory": 10.0})


def point(layout, kc, seconds, cache):
    return Point({"layout": layout, "kc": kc}, "packed", {}, Timing([seconds]), 4096, cache)


POINTS = (
    point(NAME, 1, 1, "L1"),
    point(NAME, 2, 2, "L2"),
    point("b", 1, 4, "L1"),
    point("b", 2, 8, "L1"),
)
SWEEP = Sweep(NAME, 8 * 10**9, {"layout": (NAME, "b"), "kc": (1, 2)}, POINTS, POINTS[0], "B")


@pytest.fixture
def charts(monkeypatch):
    hide_peers(monkeypatch)
    fix_times(monkeypatch, {})
    studies = [study(case_for(make_call("add", "64x256"), NAME), 1, Options(ladder=True))]
    return {"studies": studies, "limits": LIMITS, "sweeps": [SWEEP]}


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for key, value in attributes if key in ("href", "src")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_stands_alone_and_text_stays_text(charts, tmp_path):
    write_page(tmp_path / "a.html", sheets=sheets(charts["studies"], ladders=False), **charts)
    page = Parsed((tmp_path / "a.html").read_text("utf-8"))
    assert not page.tags & {"script", "link", "img", "iframe"}
    assert page.links == ["#case-1"]
    assert {NAME, f"Ladder of {NAME}", f"Sweep of {NAME}", "4 KiB in L2", "naive"} <= {*page.texts}


def shapes(chart, kind):
    return list(ElementTree.fromstring(f"<g>{''.join(chart.shapes)}</g>").iter(kind))


def test_the_heat_map_marks_where_the_cache_changes():
    chart = heat_map(SWEEP)
    speeds = [x.text for x in shapes(chart, "text") if x.text.endswith(".00")]
    assert speeds == ["8.00", "4.00", "2.00", "1.00"]
    corners = [(x.get("x"), x.get("y")) for x in shapes(chart, "rect")]
    left, above = (x.attrib for x in shapes(chart, "line"))
    assert (left["x1"], left["y1"]) == (left["x2"], left["y1"]) == corners[1]
    assert (above["x1"], above["y1"]) == (above["x1"], above["y2"]) == corners[3]


def test_dots_lie_within_the_axes_and_their_numbers_apart(charts):
    (one,) = charts["studies"]
    chart = roofline([one, replace(one, flops=0), one], LIMITS)
    first, second = (link.find("text") for link in shapes(chart, "a"))
    assert (first.text, second.text) == ("1", "3")
    assert first.attrib != second.attrib
    dot, ticks = shapes(chart, "circle")[0], shapes(chart, "text")
    across = {x.text: float(x.get("x")) for x in ticks if x.get("text-anchor") == "middle"}
    up = {x.text: float(x.get("y")) for x in ticks if x.get("text-anchor") == "end"}
    assert across["0.01"] < float(dot.get("cx")) < across["0.1"]  # 1 / 12 flops a byte
    assert up["0.01"] > float(dot.get("cy")) > up["0.1"]  # 0.016 GFLOP/s


def test_the_roofline_names_every_contender_and_no_names_overlap(charts):
    (one,) = charts["studies"]
    names = {*one.measurement.rungs, "numpy", "vector (default)"} - {"vector"}
    labels = [x for x in shapes(roofline([one], LIMITS), "text") if x.text in names]
    assert sorted(x.text for x in labels) == sorted(names)
    for a, b in itertools.combinations(labels, 2):  # all share one dot
        apart = [abs(float(a.get(axis)) - float(b.get(axis))) for axis in "xy"]
        assert apart[0] > 20 or apart[1] > 10
    crowded = [x.text for x in shapes(roofline([one] * 40, LIMITS), "text")]
    assert crowded.count("numpy") == 1  # in the legend


def test_charts_show_the_spread(charts):
    (one,) = charts["studies"]
    turns = Timing([1e-3, 1e-3, 2e-3, 4e-3, 4e-3])
    one = replace(one, measurement=replace(one.measurement, rungs={}, timings={"ours": turns}))
    (bar,), (whisker,) = (shapes(ladder(one), kind) for kind in ("rect", "line"))
    reach = [
        (float(whisker.get(x)) - float(bar.get("x"))) / float(bar.get("width"))
        for x in ("x1", "x2")
    ]
    assert reach == pytest.approx([0.5, 2], 0.01)
    (link,) = shapes(roofline([one], LIMITS), "a")
    whisker, middle = link.findall("line")[-1], float(link.find("circle").get("cy"))
    assert float(whisker.get("y1")) < middle < float(whisker.get("y2"))
    noisy = replace(POINTS[0], timing=turns)
    cells = shapes(heat_map(replace(SWEEP, points=(noisy, *POINTS[1:]))), "text")
    assert [x.text for x in cells if "spread" in x.text] == ["spread 150%"] + ["spread 0%"] * 3


def test_plots(charts, tmp_path):
    write_plot(tmp_path / "a.SVG", **charts)
    write_plot(tmp_path / "a.png", **charts)
    assert ElementTree.parse(tmp_path / "a.SVG").getroot().tag.endswith("svg")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_roofs_that_lie_close_share_a_label():
    names = _roof_names({"L1": 80.0, "L2": 75.0, "L3": 64.0, "memory": 20.0})
    assert names == {"L1": "L1 80.0, L2 75.0, L3 64.0", "memory": "memory 20.0"}
