"""Memory for results.

The C library hands blocks of 32 MiB and more straight back to the system, which zeroes each page
again on its next use. That takes a third of the time of an operator that is bound by memory, so
the last few such blocks are kept for the next result of about their size.
"""

import collections
import functools
import math
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from cpukernels.runtime.arrays import Array, Result, c_strides
from cpukernels.runtime.workspace import aligned_empty
from cpukernels.simd.pages import PAGE

RECYCLED = range(32 << 20, (128 << 20) + 1)  # bytes
_spare: collections.deque[Array] = collections.deque(maxlen=2)  # its methods are atomic


class _Lease:
    """The base of a result and of all its views. When the last one dies, the block is spare."""

    def __init__(self, block: Array) -> None:
        self.__array_interface__ = block.__array_interface__
        self._give_back = functools.partial(_spare.append, block)

    # Python calls what this returns. A finaliser written in Python would swallow a Ctrl-C.
    __del__ = property(operator.attrgetter("_give_back"))


def _block(nbytes: int) -> Array:
    with suppress(IndexError):  # another thread took the last
        for _ in range(len(_spare)):
            block = _spare.pop()
            if 0.8 * block.nbytes <= nbytes <= block.nbytes:
                return block
            _spare.appendleft(block)
    return aligned_empty(nbytes, PAGE)  # never just ahead of NumPy's arrays: see `stalls_loads`


def maker(result: Result) -> Callable[[], Array]:
    """A function that makes the unset array. It is contiguous, with its axes in any order."""
    shape, dtype, strides, _ = result
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes in RECYCLED and not dtype.hasobject:
        return lambda: np.ndarray(shape, dtype, np.asarray(_Lease(_block(nbytes))), 0, strides)
    if strides == c_strides(shape, dtype.itemsize):
        return functools.partial(np.empty, shape, dtype)
    return lambda: np.ndarray(shape, dtype, None, 0, strides)


def new_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """`np.empty`, for a result whose shape is known only when it is needed."""
    if math.prod(shape) * dtype.itemsize not in RECYCLED:
        return np.empty(shape, dtype)
    return maker(Result(shape, dtype, c_strides(shape, dtype.itemsize)))()
