"""`load4` and `store4` move four float32 in one 16-byte access, here and on real `numba.cuda`."""

from typing import Any

import numpy as np

from cpukernels.jit.gpu_quads import load4, store4
from cpukernels.simt.intrinsics import arrays
from cpukernels.simt.ir.builder import Builder, describe
from cpukernels.simt.ir.registry import implements

__all__ = ["load4", "store4"]


def _row(b: Builder, name: str, array: Any) -> arrays.Array:
    if not isinstance(array, arrays.Array) or array.dtype != np.float32 or len(array.shape) != 1:
        raise TypeError(f"{name} takes a float32 array of one dimension")
    b.require(lambda stride: stride == 4, array.strides, f"{name} needs a contiguous array")
    return array


@implements(load4)
def _load4(b: Builder, array: Any, index: Any) -> Any:
    return arrays.load(b, _row(b, "load4", array), index, count=4)


@implements(store4)
def _store4(b: Builder, array: Any, index: Any, values: Any) -> None:
    if not isinstance(values, tuple) or len(values) != 4:
        raise TypeError(f"store4 takes a tuple of four numbers, not {describe(values)}")
    arrays.store(b, _row(b, "store4", array), index, *values)
