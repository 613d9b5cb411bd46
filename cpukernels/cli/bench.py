"""`cpukernels bench`: our operators beside every installed peer."""

import argparse
import itertools
import sys
from pathlib import Path
from typing import Any

import numpy as np

from cpukernels.bench.measure.case import Case, operator_of
from cpukernels.bench.measure.conditions import conditions, pairs, summary
from cpukernels.bench.measure.peers import case_for
from cpukernels.bench.measure.study import Options
from cpukernels.bench.report import saved
from cpukernels.bench.report.plot import check_plot
from cpukernels.bench.report.saved import Baseline
from cpukernels.bench.report.sheets import sheets
from cpukernels.bench.report.tables import WARNING_STYLE, counted
from cpukernels.bench.run import Run
from cpukernels.bench.selection import relatives, select
from cpukernels.bench.survey import run as surveying
from cpukernels.cli import _common
from cpukernels.cli import sweep as sweeping
from cpukernels.cli._options import (
    SHAPE_HELP,
    add_dtype,
    add_keywords,
    add_threads,
    new_file,
    number,
)
from cpukernels.dispatch.settings import config, get_num_threads
from cpukernels.files import write_atomically
from cpukernels.tuning.calls import Call, make_call, operator_named, operator_names, parse_shape
from cpukernels.tuning.examples import typical_call
from cpukernels.tuning.sweep import sweep
from cpukernels.tuning.user_kernels import UserKernel, load_kernel

_WIDE = 130  # columns that the table needs to give each figure its own
_NOT_FOR_SURVEYS = "all match list shape dtype set packed ladder kernels vary cold soak concurrent"
_NOT_FOR_SURVEYS += " details save compare html plot"


def register(commands: Any) -> None:
    examples = (
        "",
        "softmax attention --all --threads 1",
        "matmul --shape 512x512x512 --ladder --vary kc=32,128,512 --html report.html",
        "matmul --shape 512x512x512 --ladder --with mine.py:my_matmul",
        "conv2d --shape 1x64x56x56x64x3 --set stride=2 --packed --soak 60",
        "--survey --threads 1",
        "--save before.json",
        "--compare before.json",
    )
    about = "Time the operators beside every installed peer."
    parser = _common.add_command(commands, "bench", run, about, examples)
    add = parser.add_argument
    add("ops", nargs="*", metavar="op", help="operators, or families such as conv, norm and reduce")
    add("--all", action="store_true", help="every case, in place of a short selection")
    add("--match", default="", metavar="TEXT", help="every case whose group and name hold this")
    meaning = "race N random calls (default 2000) of these operators or of all, and show the worst"
    add("--survey", type=number(int, 1, 10**6), nargs="?", const=2000, metavar="N", help=meaning)
    add("--seed", type=number(int, 0, 2**63), default=0, help="of the survey's calls (default 0)")
    add("--list", action="store_true", help="name the cases, and time nothing")
    add("--shape", action="append", help=f"may be repeated: {SHAPE_HELP}")
    add_dtype(parser, default=None)
    add_keywords(parser)
    add_threads(parser)
    turns = number(int, 1, 1000)
    add("--rounds", type=turns, default=5, metavar="N", help="turns for each contender (default 5)")
    add("--ladder", action="store_true", help="time every legal algorithm, from naive up")
    meaning = "check a function of yours, and race it too; may be repeated"
    add("--with", dest="kernels", action="append", metavar="FILE:FUNCTION", help=meaning)
    sweeping.add_vary(
        parser, "with --shape, also sweep a key of the layout; see `cpukernels sweep`"
    )
    add("--cold", action="store_true", help="empty the caches before each call")
    meaning = "then run each case this long, to show throttling and memory growth"
    add("--soak", type=number(float, 0.01, 86400), default=0.0, metavar="SECONDS", help=meaning)
    meaning = "also call each contender from N threads at once"
    add("--concurrent", type=number(int, 1, 256), default=0, metavar="N", help=meaning)
    meaning = "show inputs, layout, and compile and selection times (the default with an op)"
    add("--details", action="store_true", help=meaning)
    add("--save", type=new_file, metavar="FILE", help="keep the timings as JSON")
    meaning = "run the cases of a saved file again; the status is 1 after a regression"
    add("--compare", type=Path, metavar="FILE", help=meaning)
    add("--html", type=new_file, metavar="FILE", help="write a self-contained page")
    add("--plot", type=new_file, metavar="FILE", help="write the charts as PNG or SVG")


def _own_calls(args: argparse.Namespace) -> dict[str, Call]:
    """The calls that `--shape` describes, by name."""
    if (args.shape or args.set or args.packed or args.vary) and not (args.ops and args.shape):
        raise ValueError("name an operator and a shape, as in: bench matmul --shape 64x64x64")
    dtype, keywords, calls = args.dtype or "float32", dict(args.set), {}
    for op, shape in itertools.product(args.ops, map(parse_shape, args.shape or ())):
        size = "x".join(map(str, shape))
        words = f"{op} {size} {dtype}", pairs(keywords, "="), "packed" * args.packed
        call = make_call(op, shape, dtype, keywords, packed=args.packed)
        calls[", ".join(filter(None, words))] = call
    return calls


def _typical_case(op: str, dtype: str) -> Case:
    """A case for an operator that the table lacks, in this dtype at least."""
    try:
        call = typical_call(op, dtype)
        shape = "x".join(map(str, np.shape(call.args[0])))
        return case_for(call, f"{op} {shape} {getattr(call.args[0], 'dtype', dtype)}")
    except TypeError as error:
        raise ValueError(str(error)) from None


def _table_cases(args: argparse.Namespace, baseline: Baseline | None) -> list[Case]:
    dtype, everything = args.dtype and args.dtype.name, args.all or baseline is not None
    cases = []
    for op in dict.fromkeys(args.ops or [""]):
        found = select([op], everything=everything, dtype=dtype, match=args.match)
        if op and not found and not args.match:
            found = [_typical_case(op, dtype or "float32")]
        cases += found
    if baseline and not args.all:
        cases = [case for case in cases if (case.group, case.name) in baseline.names]
    return list({(case.group, case.name): case for case in cases}.values())


def _threads(args: argparse.Namespace, baseline: Baseline | None, cases: list[Case]) -> int:
    """The threads of the saved run, which must have a case to compare with."""
    if baseline is None:
        return args.threads or get_num_threads()
    threads: int = args.threads or max((key[2] for key in baseline.cases), default=1)
    if not any((case.group, case.name, threads) in baseline.cases for case in cases):
        raise ValueError(
            f"{args.compare} has none of these cases on {counted(threads, 'thread')}; "
            "give the operators, --shape and --threads that it was saved with"
        )
    if args.cold and not baseline.cold:
        raise ValueError(f"{args.compare} was saved without --cold")
    return threads


def _kernels(args: argparse.Namespace, cases: list[Case]) -> list[UserKernel]:
    if args.kernels and not (args.ops and len({*map(operator_of, cases)}) == 1):
        raise ValueError("--with needs one operator, as in: bench matmul --with mine.py:my_matmul")
    return [load_kernel(each) for each in dict.fromkeys(args.kernels or ())]


def _list(cases: list[Case], as_json: bool) -> None:
    if as_json:
        named = [{"op": operator_of(x), "group": x.group, "name": x.name} for x in cases]
        _common.print_json("cases", cases=named)
    else:
        print(*(f"{case.group}: {case.name}" for case in cases), sep="\n")


def _print(done: Run, document: dict[str, Any], args: argparse.Namespace) -> None:
    console = _common.console()
    console.print(
        *summary(document), *["Caches emptied before each call"] * done.options.cold, sep="\n"
    )
    details, narrow = args.details or bool(args.ops), console.width < _WIDE
    groups = args.all or bool(args.match)
    for sheet in sheets(done.studies, done.changes, details=details, groups=groups, narrow=narrow):
        console.print("", sheet, sep="\n")
    for each in done.sweeps:
        sweeping.show(each)
    if others := [] if args.shape else relatives(args.ops):
        console.print(f"The same family also has: cpukernels bench {' '.join(others)}")
    if done.baseline:
        if done.baseline.busy:
            console.print("The saved run was made on a busy machine.", style=WARNING_STYLE)
        then, now = done.baseline.conditions, saved.flat_conditions(document)
        for key in sorted(then.keys() | now.keys()):
            if then.get(key) != now.get(key):
                console.print(f"{key} was {then.get(key)}, and is {now.get(key)}")


def _survey(args: argparse.Namespace) -> int:
    for option in _NOT_FOR_SURVEYS.split():
        if getattr(args, option):
            option = option.replace("kernels", "with")
            raise ValueError(
                f"--survey draws its own calls and prints them; it takes no --{option}"
            )
    ops = [operator_named(each).__name__ for each in args.ops] or operator_names()
    threads, outcomes = args.threads or get_num_threads(), []
    try:
        with _common.progress() as report:
            for each in surveying.survey(ops, args.survey, args.seed, threads, args.rounds):
                outcomes.append(each)
                report(each.op, len(outcomes) / args.survey)
    finally:  # after Ctrl-C too
        if args.json:
            calls = [each._asdict() for each in surveying.worst_first(outcomes)]
            _common.print_json(
                "survey", **conditions(), threads=threads, seed=args.seed, calls=calls
            )
        else:
            _common.console().print(
                *summary(conditions()), *surveying.sheets(outcomes, threads), sep="\n"
            )
    return 0


def run(args: argparse.Namespace) -> int:
    """Run the benchmarks.

    The status is 1 if a case failed or regressed. After Ctrl-C, what is done is printed.
    """
    if args.survey:
        return _survey(args)
    if args.seed:
        raise ValueError("--seed is for --survey")
    baseline = saved.load(args.compare) if args.compare else None
    calls = _own_calls(args)
    cases = [case_for(call, name) for name, call in calls.items()] or _table_cases(args, baseline)
    threads = _threads(args, baseline, cases)
    if not cases:
        raise ValueError("no case matches; `cpukernels bench --all --list` names them all")
    if args.list:
        _list(cases, args.json)
        return 0
    if args.plot:
        check_plot(args.plot)
    cold = baseline.cold if baseline else args.cold
    options = Options(args.rounds, cold, args.ladder, args.soak, args.concurrent)
    done, stopped = Run(threads, options, baseline, _kernels(args, cases)), False
    try:
        with config(threads=threads), _common.progress() as report:
            for name, call in calls.items() if args.vary else ():
                done.sweeps.append(
                    sweep(call, sweeping.axes_of(args.vary), name, args.rounds, report)
                )
        with _common.progress() as report:
            done.measure(cases, report)
    except KeyboardInterrupt:
        stopped = True
    document = done.document() | {"complete": not stopped}
    if done.sweeps:
        document["sweeps"] = [
            {"title": x.title, "busy": x.busy, "points": [sweeping.figures(x, y) for y in x.points]}
            for x in done.sweeps
        ]
    text = saved.as_text(document)
    if args.json:
        print(text)
    else:
        _print(done, document, args)
    if baseline and not (args.ops or args.match or args.dtype):
        for group, name in sorted(baseline.names - {(x.group, x.name) for x in cases}):
            print(
                f"cpukernels: not compared, as the table lacks it: {group!r} {name!r}",
                file=sys.stderr,
            )
    for failure in done.failures:
        print(f"cpukernels: {failure.group}: {failure.name}: {failure.error}", file=sys.stderr)
    if stopped:  # an earlier file is worth more than a part of this run
        raise KeyboardInterrupt
    if args.save:
        write_atomically(args.save, f"{text}\n".encode())
    if done.studies and (args.html or args.plot):
        done.draw(args.html, args.plot)
    if done.regressions:
        print(f"cpukernels: {counted(done.regressions, 'regression')}", file=sys.stderr)
    return int(bool(done.regressions or done.failures))
