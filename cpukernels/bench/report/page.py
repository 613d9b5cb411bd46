"""One self-contained page: the charts and the tables."""

from collections.abc import Sequence
from pathlib import Path

from cpukernels.bench.measure.conditions import conditions, summary
from cpukernels.bench.measure.limits import Limits
from cpukernels.bench.measure.study import Study
from cpukernels.bench.report.charts import WIDTH, charts
from cpukernels.bench.report.tables import Sheet, busy_warning
from cpukernels.formats.html import Markup, tag, write_html
from cpukernels.tuning.sweep import Sweep


def _section(title: str, content: Markup, note: str) -> Markup:
    return tag("section", tag("h2", title), tag("div", content, class_="scroll"), tag("p", note))


def _table(sheet: Sheet, numbered: bool) -> Markup:
    kinds = {heading: "label" * sheet.is_label(heading) for heading in sheet.headings}
    head = [tag("th", "#")] * numbered + [tag("th", x, class_=kind) for x, kind in kinds.items()]
    rows = []
    for number, row in enumerate(sheet.rows, 1):
        cells = [tag("td", str(number))] * numbered
        cells += [tag("td", row[heading], class_=kind) for heading, kind in kinds.items()]
        rows.append(tag("tr", *cells, id=f"case-{number}" * numbered))
    return tag("table", tag("thead", tag("tr", *head)), tag("tbody", *rows))


def write_page(
    path: Path,
    *,
    studies: Sequence[Study] = (),
    limits: Limits | None = None,
    sheets: Sequence[Sheet] = (),
    sweeps: Sequence[Sweep] = (),
) -> None:
    """Write the page. The first sheet has a row for each study, to which the roofline links."""
    title = "cpukernels report"
    body = [tag("h1", title), *(tag("p", line) for line in summary(conditions()))]
    signs = [x.measurement.busy for x in studies] + [x.busy for x in sweeps]
    if warning := busy_warning(signs):
        body.append(tag("p", warning, class_="warning", role="alert"))
    for chart in charts(studies, limits, sweeps):
        view = f"0 0 {WIDTH} {chart.height}"
        drawing = tag("svg", *chart.shapes, viewBox=view, aria_label=chart.title)
        body.append(_section(chart.title, drawing, chart.note))
    for position, sheet in enumerate(sheets):
        table = _table(sheet, numbered=bool(studies) and not position)
        body.append(_section(sheet.title, table, sheet.note))
    write_html(path, title, *body, style=Path(__file__).with_suffix(".css").read_text("utf-8"))
