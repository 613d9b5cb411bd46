"""`cpukernels tune`: for one call, or for those in a trace."""

import argparse
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from cpukernels.cli._common import add_command, console, print_json, progress
from cpukernels.cli._options import add_call, call_of, number
from cpukernels.dispatch.settings import config, current_settings
from cpukernels.dispatch.tunings import store
from cpukernels.tuning.calls import Call
from cpukernels.tuning.replay import read_trace
from cpukernels.tuning.timing import Progress
from cpukernels.tuning.tune import BUDGET, search

_TRACE_BUDGET = 60.0  # seconds
_LEAST_SHARE = 1.5  # seconds: enough to race a few algorithms and to confirm the winner


def register(commands: Any) -> None:
    examples = (
        "matmul --shape 256x3072x768",
        "conv2d --shape 1x64x56x56x64x3 --packed --set channels_last=true --budget 10",
        "--from trace.json",
    )
    summary = "Search for a faster algorithm and layout, and store it for later calls."
    parser = add_command(commands, "tune", run, summary, examples)
    add_call(parser, required=False)
    meaning = "tune the calls that profile().save_trace wrote, longest first"
    parser.add_argument("--from", dest="trace", type=Path, metavar="TRACE", help=meaning)
    meaning = (
        f"in all, apart from compiling (default: {BUDGET:g}, or {_TRACE_BUDGET:g} for a trace)"
    )
    parser.add_argument("--budget", type=number(float, 0.1, 86400), metavar="SECONDS", help=meaning)


def run(args: argparse.Namespace) -> None:
    if (args.op or args.shape) if args.trace else not (args.op and args.shape):
        raise ValueError("tune needs either an operator and --shape, or --from TRACE")
    if args.trace and (args.set or args.packed or args.algo):
        raise ValueError("a trace's calls keep their own keywords: drop --set, --packed and --algo")
    rows: list[dict[str, Any]] = []
    try:
        with progress() as report:
            if args.trace:
                _tune_trace(args, rows, report)
            else:
                with config(threads=args.threads):
                    found = _tune(call_of(args), args.budget or BUDGET, report)
                rows.append({"call": f"{args.op} {args.shape}", **found})
    except KeyboardInterrupt:  # what is finished has been stored
        _show(rows, args.json)
        raise
    _show(rows, args.json)


def _tune(call: Call, budget: float, report: Progress) -> dict[str, Any]:
    found = search(call.op, call.args, call.kwargs, budget, report)
    return {
        "default": found.default.algo,
        "algo": found.plan.algo,
        "layout": found.plan.layout,
        "changes": {
            key: value
            for key, value in found.plan.layout.items()
            if found.default.layout.get(key) != value
        },
        "tuned": found.plan.tuned,
        "speedup": found.speedup,
        "tried": found.tried,
        "seconds": found.seconds,
        "busy": found.busy,
        "file": found.file and str(found.file),
    }


def _tune_trace(args: argparse.Namespace, rows: list[dict[str, Any]], report: Progress) -> None:
    """Tune the calls of a trace.

    Each call gets the share of what is left that it has of the remaining calls' time.
    """
    groups, left = read_trace(args.trace), args.budget or _TRACE_BUDGET
    weight = sum(each.seconds for each in groups)
    for done, traced in enumerate(groups):
        row: dict[str, Any] = {"call": str(traced), "calls": traced.calls}
        budget = min(max(left * traced.seconds / max(weight, 1e-9), _LEAST_SHARE), left)
        weight -= traced.seconds

        def within(doing: str, share: float, done: int = done, name: str = row["call"]) -> None:
            report(f"{name}: {doing}", (done + min(share, 1)) / len(groups))

        try:
            if done and left < _LEAST_SHARE / 2:
                raise ValueError("the budget is spent")
            with traced.config(args.threads):
                if current_settings().reproducible:
                    raise ValueError("mode='reproducible' ignores tunings")
                row |= _tune(traced.rebuild(), budget, within)
            left -= row["seconds"]
        except (ValueError, IndexError) as error:
            row["skipped"] = str(error)
        rows.append(row)


def _verdict(row: dict[str, Any]) -> str:
    if "skipped" in row:
        return f"skipped: {row['skipped']}"
    if row["busy"]:
        return f"not tuned, as the machine is busy: {row['busy']}"
    if not row["tried"]:
        return "nothing tried: there is no rival, or the budget is too short"
    if not row["tuned"]:
        return f"the default stays; {row['tried']} tried"
    changes = "".join(f" {key}={value}" for key, value in row["changes"].items())
    return f"{row['speedup']:.2f} times as fast with {row['algo']}{changes}"


def _show(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json("tune", folder=str(store().folder), results=rows)
        return
    table = Table("call", "default", "result", box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(row["call"], row.get("default", ""), _verdict(row))
    kept = sum(bool(row.get("file")) for row in rows)
    console().print(table, f"{kept} stored in {store().folder}" if kept else "Nothing was stored.")
