"""The memory that a kernel declares: shared, local and constant arrays."""

import functools
import math
from typing import Any

import numpy as np

from cpukernels.simt.engine.buffer import Buffer
from cpukernels.simt.intrinsics.arithmetic import dtype_argument
from cpukernels.simt.intrinsics.arrays import Array, dense
from cpukernels.simt.ir.builder import Builder, constant, describe, known
from cpukernels.simt.ir.program import Allocation
from cpukernels.simt.ir.registry import Intrinsic, implements


def _declare(space: str, b: Builder, shape: Any, dtype: Any, alignment: Any = None) -> Array:
    sizes = known(shape if isinstance(shape, tuple) else (shape,), f"a {space} array's shape")
    dtype, aligned = dtype_argument(dtype), known(alignment, "alignment") or 0
    if not all(isinstance(each, int) and each >= 0 for each in sizes):
        raise TypeError(f"a {space} array's shape must be whole numbers, not {sizes}")
    if not isinstance(aligned, int) or aligned < 0 or aligned & aligned - 1:
        raise ValueError(f"alignment must be a power of two, not {aligned!r}")
    nbytes = math.prod(sizes) * dtype.itemsize
    extents, strides = dense(sizes, dtype.itemsize)
    key: Any = (b.occurrence, sizes, dtype)
    if space == "shared" and nbytes == 0:
        if len(sizes) != 1:
            raise ValueError("a dynamic shared array has one dimension")
        key, size = "dynamic", dtype.itemsize
        extents = (
            b.emit("size", lambda g: np.int64(g.batch.launch.shared_bytes // size), [], np.int64),
        )
    number = b.allocate(
        key, Allocation(space, nbytes, None, sizes[-1] * dtype.itemsize * (len(sizes) > 1))
    )
    return Array(dtype, number, constant(0), extents, strides)


shared_array = Intrinsic(functools.partial(_declare, "shared"), "shared.array")
local_array = Intrinsic(functools.partial(_declare, "local"), "local.array")


@Intrinsic
def array_like(b: Builder, ndarray: Any) -> Array:
    """A global array as constant memory."""
    if not isinstance(ndarray, Array):
        raise TypeError(f"const.array_like takes an array, not {describe(ndarray)}")
    return ndarray


@implements(np.ndarray)
def _frozen_array(b: Builder, array: Any) -> Array:
    """A global's or a closure's array. One of the host's is copied to constant memory."""
    if isinstance(array, np.ndarray):
        (buffer, view), start = Buffer.holding("constant", array), 0
        number = b.allocate(buffer.data.tobytes(), Allocation("constant", array.nbytes, buffer))
    else:
        (buffer, start), view = array.gpu_data, array
        number = b.allocate(buffer, Allocation("global", content=buffer))
    shape, strides = (tuple(map(constant, each)) for each in (view.shape, view.strides))
    return Array(dtype_argument(array.dtype), number, constant(start), shape, strides)
