"""Softmax and the norms on float32, in cache and out of it."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from cpukernels.bench.cases.reduce import IN_CACHE, OUT_OF_CACHE
from cpukernels.bench.measure.case import OURS, Case, Contenders, peer
from cpukernels.bench.measure.onnx_peer import onnx_contender
from cpukernels.dispatch.signature import OPERATORS
from cpukernels.tuning.calls import random_array

LOGITS = (8, 50257)
_GROUP = "softmax and norms"
_GROUPS = 32


def _case(
    group: str, name: str, shape: tuple[int, ...], prepare: Callable[[int], Contenders]
) -> Case:
    size, label = math.prod(shape), f"{name} {'x'.join(map(str, shape))}"
    large = size >= math.prod(OUT_OF_CACHE)
    return Case(group, label, prepare, bytes=8 * size, limit="copy" if large else None)


def softmax_case(name: str, shape: tuple[int, ...], axis: int = -1) -> Case:
    """`softmax` or `log_softmax`."""

    def prepare(threads: int) -> Contenders:
        x = random_array(shape, np.float32)
        contenders = {OURS: partial(OPERATORS[name], x, axis)}
        if peer("scipy"):
            contenders["scipy"] = partial(getattr(peer("scipy.special"), name), x, axis)
        if torch := peer("torch"):
            contenders["torch"] = partial(getattr(torch, name), torch.from_numpy(x), axis)
        node = name.title().replace("_", ""), "x", "y", {"axis": axis}
        return contenders | onnx_contender([node], {"x": x}, threads)

    return _case(_GROUP, name, shape, prepare)


def row_norm_case(name: str, shape: tuple[int, ...], group: str = _GROUP) -> Case:
    """`layer_norm` with a weight and a bias, or `rms_norm` with a weight."""
    centred, eps = name == "layer_norm", 1e-5

    def prepare(threads: int) -> Contenders:
        shapes = [shape, shape[-1:], shape[-1:]][: 2 + centred]
        x, *rest = arrays = [random_array(each, np.float32, i) for i, each in enumerate(shapes)]

        def with_numpy() -> np.ndarray:
            y = x - x.mean(-1, keepdims=True) if centred else x
            y = y / np.sqrt((y * y).mean(-1, keepdims=True) + eps) * rest[0]
            return y + rest[1] if centred else y

        ours = partial(OPERATORS[name], *arrays, eps=eps)
        contenders: dict[str, Callable[[], Any]] = {OURS: ours, "numpy": with_numpy}
        if torch := peer("torch"):
            first, *others = map(torch.from_numpy, arrays)
            function = getattr(torch.nn.functional, name)
            contenders["torch"] = partial(function, first, shape[-1:], *others, eps=eps)
        # Before opset 23, this is ONNX Runtime's name for the RMS norm.
        operator = "LayerNormalization" if centred else "SimplifiedLayerNormalization"
        inputs = dict(zip("xwb", arrays, strict=False))
        node = operator, list(inputs), "y", {"epsilon": eps, "axis": -1}
        return contenders | onnx_contender([node], inputs, threads)

    return _case(group, name, shape, prepare)


def group_norm_case(shape: tuple[int, int, int, int], *, channels_last: bool) -> Case:
    """32 groups, of an (N, C, H, W) image that lies in memory in either order."""

    def prepare(_threads: int) -> Contenders:
        order = (0, 2, 3, 1) if channels_last else (0, 1, 2, 3)
        x = random_array(tuple(shape[i] for i in order), np.float32).transpose(np.argsort(order))
        weight, bias = (random_array(shape[1:2], np.float32, seed) for seed in (1, 2))

        def with_numpy() -> np.ndarray:
            rows = x.reshape(len(x), _GROUPS, -1)
            y = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)
            return y.reshape(shape) * weight[:, None, None] + bias[:, None, None]

        ours = partial(OPERATORS["group_norm"], x, _GROUPS, weight, bias)
        contenders: dict[str, Callable[[], Any]] = {OURS: ours, "numpy": with_numpy}
        if torch := peer("torch"):
            first, *others = map(torch.from_numpy, (x, weight, bias))
            contenders["torch"] = partial(torch.nn.functional.group_norm, first, _GROUPS, *others)
        return contenders

    return _case(_GROUP, "group_norm" + ", channels last" * channels_last, shape, prepare)


def cases() -> Iterator[Case]:
    """Every case that has a speed target. The images have as many elements as the matrices."""
    for name in ("softmax", "log_softmax"):
        yield from (softmax_case(name, shape) for shape in (IN_CACHE, LOGITS, OUT_OF_CACHE))
    for name in ("layer_norm", "rms_norm"):
        yield from (row_norm_case(name, shape) for shape in (IN_CACHE, OUT_OF_CACHE))
    for image in ((1, 128, 32, 32), (16, 256, 64, 64)):
        yield from (group_norm_case(image, channels_last=last) for last in (False, True))
    yield row_norm_case("rms_norm", (1, 576), "rms_norm, whole call")
