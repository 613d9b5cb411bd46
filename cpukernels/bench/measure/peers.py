"""The peers of a call that is not in the table of cases."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from cpukernels.bench.measure.case import OURS, Case, Contenders, peer
from cpukernels.bench.measure.onnx_peer import onnx_contender
from cpukernels.ops.matmul.weights import Packed
from cpukernels.runtime.arrays import Array
from cpukernels.tuning.calls import Call

Contender = Callable[[], Any]

_IN_SCIPY = {"sigmoid": "expit"} | {x: x for x in ("erf", "softmax", "log_softmax", "logsumexp")}
_IN_ONNX = {"matmul": "MatMul", "log_softmax": "LogSoftmax", "multiply": "Mul"} | {
    name: name.title()
    for name in ("softmax", "add", "exp", "log", "tanh", "erf", "sigmoid", "relu", "gelu")
}
_OF_POSITIVES = "log", "log1p", "sqrt", "power"  # NaN takes a slower path in some peers
_TORCH_NAMES = {"max": "amax", "min": "amin", "power": "pow"}
_TORCH_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "ddof": "correction"}


def _tensor(torch: Any, x: Array) -> Any:
    if x.dtype.name == "bfloat16":
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def _torch_convolution(function: Any, x: Any, weight: Any, keywords: dict[str, Any]) -> Contender:
    if not keywords.pop("channels_last", False):
        return _padded_alike(function, x, weight, keywords)
    weight = weight.movedim(1, -1).contiguous().movedim(-1, 1)
    convolve = _padded_alike(function, x.movedim(-1, 1), weight, keywords)
    return lambda: convolve().movedim(1, -1)


def _padded_alike(function: Any, x: Any, weight: Any, keywords: dict[str, Any]) -> Contender:
    """PyTorch refuses "same" with a stride. It gets its input padded beforehand, for free."""
    rank = x.ndim - 2
    strides, gaps = (np.broadcast_to(keywords.get(key, 1), rank) for key in ("stride", "dilation"))
    if keywords.get("padding") == "same" and strides.max() > 1:
        sides, reach = np.array(x.shape[2:]), gaps * (np.array(weight.shape[2:]) - 1)
        totals = np.maximum((sides - 1) // strides * strides + reach + 1 - sides, 0).tolist()
        pads = [each for total in reversed(totals) for each in (total // 2, total - total // 2)]
        x, keywords = peer("torch").nn.functional.pad(x, pads), keywords | {"padding": 0}
    return partial(function, x, weight, **keywords)


def _in_torch(torch: Any, name: str, arrays: list[Array], given: dict[str, Any]) -> Contender:
    functional, (x, *rest) = torch.nn.functional, (_tensor(torch, each) for each in arrays)
    keywords = {_TORCH_KEYWORDS.get(key, key): value for key, value in given.items()}
    if name.startswith("conv"):
        return _torch_convolution(getattr(functional, name), x, rest[0], keywords)
    if name == "attention":
        (queries, keys), grouped = (x.shape[-2], rest[0].shape[-2]), x.shape[1] != rest[0].shape[1]
        if keywords.pop("causal", False) and queries > 1:  # PyTorch lines up the first query
            mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
            keywords |= {"is_causal": True} if queries == keys else {"attn_mask": mask}
        attend = functional.scaled_dot_product_attention
        return partial(attend, x, *rest, enable_gqa=grouped, **keywords)
    if name in ("layer_norm", "rms_norm"):
        return partial(getattr(functional, name), x, x.shape[-1:], **keywords)
    if name in ("swiglu", "geglu"):
        activation = partial(functional.silu if name == "swiglu" else functional.gelu, **keywords)
        return lambda: activation(x).mul_(rest[0])
    if name == "transpose":
        return x.permute(given.get("axes", tuple(reversed(range(x.ndim))))).contiguous
    if name in ("softmax", "log_softmax"):
        keywords.setdefault("dim", -1)
    if name in ("var", "std"):
        keywords.setdefault("correction", 0)
    if name in ("sort", "argsort"):
        result = partial(torch.sort, x, stable=True, **keywords)
        return lambda: result()[name == "argsort"]
    home = functional if hasattr(functional, name) else torch
    return partial(getattr(home, _TORCH_NAMES.get(name, name)), x, *rest, **keywords)


def _in_numpy(name: str, arrays: list[Array], keywords: dict[str, Any]) -> Contender:
    if name == "linear":
        return partial(np.matmul, arrays[0], arrays[1].T, **keywords)
    if name == "transpose":
        return np.transpose(arrays[0], **keywords).copy
    stable = {"stable": True} if name == "argsort" else {}
    return partial(getattr(np, name), *arrays, **stable, **keywords)


def _candidates(call: Call, threads: int) -> Iterator[tuple[str, Callable[[], Contender]]]:
    name = call.op.__name__
    arrays: list[Any] = [np.asarray(x) if isinstance(x, Packed) else x for x in call.args]
    keywords = {key: value for key, value in call.kwargs.items() if key != "algo"}
    yield "numpy", lambda: _in_numpy(name, arrays, keywords)
    if name in _IN_SCIPY and (special := peer("scipy.special")):
        axis = {"axis": -1} if name.endswith("softmax") else {}
        yield (
            "scipy",
            lambda: partial(getattr(special, _IN_SCIPY[name]), *arrays, **axis | keywords),
        )
    if torch := peer("torch"):
        yield "torch", lambda: _in_torch(torch, name, arrays, keywords)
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


def case_for(call: Call, name: str) -> Case:
    """The tolerance allows for a peer that adds up in its dtype, one element after another."""
    if call.op.__name__ in _OF_POSITIVES:
        call = call._replace(args=tuple(map(np.abs, call.args)))
    plan, dtype = call.plan(), getattr(call.args[0], "dtype", np.dtype(np.float32))
    rounds = dtype.kind not in "biu"
    eps = float(importlib.import_module("ml_dtypes").finfo(dtype).eps) if rounds else 1e-7
    tolerance = 30 * eps if dtype.itemsize == 2 and rounds else 1e4 * eps
    prepare, op = partial(contenders_for, call), call.op.__name__
    return Case(op, name, prepare, plan.flops, plan.bytes, tolerance, op=op)
