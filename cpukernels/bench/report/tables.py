"""Tables of measurements."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.table import Table
from rich.text import Text

from cpukernels.bench.measure.case import OURS, Measurement, geometric_mean
from cpukernels.bench.measure.conditions import accelerate_is_unlimited

WARNING_STYLE = "bold red"


def figure(value: float) -> str:
    """Three figures, and never an exponent."""
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def duration(seconds: float) -> str:
    """Three figures and a unit."""
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{figure(seconds * scale)} {unit}"


def counted(n: int, noun: str) -> str:
    """Such as "1 thread" or "2 threads"."""
    return f"{n} {noun}{'s' * (n != 1)}"


def threads_of_race(threads: int) -> str:
    """Say how many threads the contenders had."""
    if accelerate_is_unlimited(threads):
        return f"{counted(threads, 'thread')} for us and any number for Accelerate"
    return counted(threads, "thread")


def busy_warning(signs: Iterable[str | None]) -> str:
    """A sentence for these measurements' signs of a busy machine, or nothing if there is none."""
    signs = list(signs)
    if not (found := [each for each in signs if each]):
        return ""
    extent = f" during {len(found)} of {len(signs)} measurements" * (len(found) < len(signs))
    return f"The machine was busy{extent}: {found[0]}. Close other programs and measure again."


def by_group(measurements: Iterable[Measurement]) -> dict[tuple[str, int], list[Measurement]]:
    """Sort measurements by group and thread count."""
    groups = defaultdict(list)
    for each in measurements:
        groups[each.case.group, each.threads].append(each)
    return groups


def worst_ratio(measurements: Iterable[Measurement]) -> float | None:
    """The lowest ratio, or None if there were no peers."""
    return min((each.ratio for each in measurements if each.ratio), default=None)


class Sheet(NamedTuple):
    """A table as text, for a terminal or a page. The first `labels` columns are not figures."""

    title: str
    rows: Sequence[Mapping[str, str]]
    labels: int = 1
    note: str = ""
    warning: str = ""

    @property
    def headings(self) -> list[str]:
        """The headings of the columns that hold anything."""
        return [heading for heading in self.rows[0] if any(row[heading] for row in self.rows)]

    def is_label(self, heading: str) -> bool:
        return list(self.rows[0]).index(heading) < self.labels

    def __rich__(self) -> Table:
        lines = Text(self.note, "dim"), Text(self.warning, WARNING_STYLE)
        note = Text("\n").join(each for each in lines if each) or None
        style: dict[str, Any] = {"title_justify": "left", "caption_justify": "left"}
        style |= {"box": box.SIMPLE_HEAD, "collapse_padding": True, "pad_edge": False}
        table = Table(title=Text(self.title, "bold"), caption=note, **style)
        table.min_width, headings = min(max(len(self.title), len(note or "")), 78), self.headings
        for heading in headings:
            justify: Any = "left" if self.is_label(heading) else "right"
            table.add_column(heading, justify=justify, overflow="fold", no_wrap=justify == "right")
        for row in self.rows:
            table.add_row(*(Text(row[heading]) for heading in headings))
        return table


def tables(measurements: Iterable[Measurement]) -> list[Sheet]:
    """One for each group and thread count. A ratio above 1 means that we are faster."""
    return [_table(*key, rows) for key, rows in by_group(measurements).items()]


def _table(group: str, threads: int, rows: list[Measurement]) -> Sheet:
    mean = geometric_mean(rows)
    summary = f"geometric mean {mean:.2f}, worst {worst_ratio(rows):.2f}" if mean else "no peer"
    contenders = list(dict.fromkeys(name for row in rows for name in row.timings))
    title = f"{group}, {threads_of_race(threads)}: {summary}"
    warning = busy_warning(row.busy for row in rows)
    return Sheet(title, [_cells(row, contenders) for row in rows], labels=2, warning=warning)


def _cells(row: Measurement, contenders: list[str]) -> dict[str, str]:
    times = {name: duration(timing.seconds) for name, timing in row.timings.items()}
    work, seconds = {"GFLOP/s": row.case.flops, "GB/s": row.case.bytes}, row.timings[OURS].seconds
    return {
        "case": row.case.name,
        "algo": row.algo,
        **{name: times.get(name, "") for name in contenders},
        "ratio": f"{row.ratio:.2f}" if row.ratio else "",
        **{unit: f"{each / seconds / 1e9:.1f}" if each else "" for unit, each in work.items()},
        "of limit": "" if row.share is None else f"{row.share:.0%} {row.case.limit}",
    }
