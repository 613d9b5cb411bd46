"""`cpukernels warmup`: fill the cache of compiled kernels, as for a container image."""

import argparse
import time
from pathlib import Path
from typing import Any

from cpukernels.bench.report.tables import counted
from cpukernels.cli._common import add_command, print_json, progress
from cpukernels.cli._options import number, option
from cpukernels.dispatch.settings import get_num_threads
from cpukernels.jit.disk_cache import cache_folder
from cpukernels.runtime.machine import machine
from cpukernels.tuning.calls import operator_named, operator_names
from cpukernels.tuning.replay import read_trace
from cpukernels.tuning.timing import Progress
from cpukernels.tuning.warmup import can_keep_kernels, compile_ahead, compile_traced, float_name


def register(commands: Any) -> None:
    examples = "", "linear attention rms_norm --dtype float32 --dtype bfloat16", "--from trace.json"
    about = "Compile the common kernels in parallel, so that no first call has to."
    add = add_command(commands, "warmup", run, about, examples).add_argument
    add("ops", nargs="*", metavar="op", help="operators (default: all)")
    meaning = "float32 (the default), float64, float16 or bfloat16; may be repeated"
    add("--dtype", type=option(float_name), action="append", help=meaning)
    add("--jobs", type=number(int, 1, 1024), metavar="N", help="processes (default: all cores)")
    meaning = "compile just the calls that profile().save_trace wrote"
    add("--from", dest="trace", type=Path, metavar="TRACE", help=meaning)


def run(args: argparse.Namespace) -> None:
    if args.trace and (args.ops or args.dtype or args.jobs):
        raise ValueError("--from takes no operators, --dtype or --jobs")
    if not can_keep_kernels():
        raise ValueError(f"{cache_folder()} cannot be written; set CPUKERNELS_CACHE_DIR")
    start = time.perf_counter()
    with progress() as report:
        facts, lines = (_from_trace if args.trace else _from_examples)(args, report)
    seconds, folder = time.perf_counter() - start, cache_folder()
    if args.json:
        print_json("warmup", **facts, seconds=seconds, folder=folder, cpu=machine().cpu)
    else:
        print(*lines, f"That took {seconds:.0f} s. The kernels are in {folder}.", sep="\n")


def _from_examples(args: argparse.Namespace, report: Progress) -> tuple[dict[str, Any], list[str]]:
    names = [operator_named(name).__name__ for name in dict.fromkeys(args.ops)] or operator_names()
    dtypes, jobs = dict.fromkeys(args.dtype or ["float32"]), args.jobs or get_num_threads()
    compiled = {dtype: compile_ahead(names, dtype, jobs, report) for dtype in dtypes}
    lines = [
        f"{dtype}: compiled {counted(len(new), 'operator')}; {len(names) - len(new)} on disk"
        for dtype, new in compiled.items()
    ]
    return {"ops": names, "compiled": compiled}, lines


def _from_trace(args: argparse.Namespace, report: Progress) -> tuple[dict[str, Any], list[str]]:
    calls = read_trace(args.trace)
    skipped = compile_traced(calls, report)
    lines = [f"The trace has {counted(len(calls), 'distinct call')}."]
    lines += [f"Skipped {call}: {reason}" for call, reason in skipped.items()]
    return {"calls": list(map(str, calls)), "skipped": skipped}, lines
