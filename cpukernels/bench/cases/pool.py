"""Pools and interpolation, against PyTorch in the same channel order. Sizes are N x C x H x W."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from cpukernels.bench.measure.case import OURS, Case, Contenders, peer
from cpukernels.dispatch.explaining import explain
from cpukernels.ops.pool.api import (
    adaptive_avg_pool2d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from cpukernels.ops.resize.api import interpolate
from cpukernels.tuning.calls import random_array

POOLS = (  # operator, channels, side, kernel, stride, padding
    (max_pool2d, 64, 112, 3, 2, 1),  # ResNet's stem
    (max_pool2d, 256, 56, 2, 2, 0),  # VGG
    (max_pool2d, 256, 20, 5, 1, 2),  # YOLO's spatial pyramid
    (avg_pool2d, 128, 56, 2, 2, 0),  # DenseNet's transition
    (avg_pool2d, 192, 35, 3, 1, 1),  # Inception
    (avg_pool2d, 512, 7, 7, 7, 0),  # ResNet's head
)
OTHER_POOLS: tuple[Any, ...] = (  # operator, shape, second argument, keywords
    (max_pool1d, (8, 128, 2000), 2, {}),
    (avg_pool1d, (8, 128, 2000), 2, {}),
    (max_pool3d, (1, 64, 16, 56, 56), 2, {}),  # C3D
    (avg_pool3d, (1, 64, 16, 56, 56), 2, {}),
    (max_pool2d, (8, 64, 112, 112), 2, {"return_indices": True}),  # SegNet
    (adaptive_avg_pool2d, (8, 512, 7, 7), 1, {}),
    (adaptive_avg_pool2d, (1, 512, 64, 64), 6, {}),  # PSPNet's pyramid
)
RESIZES: tuple[Any, ...] = (
    ((1, 256, 40, 40), 80, {"mode": "nearest"}),  # a feature pyramid
    ((1, 128, 64, 64), 128, {"mode": "bilinear"}),  # U-Net
    ((1, 384, 37, 37), 16, {"mode": "bicubic"}),  # DINOv2's positions
    ((1, 3, 1080, 1920), 224, {"mode": "bilinear", "antialias": True}),  # a photograph
    ((8, 80, 1000), 2500, {"mode": "linear"}),
)


def _case(
    group: str, name: str, last: bool, op: Any, shape: tuple[int, ...], size: int, options: Any
) -> Case:
    first, back = (1, -1) if last else (1, 1), (-1, 1) if last else (1, 1)

    def prepare(_threads: int) -> Contenders:
        x = np.ascontiguousarray(np.moveaxis(random_array(shape, "f4"), *first))
        ours = partial(op, x, size, channels_last=last, **options)
        if not (torch := peer("torch")):
            return {OURS: ours, "naive": partial(ours, algo="naive")}
        tensor = torch.from_numpy(x).movedim(*back)
        theirs = partial(getattr(torch.nn.functional, op.__name__), tensor, size, **options)
        if "return_indices" in options:
            return {OURS: lambda: ours()[1], "torch": lambda: theirs()[1].movedim(*first)}
        return {OURS: ours, "torch": (lambda: theirs().movedim(*first)) if last else theirs}

    name = f"{op.__name__} {name} {'x'.join(map(str, shape))} {'NHWC' if last else 'NCHW'}"
    # PyTorch finds an output's place in float32.
    tolerance = 1e-3 if op is interpolate else 1e-6
    stand_in = np.broadcast_to(np.float32(0), shape)
    work = explain(op, stand_in, size, **options)
    return Case(group, name, prepare, work.flops, work.bytes, tolerance, None, op.__name__)


def cases() -> Iterator[Case]:
    """The pools that have a speed target, and then the other layers."""
    for (op, depth, side, kernel, stride, padding), last, batch in product(
        POOLS, (False, True), (1, 8)
    ):
        shape, options = (batch, depth, side, side), {"stride": stride, "padding": padding}
        yield _case("pools", f"{kernel}/{stride}", last, op, shape, kernel, options)
    for (op, shape, size, options), last in product(OTHER_POOLS, (False, True)):
        yield _case("other pools", " ".join([str(size), *options]), last, op, shape, size, options)
    for (shape, size, options), last in product(RESIZES, (False, True)):
        name = f"{options['mode']} to {size}"
        yield _case("interpolation", name, last, interpolate, shape, size, options)
