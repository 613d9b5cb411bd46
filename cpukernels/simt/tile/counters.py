"""What a tile kernel moves and computes, for each source line."""

import os
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from cpukernels.formats.html import tag, write_html
from cpukernels.simt.engine.lanes import Group, count_runs
from cpukernels.simt.engine.memory import Access
from cpukernels.simt.engine.observer import Observer
from cpukernels.simt.engine.result import Result
from cpukernels.simt.frontend.source import definition
from cpukernels.simt.ir.program import Block
from cpukernels.simt.report.report import Report

NAMES = (
    *(f"global_{way}_{what}" for way in ("load", "store") for what in ("bytes", "sectors")),
    *("atomics", "flops"),
)


class TileCounters(Observer):
    """An access costs the distinct 32-byte sectors of each program, the least that a GPU moves."""

    def __init__(self, launch: Any) -> None:
        super().__init__(launch)
        self.lines: defaultdict[int, Counter[str]] = defaultdict(Counter)

    def visit(self, group: Group, block: Block) -> None:
        for step in block.instructions:
            if step.flops:
                self.lines[step.site.anchor]["flops"] += step.flops * group.size

    def access(self, access: Access) -> None:
        kind, line = access.reference.kind, self.lines[access.reference.site.anchor]
        if kind == "atomic":
            line["atomics"] += len(access.lanes)
        else:
            sectors = np.sort(access.lanes << 40 | access.address >> 5)
            line[f"global_{kind}_sectors"] += count_runs(sectors)
            line[f"global_{kind}_bytes"] += len(access.lanes) * access.size

    def finish(self, result: Result) -> None:
        result.lines = {k: {name: x[name] for name in NAMES} for k, x in sorted(self.lines.items())}
        result.counters = {name: sum(x[name] for x in self.lines.values()) for name in NAMES}


class TileReport(Report):
    """Triton's compiler chooses the threads, so nothing that depends on them is reported."""

    def __str__(self) -> str:
        source = definition(self.program.function)[1]
        used = [name for name in NAMES if self.counters[name]]
        headings = [name.removeprefix("global_").replace("_", " ") for name in used]
        rows = [(counts, f"{n:>4} {source[n - 1].strip()}") for n, counts in self.lines.items()]
        table = [
            "".join(f"{f'{counts[name]:,}' if counts[name] else '':>15}" for name in used)
            + f"  {text}"
            for counts, text in (*rows, (self.counters, "in all"))
        ]
        title = f"{self.program.function.__name__}[{self.grid}]"
        findings = [str(each) for each in self.findings] or ["no findings"]
        return "\n".join([title, "".join(f"{each:>15}" for each in headings), *table, *findings])

    def _repr_html_(self) -> str:
        return tag("pre", str(self))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the table as a page."""
        write_html(path, self.program.function.__name__, self._repr_html_())

    @property
    def advice(self) -> list[Any]:
        return []

    @property
    def registers(self) -> Any:
        raise AttributeError("a tile kernel has no registers, occupancy or cost: it has no threads")

    occupancy = cost = registers
