"""The peers of a call that is not in the table of cases."""

import importlib
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from cpukernels.bench.measure.case import OURS, Case, Contenders, peer
from cpukernels.bench.measure.onnx_peer import onnx_contender
from cpukernels.bench.measure.torch_peer import Contender, in_torch
from cpukernels.ops.matmul.weights import Packed
from cpukernels.runtime.arrays import Array
from cpukernels.runtime.dtypes import dtype_named
from cpukernels.tuning.calls import Call

_IN_SCIPY = {"sigmoid": "expit"} | {x: x for x in ("erf", "softmax", "log_softmax", "logsumexp")}
_IN_ONNX = {"matmul": "MatMul", "log_softmax": "LogSoftmax", "multiply": "Mul"} | {
    name: name.title()
    for name in ("softmax", "add", "exp", "log", "tanh", "erf", "sigmoid", "relu", "gelu")
}
_OF_POSITIVES = "log", "log1p", "sqrt", "power"  # NaN takes a slower path in some peers


def _add_at(target: Array, indices: Array, values: Array, axis: int, along: bool) -> Contender:
    grid = np.indices(values.shape, sparse=True) if along else [slice(None)] * values.ndim
    return partial(np.add.at, target, (*grid[:axis], indices, *grid[axis + 1 :]), values)


def _paged_append(*arrays: Array) -> None:
    k_pages, v_pages, table, starts, k, v = arrays
    page, slot = np.divmod(starts[:, None] + np.arange(k.shape[2]), k_pages.shape[2])
    page = np.take_along_axis(table, page, 1)
    k_pages[page, :, slot], v_pages[page, :, slot] = k.swapaxes(1, 2), v.swapaxes(1, 2)


def _in_numpy(name: str, arrays: list[Any], keywords: dict[str, Any]) -> Contender:
    x, *rest = arrays
    match name:
        case "matmul" if not isinstance(x, np.ndarray):  # SciPy's sparse arrays
            return partial(operator.matmul, *arrays)
        case "linear":
            product = partial(np.matmul, x, rest[0].T, **keywords)
            return (lambda: product().__iadd__(rest[1])) if rest[1:] else product
        case "transpose":
            return lambda: x.transpose(keywords.get("axes")).copy()
        case "greyscale":
            return partial(np.matmul, x, np.array([0.299, 0.587, 0.114], np.result_type(x, "f4")))
        case "convert":
            return partial(x.astype, dtype_named(rest[0]))
        case "relu":
            return partial(np.maximum, x, 0)
        case "masked_fill":
            return partial(np.where, rest[0], rest[1], x)
        case "scatter" | "scatter_along_axis" if keywords["reduce"] == "sum":
            return _add_at(x, rest[0], rest[1], keywords["axis"], along=name != "scatter")
        case "paged_append":
            return partial(_paged_append, *arrays)
    stable = {"stable": True} if name == "argsort" else {}
    return partial(getattr(np, name), *arrays, **stable, **keywords)


def _in_scipy(name: str, arrays: list[Any], keywords: dict[str, Any]) -> Contender:
    if name.endswith("blur"):
        ndimage = peer("scipy.ndimage")
        blur = ndimage.uniform_filter if name == "box_blur" else ndimage.gaussian_filter
        return partial(blur, *arrays, axes=(0, 1), **keywords)
    axis = {"axis": -1} if name.endswith("softmax") else {}
    return partial(getattr(peer("scipy.special"), _IN_SCIPY[name]), *arrays, **axis | keywords)


def _in_opencv(name: str, image: Array, width: Any = None) -> Contender:
    cv2 = peer("cv2")
    if name == "greyscale":
        return partial(cv2.cvtColor, image, cv2.COLOR_RGB2GRAY)
    if name == "box_blur":
        return partial(cv2.blur, image, (width, width), borderType=cv2.BORDER_REFLECT)
    size = (2 * int(4 * width + 0.5) + 1,) * 2
    return partial(cv2.GaussianBlur, image, size, width, borderType=cv2.BORDER_REFLECT)


def _in_gguf(x: Any, format: str | None = None) -> Contender:
    gguf = peer("gguf")
    kind = gguf.GGMLQuantizationType[(format or x.format).upper()]
    return partial(gguf.quantize, x, kind) if format else partial(gguf.dequantize, x.data, kind)


def _candidates(call: Call, threads: int) -> Iterator[tuple[str, Callable[[], Contender]]]:
    name = call.op.__name__
    arrays: list[Any] = [np.asarray(x) if isinstance(x, Packed) else x for x in call.args]
    keywords = {key: value for key, value in call.kwargs.items() if key != "algo"}
    yield "numpy", lambda: _in_numpy(name, arrays, keywords)
    yield "scipy", lambda: _in_scipy(name, arrays, keywords)
    if name.endswith(("blur", "greyscale")):
        yield "opencv", lambda: _in_opencv(name, *arrays, **keywords)
    elif name.endswith("quantize"):
        yield "gguf", lambda: _in_gguf(*arrays, **keywords)
    elif torch := peer("torch"):
        yield "torch", lambda: in_torch(torch, name, arrays, keywords)
    if name in _IN_ONNX and arrays[0].dtype == np.float32:
        inputs = dict(zip("xy", arrays, strict=False))
        node = _IN_ONNX[name], list(inputs), "z", keywords
        yield "onnxruntime", lambda: onnx_contender([node], inputs, threads)["onnxruntime"]


def contenders_for(call: Call, threads: int = 1) -> Contenders:
    """Ours, and each installed peer that has this operator and takes these arguments."""
    contenders: dict[str, Contender] = {OURS: partial(call.op, *call.args, **call.kwargs)}
    for name, make in _candidates(call, threads):
        with suppress(Exception):  # each library refuses in its own way
            contender = make()
            contender()
            contenders[name] = contender
    return contenders


def tolerance_for(call: Call) -> float:
    """Allow for a peer that adds up in its dtype, one element after another."""
    dtypes = [x.dtype for x in call.args if getattr(x, "dtype", np.dtype(int)).kind not in "biu"]
    if not dtypes:  # OpenCV rounds its weights to 8 bits
        return 0.03 if call.op.__name__.endswith(("blur", "greyscale")) else 1e-3
    eps = float(importlib.import_module("ml_dtypes").finfo(dtypes[0]).eps)
    return 30 * eps if dtypes[0].itemsize == 2 else 1e4 * eps


def case_for(call: Call, name: str) -> Case:
    """Make a case of any call."""
    if call.op.__name__ in _OF_POSITIVES:
        call = call._replace(args=tuple(map(np.abs, call.args)))
    plan, prepare, op = call.plan(), partial(contenders_for, call), call.op.__name__
    return Case(op, name, prepare, plan.flops, plan.bytes, tolerance_for(call), op=op)
