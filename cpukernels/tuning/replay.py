"""Reading a saved trace, and rebuilding its calls with random data.

A trace is only data: it names a public operator, which checks the arguments as it would anyone's.
"""

import inspect
import json
import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cpukernels.dispatch.family import family_of
from cpukernels.dispatch.profiling import TRACE_FORMAT
from cpukernels.dispatch.settings import config
from cpukernels.dispatch.signature import OPERATORS, Signature
from cpukernels.formats.quantized import Quantized
from cpukernels.formats.table import format_named
from cpukernels.ops.matmul.weights import pack_linear
from cpukernels.ops.quantize.api import quantize
from cpukernels.runtime.arrays import Array
from cpukernels.tuning.calls import (
    Call,
    check_room,
    dtype_with_kernels,
    operator_named,
    pack_for,
    random_array,
    strided_zeros,
)

_LARGEST_FILE = 1 << 30
_SIGNATURE = ("threads", "mode", "workspace_limit", "arguments")
# The values of these decide the work, and random ones would be invalid or mislead.
_STEERING = {"condition", "experts", "group_sizes", "indices", "page_table", "segment_ids"}


@dataclass
class Traced:
    """The calls in a trace that share a plan, and one of them."""

    op: str
    signature: Signature
    calls: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        arguments = self.signature.get("arguments", {}).values()
        shapes = (x["shape"] for x in arguments if isinstance(x, dict) and "shape" in x)
        return " ".join([self.op, *("x".join(map(str, shape)) or "()" for shape in shapes)])

    def config(self, threads: int | None = None) -> AbstractContextManager[None]:
        """The settings that the calls ran under, but for `threads` if that is given."""
        settings = {name: x for name, x in self.signature.items() if name != "arguments"}
        if threads:
            settings["threads"] = threads
        return config(**settings)

    def rebuild(self, *, for_timing: bool = True) -> Call:
        """Raises ValueError with the reason if that cannot be done.

        A call that is not for timing needs only legal values, so its indices can be made up too.
        """
        op, arguments = operator_named(self.op), self.signature.get("arguments")
        if arguments is None:
            raise ValueError("the trace lacks its arguments")
        if for_timing and (steering := sorted(_STEERING & arguments.keys())):
            raise ValueError(f"its time depends on the values of {steering[0]}; use ck.tune")
        try:
            values = {name: _value(self.op, name, x) for name, x in arguments.items()}
            if not for_timing:
                _make_legal(values)
            parameters = inspect.signature(op).parameters.values()
            args = tuple(values.pop(p.name) for p in parameters if p.kind is p.POSITIONAL_ONLY)
            args += tuple(
                x for p in parameters if p.kind is p.VAR_POSITIONAL for x in values.pop(p.name)
            )
            call = Call(op, args, values)
            check_room(call.plan().bytes)
        except (TypeError, LookupError, OverflowError, MemoryError, RecursionError) as error:
            raise ValueError(f"its arguments are invalid: {error}") from None
        return call


def read_trace(path: Path) -> list[Traced]:
    """Longest first. A mistake raises ValueError naming the file."""
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise ValueError("it is longer than the limit of 1 GiB")
        return _group(_events(json.loads(content)))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"trace {path}: it is not valid JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"trace {path}: {error}") from None


def _events(trace: Any) -> list[Any]:
    header = trace.get("otherData") if isinstance(trace, dict) else None
    if not isinstance(header, dict) or header.get("format") != TRACE_FORMAT["format"]:
        raise ValueError("it was not written by profile().save_trace")
    if header.get("version") != TRACE_FORMAT["version"]:
        raise ValueError(f"it has version {header.get('version')!r}, and this release reads 1")
    if not isinstance(trace.get("traceEvents"), list):
        raise ValueError("it has no list of traceEvents")
    return trace["traceEvents"]


def _group(events: list[Any]) -> list[Traced]:
    groups: dict[str, Traced] = {}
    for number, event in enumerate(events, 1):
        try:
            if event["ph"] != "X":  # a viewer's notes
                continue
            signature = {name: event["args"][name] for name in _SIGNATURE if name in event["args"]}
            traced, shared = Traced(event["name"], signature), signature
            if traced.op in OPERATORS and "arguments" in signature:
                shared = family_of(OPERATORS[traced.op], "tune").shared_signature(signature)
            key = json.dumps([traced.op, shared], sort_keys=True)
            if key not in groups:
                _check(traced)
            if type(event["dur"]) not in (int, float) or not 0 <= event["dur"] < math.inf:
                raise ValueError(f"dur must be a number of microseconds, got {event['dur']!r}")
            traced = groups.setdefault(key, traced)
            traced.calls += 1
            traced.seconds += event["dur"] / 1e6
        except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"event {number} is damaged: {cause}") from None
    return sorted(groups.values(), key=lambda each: -each.seconds)


def _check(traced: Traced) -> None:
    """Check that a terminal can show a call's name and shapes, and that its settings hold."""
    if not isinstance(traced.op, str) or not str(traced).isprintable():
        raise ValueError(f"its name and shapes must be printable text, got {traced.op!r}")
    with traced.config():
        pass


def _value(op: str, name: str, outline: Any) -> Any:
    """The inverse of `signature.outline`."""
    if isinstance(outline, list):
        return tuple(_value(op, name, each) for each in outline)
    if not isinstance(outline, dict):
        return outline
    match outline.get("type"):
        case None:
            return _array(outline)
        case "NoneType":
            return None
        case "float":
            return float(outline["value"])
        case "dtype":
            return dtype_with_kernels(outline["value"])
        case "Quantized":
            return _quantized(outline)
        case "Packed" if "format" in outline:
            return pack_linear(_quantized(outline))
        case "Packed":
            weight = _random(outline["shape"], dtype_with_kernels(outline["dtype"]))
            return pack_for(op, weight, outline.get("groups", 1))
    raise ValueError(f"{name} is a {outline['type']}, which a trace cannot rebuild; use ck.tune")


def _make_legal(values: dict[str, Any]) -> None:
    """Replace the random numbers in arrays that may not hold just any."""
    for name, array in values.items():
        if not isinstance(array, np.ndarray):
            continue
        if name == "group_sizes":  # even shares of the rows
            array[...] = (len(values["x"]) + np.arange(array.size)) // max(array.size, 1)
        elif array.dtype.kind in "iu":
            array[...] = name not in _STEERING  # an index is 0, and a length 1


def _random(shape: list[int], dtype: np.dtype[Any]) -> Array:
    """A mask hides nothing."""
    check_room(math.prod(map(int, shape)) * (4 + dtype.itemsize))
    return np.ones(shape, bool) if dtype.kind == "b" else random_array(tuple(shape), dtype)


def _array(outline: dict[str, Any]) -> Array:
    shape, strides, dtype = (
        outline["shape"],
        outline["strides"],
        dtype_with_kernels(outline["dtype"]),
    )
    if len(shape) != len(strides) or not all(type(each) is int for each in (*shape, *strides)):
        raise ValueError(f"shape {shape} and strides {strides} are not of one array")
    distinct = [n if stride else min(n, 1) for n, stride in zip(shape, strides, strict=True)]
    values, array = _random(distinct, dtype), strided_zeros(tuple(shape), dtype, tuple(strides))
    array[tuple(map(slice, distinct))] = values
    return array


def _quantized(outline: dict[str, Any]) -> Any:
    name, shape = outline["format"], outline["shape"]
    format = format_named("tune", name)
    if format.affine:
        grid = {"axis": outline.get("axis"), "block": outline.get("block")}
        return quantize(_random(shape, np.dtype(np.float32)), name, **grid)
    # Some formats can only be read. These bytes are a normal number as any format's scale.
    data = _random([*shape[:-1], shape[-1] // format.size * format.nbytes], np.dtype(np.uint8))
    data.fill(0x3C)
    return Quantized.from_blocks(data, name, tuple(shape))
