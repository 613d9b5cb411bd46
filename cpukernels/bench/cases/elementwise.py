"""Elementwise operators and `fuse` on float32, in cache and out of it."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from cpukernels.bench.measure.case import OURS, Case, Contenders, peer
from cpukernels.bench.measure.onnx_peer import Node, onnx_contender
from cpukernels.dispatch.signature import OPERATORS
from cpukernels.ops.elementwise.fusion import fuse
from cpukernels.tuning.calls import random_array

IN_CACHE, OUT_OF_CACHE = (128, 1024), (4096, 4096)

_SILU: list[Node] = [("Sigmoid", "x", "s", {}), ("Mul", "xs", "a", {})]
_GELU: list[Node] = [("Gelu", "x", "a", {})]
_GELU_TANH: list[Node] = [("Gelu", "x", "a", {"approximate": "tanh"})]
_GATE: list[Node] = [("Mul", "ay", "b", {})]
_GRAPHS = {
    "gelu": _GELU,
    "gelu_tanh": _GELU_TANH,
    "silu": _SILU,
    "swiglu": _SILU + _GATE,
    "geglu": _GELU + _GATE,
    "add": [("Add", "xy", "a", {})],
}


def written_out(x: Any) -> Any:
    """The tanh form of GELU. NumPy would take far longer over `x**3`."""
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _from_torch(torch: Any, name: str) -> Callable[..., Any]:
    functional = torch.nn.functional
    return {
        "gelu": functional.gelu,
        "gelu_tanh": partial(functional.gelu, approximate="tanh"),
        "silu": functional.silu,
        "swiglu": lambda gate, up: functional.silu(gate).mul_(up),
        "geglu": lambda gate, up: functional.gelu(gate).mul_(up),
    }.get(name) or getattr(torch, name)


def _ours(name: str) -> Callable[..., Any]:
    tanh_form = partial(OPERATORS["gelu"], approximate="tanh")
    return tanh_form if name == "gelu_tanh" else OPERATORS[name]


def _case(group: str, name: str, shape: tuple[int, int], arrays: int, prepare: Any) -> Case:
    nbytes, limit = 4 * (arrays + 1) * math.prod(shape), shape == OUT_OF_CACHE
    op = "fuse" if group.startswith("fuse") else name.removesuffix("_tanh")
    name = f"{name} {shape[0]}x{shape[1]}"
    return Case(group, name, prepare, bytes=nbytes, limit="copy" if limit else None, op=op)


def operator_case(group: str, name: str, shape: tuple[int, int]) -> Case:
    """Against NumPy, PyTorch and ONNX Runtime, as far as they have the operator."""
    count = 2 if name in ("add", "swiglu", "geglu") else 1

    def prepare(threads: int) -> Contenders:
        args = [random_array(shape, np.float32, seed) for seed in range(count)]
        args = [np.abs(args[0]) + 0.01] if name == "log" else args
        contenders: dict[str, Any] = {OURS: partial(_ours(name), *args)}
        if hasattr(np, name):
            contenders["numpy"] = partial(getattr(np, name), *args)
        if torch := peer("torch"):
            contenders["torch"] = partial(_from_torch(torch, name), *map(torch.from_numpy, args))
        graph: Any = _GRAPHS.get(name, [(name.title(), "x", "a", {})])
        return contenders | onnx_contender(graph, dict(zip("xy", args, strict=False)), threads)

    return _case(group, name, shape, count, prepare)


def fused_case(rival: str, function: Callable[[Any], Any], shape: tuple[int, int]) -> Case:
    """`written_out` under `fuse`, against one other way to compute it."""

    def prepare(_threads: int) -> Contenders:
        x = random_array(shape, np.float32)
        return {OURS: partial(fuse(written_out), x), rival: partial(function, x)}

    return _case(f"fuse against {rival}", "tanh-GELU", shape, 1, prepare)


def cases() -> Iterator[Case]:
    """Every case that has a speed target."""
    shapes = IN_CACHE, OUT_OF_CACHE
    for name in ("gelu", "gelu_tanh", "silu", "swiglu", "geglu"):
        yield from (operator_case("activations", name, shape) for shape in shapes)
    for name in ("exp", "log", "tanh", "erf", "add"):
        yield from (operator_case("elementwise", name, shape) for shape in shapes)
    yield from (fused_case("numpy", written_out, shape) for shape in shapes)
    yield from (fused_case("our gelu", _ours("gelu_tanh"), shape) for shape in shapes)
