"""A report as text: the kernel's source with counters in the margin, its bugs, and advice."""

import ast
import textwrap
from collections.abc import Callable, Mapping
from typing import NamedTuple

from cpukernels.simt.analysis.advice import advise
from cpukernels.simt.analysis.cost import estimate
from cpukernels.simt.engine.result import Result
from cpukernels.simt.frontend.source import definition

Counters = Mapping[str, int]
_WIDTH = 100


def both_ways(counters: Counters, space: str, what: str) -> int:
    return counters[f"{space}_load_{what}"] + counters[f"{space}_store_{what}"]


# A column's heading, on two lines, and its value.
Columns = dict[tuple[str, str], Callable[[Counters], int]]
COLUMNS: Columns = {
    ("global", "requests"): lambda x: both_ways(x, "global", "requests"),
    ("", "sectors"): lambda x: both_ways(x, "global", "sectors"),
    ("shared", "requests"): lambda x: both_ways(x, "shared", "requests"),
    ("", "conflicts"): lambda x: both_ways(x, "shared", "conflicts"),
    ("", "divergent"): lambda x: x["divergent_branches"],
    ("", "atomics"): lambda x: x["atomics"],
    ("", "barriers"): lambda x: x["barriers"],
    ("", "flops"): lambda x: x["flops"],
}


class Row(NamedTuple):
    cells: list[str]
    line: int | None  # None between two functions
    source: str


def title(result: Result) -> str:
    def shape(sizes: tuple[int, ...]) -> str:
        return str(sizes[0]) if sizes[1:] == (1, 1) else str(sizes[: 2 + (sizes[2] > 1)])

    name = result.program.function.__name__
    return f"{name}[{shape(result.grid)}, {shape(result.block)}] on {result.device.name}"


def facts(result: Result) -> dict[str, str]:
    cost, given = estimate(result), result.known_registers is not None
    return {
        "resources": f"{result.registers} registers{'' if given else ' (an estimate)'}, "
        f"{result.block_shared_bytes:,} bytes of shared memory",
        "occupancy": str(result.occupancy),
        "model": f"{cost.waves:,.2f} waves, {cost.microseconds:,.2f} us, bound by {cost.bound}",
    }


def _spans(result: Result) -> tuple[list[str], list[tuple[int, int]]]:
    """The file's lines, and the first and last of the kernel and of its device functions there."""
    kernel, lines = definition(result.program.function)
    spans = {(kernel.lineno, kernel.end_lineno or kernel.lineno)}
    file = result.program.function.__code__.co_filename
    found = (site.line for each in result.findings for site in each.sites if site.file == file)
    if outside := [n for n in (*result.lines, *found) if not any(a <= n <= b for a, b in spans)]:
        tree = ast.walk(ast.parse("\n".join(lines)))
        functions = [(x.lineno, x.end_lineno or 0) for x in tree if isinstance(x, ast.FunctionDef)]
        for n in outside:
            spans.add(max(((a, b) for a, b in functions if a <= n <= b), default=(n, n)))
    return lines, sorted(spans)


def margin(result: Result, offered: Columns = COLUMNS) -> tuple[list[tuple[str, str]], list[Row]]:
    """The headings of the columns in use, and the source. The last row holds the totals."""
    columns = {heading: value for heading, value in offered.items() if value(result.counters)}

    def cells(counters: Counters | None) -> list[str]:
        return [f"{n:,}" if counters and (n := x(counters)) else "" for x in columns.values()]

    lines, spans = _spans(result)
    rows = []
    for first, last in spans:
        source = textwrap.dedent("\n".join(lines[first - 1 : last])).split("\n")
        rows += [Row(cells(result.lines.get(n)), n, text) for n, text in enumerate(source, first)]
        rows.append(Row(cells(None), None, ""))
    return list(columns), [*rows[:-1], Row(cells(result.counters), None, "in all")]


def as_text(result: Result) -> str:
    headings, rows = margin(result)
    table = [
        *(([*(each[k] for each in headings), ""], "") for k in range(2)),
        *(([*row.cells, str(row.line or "")], row.source) for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*(cells for cells, _ in table), strict=True)]
    listing = [
        f"{'  '.join(map(str.rjust, cells, widths))}  {source}".rstrip() for cells, source in table
    ]
    advice = [
        textwrap.fill(f"{k}. {each}", _WIDTH, subsequent_indent="   ", break_on_hyphens=False)
        for k, each in enumerate(advise(result), 1)
    ]
    return "\n".join(
        [
            title(result),
            *(f"{name}: {text}" for name, text in facts(result).items()),
            *filter(None, listing),
            *([str(each) for each in result.findings] or ["no findings"]),
            *advice,
        ]
    )
