"""`cpukernels simt`: the GPU simulator. It is imported only once a subcommand runs."""

import argparse
import contextlib
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from cpukernels.cli import _simt_ladder, _simt_occupancy
from cpukernels.cli._common import add_command
from cpukernels.cli._options import add_device, new_file


def register(commands: Any) -> None:
    about = "Run Numba-CUDA and Triton kernels on a simulated GPU."
    parser = commands.add_parser("simt", help=about, description=about)
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    about = "Run a script with the simulator as numba.cuda, triton and PyTorch's GPU."
    examples = (
        "script.py",
        "--html page.html script.py",
        "--report --device a100 script.py --its-own-option",
    )
    script = add_command(subcommands, "run", run_script, about, examples, as_json=False)
    add_device(script)
    script.add_argument("--report", action="store_true", help="print a report of every launch")
    script.add_argument("--html", type=new_file, metavar="FILE", help="save the reports as a page")
    script.add_argument(
        "--on-finding",
        choices=("raise", "warn", "ignore"),
        help="what a launch does about an error (default: raise)",
    )
    script.add_argument("--step-limit", type=int, help="trips after which a loop counts as endless")
    script.add_argument(
        "--benchmark-seconds", type=float, help="how long a sweep of triton.testing may take"
    )
    script.add_argument("script", type=Path)
    script.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    _simt_ladder.register(subcommands)
    _simt_occupancy.register(subcommands)


def run_script(args: argparse.Namespace) -> int:
    """Behave as `python script` would. A bug in a kernel gives status 1."""
    from cpukernels import simt

    if not args.script.is_file():
        raise FileNotFoundError(f"there is no file {args.script}")
    path = str(args.script)
    with contextlib.ExitStack() as stack:
        options = ("device", "step_limit", "on_finding", "benchmark_seconds")
        stack.enter_context(simt.config(**{name: getattr(args, name) for name in options}))
        stack.enter_context(simt.install())
        reports = stack.enter_context(simt.record()) if args.report or args.html else []
        stack.callback(setattr, sys, "argv", sys.argv)
        stack.callback(setattr, sys, "path", sys.path)
        sys.argv = [path, *args.arguments]
        sys.path = [str(args.script.resolve().parent), *sys.path]
        try:
            runpy.run_path(path, run_name="__main__")
        except (simt.KernelError, simt.CompileError) as error:
            print(error, file=sys.stderr)
            for call in reversed(traceback.extract_tb(error.__traceback__)):
                if call.filename == path:
                    print(f"{path}:{call.lineno}: called from\n    {call.line}", file=sys.stderr)
            return 1
        except Exception as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename != path:
                frames = frames.tb_next
            traceback.print_exception(type(error), error, frames)
            return 1
        finally:
            for report in reports if args.report else ():
                print(report)
            if args.html:
                _save_page(args.html, args.script.name, reports)
    return 0


def _save_page(path: Path, title: str, reports: list[Any]) -> None:
    """Of launches that repeat one another, show the first. Those with findings come first."""
    from cpukernels.simt.report import page

    alike: dict[Any, list[int]] = {}
    for number, each in enumerate(reports):
        findings = tuple((finding.kind, finding.sites) for finding in each.findings)
        alike.setdefault((each.program, each.grid, each.block, findings), []).append(number)
    shown = {
        f"Launch {first + 1}" + f", and {len(rest)} more like it" * bool(rest): reports[first]
        for first, *rest in alike.values()
    }
    ranked = sorted(shown.items(), key=lambda x: (not x[1].errors, not x[1].findings))
    page.save(path, title, dict(ranked))
