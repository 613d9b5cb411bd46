"""What the wrappers share: taking arrays in, and choosing a rung."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cpukernels.simt.cuda import settings

Array = Any  # inside a kernel: global, shared or local
Floats = NDArray[np.float32]
T = TypeVar("T")

ALL_LANES = -1  # every bit set, whether a warp has 32 lanes or 64


def plain_array(op: str, name: str, x: ArrayLike, kinds: str, ndim: int | None) -> NDArray[Any]:
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{op}: {name} is a masked array, expected a plain one")
    array = np.asarray(x)
    if array.dtype.kind not in kinds:
        raise TypeError(f"{op}: {name} has dtype {array.dtype}, expected real numbers")
    if ndim is not None and array.ndim != ndim:
        raise ValueError(f"{op}: {name} has shape {array.shape}, expected {ndim} axes")
    return array


def floats(op: str, name: str, x: ArrayLike, ndim: int | None = None) -> Floats:
    """The rungs compute on contiguous float32."""
    return np.asarray(plain_array(op, name, x, "biuf", ndim), np.float32, order="C")


def rung(op: str, rungs: Mapping[str, T], algo: str | None) -> T:
    """The rung of this name. The default is the top of the ladder."""
    if algo is None:
        return list(rungs.values())[-1]
    if not isinstance(algo, str) or algo not in rungs:
        raise ValueError(f"{op}: algo is {algo!r}, expected one of {', '.join(rungs)}")
    return rungs[algo]


def tiles(length: int, tile: int) -> int:
    return -(-length // tile)


def warp_size() -> int:
    return settings.current().device.warp_size


def convolved_shape(op: str, x: Floats, weight: Floats, padding: int, most: int) -> tuple[int, ...]:
    """The shape of a convolution's result, for filters of at most `most` taps a side."""
    taps = weight.shape[2:]
    if x.shape[1] != weight.shape[1]:
        raise ValueError(f"{op}: weight has {weight.shape[1]} channels, expected {x.shape[1]}")
    space = [n + 2 * padding - k + 1 for n, k in zip(x.shape[2:], taps, strict=True)]
    if min(taps) < 1 or max(taps) > most or min(space) < 1:
        raise ValueError(
            f"{op}: the filters have shape {taps}, expected 1 to {most} taps a side "
            f"and no more than the input's {x.shape[2:]} with its padding"
        )
    return (len(x), len(weight), *space)
