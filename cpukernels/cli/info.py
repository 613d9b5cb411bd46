"""`cpukernels info`: the machine, and the best that it can do."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.table import Table

from cpukernels.bench.measure.conditions import conditions, pairs
from cpukernels.bench.measure.limits import measure_limits
from cpukernels.bench.report.sheets import limits_sheet
from cpukernels.bench.report.tables import counted
from cpukernels.cli._common import add_command, console, print_json, progress
from cpukernels.cli._options import add_threads
from cpukernels.dispatch.settings import get_num_threads
from cpukernels.dispatch.tunings import store
from cpukernels.jit.core import shipped_folder
from cpukernels.jit.disk_cache import cache_folder
from cpukernels.simd import TARGET
from cpukernels.tuning.blocks import in_units


def register(commands: Any) -> None:
    about = "Describe the machine, and measure its FMA peak and the bandwidth of each cache."
    add_threads(add_command(commands, "info", run, about, ("", "--threads 4 --json")))


def _folders() -> dict[str, Path]:
    kernels = cache_folder() / "kernels"
    return {"kernels": kernels, "tunings": store().folder, "layouts": shipped_folder()}


def _lines(known: dict[str, Any], threads: int) -> Iterator[tuple[str, str]]:
    cpu = known["machine"]
    vectors = f"{TARGET.registers} registers of {8 * cpu['vector_bytes']} bits"
    own = f"L1 {in_units(cpu['l1'])} and L2 {in_units(cpu['l2'])} for each core"
    yield "CPU", ", ".join(filter(None, (cpu["name"], cpu["cpu"], cpu["system"])))
    yield "vectors", f"{cpu['isa']}, {vectors}, {'with' if TARGET.has_fma else 'no'} FMA"
    yield "caches", own + f", L3 {in_units(cpu['l3'])} shared" * bool(cpu["l3"])
    yield "memory", f"{cpu['memory'] / 2**30:.1f} GiB"
    yield "threads", f"{threads}, on {counted(cpu['cores'], 'core')}"
    yield "clock", f"{cpu['mhz']} MHz" if cpu["mhz"] else ""
    yield "power", pairs(cpu["power"])
    yield "versions", pairs(known["versions"])
    yield "environment", pairs(known["environment"], "=")
    yield from ((name, str(folder)) for name, folder in _folders().items())


def run(args: argparse.Namespace) -> None:
    threads, limits = args.threads or get_num_threads(), []
    counts = sorted({1, threads})
    with progress() as report:
        for done, count in enumerate(counts):
            report(f"measuring on {counted(count, 'thread')}", done / len(counts))
            limits.append(measure_limits(count))
    known = conditions()
    if args.json:
        measured = [each._asdict() for each in limits]
        print_json("info", **known, threads=threads, folders=_folders(), limits=measured)
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, text in _lines(known, threads):
        if text:
            table.add_row(name, text)
    console().print(table, "", limits_sheet(limits), sep="\n")
