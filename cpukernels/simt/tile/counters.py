"""What a tile kernel moves and computes, for each source line."""

import operator
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from cpukernels.simt.analysis.cost import roofline
from cpukernels.simt.analysis.patterns import SECTOR
from cpukernels.simt.engine.lanes import Group, count_runs
from cpukernels.simt.engine.observer import Observer
from cpukernels.simt.engine.result import Result
from cpukernels.simt.frontend.source import definition
from cpukernels.simt.ir.program import Block
from cpukernels.simt.report import page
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
        self.moved: Counter[tuple[Any, str]] = Counter()  # bytes, by array and direction
        self.tensor_flops = 0

    def visit(self, group: Group, block: Block) -> None:
        for step in block.instructions:
            if step.flops:
                self.lines[step.site.anchor]["flops"] += step.flops * group.size
                self.tensor_flops += step.flops * group.size * (step.name == "dot")

    def access(self, access: Any) -> None:
        kind, line = access.reference.kind, self.lines[access.reference.site.anchor]
        if kind == "atomic":
            line["atomics"] += len(access.lanes)
        else:
            sectors = access.lanes << 40 | access.address >> 5
            sectors = np.append(
                sectors[:-1][sectors[:-1] != sectors[1:]], sectors[-1]
            )  # fewer to sort
            count = count_runs(np.sort(sectors))
            line[f"global_{kind}_sectors"] += count
            self.moved[access.region, kind] += SECTOR * count
            line[f"global_{kind}_bytes"] += len(access.lanes) * access.size

    def finish(self, result: Result) -> None:
        result.lines = {k: {name: x[name] for name in NAMES} for k, x in sorted(self.lines.items())}
        result.counters = {name: sum(x[name] for x in self.lines.values()) for name in NAMES}
        nbytes = sum(min(n, region.high - region.low) for (region, _), n in self.moved.items())
        result.observed["roofline"] = roofline(result, nbytes, self.tensor_flops)


def _heading(name: str) -> str:
    return name.removeprefix("global_").replace("_", " ")


class TileReport(Report):
    """Triton's compiler chooses the threads, so nothing that depends on them is reported."""

    def __str__(self) -> str:
        source = definition(self.program.function)[1]
        used = [name for name in NAMES if self.counters[name]]
        headings = list(map(_heading, used))
        rows = [(counts, f"{n:>4} {source[n - 1].strip()}") for n, counts in self.lines.items()]
        table = [
            "".join(f"{f'{counts[name]:,}' if counts[name] else '':>15}" for name in used)
            + f"  {text}"
            for counts, text in (*rows, (self.counters, "in all"))
        ]
        findings = [str(each) for each in self.findings] or ["no findings"]
        return "\n".join(
            [self._title(), "".join(f"{each:>15}" for each in headings), *table, *findings]
        )

    def _title(self) -> str:
        return f"{self.program.function.__name__}[{self.grid}]"

    def _repr_html_(self) -> str:
        columns: Any = {("", _heading(name)): operator.itemgetter(name) for name in NAMES}
        roof = self.observed["roofline"]
        return page.layout(self, self._title(), columns, roof and page.roofline_picture(roof, None))

    @property
    def advice(self) -> list[Any]:
        return []

    @property
    def registers(self) -> Any:
        raise AttributeError("a tile kernel has no registers, occupancy or cost: it has no threads")

    occupancy = cost = registers
