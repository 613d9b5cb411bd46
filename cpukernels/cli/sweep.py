"""`cpukernels sweep`: one call under many layouts, as a table and a heat map."""

import argparse
import sys
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from cpukernels.bench.report.page import write_page
from cpukernels.bench.report.plot import check_plot, write_plot
from cpukernels.bench.report.tables import WARNING_STYLE, busy_warning, counted, duration
from cpukernels.cli._common import add_command, console, print_json, progress
from cpukernels.cli._options import add_call, call_of, literal, new_file, number, option
from cpukernels.dispatch.algorithm import Plan
from cpukernels.dispatch.layouts import layout_text
from cpukernels.dispatch.settings import config
from cpukernels.files import write_atomically
from cpukernels.tuning.blocks import caches_in_words, in_units
from cpukernels.tuning.sweep import Point, Sweep, keys_of, shipped_layouts, spelled, sweep
from cpukernels.tuning.tune import steered

_SHADES = "\N{LIGHT SHADE}\N{MEDIUM SHADE}\N{DARK SHADE}\N{FULL BLOCK}"
_COLOURS = ("red", "dark_orange", "yellow", "green")
_STEPS = (0.7, 0.85, 0.95)  # of the best speed, from one shade to the next
_USUAL: dict[str, dict[str, tuple[Any, ...]]] = {  # varied when nothing is asked for
    "matmul": {"kc": (32, 128, 256, 1024), "nc": (64, 256, 1024)},
    "conv": {"kc": (8, 32, 128), "mc": (48, 192, 768)},
    "attention": {"key_block": (32, 128, 512, 2048), "query_block": (64, 256, 1024)},
}


def _axis(text: str) -> tuple[str, tuple[Any, ...]]:
    """Parse KEY=VALUE,VALUE."""
    key, equals, values = text.partition("=")
    if not equals or not values.strip(", "):
        raise ValueError(f"expected KEY=VALUE,VALUE such as kc=64,128, got {text!r}")
    words = dict.fromkeys(each.strip() for each in values.split(",") if each.strip())
    key = key.strip().lower().replace("-", "_")
    return key, tuple(words if key == "layout" else map(literal, words))


def add_vary(parser: argparse.ArgumentParser, meaning: str) -> None:
    """`--vary`, for `axes_of`."""
    parser.add_argument(
        "--vary", type=option(_axis), action="append", default=[], metavar="KEY=A,B", help=meaning
    )


def axes_of(given: list[tuple[str, tuple[Any, ...]]]) -> dict[str, tuple[Any, ...]]:
    """The values of each key."""
    if len(dict(given)) < len(given):
        raise ValueError("a key is varied twice; list all its values in one --vary")
    return dict(given)


def register(commands: Any) -> None:
    examples = (
        "matmul --shape 1024x1024x1024 --vary kc=64,128,256 --vary nc=128,512",
        "matmul --shape 1024x1024x1024 --layout no-packing misaligned too-large-for-l2",
        "conv2d --shape 1x64x56x56x64x3 --algo implicit --vary mr=4,6,8 --save best.toml",
        "attention --shape 1x8x2048x64 --vary key_block=64,128,512",
    )
    summary = "Time one call under many layouts: tiles, cache blocks, packing and loop order."
    parser = add_command(commands, "sweep", run, summary, examples)
    add_call(parser)
    add_vary(parser, "a key of the layout file, and its values (default: two cache blocks)")
    files = f"compare layout files, or shipped ones: {', '.join(shipped_layouts())}"
    parser.add_argument("--layout", nargs="+", action="extend", metavar="FILE", help=files)
    rounds = number(int, 2, 1000)
    parser.add_argument("--rounds", type=rounds, default=5, help="turns that each layout gets")
    parser.add_argument("--save", type=new_file, metavar="FILE", help="write the fastest layout")
    parser.add_argument(
        "--html", type=new_file, metavar="FILE", help="write the heat map as a page"
    )
    parser.add_argument("--plot", type=new_file, metavar="FILE", help="write it as PNG or SVG")


def _axes(args: argparse.Namespace, plan: Plan) -> dict[str, tuple[Any, ...]]:
    files = [("layout", tuple(dict.fromkeys(args.layout)))] if args.layout else []
    axes = axes_of(files + args.vary)
    sections = list(keys_of(plan).values())
    if not sections:
        raise ValueError(f"{plan.algo} of {plan.op} has no layout to vary")
    return axes or dict(_USUAL[sections[-1]])


def run(args: argparse.Namespace) -> int:
    """Run the sweep. The status is 1 if the machine was too busy for `--save`."""
    if args.plot:
        check_plot(args.plot)
    with config(threads=args.threads), progress() as report:
        call = call_of(args)
        plan = steered(None, call.plan)()
        title = (
            f"{args.op} {args.shape} {args.dtype}, {plan.algo}, {counted(plan.threads, 'thread')}"
        )
        found = sweep(call, _axes(args, plan), title, args.rounds, report)
    if args.json:
        default, *points = (figures(found, each) for each in (found.default, *found.points))
        verdict = {"best": dict(found.best.values), "busy": found.busy}
        print_json("sweep", title=title, axes=found.axes, default=default, points=points, **verdict)
    else:
        show(found)
    if args.save and found.busy:
        print(f"cpukernels: {args.save} was not written, as the machine is busy", file=sys.stderr)
    elif args.save and found.best.source:
        text = f"# The fastest for {title}.\n{layout_text(found.best.source)}"
        write_atomically(args.save, text.encode())
    if args.html:
        write_page(args.html, sweeps=[found])
    if args.plot:
        write_plot(args.plot, sweeps=[found])
    return int(bool(args.save and found.busy))


def figures(found: Sweep, point: Point) -> dict[str, Any]:
    """A point's figures, for `--json`."""
    plan = {"values": point.values, "algo": point.algo, "layout": point.layout}
    times = {"seconds": point.timing.seconds, "spread": point.timing.spread}
    block = {"block_bytes": point.block_bytes, "cache": point.cache}
    return plan | times | {"gflops": found.gflops(point)} | block


def _table(found: Sweep) -> Table:
    table = Table(title=found.title, title_justify="left", box=box.SIMPLE_HEAD)
    for heading in (*found.axes, "time", "GFLOP/s", "vs default", "spread", "block", "fits"):
        table.add_column(heading, justify="right")
    for point in (found.default, *found.points):
        values = [spelled(point.values.get(key, "default")) for key in found.axes]
        seconds, block = point.timing.seconds, in_units(point.block_bytes) * bool(point.cache)
        speeds = f"{found.gflops(point):.1f}", f"{found.default.timing.seconds / seconds:.2f}"
        rest = f"{point.timing.spread:.0%}", block, point.cache
        table.add_row(*values, duration(seconds), *speeds, *rest)
    return table


def _heat_map(found: Sweep, shades: str) -> Table:
    down, across = [*found.axes, ""][:2]
    headings = [f"{across}={spelled(each)}" for each in found.axes[across]] if across else [""]
    table = Table("", *headings, box=None)
    best = min(each.timing.seconds for each in (found.best, found.default))

    def cell(point: Point) -> Text:
        level = sum(best / point.timing.seconds >= step for step in _STEPS)
        label = f" {found.gflops(point):5.1f} {point.cache}"
        return Text.assemble((3 * shades[level], _COLOURS[level]), label)

    for value, row in zip(found.axes[down], found.grid(), strict=True):
        table.add_row(f"{down}={spelled(value)}", *map(cell, row))
    return table


def show(found: Sweep) -> None:
    """Print the table and the heat map."""
    screen = console()
    shades = _SHADES if screen.encoding.startswith("utf") else ".:+#"
    screen.print(_table(found), _heat_map(found, shades), "")
    marks = zip(shades[:0:-1], _STEPS[::-1], strict=True)
    steps = ", ".join(f"{shade} {step:.0%}" for shade, step in marks)
    screen.print(f"GFLOP/s, shaded by share of the best: {steps}, {shades[0]} less.")
    if found.block:
        screen.print(
            f"Beside it, the smallest cache that holds {found.block}: {caches_in_words()}."
        )
    best = " ".join(f"{key}={spelled(value)}" for key, value in found.best.values.items())
    gain = found.default.timing.seconds / found.best.timing.seconds
    screen.print("Every result agrees with the default layout's.")
    screen.print(f"The fastest of these is {best}, at {gain:.2f} times the default's speed.")
    if warning := busy_warning([found.busy]):
        screen.print(warning, style=WARNING_STYLE)
