"""`cpukernels simt ladder`: the rungs of a ladder side by side."""

import argparse
from typing import Any

from cpukernels.cli._common import add_command, print_json, progress
from cpukernels.cli._options import add_device, new_file

_LEFT_OUT = ("global_load_bytes", "global_store_bytes", "branches", "active_lanes")


def register(commands: Any) -> None:
    summary = "Compare the rungs of a ladder of GPU kernels."
    examples = ["", "transpose", "gemm --size 64 --report", "softmax --html softmax.html"]
    parser = add_command(commands, "ladder", run, summary, examples)
    add_device(parser)
    parser.add_argument("name", nargs="?", help="such as transpose; with none, they are listed")
    parser.add_argument("--size", type=int, help="the input's side, or its length")
    parser.add_argument("--report", action="store_true", help="print each kernel's report too")
    parser.add_argument(
        "--html", type=new_file, metavar="FILE", help="save those reports as a page"
    )


def _column(result: Any, first: Any) -> dict[str, str]:
    main = max(result.reports, key=lambda report: report.counters["instructions"])
    counters = {name: n for name, n in result.counters.items() if name not in _LEFT_OUT}
    return {
        "launches": str(len(result.reports)),
        **{name.replace("_", " "): f"{n:,}" for name, n in counters.items()},
        "shared bytes": f"{main.block_shared_bytes:,}",
        "registers (estimate)": str(main.registers),
        "occupancy": f"{main.occupancy.fraction:.0%}",
        "bound by (model)": result.bound,
        "speed-up (model)": f"{first.microseconds / result.microseconds:.2f}",
        "equals NumPy": "yes" if result.is_right else "NO",
    }


def _print_table(results: dict[str, Any]) -> None:
    first = next(iter(results.values()))
    columns = [{"": algo} | _column(result, first) for algo, result in results.items()]
    widths = [max(map(len, column.values())) + 2 for column in columns]
    for name in columns[0]:
        cells = [column[name] for column in columns]
        if set(cells) != {"0"}:
            print(f"{name:24}{''.join(map(str.rjust, cells, widths))}")


def run(args: argparse.Namespace) -> int:
    from cpukernels import simt
    from cpukernels.simt.hardware.device import find_device
    from cpukernels.simt.kernels.climbing import climb
    from cpukernels.simt.kernels.ladders import LADDERS
    from cpukernels.simt.report import page

    if args.name is None:
        if args.json:
            print_json("simt.ladders", ladders={k: list(x.rungs) for k, x in LADDERS.items()})
        else:
            print("\n".join(f"{name:11}{', '.join(x.rungs)}" for name, x in LADDERS.items()))
        return 0
    if args.name not in LADDERS:
        raise ValueError(f"the ladder is {args.name!r}, expected one of {', '.join(LADDERS)}")
    ladder, gpu = LADDERS[args.name], find_device(args.device)
    size = ladder.size if args.size is None else args.size
    if not 2 <= size <= ladder.most:
        raise ValueError(f"--size is {size}, expected 2 to {ladder.most} for {args.name}")
    results = {}
    with simt.config(device=gpu), progress() as show:
        for k, algo in enumerate(ladder.rungs):
            show(algo, k / len(ladder.rungs))
            results[algo] = climb(ladder, algo, size)
    reports: dict[str, simt.Report] = {}  # each kernel's first launch
    for algo, result in results.items():
        kernels = {report.program.function for report in result.reports}
        for report in result.reports:
            which = f": {report.program.function.__name__}" * (len(kernels) > 1)
            reports.setdefault(algo + which, report)
    if args.json:
        fields = ("counters", "is_right", "microseconds", "bound")
        rungs = {algo: {key: getattr(x, key) for key in fields} for algo, x in results.items()}
        print_json("simt.ladder", ladder=args.name, size=size, device=gpu.name, rungs=rungs)
    else:
        for heading, report in reports.items() if args.report else ():
            print(f"== {heading}\n{report}\n")
        print(f"{args.name} of {' and '.join(map(str, ladder.shapes(size)))} on {gpu.name}")
        _print_table(results)
    if args.html:
        page.save(args.html, f"The {args.name} ladder", reports)
    return 0 if all(result.is_right for result in results.values()) else 1
