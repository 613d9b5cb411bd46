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
from cpukernels.cli._options import add_device


def register(commands: Any) -> None:
    about = "Run Numba-CUDA kernels on a simulated GPU."
    parser = commands.add_parser("simt", help=about, description=about)
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    about = "Run a script with the simulator as numba.cuda."
    examples = "script.py", "--report --device a100 script.py --its-own-option"
    script = add_command(subcommands, "run", run_script, about, examples, as_json=False)
    add_device(script)
    script.add_argument("--report", action="store_true", help="print a report of every launch")
    script.add_argument(
        "--on-finding",
        choices=("raise", "warn", "ignore"),
        help="what a launch does about a bug (default: raise)",
    )
    script.add_argument("--step-limit", type=int, help="trips after which a loop counts as endless")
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
        stack.enter_context(
            simt.config(device=args.device, step_limit=args.step_limit, on_finding=args.on_finding)
        )
        stack.enter_context(simt.install())
        reports = stack.enter_context(simt.record()) if args.report else []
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
            for report in reports:
                print(report)
    return 0
