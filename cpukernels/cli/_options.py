"""The options that commands share. They are checked before any long work."""

import argparse
import ast
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cpukernels.runtime.pool import check_threads
from cpukernels.tuning.calls import SHAPES, Call, dtype_with_kernels, make_call

_FORMS = (f"{op} {' or '.join(forms)}" for op, forms in SHAPES.items())
SHAPE_HELP = f"{'; '.join(_FORMS)}; else that of each array argument"


def option(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wrap a check for argparse's `type=`, which would replace a `ValueError`'s message."""

    def checked(text: str) -> Any:
        try:
            return parse(text)
        except (TypeError, ValueError) as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def number(kind: type, least: float, most: float) -> Callable[[str], Any]:
    """Make an argparse `type=` for an int or a float within these bounds."""

    def parse(text: str) -> Any:
        noun = "a whole number" if kind is int else "a number"
        try:
            if least <= (value := kind(text)) <= most:
                return value
        except ValueError:
            pass
        raise ValueError(f"expected {noun} from {least} to {most}, got {text!r}")

    return option(parse)


@option
def new_file(text: str) -> Path:
    """Check, as an argparse `type=`, that a file can be written."""
    path = Path(text).expanduser()
    if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        raise ValueError(f"{path.parent} is not a folder that can be written")
    if os.path.exists(path) and not os.path.isfile(path):  # it would be replaced
        raise ValueError(f"{path} is not a plain file")
    return path


def add_dtype(parser: argparse.ArgumentParser, default: str | None = "float32") -> None:
    """`--dtype`, as a NumPy dtype."""
    meaning = "float32, float64, float16, bfloat16, or an integer type"
    parser.add_argument("--dtype", type=option(dtype_with_kernels), default=default, help=meaning)


def add_threads(parser: argparse.ArgumentParser) -> None:
    """`--threads`, or None."""
    count = option(lambda text: check_threads(int(text) if text.isdecimal() else text, "it"))
    parser.add_argument("--threads", type=count, metavar="N", help="default: all cores")


def literal(text: str) -> Any:
    """A number, a switch or a tuple as Python or TOML spells it; any other word is a string."""
    text = text.strip()
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text.lower(), text))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text


def keyword(text: str) -> tuple[str, Any]:
    """Parse NAME=VALUE."""
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"expected NAME=VALUE, such as stride=2, got {text!r}")
    return name.strip().replace("-", "_"), literal(value)


def add_keywords(parser: argparse.ArgumentParser) -> None:
    """`--set` and `--packed`."""
    parser.add_argument(
        "--set",
        type=option(keyword),
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a keyword of the operator, such as stride=2 or causal=true",
    )
    parser.add_argument("--packed", action="store_true", help="pack the weight beforehand")


def add_device(parser: argparse.ArgumentParser) -> None:
    """`--device`, for the simulator."""
    meaning = "h100 (the default), a100, rtx4090, mi250, or a .toml file"
    parser.add_argument("--device", default="h100", help=meaning)


def add_call(
    parser: argparse.ArgumentParser,
    *,
    required: bool = True,
    shape_required: bool = True,
    op_help: str = "an operator, such as matmul",
) -> None:
    """The operator and the options that `call_of` reads."""
    parser.add_argument("op", nargs=None if required else "?", help=op_help)
    parser.add_argument("--shape", required=required and shape_required, help=SHAPE_HELP)
    add_dtype(parser)
    add_threads(parser)
    add_keywords(parser)
    parser.add_argument("--algo", help="only this algorithm")


def call_of(args: argparse.Namespace) -> Call:
    """The call that the options of `add_call` describe."""
    keywords = dict(args.set) | ({"algo": args.algo} if args.algo else {})
    return make_call(args.op, args.shape, args.dtype, keywords, packed=args.packed)
