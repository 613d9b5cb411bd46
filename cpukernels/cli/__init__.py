"""The command line. Each module here whose name has no underscore in front is one command.

It has a function `register(commands)` that adds its parser, with a default `run(args)` that returns
the exit status.
"""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

import cpukernels


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("cpukernels", description="Fast, readable CPU kernels.")
    parser.add_argument("--version", action="version", version=cpukernels.__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            importlib.import_module(f"{__name__}.{module.name}").register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. A mistake in its input gives a one-line message and status 2."""
    try:
        args = _parser().parse_args(argv)
        return args.run(args) or 0
    except BrokenPipeError:  # as after `| head`; Python would meet it again as it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        print("\ncpukernels: stopped", file=sys.stderr)
        return 130
    except (OSError, ValueError, MemoryError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        print(f"cpukernels: {message}", file=sys.stderr)
        return 2
