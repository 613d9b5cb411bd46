"""What the commands share: their help, their output, and the progress bar."""

import argparse
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from cpukernels.jit.compiled import compile_listeners


def add_command(
    commands: Any,
    name: str,
    run: Callable[[argparse.Namespace], int | None],
    summary: str,
    examples: Iterable[str],
    *,
    as_json: bool = True,
) -> argparse.ArgumentParser:
    """A command's parser. Each example is what follows the command's name."""
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=summary,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    lines = (f"  {parser.prog} {each}".rstrip() for each in examples)
    parser.epilog = "\n".join(["examples:", *lines])
    if as_json:
        parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.set_defaults(run=run)
    return parser


def console() -> Console:
    """Standard output. Text is printed as it is, and a pipe gets long lines whole."""
    plain = Console(markup=False, highlight=False, emoji=False)
    if not plain.is_terminal:
        plain.width = 160
    return plain


def print_json(command: str, **content: Any) -> None:
    """One object, which names its format and version."""
    document = {"format": f"cpukernels.{command}", "version": 1, **content}
    print(json.dumps(document, indent=2, default=_plain))


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else str(value)


@contextmanager
def progress() -> Iterator[Callable[[str, float], None]]:
    """A bar on standard error, and a function of what is being done and the share that is finished.

    It is redrawn only by that function and before compiling: a thread would disturb the timings.
    """
    screen = Console(stderr=True)
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    hidden = not screen.is_terminal
    with Progress(
        *columns, console=screen, transient=True, auto_refresh=False, disable=hidden
    ) as bar:
        task = bar.add_task("", total=1)

        def report(doing: str, share: float) -> None:
            bar.update(task, description=doing, completed=share, refresh=True)

        def compiling(name: str) -> None:
            bar.update(task, description=f"compiling {name}", refresh=True)

        compile_listeners.append(compiling)
        try:
            yield report
        finally:
            compile_listeners.remove(compiling)
