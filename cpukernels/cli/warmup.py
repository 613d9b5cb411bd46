"""`cpukernels warmup`: fill the cache of compiled kernels, as for a container image."""

import argparse
import time
from typing import Any

from cpukernels.bench.report.tables import counted
from cpukernels.cli._common import add_command, print_json, progress
from cpukernels.cli._options import number, option
from cpukernels.dispatch.settings import get_num_threads
from cpukernels.jit.disk_cache import cache_folder
from cpukernels.runtime.machine import machine
from cpukernels.tuning.calls import operator_named, operator_names
from cpukernels.tuning.warmup import can_keep_kernels, compile_ahead, float_name


def register(commands: Any) -> None:
    examples = "", "linear attention rms_norm --dtype float32 --dtype bfloat16"
    about = "Compile the common kernels in parallel, so that no first call has to."
    add = add_command(commands, "warmup", run, about, examples).add_argument
    add("ops", nargs="*", metavar="op", help="operators (default: all)")
    meaning = "float32 (the default), float64, float16 or bfloat16; may be repeated"
    add("--dtype", type=option(float_name), action="append", help=meaning)
    add("--jobs", type=number(int, 1, 1024), metavar="N", help="processes (default: all cores)")


def run(args: argparse.Namespace) -> None:
    names = [operator_named(name).__name__ for name in dict.fromkeys(args.ops)] or operator_names()
    if not can_keep_kernels():
        raise ValueError(f"{cache_folder()} cannot be written; set CPUKERNELS_CACHE_DIR")
    start, jobs = time.perf_counter(), args.jobs or get_num_threads()
    with progress() as report:
        dtypes = dict.fromkeys(args.dtype or ["float32"])
        compiled = {dtype: compile_ahead(names, dtype, jobs, report) for dtype in dtypes}
    seconds, folder, cpu = time.perf_counter() - start, cache_folder(), machine().cpu
    if args.json:
        print_json("warmup", ops=names, compiled=compiled, seconds=seconds, folder=folder, cpu=cpu)
        return
    for dtype, new in compiled.items():
        print(f"{dtype}: compiled {counted(len(new), 'operator')}; {len(names) - len(new)} on disk")
    print(f"That took {seconds:.0f} s. The kernels are in {folder}, and serve {cpu} CPUs.")
