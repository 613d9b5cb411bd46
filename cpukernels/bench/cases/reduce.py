"""Reductions of float32 over each axis: in cache, out of it, and over many rows of three."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from cpukernels.bench.measure.case import OURS, Case, Contenders, peer
from cpukernels.bench.measure.onnx_peer import onnx_contender
from cpukernels.dispatch.signature import OPERATORS
from cpukernels.runtime.arrays import Array
from cpukernels.tuning.calls import random_array

IN_CACHE, OUT_OF_CACHE, SHORT_ROWS = (128, 1024), (4096, 4096), (1_000_000, 3)

_ONNX_REDUCTIONS = {
    "sum": "ReduceSum",
    "mean": "ReduceMean",
    "max": "ReduceMax",
    "logsumexp": "ReduceLogSumExp",
}


def _from_onnx(name: str, x: Array, axis: int, threads: int) -> dict[str, Any]:
    if name == "argmax":
        return onnx_contender(
            [("ArgMax", "x", "y", {"axis": axis, "keepdims": 0})], {"x": x}, threads
        )
    if name == "cumsum":
        return onnx_contender([("CumSum", "xa", "y", {})], {"x": x, "a": np.array(axis)}, threads)
    if name in _ONNX_REDUCTIONS:
        node = _ONNX_REDUCTIONS[name], "xa", "y", {"keepdims": 0}
        return onnx_contender([node], {"x": x, "a": np.array([axis])}, threads)
    return {}


def reduction_case(group: str, name: str, shape: tuple[int, ...], axis: int) -> Case:
    """Against NumPy or SciPy, PyTorch and ONNX Runtime, as far as they have the operator."""

    def prepare(threads: int) -> Contenders:
        x, in_numpy = random_array(shape, np.float32), hasattr(np, name)
        contenders = {OURS: partial(OPERATORS[name], x, axis)}
        if in_numpy:
            contenders["numpy"] = partial(getattr(np.ndarray, name), x, axis)
        elif peer("scipy"):
            contenders["scipy"] = partial(getattr(peer("scipy.special"), name), x, axis)
        if torch := peer("torch"):
            function = getattr(torch, "amax" if name == "max" else name)
            options = {"correction": 0} if name in ("var", "std") else {}
            contenders["torch"] = partial(function, torch.from_numpy(x), axis, **options)
        return contenders | _from_onnx(name, x, axis, threads)

    size = math.prod(shape)
    written = size if name == "cumsum" else size // shape[axis] * (2 if name == "argmax" else 1)
    limit: Any = None if shape == IN_CACHE else "copy"
    label = f"{name} {'x'.join(map(str, shape))} axis {axis}"
    # Down a million rows, NumPy's running sums are this far off.
    tolerance = 0 if name in ("max", "argmax") else 1e-3
    return Case(group, label, prepare, bytes=4 * (size + written), tolerance=tolerance, limit=limit)


def cases() -> Iterator[Case]:
    """Every case that has a speed target."""
    for names in (("sum", "mean", "max", "argmax", "cumsum"), ("var", "std", "logsumexp")):
        for name in names:
            for shape in (IN_CACHE, OUT_OF_CACHE, SHORT_ROWS):
                yield from (reduction_case(", ".join(names), name, shape, axis) for axis in (0, 1))
