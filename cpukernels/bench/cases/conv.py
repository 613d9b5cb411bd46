"""Convolutions with packed weights and a bias, against PyTorch in the same channel order."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cpukernels.bench.measure.case import OURS, Case, Contenders, peer
from cpukernels.dispatch.signature import OPERATORS
from cpukernels.ops.conv.api import pack_conv
from cpukernels.tuning.calls import random_array


class Layer(NamedTuple):
    """A layer whose padding keeps the size, but for the stride."""

    channels: int
    filters: int
    side: int
    taps: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    rank: int = 2
    transposed: bool = False

    def __str__(self) -> str:
        kernel, space = ("x".join([str(n)] * self.rank) for n in (self.taps, self.side))
        steps = {"stride": self.stride, "dilation": self.dilation, "groups": self.groups}
        rest = "".join(f" {name} {n}" for name, n in steps.items() if n > 1)
        name = f"{kernel} {self.channels}>{self.filters} at {space}{rest}"
        return "transposed " * self.transposed + name


LAYERS = {
    "conv 3x3": [Layer(c, c, side, 3) for c, side in ((64, 56), (128, 28), (256, 14), (512, 7))],
    "conv, other 2-D": [
        Layer(3, 64, 224, 7, stride=2),
        Layer(64, 128, 56, 3, stride=2),
        Layer(256, 64, 56, 1),
        Layer(512, 2048, 7, 1),
        Layer(128, 128, 28, 3, dilation=2),
        Layer(128, 128, 56, 3, groups=32),
        Layer(512, 512, 14, 3, groups=32),
    ],
    "conv, depthwise": [
        Layer(c, c, side, taps, groups=c) for c, side in ((144, 56), (960, 7)) for taps in (3, 5)
    ],
    "conv, 1-D, 3-D and transposed": [
        Layer(80, 384, 3000, 3, rank=1),
        Layer(32, 32, 32, 3, rank=3),
        Layer(128, 64, 28, 4, stride=2, transposed=True),
        Layer(256, 128, 500, 16, stride=8, rank=1, transposed=True),
        Layer(64, 32, 16, 2, stride=2, rank=3, transposed=True),
    ],
}


def _torch(layer: Layer, arrays: list[Any], options: dict[str, int], channels_last: bool) -> Any:
    """PyTorch has the channels last only in 2 and 3 dimensions, so a signal gets a height of 1."""
    torch, rank = peer("torch"), max(layer.rank, 2) if channels_last else layer.rank
    x, weight, bias = map(torch.from_numpy, arrays)
    function = getattr(torch.nn.functional, f"conv{'_transpose' * layer.transposed}{rank}d")
    if not channels_last:
        return partial(function, x, weight, bias, **options)
    order = torch.channels_last if rank == 2 else torch.channels_last_3d
    x = x.movedim(-1, 1)
    if layer.rank == 1:
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
    weight = weight.contiguous(memory_format=order)
    if layer.rank == 1:
        flat = options | {"padding": (0, options["padding"])}
        return lambda: function(x, weight, bias, **flat)[:, :, 0].movedim(1, -1)
    return lambda: function(x, weight, bias, **options).movedim(1, -1)


def layer_case(group: str, layer: Layer, batch: int, channels_last: bool) -> Case:
    """One layer in one channel order."""
    channels, filters, side, taps, stride, dilation, groups, rank, transposed = layer
    outer, inner = (channels, filters) if transposed else (filters, channels)
    space, weight_shape = (side,) * rank, (outer, inner // groups, *[taps] * rank)
    x_shape = (batch, *space, channels) if channels_last else (batch, channels, *space)
    padding = dilation * (taps - 1) // 2
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    operator = f"conv{'_transpose' * transposed}{rank}d"

    def prepare(_threads: int) -> Contenders:
        shapes = x_shape, weight_shape, (filters,)
        arrays = [random_array(shape, np.float32, seed) for seed, shape in enumerate(shapes)]
        op = OPERATORS[operator]
        x, weight, bias = arrays[0], pack_conv(arrays[1], groups=groups), arrays[2]
        contenders = {OURS: partial(op, x, weight, bias, channels_last=channels_last, **options)}
        if peer("torch"):
            contenders["torch"] = _torch(layer, arrays, options, channels_last)
        return contenders

    pixels = batch * (side * stride if transposed else side // stride) ** rank
    flops = 2 * math.prod(weight_shape) * (batch * side**rank if transposed else pixels)
    nbytes = 4 * (math.prod(x_shape) + math.prod(weight_shape) + pixels * filters)
    name = f"{layer}, batch {batch}, channels {'last' if channels_last else 'first'}"
    return Case(group, name, prepare, flops, nbytes, op=operator)


def cases() -> Iterator[Case]:
    """Every case that has a speed target."""
    for group, layers in LAYERS.items():
        for layer in layers:
            yield from (layer_case(group, layer, n, last) for n in (1, 8) for last in (False, True))
