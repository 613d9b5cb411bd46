"""Pools, against PyTorch in the same channel order. Sizes are N x C x H x W."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

from cpukernels.bench.measure.case import OURS, Case, Contenders, peer
from cpukernels.ops.pool.api import avg_pool2d, max_pool2d
from cpukernels.tuning.calls import random_array

POOLS = (  # operator, channels, side, kernel, stride, padding
    (max_pool2d, 64, 112, 3, 2, 1),  # ResNet's stem
    (max_pool2d, 256, 56, 2, 2, 0),  # VGG
    (max_pool2d, 256, 20, 5, 1, 2),  # YOLO's spatial pyramid
    (avg_pool2d, 128, 56, 2, 2, 0),  # DenseNet's transition
    (avg_pool2d, 192, 35, 3, 1, 1),  # Inception
    (avg_pool2d, 512, 7, 7, 7, 0),  # ResNet's head
)


def _case(batch: int, last: bool, op: Any, depth: int, side: int, *window: int) -> Case:
    kernel, stride, padding = window

    def prepare(_threads: int) -> Contenders:
        x = random_array((batch, side, side, depth) if last else (batch, depth, side, side), "f4")
        ours = partial(op, x, kernel, stride=stride, padding=padding, channels_last=last)
        if not (torch := peer("torch")):
            return {OURS: ours, "naive": partial(ours, algo="naive")}
        tensor = torch.from_numpy(x).permute(0, 3, 1, 2) if last else torch.from_numpy(x)
        theirs = partial(getattr(torch.nn.functional, op.__name__), tensor, *window)
        return {OURS: ours, "torch": (lambda: theirs().permute(0, 2, 3, 1)) if last else theirs}

    order, pooled = "NHWC" if last else "NCHW", (side + 2 * padding - kernel) // stride + 1
    name = f"{op.__name__} {kernel}/{stride} {batch}x{depth}x{side}x{side} {order}"
    flops, nbytes = (batch * depth * n for n in ((pooled * kernel) ** 2, 4 * (side**2 + pooled**2)))
    return Case("pools", name, prepare, flops, nbytes, tolerance=1e-6)


def cases() -> Iterator[Case]:
    """Every case that has a speed target."""
    for pool, last, batch in product(POOLS, (False, True), (1, 8)):
        yield _case(batch, last, *pool)
