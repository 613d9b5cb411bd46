"""Transposes and concatenations."""

from collections.abc import Iterator
from functools import partial
from math import prod

import numpy as np

from cpukernels.bench.measure.case import OURS, Case, Contenders, peer
from cpukernels.ops.move.api import concatenate, transpose
from cpukernels.tuning.calls import random_array


def _name(shape: tuple[int, ...], dtype: str) -> str:
    return f"{'x'.join(map(str, shape))} {dtype}"


def _transpose_case(
    group: str, shape: tuple[int, ...], dtype: str, axes: tuple[int, ...] = (1, 0)
) -> Case:
    def prepare(_threads: int) -> Contenders:
        x = random_array(shape, dtype)
        contenders = {OURS: partial(transpose, x, axes), "numpy": partial(x.transpose(axes).copy)}
        if torch := peer("torch"):
            contenders["torch"] = torch.from_numpy(x).permute(axes).contiguous
        if len(shape) == 2 and (cv2 := peer("cv2")):
            contenders["opencv"] = partial(cv2.transpose, x)
        return contenders

    name, nbytes = f"{_name(shape, dtype)} {axes}", 2 * prod(shape) * np.dtype(dtype).itemsize
    return Case(group, name, prepare, bytes=nbytes, tolerance=0, limit="copy")


def _concatenate_case(shape: tuple[int, ...], count: int, axis: int) -> Case:
    def prepare(_threads: int) -> Contenders:
        arrays = [random_array(shape, "f4", seed) for seed in range(count)]
        contenders = {
            OURS: partial(concatenate, arrays, axis),
            "numpy": partial(np.concatenate, arrays, axis),
        }
        if torch := peer("torch"):
            contenders["torch"] = partial(torch.cat, list(map(torch.from_numpy, arrays)), axis)
        return contenders

    name, nbytes = f"{count} of {_name(shape, 'float32')}, axis {axis}", 8 * count * prod(shape)
    return Case("concatenate", name, prepare, bytes=nbytes, tolerance=0, limit="copy")


def cases() -> Iterator[Case]:
    """The transpose that has a speed target, its neighbours, and the other common moves."""
    for shape in ((4096, 4096), (4097, 4001)):
        yield _transpose_case("transpose, out of cache", shape, "float32")
    other = partial(_transpose_case, "transpose, other")
    yield other((128, 1024), "float32")
    yield other((4096, 4096), "uint8")
    yield other((2048, 2048), "float64")
    yield other((1080, 1920, 3), "uint8", (2, 0, 1))
    yield other((8, 64, 56, 56), "float32", (0, 2, 3, 1))
    yield other((8, 512, 12, 64), "float32", (0, 2, 1, 3))
    yield _concatenate_case((128, 512), 2, 1)
    yield from (_concatenate_case((2048, 2048), 4, axis) for axis in (0, 1))
    yield _concatenate_case((1_000_000, 1), 3, 1)
